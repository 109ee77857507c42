"""The command line: generate, list and build."""

import argparse
import sys
from collections.abc import Callable, Sequence
from dataclasses import fields
from fnmatch import fnmatchcase
from itertools import product
from pathlib import Path
from typing import Any

from .build import build
from .catalog import shipped
from .families import FAMILIES
from .generate import TEMPLATES, drift, generate, render
from .platforms import PLATFORMS
from .spec import Instance

GENERATED = TEMPLATES.parent / "generated"
AXES = {field.name: field.default for family in FAMILIES.values() for field in fields(family)}
# Existing command lines have these, but argparse would find them ambiguous beside newer axes.
OLD_ABBREVIATIONS = {"gated": ["--ga", "--gat"], "experts": ["--e"], "layout": ["--l"], "row_bytes": ["--r"]}


def pair(text: str) -> tuple[int, int]:
    rows, cols = text.split("x")
    return int(rows), int(cols)


def yes_or_no(text: str) -> bool:
    return bool(["no", "yes"].index(text))


PARSERS: dict[type, tuple[Callable[[str], Any], str]] = {
    tuple: (pair, "MxN"),
    bool: (yes_or_no, "yes|no"),
    int: (int, "NUMBER"),
    str: (str, "NAME"),
}


def _general_gemm(platform: str) -> type[Instance]:
    for family in FAMILIES.values():
        if platform in family.general_on:
            return family
    raise ValueError(f"platform must be one of {', '.join(PLATFORMS)}, not {platform}")


def _variants(family: str | None, axes: dict[str, Any]) -> list[Instance]:
    """The shipped instances with these axis values or, if there are none, a new one with defaults for the rest."""
    found = [
        instance
        for instance in shipped()
        if family in (None, instance.family)
        and all(getattr(instance, axis, None) == value for axis, value in axes.items())
    ]
    if found:
        return found
    chosen = FAMILIES[family] if family else _general_gemm(axes.get("platform", Instance.platform))
    if unknown := axes.keys() - {field.name for field in fields(chosen)}:
        raise ValueError(f"the {chosen.family} family has no axis {', '.join(sorted(unknown))}")
    return [chosen.from_flags(axes)]


def _chosen(arguments: argparse.Namespace) -> list[Instance]:
    given = {axis: values for axis in AXES if (values := getattr(arguments, axis))}
    instances = {
        instance.name: instance
        for values in product(*given.values())
        for instance in _variants(arguments.family, dict(zip(given, values, strict=True)))
        if fnmatchcase(instance.name, arguments.match)
    }
    if not instances:
        raise ValueError(f"no instance's name matches {arguments.match}")
    return [instances[name] for name in sorted(instances)]


def _list(instances: list[Instance], _: argparse.Namespace) -> None:
    width = max(len(instance.name) for instance in instances)
    print(f"{'instance':{width}}  threads  shared bytes  stages")
    for instance in instances:
        stages = getattr(instance, "stages", "-")
        print(f"{instance.name:{width}}  {instance.threads:7}  {instance.shared_bytes:12}  {stages:>6}")


def _generate(instances: list[Instance], arguments: argparse.Namespace) -> None:
    if arguments.out is None and set(instances) != set(shipped()):
        raise ValueError("filters need --out, because generated/ holds exactly the shipped instances")
    out = arguments.out or GENERATED
    if getattr(arguments, "check", False):
        changed, stale = drift(out, render(instances))
        if lines := [f"  differs: {name}" for name in changed] + [f"  stale: {name}" for name in stale]:
            raise ValueError("\n".join([f"{out} has drifted; run `python -m codegen generate`", *lines]))
        print(f"{out} is up to date")
    else:
        changed, stale = generate(out, instances)
        print(f"{len(instances)} instances in {out}: {len(changed)} files written, {len(stale)} removed")


def _build(instances: list[Instance], arguments: argparse.Namespace) -> None:
    _generate(instances, arguments)
    out = arguments.out
    options = {"archs": arguments.archs, "dest": out, "build_dir": out and out / "build", "jobs": arguments.jobs}
    print(*build(out or GENERATED, **options, strict=not arguments.keep_slow), sep="\n")


def _parser() -> argparse.ArgumentParser:
    common = argparse.ArgumentParser(add_help=False)
    filters = common.add_argument_group(
        "filters", "Each combination of values keeps the shipped instances that have them, or else makes a new one."
    )
    filters.add_argument("--family", choices=FAMILIES)
    filters.add_argument("--match", default="*", metavar="GLOB", help="keep instances by name")
    for axis, default in AXES.items():
        parse, metavar = PARSERS[type(default)]
        filters.add_argument(f"--{axis.replace('_', '-')}", type=parse, nargs="+", metavar=metavar)
        if older := OLD_ABBREVIATIONS.get(axis):
            filters.add_argument(*older, dest=axis, type=parse, nargs="+", help=argparse.SUPPRESS)

    parser = argparse.ArgumentParser(prog="python -m codegen", description="Generate and build kernel instances.")
    commands = parser.add_subparsers(required=True)
    commands.add_parser("list", parents=[common], help="show instances and their resources").set_defaults(run=_list)
    generating = commands.add_parser("generate", parents=[common], help="write instance files and the manifest")
    generating.add_argument("--out", type=Path, help="the folder to write, instead of generated/")
    generating.add_argument("--check", action="store_true", help="write nothing, and fail if anything would change")
    generating.set_defaults(run=_generate)
    building = commands.add_parser("build", parents=[common], help="generate, then compile the kernel library")
    building.add_argument("--out", type=Path, help="the folder for sources and library, instead of the package")
    building.add_argument(
        "--archs", nargs="+", help="names or `all`; default: GEMMSMITH_ARCHS, else the local GPUs, else sm_90a"
    )
    building.add_argument("--jobs", type=int)
    building.add_argument("--keep-slow", action="store_true", help="only warn of a kernel that spills, as pip does")
    building.set_defaults(run=_build)
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    arguments = _parser().parse_args(argv)
    try:
        arguments.run(_chosen(arguments), arguments)
    except (ValueError, RuntimeError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
