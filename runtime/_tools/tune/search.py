"""Finds the fastest way to make one call.

The real operator runs throughout. Listening to it shows which decisions it takes, and a table of a few entries makes
it take others. So what is timed is what a stored entry will do, inside the chain of kernels that it belongs to.
"""

import math
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from ..._core import settings
from ..._core.settings import Settings
from ..._select.decision import Decision
from ..._select.table import Entry, Gpu, Table
from .bench import Bench
from .store import Store
from .tiles import Tiles
from .workload import Workload

MOST_RIVALS = 24
INSTANCE_MARGIN, PATH_MARGIN = 1.6, 3.0  # by which a rival may be predicted to be slower, and still be timed
NOISE = 1.01  # by which a rival must beat the cost model's choice
REACH, STEP, DRIFT = 2.0, 1.04, 1.02  # see `_rows`
UNTUNED = "untuned"


class Outcome(NamedTuple):
    entries: list[Entry]
    choices: list[str]  # that the call now takes
    untuned: float  # microseconds; infinite if the result was wrong
    tuned: float


def _rows(m: int, regret: Callable[[int], float]) -> tuple[int, int]:
    """The range around `m` in which the cost model sees the choice lose no ground to its rivals."""
    limit, low, high = DRIFT * regret(m), m, m
    while (rows := int(low / STEP)) > m / REACH and regret(rows) <= limit:
        low = rows
    while (rows := math.ceil(high * STEP)) < m * REACH and regret(rows) <= limit:
        high = rows
    return low, high


def _plausible(decision: Decision, margin: float) -> list[str]:
    """The present choice first."""
    times = decision.rivals(decision.m)
    ranked = [name for name in sorted(times, key=times.__getitem__) if times[name] < margin * min(times.values()) + 1]
    return list(dict.fromkeys([decision.choice, *ranked[:MOST_RIVALS]]))


def _winner(times: dict[str, float], present: str) -> str:
    return min(times, key=lambda name: times[name] * (1 if name == present else NOISE))


@dataclass
class Search:
    bench: Bench
    tiles: Tiles
    store: Store
    batch_invariant: bool

    def _settings(self, entries: Iterable[Entry]) -> Settings:
        return Settings(self.batch_invariant, Table(self.tiles.trial_table, {Gpu.of(self.bench.device): entries}))

    def _decisions(self, workload: Workload, given: Settings) -> list[Decision]:
        heard: list[Decision] = []
        with settings.use(given._replace(observer=lambda decision: heard.append(decision))):
            workload.calls[0]()
        return list({(each.problem, each.m): each for each in heard}.values())

    def is_done(self, workload: Workload) -> bool:
        """Whether the table has measured each decision of this very call, and the call follows it."""
        gpu, table = Gpu.of(self.bench.device), self.store.table
        return gpu in table.gpus and all(
            (entry := table.find(gpu, each.problem, each.m))
            and (entry.m, entry.choice) == (each.m, each.choice)
            and set(self.tiles.names) <= set(entry.tiles)
            for each in self._decisions(workload, Settings(self.batch_invariant, table))
        )

    def _race(self, workload: Workload, entrants: dict[str, list[Entry]]) -> dict[str, float]:
        right = {}
        for name, entries in entrants.items():
            if fault := self.bench.fault(workload, entrant := self._settings(entries)):
                print(f"warning: leaving out {name}, as {fault}; please report this", file=sys.stderr)
            else:
                right[name] = entrant
        if not right:
            raise ArithmeticError("no candidate gave the right result")
        return self.bench.race(workload, right)

    def _tile_names(self, decision: Decision) -> tuple[str, ...]:
        """With those of the entry that this run replaces, so that an earlier winner is beaten and not dropped."""
        old = self.store.table.find(Gpu.of(self.bench.device), decision.problem, decision.m)
        return tuple(dict.fromkeys([*(old.tiles if old and old.m == decision.m else ()), *self.tiles.names]))

    def _entry(self, decision: Decision, choice: str, library: str | None = None) -> Entry:
        m = decision.m
        return Entry(decision.problem, m, (m, m), choice, library, self._tile_names(decision))

    def _widened(self, entry: Entry, decision: Decision) -> Entry:
        def regret(rows: int) -> float:
            times = decision.rivals(rows)
            own = self.tiles.predict(entry, decision, rows) if entry.library else times.get(entry.choice, math.inf)
            return own / min(times.values())

        return entry._replace(rows=_rows(entry.m, regret))

    def _instances(self, workload: Workload, fixed: list[Entry]) -> list[Entry]:
        """Adds the best instance for each GEMM of the call, one GEMM after another."""
        for decision in self._decisions(workload, self._settings(fixed)):
            if decision.query:
                rivals = {name: self._entry(decision, name) for name in _plausible(decision, INSTANCE_MARGIN)}
                built = self.tiles.rivals(decision, self._tile_names(decision))
                rivals |= {name: self._entry(decision, name, library) for name, library in built}
                times = self._race(workload, {name: [*fixed, entry] for name, entry in rivals.items()})
                fixed = [*fixed, self._widened(rivals[_winner(times, decision.choice)], decision)]
        return fixed

    def tune(self, workload: Workload) -> Outcome:
        with settings.use(Settings(self.batch_invariant)):
            usual = self._decisions(workload, self._settings([]))
            fork = next((each for each in usual if not each.query), None)
            outcomes = {UNTUNED: [self._widened(self._entry(each, each.choice), each) for each in usual]}
            for path in _plausible(fork, PATH_MARGIN) if fork else ["tuned"]:
                outcomes[path] = self._instances(
                    workload, [self._widened(self._entry(fork, path), fork)] if fork else []
                )
            # A last race, so that a lucky measurement of one part cannot make the whole slower.
            times = self._race(workload, outcomes)
        winner = _winner(times, UNTUNED)
        # The other path's GEMMs are kept too: options such as scale_ub force a call onto it.
        entries = {entry[:2]: entry for name in (*outcomes, winner) for entry in outcomes[name]}
        choices = [entry.choice for entry in outcomes[winner]]
        return Outcome(list(entries.values()), choices, times.get(UNTUNED, math.inf), times[winner])
