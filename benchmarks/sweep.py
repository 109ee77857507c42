"""Times every plausible instance on varied shapes, as data for `python -m benchmarks.fit`."""

import argparse
import itertools
import random
import re
import time
from collections.abc import Iterator
from pathlib import Path

import torch

from gemmsmith._core.device import card
from gemmsmith._core.query import Query

from .selector import records
from .selector.race import measure, plausible
from .selector.records import Times
from .selector.shapes import KINDS, queries

ANCHORS = 3  # instances that run beside the matching ones, to tie their times to the stored ones


def _again(arguments: argparse.Namespace) -> Iterator[tuple[Query, Times]]:
    stored = [race for sweep in records.read([arguments.again]).values() for race in sweep.items()]
    for query, times in random.sample(stored, len(stored)):
        entrants = plausible(query, arguments.margin, arguments.rivals)
        leaders = sorted(times, key=times.__getitem__)
        if arguments.match:
            entrants = {
                candidate: micros for candidate, micros in entrants.items() if re.search(arguments.match, candidate)
            }
            leaders = [candidate for candidate in leaders if not re.search(arguments.match, candidate)]
        if entrants:
            yield from [
                (query, entrants | {candidate: times[candidate] for candidate in leaders[:ANCHORS]})
            ] * arguments.repeat


def _record(work: Iterator[tuple[Query, Times]], title: str, arguments: argparse.Namespace) -> None:
    start, count = time.monotonic(), 0
    with arguments.output.open("a") as output:
        for race in measure(itertools.takewhile(lambda _: time.monotonic() < start + arguments.seconds, work)):
            print(records.measured(*race, card(0).name).line(), end="", file=output, flush=True)
            count += 1
    print(f"{title}: {count} races in {time.monotonic() - start:.1f} s")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sweep", description=__doc__)
    parser.add_argument("kinds", nargs="*", help=f"of new shapes: {', '.join(KINDS)}")
    parser.add_argument("--output", type=Path, required=True, help="JSON lines, appended")
    parser.add_argument("--seconds", type=float, default=30, help="for each kind, and for --again")
    parser.add_argument("--margin", type=float, default=1.4, help="skip instances predicted this many times slower")
    parser.add_argument("--rivals", type=int, default=12, help="and all but so many, for either accumulation")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--again", type=Path, help="also time the shapes of this sweep, in random order")
    parser.add_argument("--match", help="with --again: only the instances that this regular expression finds")
    parser.add_argument("--repeat", type=int, default=1, help="with --again: so often, each time with new counts")
    arguments = parser.parse_args(argv)
    if unknown := set(arguments.kinds) - set(KINDS):
        parser.error(f"kinds must be among {', '.join(KINDS)}, not {', '.join(unknown)}")
    if not arguments.again and (arguments.match or arguments.repeat != 1 or not arguments.kinds):
        parser.error("name some kinds or give --again, which --match and --repeat need")
    if not torch.cuda.is_available():
        parser.error("sweeping needs an H100 or an H200")
    if arguments.again:
        _record(_again(arguments), str(arguments.again), arguments)
    for kind in arguments.kinds:
        random.seed(f"{kind} {arguments.seed}")
        _record(
            ((each, plausible(each, arguments.margin, arguments.rivals)) for each in queries(kind)), kind, arguments
        )


if __name__ == "__main__":
    main()
