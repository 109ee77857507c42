"""The quantizers, and the stages of an expert layer. catalog.py explains how to read a line."""

from collections.abc import Iterator
from functools import partial

from .catalog_portable import HALVES
from .families import Codes, Combine, Route, Router, Rows, Sort
from .spec import Instance, each
from .vocabulary import FP8


def quantizers() -> Iterator[Instance]:
    yield from each(Rows, dtype=HALVES, packs=[1, 2, 4])
    yield from each(Rows, dtype="f32", packs=4)
    yield from each(Rows, dtype=[*HALVES, "f32"], out_dtype="e5m2", packs=4)
    yield from each(Rows, dtype=[*HALVES, "f32"], out_dtype=list(FP8), packs=2, aligned=False)


def moe_stages() -> Iterator[Instance]:
    yield from each(Route, experts=[32, 128, 256, 512, 1024])
    yield from each(Router, dtype=HALVES, experts=[32, 128, 256, 512])
    yield Codes()
    yield from each(Sort, step=["count", "place"])
    yield from (Combine(slots=slots, packs=packs) for slots, packs in ((1, 4), (2, 2), (4, 1), (8, 1)))
    yield from (Combine(scatter=True, slots=slots, packs=packs) for slots, packs in ((2, 2), (8, 1)))
    yield from each(Combine, scatter=[False, True], slots=1, packs=1, aligned=False)
    computed = partial(each, Rows, dtype="any", out_dtype=["e4m3", "any"])
    yield from computed(source="gather", packs=[1, 4])
    yield from computed(source="activate", packs=[1, 2])
    yield from computed(source=["gather", "activate"], packs=1, aligned=False)


def lean_stages() -> Iterator[Instance]:
    """Only Hopper has these. The instances above serve every call that they do not."""
    lean = partial(each, Rows, dtype=HALVES, lean=True)
    yield from lean(source="gather", packs=[2, 4])
    yield from lean(source="gather", out_dtype="any", packs=[1, 2])
    yield from lean(source="activate", out_dtype=["e4m3", "any"], packs=[1, 2])
    yield from lean(source="scatter", out_dtype="any", packs=[1, 2])
