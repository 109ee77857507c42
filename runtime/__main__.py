"""The command line."""

import argparse
import sys

from . import _demo


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m gemmsmith")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("demo", help="choose, check and time kernels for Llama 70B's layers")
    parser.parse_args()
    try:
        passed = _demo.run()
    except RuntimeError as error:
        sys.exit(f"error: {error}")
    if not passed:
        sys.exit(f"error: a result is further than {_demo.TOLERANCE} from float64")


if __name__ == "__main__":
    main()
