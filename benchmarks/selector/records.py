"""Sweeps as they are stored: a JSON line for each race, with its query and its entrants' microseconds.

A line also names the card and has a hash of each kernel that ran. The oldest stored lines have neither.
"""

import gzip
import json
import math
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from gemmsmith._core.manifest import shipped
from gemmsmith._core.profiles import profile_key
from gemmsmith._core.query import Query

from .machine_code import code_hash

SWEEPS = {card: Path(__file__).parent.with_name(f"sweep-{card}.jsonl.gz") for card in ("h100", "h200")}  # by profile
STEPS = SWEEPS["h100"].with_name("steps-h100.jsonl.gz")  # never fitted to
MOST_LISTED = 10

Times = dict[str, float]  # by "instance/splits"
Sweep = dict[Query, Times]  # of one card


class Row(NamedTuple):
    query: Query
    micros: Times
    card: str | None = None
    kernels: dict[str, str | None] | None = None  # the hash of each instance's machine code

    @property
    def profile(self) -> str:
        return profile_key(self.card or "h100")

    def line(self) -> str:
        return json.dumps({name: value for name, value in self._asdict().items() if value is not None}) + "\n"


def stored() -> list[Path]:
    """The sweeps of the cards that have one."""
    return [path for path in SWEEPS.values() if path.exists()]


def _instance(candidate: str) -> str:
    return candidate.partition("/")[0]


def measured(query: Query, times: Times, card: str) -> Row:
    """The row of a race that this checkout's kernels have just run."""
    return Row(query, times, card, {name: code_hash(name) for name in map(_instance, times)})


def _query(values: list[Any]) -> Query:
    """In a row that does not say whether it gathers, exactly the activated products do."""
    query = Query(*values)
    return query if len(values) == len(query) else query._replace(gather=query.activation != "none")


def rows(paths: Iterable[Path], stale: str | None = None) -> Iterator[Row]:
    """Leaves out instances that the catalog no longer has, and those whose names `stale` finds."""
    known = {name for name in shipped().instances if not (stale and re.search(stale, name))}
    for path in paths:
        with (gzip.open if path.suffix == ".gz" else open)(path, "rt") as lines:
            for row in map(json.loads, lines):
                if times := {each: time for each, time in row["micros"].items() if _instance(each) in known}:
                    kernels = {name: code for name, code in row.get("kernels", {}).items() if name in known}
                    yield Row(_query(row["query"]), times, row.get("card"), kernels or None)


def read(paths: Iterable[Path]) -> dict[str, Sweep]:
    """The sweep of each card, by the key of its profile."""
    cards = defaultdict(list)
    for row in rows(paths):
        cards[row.profile].append(row)
    return {card: _medians(own) for card, own in cards.items()}


def _medians(races: Iterable[Row]) -> Sweep:
    """The medians over the races of each query. Clocks differ, so each race is first scaled to those before it."""
    logs: dict[Query, dict[str, list[float]]] = defaultdict(dict)
    for query, times, *_ in races:
        seen = logs[query]
        shifts = [statistics.median(seen[each]) - math.log(time) for each, time in times.items() if each in seen]
        shift = statistics.median(shifts or [0])
        for each, time in times.items():
            seen.setdefault(each, []).append(math.log(time) + shift)
    return {
        query: {each: math.exp(statistics.median(times)) for each, times in candidates.items()}
        for query, candidates in logs.items()
    }


def merge(into: Path, new: Iterable[Row], stale: str | None = None) -> None:
    """Adds races to a compressed file, from which the times of `stale` instances go."""
    kept = [*rows([into] if into.exists() else [], stale), *new]
    short = (
        row._replace(micros={each: float(f"{row.micros[each]:.4g}") for each in sorted(row.micros)}) for row in kept
    )
    into.write_bytes(gzip.compress("".join(dict.fromkeys(row.line() for row in short)).encode(), mtime=0))


def provenance(paths: Iterable[Path]) -> str:
    """Says which cards the times are from, and which of them timed other machine code than this checkout builds."""
    cards, verdicts, stale = Counter[str](), Counter[str](), Counter[str]()
    for row in rows(paths):
        cards[row.card or "an unrecorded card"] += 1
        for name in map(_instance, row.micros):
            if (timed := (row.kernels or {}).get(name)) is None:
                verdicts["do not say which machine code they timed"] += 1
            elif code_hash(name) is None:
                verdicts["cannot be checked until `python -m codegen build` has run"] += 1
            elif code_hash(name) == timed:
                verdicts["are of the present machine code"] += 1
            else:
                verdicts["are stale, as their kernels have changed"] += 1
                stale[name] += 1
    lines = [f"{count} races on {card}" for card, count in cards.most_common()]
    lines += [f"{count} times {verdict}" for verdict, count in verdicts.most_common()]
    lines += [f"  {count} stale times of {name}" for name, count in stale.most_common(MOST_LISTED)]
    return "\n".join(lines + [f"  and those of {len(stale) - MOST_LISTED} more instances"] * (len(stale) > MOST_LISTED))
