"""Checks and times a workload on the GPU."""

import math
from collections.abc import Mapping

import torch

from ..._core import settings
from ..._core.device import card
from ..._core.settings import Settings
from .. import timing
from .shape import Shape
from .workload import Workload, workload

HEAT_ROUNDS, FINALISTS = 3, 4


class Bench:
    """All that the search needs of a GPU."""

    def __init__(self) -> None:
        if not torch.cuda.is_available():
            raise RuntimeError("tuning needs the GPU that the table is for; --list shows the shapes without one")
        self.device = card(torch.cuda.current_device())

    def prepare(self, shape: Shape) -> Workload:
        timing.reclaim_memory()
        torch.manual_seed(0)
        return workload(shape, torch.device("cuda", self.device.index))

    def fault(self, load: Workload, entrant: Settings) -> str | None:
        with settings.use(entrant):
            return load.fault()

    def race(self, load: Workload, entrants: Mapping[str, Settings]) -> dict[str, float]:
        """Microseconds a call, of the first entrant and of those that did best in a short heat."""
        launches, between = timing.launch_count(load.flops, load.moved_bytes, len(load.calls)), timing.spacer()
        graphs, pool = {}, torch.cuda.graph_pool_handle()
        for name, entrant in entrants.items():
            with settings.use(entrant):
                graphs[name] = timing.capture(load.calls, launches, between, pool)
        heat = timing.race(graphs, launches, between, HEAT_ROUNDS) | {next(iter(graphs)): -math.inf}
        finalists = sorted(heat, key=heat.__getitem__)[: 1 + FINALISTS]
        return timing.race({name: graphs[name] for name in finalists}, launches, between)
