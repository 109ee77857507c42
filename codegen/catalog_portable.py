"""What the catalogs of the platforms beside Hopper have in common. Each gives its own tiles."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

from . import vocabulary
from .spec import Instance

TileLine = Callable[..., Iterator[Instance]]  # a catalog line with its tile filled in, which takes the remaining axes

HALVES = list(vocabulary.HALVES)
TYPES = ["e4m3", *HALVES]
FIRST_GEMM = {"groups": "stacked", "gather": True, "activation": "any"}  # of an expert


def inherited(hopper: Iterable[Instance], platform: str) -> Iterator[Instance]:
    """Those of Hopper's instances that `platform` ships with the same axes."""
    for instance in hopper:
        if platform in instance.inherited_by:
            yield replace(instance, platform=platform)


def each_tile(tiles: Iterable[TileLine], **axes: Any) -> Iterator[Instance]:
    for tile in tiles:
        yield from tile(**axes)


def experts(small: TileLine, middle: TileLine, large: TileLine) -> Iterator[Instance]:
    yield from each_tile((small, middle, large), dtype=TYPES, gated=True, **FIRST_GEMM)
    yield from middle(dtype=HALVES, layout="nn", gated=True, **FIRST_GEMM)
    yield from middle(dtype=TYPES, **FIRST_GEMM)


def quantized_products(
    dense: list[TileLine], stacked: list[TileLine], padded: list[TileLine], gated: list[TileLine], **axes: Any
) -> Iterator[Instance]:
    """The products that a quantized format needs. An activation without a gate runs apart from its GEMM."""
    yield from each_tile(dense, **axes)
    yield from each_tile(stacked, groups="stacked", **axes)
    yield from each_tile(padded, groups="padded", **axes)
    yield from each_tile(gated, gated=True, **FIRST_GEMM, **axes)
