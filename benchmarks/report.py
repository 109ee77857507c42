"""Measured rows as figures, progress lines and Markdown."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from statistics import geometric_mean, median
from typing import NotRequired, TypedDict

OURS = "gemmsmith"

# The floor of an H100 80GB HBM3, measured with a kernel that only reads and with cuBLASLt at 8192^3.
# Int8 is given the rate of FP8, as the data sheet does.
LAUNCH_US = 1.8
BYTES_PER_US = 3.15e6
FLOPS_PER_US = {"float8_e4m3fn": 1.5e9, "int8": 1.5e9, "bfloat16": 0.8e9}


class Result(TypedDict, total=False):
    """One contender on one shape: the four figures, or why there are none."""

    us: float
    error: float
    host_us: float
    extra_bytes: int
    failed: str
    missing: str


class Row(TypedDict):
    suite: str
    gpu: str
    chained: bool
    rounds: NotRequired[int]  # which older results lack
    name: str
    shape: dict[str, int]
    dtype: str
    flops: float
    bytes: int
    results: dict[str, Result]


def read(paths: Iterable[Path]) -> list[Row]:
    return [json.loads(line) for path in paths for line in path.read_text().splitlines() if line.strip()]


def floor_us(row: Row) -> float:
    return LAUNCH_US + max(row["bytes"] / BYTES_PER_US, row["flops"] / FLOPS_PER_US[row["dtype"]])


def speedup(row: Row) -> float | None:
    """The fastest peer's time over ours."""
    times = {name: result["us"] for name, result in row["results"].items() if "us" in result}
    ours = times.pop(OURS, None)
    return min(times.values()) / ours if times and ours else None


def settle(rows: Sequence[Row]) -> list[Row]:
    """One row for each shape: of several runs, the one with the median speed-up, and the lower of two."""
    runs = defaultdict(list)
    for row in rows:
        runs[_label(row)].append(row)
    return [sorted(same, key=lambda row: speedup(row) or 0)[(len(same) - 1) // 2] for same in runs.values()]


def void_reasons(rows: Sequence[Row]) -> list[str]:
    """Why a suite has no figure. A peer that refuses only some shapes merely loses those."""
    reasons = []
    for name, results in _by_contender(rows).items():
        timed = sum("us" in result for result in results)
        if any("missing" in result for result in results):
            reasons.append(f"{name} is missing")
        elif timed == 0 or (name == OURS and timed < len(results)):
            reasons.append(f"{name} failed on {len(results) - timed} of {len(results)} shapes")
    if not reasons and (unopposed := sum(speedup(row) is None for row in rows)):
        reasons.append(f"no peer ran on {unopposed} of {len(rows)} shapes")
    return reasons if rows else ["no shape was selected"]


def verdict(rows: Sequence[Row]) -> str:
    if reasons := void_reasons(rows):
        return "VOID: " + "; ".join(reasons)
    ratios = {_label(row): ratio for row in settle(rows) if (ratio := speedup(row))}
    worst = min(ratios, key=ratios.__getitem__)
    return (
        f"speed-up {geometric_mean(ratios.values()):.3f} on {len(ratios)} shapes, worst {ratios[worst]:.2f} ({worst})"
    )


def reason(result: Result) -> str:
    return " ".join((result.get("failed") or result.get("missing", "")).split())


def failures(rows: Sequence[Row]) -> list[str]:
    """The first failure of each contender."""
    first: dict[str, str] = {}
    for row in rows:
        for name, result in row["results"].items():
            if "us" not in result:
                first.setdefault(name, f"{name} on {_label(row)}: {reason(result)}")
    return list(first.values())


def progress_line(row: Row) -> str:
    times = " ".join(f"{name}={_time(result)}" for name, result in row["results"].items())
    return f"{_label(row)} {times} {_ratio(row)}"


def markdown(rows: Sequence[Row], summary: bool = False) -> str:
    suites = defaultdict(list)
    for row in rows:
        suites[f"{row['suite']}{', chained' if row['chained'] else ''} ({row['gpu']})"].append(row)
    if summary:
        lines = ([title, verdict(own), *_costs(_by_contender(own)[OURS])] for title, own in suites.items())
        return _table(["suite", "over the fastest peer (geometric mean)", *COST_COLUMNS], lines)
    return "\n\n".join(block for title, own in suites.items() for block in _section(title, own))


COST_COLUMNS = ["largest error", "median host µs", "largest extra MiB"]


def _costs(results: Sequence[Result]) -> list[str]:
    timed = [result for result in results if "us" in result]
    if not timed:
        return ["-"] * len(COST_COLUMNS)
    return [
        f"{max(result['error'] for result in timed):.4f}",
        f"{median(result['host_us'] for result in timed):.1f}",
        f"{max(result['extra_bytes'] for result in timed) / 2**20:.1f}",
    ]


def _section(title: str, rows: Sequence[Row]) -> Iterator[str]:
    contenders = _by_contender(rows)
    yield f"## {title}"
    yield f"Times are in microseconds. Over the fastest peer: {verdict(rows)}."
    yield _table(
        ["layer", " x ".join(rows[0]["shape"]), *contenders, "H100 floor", "speed-up"],
        (
            [
                row["name"],
                " x ".join(map(str, row["shape"].values())),
                *(_time(row["results"].get(name, {})) for name in contenders),
                f"{floor_us(row):.1f}",
                _ratio(row),
            ]
            for row in settle(rows)
        ),
    )
    yield _table(["contender", *COST_COLUMNS], ([name, *_costs(results)] for name, results in contenders.items()))
    if lines := failures(rows):
        yield "\n".join(f"- {line}" for line in lines)


def _by_contender(rows: Sequence[Row]) -> dict[str, list[Result]]:
    results = defaultdict(list)
    for row in rows:
        for name, result in row["results"].items():
            results[name].append(result)
    return results


def _label(row: Row) -> str:
    return f"{row['name']} {'x'.join(map(str, row['shape'].values()))}"


def _time(result: Result) -> str:
    return f"{result['us']:.2f}" if "us" in result else "failed" if "failed" in result else "missing"


def _ratio(row: Row) -> str:
    return f"{ratio:.2f}" if (ratio := speedup(row)) else "-"


def _table(header: list[str], lines: Iterable[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [header, ["---"] * len(header), *lines])
