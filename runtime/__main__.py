"""The command line."""

import argparse
import sys

import torch

from . import _demo, _info, explain
from ._core.profiles import PROFILES

DTYPES = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2, "bf16": torch.bfloat16, "f16": torch.float16}


def _run_demo(_: argparse.Namespace) -> None:
    if not _demo.run():
        raise RuntimeError(f"a result is further than {_demo.TOLERANCE} from float64")


def _run_explain(a: argparse.Namespace) -> None:
    print(explain(a.m, a.n, a.k, groups=a.groups, dtype=DTYPES[a.dtype], device=a.device, fast_accum=a.fast_accum))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m gemmsmith")
    commands = parser.add_subparsers(dest="command", required=True)
    demo = commands.add_parser("demo", help="choose, check and time kernels for Llama 70B's layers")
    demo.set_defaults(run=_run_demo)
    info = commands.add_parser("info", help="show what is built, with which compiler, and what each GPU runs")
    info.set_defaults(run=lambda _: print("\n".join(_info.lines())))

    choice = commands.add_parser("explain", help="show the instance that a GEMM would run, and its rivals")
    for name, meaning in (("m", "rows of x"), ("n", "rows of w"), ("k", "the length of both")):
        choice.add_argument(name, type=int, help=meaning)
    choice.add_argument("--groups", type=int, help="stacked groups that share the rows of x")
    choice.add_argument("--dtype", choices=DTYPES, default="e4m3", help="of x")
    choice.add_argument("--device", choices=PROFILES, help="default: the current card, or an H100 if there is none")
    choice.add_argument("--no-fast-accum", dest="fast_accum", action="store_false", help="sum in float32")
    choice.set_defaults(run=_run_explain)
    return parser


def main(argv: list[str] | None = None) -> None:
    arguments = _parser().parse_args(argv)
    try:
        arguments.run(arguments)
    except (RuntimeError, ValueError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
