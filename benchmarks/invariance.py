"""Measures what the batch-invariant mode costs: its time over the usual time."""

import argparse
from statistics import geometric_mean
from typing import Any

import torch

from gemmsmith._core.settings import Settings
from gemmsmith._tools.tune.bench import Bench
from gemmsmith._tools.tune.shape import shapes

from .cases import read_tables

ROWS = (1, 16, 128, 2048)
DENSE = ("llama70b-tp8-qkv", "llama70b-tp8-gate-up", "llama8b-down")
MOE = ("qwen3-30b", "llama4-scout-tp8")


def kinds() -> dict[str, list[dict[str, Any]]]:
    tables = read_tables()
    dense = [dict(zip("nk", tables["dense"]["layers"][name], strict=True)) for name in DENSE]
    moe = [dict(zip(("groups", "top_k", "k", "n"), tables["moe"]["layers"][name], strict=True)) for name in MOE]
    return {
        "FP8 `gemm`": dense,
        "bfloat16 `gemm`": [layer | {"weights": "bf16"} for layer in dense],
        "FP8 `linear`": [layer | {"operator": "linear"} for layer in dense],
        "FP8 `Experts`": moe,
        "bfloat16 `Experts`": [layer | {"weights": "bf16"} for layer in moe],
    }


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("it needs a GPU")
    bench, entrants = Bench(), {"usual": Settings(), "invariant": Settings(batch_invariant=True)}
    print(f"Time over the usual time on {bench.device.name}: the geometric mean of the layers, and the worst.\n")
    print("| |", " | ".join(f"M = {m}" for m in ROWS), "|\n| --- |" + " ---: |" * len(ROWS))
    for title, layers in kinds().items():
        cells = []
        for m in ROWS:
            ratios = []
            for layer in layers:
                work = bench.prepare(next(shapes(layer, [m], title)))
                if fault := next(filter(None, (bench.fault(work, each) for each in entrants.values())), None):
                    raise ArithmeticError(f"{title}, {layer} at M = {m}: {fault}")
                times = bench.race(work, entrants)
                ratios.append(times["invariant"] / times["usual"])
            cells.append(f"{geometric_mean(ratios):.2f} ({max(ratios):.2f})")
        print(f"| {title} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
