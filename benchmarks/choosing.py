"""Measures the CPU time of choosing an instance for a shape that was never seen. Needs no GPU."""

import argparse
import itertools
import random
import time

from gemmsmith._core.device import Device, profile
from gemmsmith._core.profiles import PROFILES
from gemmsmith._core.query import Query
from gemmsmith._select.legal import has_kind
from gemmsmith._select.rank import fastest

from .selector.shapes import KINDS, queries


def _micros(some: list[Query], device: Device) -> float:
    start = time.thread_time()
    for query in some:
        fastest(query, device)
    return (time.thread_time() - start) / len(some) * 1e6


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.choosing", description=__doc__)
    parser.add_argument("--shapes", type=int, default=100, help="of each kind")
    arguments = parser.parse_args()
    random.seed(0)
    print("profile    mean µs  slowest kind        a kind's first choice, µs")
    for name in PROFILES:
        device, later, first = profile(name), {}, 0.0
        for kind in KINDS:
            drawn = (each._replace(fast_accum=random.random() < 0.5) for each in queries(kind))
            if some := [each for each in itertools.islice(drawn, arguments.shapes) if has_kind(each, device)]:
                # The first choice of a kind also lays out its instances. Other shapes pay for that here.
                first = max(first, *(_micros([each._replace(m=each.m + 8)], device) for each in some))
                later[kind] = _micros(some, device)
        slowest = max(later, key=later.__getitem__)
        mean = sum(later.values()) / len(later)
        print(f"{name:10} {mean:7.0f}  {later[slowest]:4.0f} {slowest:14} {first:6.0f}")


if __name__ == "__main__":
    main()
