"""The arguments of `python -m gemmsmith tune`, and its loop over the shapes."""

import argparse
import os
import shlex
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from ..._core import settings
from ..._select import tuned_libraries
from ..._select.table import Gpu
from ..arguments import count
from ..configure import invariant_by_environment
from ..names import WEIGHTS_METAVAR, sizes_in
from . import csv_file, model
from .bench import Bench
from .search import Search
from .shape import HEADER, WORDS, Shape, shapes
from .store import Store
from .tiles import Tiles, sizes_of

ROWS = [2**power for power in range(14)]
DEFAULTS = {  # the columns that have a flag
    **{name: f"--{name.replace('_', '-')}" for name in ("operator", "weights", "dtype", "groups", "top_k")},
    "fast_accum": "--no-fast-accum",
}


def _counts(text: str) -> list[int]:
    return list(map(count, text.split(",")))


def _tile(text: str) -> str:
    try:
        sizes_of(name := text.lower())
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return name


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("sources", nargs="+", metavar="SHAPES", help="MxNxK, NxK, a CSV file, a recording, or a model's config.json")
    add("--table", type=Path, help="the file to add to; default: GEMMSMITH_TABLE, else gemmsmith-table.json")
    add("--m", type=_counts, metavar="1,16", help="for shapes without an M; default: the powers of two up to 8192")
    add("--tp", type=count, help="the tensor-parallel degree of a model")
    add("--tile", type=_tile, action="append", default=[], metavar="128x120", help="also build and try this tile")
    add("--batch-invariant", action="store_true", help="tune for that mode; default: as GEMMSMITH_BATCH_INVARIANT says")
    add("--again", action="store_true", help="also measure what the table has already")
    add("--list", action="store_true", help="print the shapes as CSV and stop; needs no GPU")
    add = parser.add_argument_group("for shapes that do not say").add_argument
    add(
        "--operator",
        type=str.lower,
        choices=WORDS["operator"],
        help="default: experts with --top-k, grouped with --groups, else gemm",
    )
    add(
        "--weights",
        type=str.lower,
        choices=WORDS["weights"],
        metavar=WEIGHTS_METAVAR,
        help="default: fp8_rowwise, or as the model is quantized",
    )
    add("--dtype", type=str.lower, choices=WORDS["dtype"], help="of x")
    add("--groups", type=count, help="or experts")
    add("--top-k", type=count)
    add("--no-fast-accum", dest="fast_accum", action="store_false", default=None, help="sum in float32")


def _is_model(source: str) -> bool:
    return source.lower().endswith(".json") or os.path.isdir(source)


def _given(source: str, a: argparse.Namespace) -> Iterator[tuple[dict[str, Any], str]]:
    path = Path(source)
    if (sizes := sizes_in(source)) and len(sizes) in (2, 3):
        yield dict(zip("mnk"[-len(sizes) :], sizes, strict=True)), source
    elif not path.exists():
        raise ValueError(f"{source} is neither a file nor a shape such as 16x4096x4096")
    elif _is_model(source):
        if a.operator or a.groups or a.top_k:
            raise ValueError(f"--operator, --groups and --top-k do not apply to a model, as {source} is")
        config = path / "config.json" if path.is_dir() else path
        yield from ((layer, str(config)) for layer in model.read(config, a.tp or 1, a.weights, a.dtype))
    else:
        yield from csv_file.read(path)


def read_shapes(a: argparse.Namespace) -> list[Shape]:
    """All are checked before any is tuned."""
    if a.tp and not any(map(_is_model, a.sources)):
        raise ValueError("--tp applies to a model's config.json, and none is given")
    given = [each for source in a.sources for each in _given(source, a)]
    if not given:
        raise ValueError(f"there are no shapes in {', '.join(a.sources)}")
    if a.m and all("m" in values for values, _ in given):
        raise ValueError("--m applies to shapes without an M, such as 4096x4096, and none is given")
    defaults = {name: value for name in DEFAULTS if (value := getattr(a, name)) is not None}
    for name in defaults:
        if all(name in values for values, _ in given) and not any(map(_is_model, a.sources)):
            raise ValueError(f"{DEFAULTS[name]} applies to shapes that do not say, and every one has its own {name}")
    return list(dict.fromkeys(s for values, origin in given for s in shapes(defaults | values, a.m or ROWS, origin)))


def _tune(shape: Shape, search: Search, again: bool) -> str:
    workload = search.bench.prepare(shape)
    if not again and search.is_done(workload):
        return "in the table already"
    outcome = search.tune(workload)
    search.store.add(Gpu.of(search.bench.device), outcome.entries, tuned_libraries.folder_of(search.tiles.trial_table))
    return f"{outcome.untuned:.1f} -> {outcome.tuned:.1f} us, {' + '.join(outcome.choices)}"


def run(a: argparse.Namespace, make_bench: Callable[[], Bench] = Bench) -> None:
    wanted = read_shapes(a)
    if a.list:
        print(HEADER, *(shape.line() for shape in wanted), sep="\n")
        return
    bench, failures = make_bench(), []
    store = Store(a.table or Path(os.environ.get("GEMMSMITH_TABLE") or "gemmsmith-table.json"))
    invariant = a.batch_invariant or invariant_by_environment()
    print(f"Tuning for {Gpu.of(bench.device)}{', batch-invariant' * invariant}", flush=True)
    with tempfile.TemporaryDirectory() as scratch, settings.use(settings.Settings()), torch.no_grad():
        search = Search(bench, Tiles(a.tile, bench.device, Path(scratch)), store, invariant)
        for number, shape in enumerate(wanted, 1):
            try:
                result = _tune(shape, search, a.again)
            except KeyboardInterrupt:
                print(f"\nInterrupted. What is done is in {store.path}; the same command resumes.", file=sys.stderr)
                raise SystemExit(130) from None
            except (ArithmeticError, TypeError, ValueError, torch.OutOfMemoryError) as error:
                failures.append(f"{shape.origin} ({shape}): {error}")
                result = f"failed: {error}"
            except RuntimeError as error:  # of the GPU or the compiler, so later shapes would fare no better
                raise RuntimeError(f"{shape.origin} ({shape}): {error}") from error
            print(f"[{number}/{len(wanted)}] {shape}: {result}", flush=True)
    if len(failures) < len(wanted):
        print(f"Use it with {'GEMMSMITH_BATCH_INVARIANT=1 ' * invariant}GEMMSMITH_TABLE={shlex.quote(str(store.path))}")
    if failures:
        raise RuntimeError("\n  ".join([f"{len(failures)} of {len(wanted)} shapes were not tuned:", *failures]))
