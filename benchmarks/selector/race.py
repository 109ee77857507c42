"""Times the ways of running many queries, in as little time as will rank them."""

import itertools
import math
import random
from collections.abc import Iterable, Iterator
from functools import partial
from statistics import median_low
from typing import Any

import torch

from gemmsmith._core.device import card
from gemmsmith._core.query import Query
from gemmsmith._select.choose import name_of
from gemmsmith._select.rank import legal_choices
from gemmsmith._tools import timing

from .calls import Call, calls, pool
from .records import Times
from .regret import modes

FIRST_ROUNDS, FINAL_ROUNDS = 2, 3
FINALISTS = 1.12  # times the best of the first rounds
GRAPH_MICROS = 150
# With more rows than this the tensor cores reach the power cap, as in a real prefill, but only after a while.
HOT_ROWS, HOT_GRAPH_MICROS, HEATING_MICROS = 128, 300, 60_000
FEW_GROUPS, DRAWS, DRAWS_MICROS = 32, 8, 1200  # with few groups, much depends on the draw of their sizes
BATCH = 12  # queries that are captured together, so that they run back to back and share one heating
SPACER = ""
LEAST_MICROS = 1.5  # no launch is quicker, so a shorter time means that the host stalled in every span of the spacer


def plausible(query: Query, margin: float, most: int) -> Times:
    """The predictions of the `most` best candidates within `margin` times the best, for either accumulation."""
    choices = legal_choices(query, card(0))
    return {
        name_of(each): each.micros
        for some in (choices, [each for each in choices if each.instance.is_accurate])
        for each in some[:most]
        if each.micros < margin * some[0].micros + 1
    }


class Race:
    """Each entrant's calls form a short graph, which is replayed on a cold cache in shuffled turns."""

    def __init__(self, query: Query, entrants: Times) -> None:
        self.query, self.hot, micros = query, query.rows_per_group > HOT_ROWS, min(entrants.values())
        self.launches = min(max(round((HOT_GRAPH_MICROS if self.hot else GRAPH_MICROS) / micros), 2), 16)
        if query.groups in ("stacked", "k_grouped") and query.group_count <= FEW_GROUPS:
            self.launches = max(self.launches, min(round(DRAWS_MICROS / micros), DRAWS))
        self.round_micros = self.launches * sum(entrants.values())
        self._calls, scratch = calls(query, self.launches), torch.cuda.graph_pool_handle()
        steps: dict[str, list[Call]] = {
            name: [partial(each, instance=name) for each in self._calls] for name in entrants
        }
        self._graphs = {
            name: timing.capture(each, self.launches, timing.spacer(), scratch)
            for name, each in {**steps, SPACER: [lambda: None]}.items()
        }
        self._spans: dict[str, list[Any]] = {name: [] for name in self._graphs}

    def warm(self, rounds: int) -> None:
        for graph in [*self._graphs.values()] * rounds:
            graph.replay()

    def _time(self, names: list[str], rounds: int) -> Times:
        cold = pool("bf16")[-(2**26) :].view(torch.int64)
        for _ in range(rounds):
            for name in random.sample([*names, SPACER], len(names) + 1):
                start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
                cold.sum()
                start.record()
                self._graphs[name].replay()
                end.record()
                self._spans[name].append((start, end))
        torch.cuda.synchronize()
        # A host that stalls can only lengthen a span, so of two the shorter counts, and of the spacer's the shortest.
        spans = {name: [a.elapsed_time(b) for a, b in pairs] for name, pairs in self._spans.items()}
        spacer = min(spans.pop(SPACER))
        return {name: round(1e3 * (median_low(each) - spacer) / self.launches, 2) for name, each in spans.items()}

    def run(self) -> Times:
        first = self._time([name for name in self._graphs if name != SPACER], FIRST_ROUNDS)
        near = {
            candidate
            for _, some in modes(self.query, first)
            for candidate in some
            if some[candidate] < FINALISTS * min(some.values())
        }
        return self._time(sorted(near), FINAL_ROUNDS)


def measure(work: Iterable[tuple[Query, Times]]) -> Iterator[tuple[Query, Times]]:
    """Takes each query with its entrants' expected times, and gives their real ones."""
    waiting = (each for each in work if each[1])
    while races := [Race(*each) for each in itertools.islice(waiting, BATCH)]:
        heated = False
        for race in sorted(races, key=lambda race: race.query.rows_per_group):
            race.warm(math.ceil(HEATING_MICROS / race.round_micros) if race.hot and not heated else 1)
            heated = race.hot
            if min((times := race.run()).values(), default=0) > LEAST_MICROS:
                yield race.query, times
        del races, race
        timing.reclaim_memory()
