"""Draws the results of `python -m benchmarks run`: a plot for each suite, and a headline plot of them all."""

import argparse
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import FixedLocator, FuncFormatter, NullLocator

from . import report
from .report import Row

PLOTS = Path(__file__).parent.parent / "docs" / "plots"
HEADLINE = {
    "moe": "FP8 expert layer",
    "moe-block": "block-scaled FP8 expert layer",
    "moe-bf16": "bfloat16 expert layer",
    "train": "its training step",
    "moe-mxfp4": "MXFP4 expert layer",
    "moe-int4g128": "int4 expert layer",
    "grouped": "FP8 grouped GEMM",
    "grouped-bf16": "bfloat16 grouped GEMM",
    "linear": "FP8 linear layer",
    "dense": "FP8 GEMM",
    "dense-accurate": "FP8 GEMM, float32 sums",
    "dense-bf16": "bfloat16 GEMM",
    "block": "block-scaled FP8 GEMM",
    "int8": "int8 GEMM",
    "dense-mxfp4": "GEMM with MXFP4 weights",
    "dense-int4g128": "GEMM with int4 weights",
    "quantize": "quantization",
}
WIN, LOSS, LOSING_SIDE = "#0072b2", "#c1272d", "#fbe9e7"
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#7a4b00", "#000000", "#888888")  # for any eyesight
MARKERS = "osD^vPX"
MOST_CURVES = 12  # that can be told apart
RATIOS = (0.1, 0.25, 0.5, 0.6, 0.7, 0.8, 0.9, 1, 1.1, 1.25, 1.5, 2, 3, 4, 6, 8, 12, 16, 32)
AXIS = "speed-up over the fastest peer"
# Text stays text and ids are not random, so that the files are small and change only with the results.
STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "gemmsmith",
    "font.size": 9,
    "font.sans-serif": ["DejaVu Sans", "Arial"],
}

Lines = dict[str, list[tuple[int, float]]]


def speedups(rows: Sequence[Row]) -> list[tuple[Row, float]]:
    return [(row, ratio) for row in report.settle(rows) if (ratio := report.speedup(row))]


def _ticks(axis: Axis, values: Sequence[float]) -> None:
    axis.set_major_locator(FixedLocator(values))
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axis.set_minor_locator(NullLocator())


def _ratio_axis(axes: Axes, name: str, ratios: Sequence[float]) -> None:
    """Logarithmic, so that a loss looks as large as the win that would undo it; the losing side is shaded."""
    low, high = min(*ratios, 0.95) / 1.04, max(*ratios, 1.1) * 1.04
    axes.set(**{f"{name}scale": "log", f"{name}lim": (low, high), f"{name}label": AXIS})
    ticks = [1.0]
    for ratio in sorted(RATIOS, key=lambda ratio: abs(math.log(ratio))):
        if low <= ratio <= high and all(abs(math.log(ratio / tick)) > math.log(high / low) / 18 for tick in ticks):
            ticks.append(ratio)
    _ticks(axes.xaxis if name == "x" else axes.yaxis, sorted(ticks))
    (axes.axvspan if name == "x" else axes.axhspan)(low, 1, color=LOSING_SIDE, linewidth=0, zorder=0)
    (axes.axvline if name == "x" else axes.axhline)(1, color=LOSS, linewidth=0.8)
    axes.grid(axis="x" if name == "x" else "y", color="#dddddd", linewidth=0.5)
    axes.set_axisbelow(True)
    axes.spines[["top", "right"]].set_visible(False)


def _lines(points: Sequence[tuple[Row, float]]) -> Lines:
    """Each layer's speed-up by the first size of its shape. Layers of one name are told apart by their other sizes."""
    layers: dict[tuple[str, str], list[tuple[int, float]]] = defaultdict(list)
    for row, ratio in points:
        (_, first), *rest = row["shape"].items()
        others = [size for name, size in rest if name != "m"]  # which follows the tokens
        layers[row["name"], " x ".join(map(str, others))].append((first, ratio))
    names = [name for name, _ in layers]
    return {name + f" {sizes}" * (names.count(name) > 1): sorted(line) for (name, sizes), line in layers.items()}


def _curves(lines: Lines, size_name: str) -> tuple[Figure, Axes]:
    figure = Figure((7.5, 3.4), layout="constrained")
    axes = figure.subplots()
    for index, (name, line) in enumerate(lines.items()):
        style: dict[str, Any] = {"color": COLOURS[index % len(COLOURS)], "marker": MARKERS[index % len(MARKERS)]}
        axes.plot(*zip(*line, strict=True), label=name, linewidth=1, markersize=3.5, **style)
    axes.set(xscale="log", xlabel=size_name)
    sizes = sorted({size for line in lines.values() for size, _ in line})
    _ticks(axes.xaxis, sizes if len(sizes) <= 10 else [4**power for power in range(12)])
    axes.tick_params(axis="x", labelsize=7.5)
    _ratio_axis(axes, "y", [ratio for line in lines.values() for _, ratio in line])
    figure.legend(loc="outside right center", frameon=False, fontsize=8)
    return figure, axes


def _strips(strips: Mapping[str, Sequence[float]], pitch: float) -> tuple[Figure, Axes]:
    """A line for each name, with a dot for each of its ratios."""
    figure = Figure((7.5, 1.2 + pitch * len(strips)), layout="constrained")
    axes = figure.subplots()
    for line, own in enumerate(strips.values()):
        dots = [(ratio, line + ((0.5 + i * 0.618) % 1 - 0.5) / 2) for i, ratio in enumerate(own)]
        for colour, losing in ((WIN, False), (LOSS, True)):
            if some := [dot for dot in dots if (dot[0] < 1) == losing]:
                axes.plot(*zip(*some, strict=True), "o", color=colour, markersize=3.5, markeredgewidth=0)
    _ratio_axis(axes, "x", [ratio for own in strips.values() for ratio in own])
    axes.set_yticks(range(len(strips)), list(strips))
    axes.set_ylim(len(strips) - 0.4, -0.6)
    axes.tick_params(axis="y", length=0)
    return figure, axes


def suite_figure(title: str, rows: Sequence[Row]) -> Figure:
    points = speedups(rows)
    ratios, lines = [ratio for _, ratio in points], _lines(points)
    if len(lines) <= MOST_CURVES and len(lines) < len(points):
        figure, axes = _curves(lines, next(iter(rows[0]["shape"])))
    else:
        figure, axes = _strips({name: [ratio for _, ratio in line] for name, line in lines.items()}, 0.16)
    losses = sum(ratio < 1 for ratio in ratios)
    figures = (
        f"geometric mean {geometric_mean(ratios):.2f}, worst {min(ratios):.2f}; slower on {losses} of {len(ratios)}"
    )
    peers = ", ".join(name for name in rows[0]["results"] if name != report.OURS)
    axes.set_title(f"{title} on {rows[0]['gpu']}, beside {peers}\n{figures} shapes", loc="left", size=9)
    return figure


def headline_figure(suites: Mapping[str, Sequence[Row]]) -> Figure:
    """A dot for each shape, and a bar at the geometric mean."""
    ratios = {HEADLINE.get(name, name): [ratio for _, ratio in speedups(rows)] for name, rows in suites.items()}
    (figure, axes), means = _strips(ratios, 0.34), list(map(geometric_mean, ratios.values()))
    for line, mean in enumerate(means):
        axes.plot([mean, mean], [line - 0.38, line + 0.38], color="black", linewidth=2)
    column = axes.secondary_yaxis("right")
    column.set_yticks(range(len(means)), [f"{mean:.2f}" for mean in means], fontweight="bold")
    column.spines["right"].set_visible(False)
    column.tick_params(length=0)
    gpu = next(iter(suites.values()))[0]["gpu"]
    figure.suptitle(f"{gpu}: a dot for each shape, a bar at the geometric mean", fontsize=10)
    return figure


def figures(rows: Sequence[Row]) -> dict[str, Figure]:
    """A suite that has no figure in the report, as when a peer is missing, has no plot either."""
    if len(gpus := {row["gpu"] for row in rows}) != 1:
        raise ValueError(f"the results must come from one GPU, not from {' and '.join(sorted(gpus)) or 'none'}")
    suites = defaultdict(list)
    for row in rows:
        suites[row["suite"] + "-chained" * row["chained"]].append(row)
    for name in list(suites):
        if reasons := report.void_reasons(suites[name]):
            print(f"no plot for {name}: {'; '.join(reasons)}")
            del suites[name]
    if not suites:
        raise ValueError("no suite has a figure")
    headline = {name: suites[name] for name in HEADLINE if name in suites} or suites
    return {name: suite_figure(name, own) for name, own in suites.items()} | {"headline": headline_figure(headline)}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.plot", description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, help="of several runs, each shape shows its median")
    parser.add_argument("--out", type=Path, default=PLOTS, help="the folder to write to; default: docs/plots")
    parser.add_argument("--format", choices=("svg", "png"), default="svg")
    arguments = parser.parse_args(argv)
    with matplotlib.rc_context(STYLE):
        try:
            drawn = figures(report.read(arguments.files))
        except (OSError, ValueError) as error:
            parser.error(str(error))
        except (KeyError, TypeError) as error:
            parser.error(f"these are not the results of `python -m benchmarks run` ({error!r})")
        arguments.out.mkdir(parents=True, exist_ok=True)
        for name, figure in drawn.items():
            path = arguments.out / f"{name}.{arguments.format}"
            figure.savefig(path, dpi=110, metadata={"Date": None, "Creator": None})
            print(path)


if __name__ == "__main__":
    main()
