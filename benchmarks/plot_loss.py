"""Draws the two loss curves of `python -m benchmarks.fp8_loss`, and how far apart they are."""

import argparse
import json
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from .plot import COLOURS, PLOTS, STYLE

WINDOW = 10  # steps, whose mean is one point


def figure(results: dict[str, Any]) -> Figure:
    drawn, means = Figure((7, 4.6), layout="constrained"), {}
    curves, apart = drawn.subplots(2, sharex=True, height_ratios=(3, 1))
    for (name, run), colour, line in zip(results["runs"].items(), COLOURS, ("-", "--"), strict=False):
        starts = range(0, len(run["losses"]), WINDOW)
        steps, means[name] = (
            np.array(starts) + WINDOW / 2,
            np.array([np.mean(run["losses"][i : i + WINDOW]) for i in starts]),
        )
        curves.plot(steps, means[name], line, color=colour, label=f"{name}: {run['held_out']:.4f} on held-out text")
    curves.set(ylabel="training loss, in nats a byte")
    curves.set_title(f"A small mixture of experts on an {results['gpu']}", loc="left")
    curves.legend(frameon=False)
    apart.axhspan(-1, 1, color="#eeeeee", linewidth=0)
    apart.plot(steps, 100 * (means["fp8"] / means["bfloat16"] - 1), color="#000000", linewidth=1)
    apart.set(xlabel="step", ylabel="fp8 is higher by %")
    for axes in (curves, apart):
        axes.spines[["top", "right"]].set_visible(False)
    return drawn


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.plot_loss", description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--out", type=Path, default=PLOTS / "fp8-loss.svg")
    arguments = parser.parse_args(argv)
    with matplotlib.rc_context(STYLE):
        figure(json.loads(arguments.file.read_text())).savefig(arguments.out, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
