"""Sweeps as they are stored: a JSON line for each race, with its query and its entrants' microseconds."""

import gzip
import json
import math
import re
import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from gemmsmith._core.manifest import shipped
from gemmsmith._core.query import Query

SWEEP = Path(__file__).parent.with_name("sweep-h100.jsonl.gz")
STEPS = SWEEP.with_name("steps-h100.jsonl.gz")  # never fitted to

Times = dict[str, float]  # by "instance/splits"
Sweep = dict[Query, Times]


def line(query: Query, times: Times) -> str:
    return json.dumps({"query": query, "micros": times}) + "\n"


def _query(values: list[Any]) -> Query:
    """A row that does not say whether it gathers is from when exactly the activated products did."""
    query = Query(*values)
    return query if len(values) == len(query) else query._replace(gather=query.activation != "none")


def races(paths: Iterable[Path], stale: str | None = None) -> Iterator[tuple[Query, Times]]:
    """Leaves out instances that the catalog no longer has, and those whose names `stale` finds."""
    known = {name for name in shipped().instances if not (stale and re.search(stale, name))}
    for path in paths:
        with (gzip.open if path.suffix == ".gz" else open)(path, "rt") as lines:
            for row in map(json.loads, lines):
                if times := {
                    candidate: time for candidate, time in row["micros"].items() if candidate.partition("/")[0] in known
                }:
                    yield _query(row["query"]), times


def read(paths: Iterable[Path]) -> Sweep:
    """The medians over the races of each query. Clocks differ, so each race is first scaled to those before it."""
    logs: dict[Query, dict[str, list[float]]] = defaultdict(dict)
    for query, times in races(paths):
        seen = logs[query]
        shifts = [
            statistics.median(seen[candidate]) - math.log(time)
            for candidate, time in times.items()
            if candidate in seen
        ]
        shift = statistics.median(shifts or [0])
        for candidate, time in times.items():
            seen.setdefault(candidate, []).append(math.log(time) + shift)
    return {
        query: {candidate: math.exp(statistics.median(each)) for candidate, each in candidates.items()}
        for query, candidates in logs.items()
    }


def merge(stored: Path, new: Iterable[Path], stale: str | None = None) -> None:
    """Adds races to a compressed file, from which the times of `stale` instances go."""
    kept = [*races([stored] if stored.exists() else [], stale), *races(new)]
    short = ((query, {candidate: float(f"{time:.4g}") for candidate, time in times.items()}) for query, times in kept)
    text = "".join(dict.fromkeys(line(query, dict(sorted(times.items()))) for query, times in short))
    stored.write_bytes(gzip.compress(text.encode(), mtime=0))
