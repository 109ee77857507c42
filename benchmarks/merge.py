"""Adds new races to the stored sweep. Of several races of one shape, the medians count."""

import argparse
from pathlib import Path

from .selector import records


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.merge", description=__doc__)
    parser.add_argument("sweeps", type=Path, nargs="*")
    parser.add_argument("--into", type=Path, default=records.SWEEP)
    parser.add_argument("--stale", help="a regular expression for changed instances, whose stored times go")
    arguments = parser.parse_args()
    records.merge(arguments.into, arguments.sweeps, arguments.stale)


if __name__ == "__main__":
    main()
