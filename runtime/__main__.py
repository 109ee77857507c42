"""The command line."""

import argparse
import signal
import sys

from . import __version__, configure, explain
from ._core.profiles import PROFILES, profile_key
from ._tools import demo, info
from ._tools.check import command as check
from ._tools.names import DTYPES, WEIGHTS, WEIGHTS_METAVAR, sizes_in
from ._tools.tune import command


def _run_demo(_: argparse.Namespace) -> None:
    if not demo.run():
        raise RuntimeError(f"a result is further than {demo.TOLERANCE} from float64")


def _run_explain(a: argparse.Namespace) -> None:
    words = [word for word in (a.m, a.n, a.k) if word is not None]
    sizes = sizes_in("x".join(words))
    if not sizes or len(sizes) != 3:
        raise ValueError(f"the sizes must be M N K or MxNxK, such as 16x4096x4096, not {' '.join(words)}")
    m, n, k = sizes
    given = {name: value for name in ("table", "batch_invariant") if (value := getattr(a, name))}
    keywords = {name: getattr(a, name) for name in ("groups", "weights", "device", "fast_accum")}
    with configure(**given):
        print(explain(m, n, k, dtype=DTYPES.get(a.dtype), **keywords))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m gemmsmith")
    parser.add_argument("--version", action="version", version=f"gemmsmith {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    tour = commands.add_parser("demo", help="choose, check and time kernels for Llama 70B's layers")
    tour.set_defaults(run=_run_demo)
    about = commands.add_parser("info", help="show what is built, with which compiler, and what each GPU runs")
    about.set_defaults(run=lambda _: print("\n".join(info.lines())))
    trial = commands.add_parser("check", help="test every kernel on this GPU against float64, and print a report")
    check.add_arguments(trial)
    trial.set_defaults(run=lambda arguments: check.run(arguments, __version__))

    choice = commands.add_parser("explain", help="show the instance that a GEMM would run, and its rivals")
    choice.add_argument("m", help="rows of x, or all three sizes as MxNxK")
    for name, meaning in (("n", "rows of w"), ("k", "the length of both")):
        choice.add_argument(name, help=meaning).required = False  # with nargs="?" no flag could stand before it
    choice.add_argument("--groups", type=int, help="stacked groups that share the rows of x")
    choice.add_argument("--dtype", type=str.lower, choices=DTYPES, help="of x; default: e4m3, or what the weights need")
    choice.add_argument(
        "--weights",
        type=str.lower,
        choices=WEIGHTS,
        metavar=WEIGHTS_METAVAR,
        help="quantized ones beside a 16-bit --dtype mean `linear`",
    )
    choice.add_argument(
        "--device", type=profile_key, choices=PROFILES, help="default: the current card, or an H100 if there is none"
    )
    choice.add_argument("--no-fast-accum", dest="fast_accum", action="store_false", help="sum in float32")
    choice.add_argument("--table", help="a tuned table to follow; default: GEMMSMITH_TABLE")
    choice.add_argument("--batch-invariant", action="store_true", help="choose as that mode does")
    choice.set_defaults(run=_run_explain)

    tune = commands.add_parser("tune", help="time the instances on your shapes, and write the fastest to a table")
    command.add_arguments(tune)
    tune.set_defaults(run=command.run)
    return parser


def main(argv: list[str] | None = None) -> None:
    arguments = _parser().parse_args(argv)
    try:
        arguments.run(arguments)
    except (OSError, RuntimeError, TypeError, ValueError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # so that `| head` ends it quietly
    main()
