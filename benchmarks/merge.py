"""Adds new races to the stored sweeps of their cards. Of several races of one shape, the medians count."""

import argparse
from pathlib import Path

from .selector import records


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.merge", description=__doc__)
    parser.add_argument("sweeps", type=Path, nargs="*")
    parser.add_argument("--into", type=Path, help="one file for all, in place of each card's own")
    parser.add_argument("--stale", help="a regular expression for changed instances, whose stored times go")
    arguments = parser.parse_args()
    new = list(records.rows(arguments.sweeps))
    if arguments.into:
        return records.merge(arguments.into, new, arguments.stale)
    if others := {row.profile for row in new} - set(records.SWEEPS):
        parser.error(f"no sweep is stored for {', '.join(sorted(others))}; name a file with --into")
    for card, stored in records.SWEEPS.items():
        if (own := [row for row in new if row.profile == card]) or stored.exists():
            records.merge(stored, own, arguments.stale)
    return None


if __name__ == "__main__":
    main()
