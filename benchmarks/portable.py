"""Time the portable CUDA kernels beside Hopper's own, on an H100 whose build has both."""

import argparse
import json
import statistics
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from gemmsmith._core import device, plan

from .cases import Cases, read_tables
from .contenders import ours
from .measure import measure
from .problems import dense
from .problems.base import BF16, Problem, normal
from .suites import SUITES, Adapter, Suite
from .timing import Call

DECODE_ROWS = 16
NO_SCALE: Any = None


def hold(arch: str) -> None:
    if device.held.get("arch") != arch:
        device.held["arch"] = arch
        device.card.cache_clear()
        plan._plans.clear()


def _on(arch: str, adapter: Adapter[Any]) -> Adapter[Any]:
    """`measure` has captured one contender's graph before it turns to the next."""

    def held(inputs: Any) -> Call:
        hold(arch)
        return adapter(inputs)

    return held


def _dense_16_bit(cases: Cases) -> Iterator[Problem[dense.Gemm]]:
    for problem in dense.gemm(cases):
        m, n, k = problem.shape.values()
        x = normal(m, k, device=cases.device)
        inputs = [
            dense.Gemm(x, NO_SCALE, normal(n, k, device=cases.device), NO_SCALE) for _ in range(cases.copies(2 * n * k))
        ]
        yield replace(problem, inputs=inputs, bytes=2 * (m * k + n * k + m * n), dtype=BF16)


COMPARED = {"dense-bf16": Suite(_dense_16_bit, ours.gemm, {})} | {
    name: SUITES[name] for name in ("dense", "linear", "grouped", "grouped-bf16", "grouped-wgrad", "moe", "moe-bf16")
}


def run(name: str, archs: list[str], cases: Cases, output: Path) -> None:
    suite = COMPARED[name]
    for problem in suite.problems(cases):
        results = measure(problem, {arch: _on(arch, suite.ours) for arch in (device.HOPPER, *archs)}, chained=False)
        times = {arch: result.get("us", result) for arch, result in results.items()}
        with output.open("a") as file:
            print(json.dumps({"suite": name, "name": problem.name, "shape": problem.shape, "us": times}), file=file)


def table(path: Path) -> str:
    """For each suite, the geometric mean and the worst of the portable time over Hopper's."""
    ratios: dict[tuple[str, str], dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for row in map(json.loads, path.read_text().splitlines()):
        if failed := [result for result in row["us"].values() if isinstance(result, dict)]:
            raise ValueError(f"{row['suite']} {row['name']} {row['shape']} has no time: {failed[0]}")
        few = row["shape"].get("tokens", row["shape"].get("m")) <= DECODE_ROWS
        hopper = row["us"].pop(device.HOPPER)
        for arch, micros in row["us"].items():
            ratios[row["suite"], f"up to {DECODE_ROWS}" if few else "more"][arch].append(micros / hopper)
    archs = sorted({arch for each in ratios.values() for arch in each})
    lines = [["suite", "rows", "shapes", *(f"`{arch}`" for arch in archs)], ["---"] * (3 + len(archs))]
    for (suite, rows), each in ratios.items():
        cells = (f"{statistics.geometric_mean(each[a]):.2f} ({max(each[a]):.2f})" if a in each else "" for a in archs)
        lines.append([f"`{suite}`", rows, str(max(map(len, each.values()))), *cells])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.portable", description=__doc__)
    parser.add_argument("results", type=Path, help="new measurements are appended to it, and all are summed up")
    parser.add_argument("--suites", nargs="+", default=[], choices=list(COMPARED), help="to measure")
    parser.add_argument("--archs", nargs="+", default=["sm_80@sm_90"], help="stand-ins of the build")
    parser.add_argument("--rows", nargs="+", type=int, default=[], help="these row or token counts instead")
    arguments = parser.parse_args()
    if arguments.suites and not torch.cuda.is_available():
        parser.error("measuring needs an H100")
    with torch.no_grad():
        for name in arguments.suites:
            run(name, arguments.archs, Cases(read_tables(), row_counts=tuple(arguments.rows)), arguments.results)
    print(table(arguments.results))


if __name__ == "__main__":
    main()
