"""Measures what one more row costs the chosen instance, beyond what it costs the fastest."""

import argparse
from collections.abc import Iterator
from pathlib import Path

import torch

from gemmsmith._core.device import Device, card
from gemmsmith._core.query import Query
from gemmsmith._select.rank import fastest

from .selector import records, regret
from .selector.race import measure, plausible

# Layers of Qwen2.5 7B and 1.5B and of Gemma 2 2B, which are neither in the sweep nor in cases.toml.
LAYERS = [
    Query("dense", 1, 0, 4608, 3584, "e4m3", "e4m3"),
    Query("dense", 1, 0, 3584, 18944, "e4m3", "e4m3"),
    Query("dense", 1, 0, 18432, 2304, "e4m3", "e4m3"),
    Query("dense", 1, 0, 1536, 8960, "e4m3", "e4m3"),
    Query("dense", 1, 0, 2304, 9216, "bf16", "bf16"),
]
STEPS = [*range(1, 600), *(2**power - before for power in range(10, 15) for before in (1, 0))]  # to one row more
EDGE = 64  # rows, after which most tiles need another strip
MARGIN, RIVALS = 1.3, 7


def risky(layer: Query, device: Device) -> Iterator[Query]:
    """Both ends of each step at which the choice changes, or the work may."""
    for m in STEPS:
        ends = [layer._replace(m=rows) for rows in (m, m + 1)]
        before, after = (choice and choice[:2] for choice in (fastest(each, device) for each in ends))
        if before != after or m > 600 or m % EDGE == 0 or m.bit_count() == 1:
            yield from ends


def excesses(profile: str, sweep: records.Sweep) -> dict[Query, float]:
    """By the first query of each step whose ends were both timed."""
    chosen = {each.query: each for each in regret.regrets({profile: sweep}) if each.query in sweep}
    found = {}
    for query, times in sweep.items():
        if later := sweep.get(after := query._replace(m=query.m + 1)):
            paid = later[chosen[after].chosen] / times[chosen[query].chosen]
            found[query] = paid / max(min(later.values()) / min(times.values()), 1) - 1
    return found


def _sum_up(profile: str, sweep: records.Sweep) -> None:
    found = excesses(profile, sweep)
    for layer in dict.fromkeys(query._replace(m=0) for query in found):
        own = [query for query in found if query._replace(m=0) == layer]
        worst = max(own, key=found.__getitem__)
        print(f"{len(own):3} steps, at worst {found[worst]:5.1%} for one row more than {regret.spell(worst)}")
    print(regret.summary(each for each in regret.regrets({profile: sweep}) if each.query in sweep))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.steps", description=__doc__)
    parser.add_argument("results", type=Path, nargs="?", default=records.STEPS, help="to sum up")
    parser.add_argument("--measure", action="store_true", help="first append new measurements to it")
    arguments = parser.parse_args()
    if arguments.measure:
        if not torch.cuda.is_available() or arguments.results.suffix == ".gz":
            parser.error("measuring needs an H100, and a file of plain JSON lines")
        queries = dict.fromkeys(query for layer in LAYERS for query in risky(layer, card(0)))
        with arguments.results.open("a") as output:
            races = measure((query, dict(list(plausible(query, MARGIN, RIVALS).items())[:RIVALS])) for query in queries)
            output.writelines(records.measured(*race, card(0).name).line() for race in races)
    for profile, sweep in records.read([arguments.results]).items():
        _sum_up(profile, sweep)


if __name__ == "__main__":
    main()
