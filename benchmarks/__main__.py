"""Time gemmsmith beside its peers."""

import argparse
from pathlib import Path

import torch

from . import report
from .cases import Cases, read_tables
from .run import run_suite, warm_suites
from .suites import SUITES
from .timing import ROUNDS


def row_counts(text: str) -> tuple[int, ...]:
    counts = tuple(int(count) for count in text.split(","))
    if min(counts) < 1:
        raise argparse.ArgumentTypeError(f"row counts must be at least 1, not {text}")
    return counts


def make_parser() -> argparse.ArgumentParser:
    shapes = argparse.ArgumentParser(add_help=False)
    shapes.add_argument("suites", nargs="+", choices=list(SUITES), metavar="SUITE", help=", ".join(SUITES))
    shapes.add_argument("--only", default="", metavar="SUBSTRING", help="only the layers with this in their name")
    shapes.add_argument("--rows", type=row_counts, default=(), metavar="1,16", help="these row or token counts instead")
    shapes.add_argument("--cases", type=Path, help="a file like cases.toml, whose entries replace the shipped ones")

    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    run = commands.add_parser("run", parents=[shapes], help="check and time every contender")
    run.add_argument("--output", type=Path, required=True, help="a JSON line for each shape is appended to this file")
    run.add_argument("--chained", action="store_true", help="no plain kernel between calls, so that they may overlap")
    run.add_argument(
        "--rounds", type=int, default=ROUNDS, help="turns of each contender; fewer are quicker and noisier"
    )
    warm = commands.add_parser(
        "warm", parents=[shapes], help="call each peer on each shape, to fill its compiler cache"
    )
    warm.add_argument("--processes", type=int, default=1, help="that compile at once; each holds a layer on the GPU")
    tables = commands.add_parser("report", help="print results as Markdown")
    tables.add_argument("files", nargs="+", type=Path)
    tables.add_argument("--summary", action="store_true", help="one line for each suite")
    return parser


def main(argv: list[str] | None = None) -> None:
    parser = make_parser()
    arguments = parser.parse_args(argv)
    if arguments.command == "report":
        print(report.markdown(report.read(arguments.files), arguments.summary))
        return
    if arguments.command == "warm" and arguments.processes < 1:
        parser.error(f"--processes must be at least 1, not {arguments.processes}")
    if arguments.command == "run" and arguments.rounds < 1:
        parser.error(f"--rounds must be at least 1, not {arguments.rounds}")
    if not torch.cuda.is_available():
        parser.error(f"{arguments.command} needs a GPU")
    cases = Cases(read_tables(arguments.cases), arguments.only, arguments.rows)
    if arguments.command == "warm":
        warm_suites(arguments.suites, cases, arguments.processes)
        return
    arguments.output.parent.mkdir(parents=True, exist_ok=True)
    with torch.no_grad():
        for suite in arguments.suites:
            run_suite(suite, cases, arguments.output, arguments.chained, arguments.rounds)


if __name__ == "__main__":
    main()
