"""Checks and times a workload on the GPU."""

import math
from collections.abc import Mapping

import torch

from .. import _timing
from .._core import settings
from .._core.device import card
from .._core.settings import Settings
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
        _timing.reclaim_memory()
        torch.manual_seed(0)
        return workload(shape, torch.device("cuda", self.device.index))

    def fault(self, work: Workload, entrant: Settings) -> str | None:
        with settings.use(entrant):
            return work.fault()

    def race(self, work: Workload, entrants: Mapping[str, Settings]) -> dict[str, float]:
        """Microseconds a call, of the first entrant and of those that did best in a short heat."""
        launches, between = _timing.launch_count(work.flops, work.moved_bytes, len(work.calls)), _timing.spacer()
        graphs, pool = {}, torch.cuda.graph_pool_handle()
        for name, entrant in entrants.items():
            with settings.use(entrant):
                graphs[name] = _timing.capture(work.calls, launches, between, pool)
        heat = _timing.race(graphs, launches, between, HEAT_ROUNDS) | {next(iter(graphs)): -math.inf}
        finalists = sorted(heat, key=heat.__getitem__)[: 1 + FINALISTS]
        return _timing.race({name: graphs[name] for name in finalists}, launches, between)
