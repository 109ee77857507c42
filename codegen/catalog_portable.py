"""What the catalogs of the tiled family have in common. Each gives its own tiles."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

from . import vocabulary
from .platforms import PLATFORMS
from .spec import Instance

Tile = Callable[..., Iterator[Instance]]  # takes the remaining axes

HALVES = list(vocabulary.HALVES)
TYPES = ["e4m3", *HALVES]
FIRST_GEMM = {"groups": "stacked", "gather": True, "activation": "any"}  # of an expert


def inherited(hopper: Iterable[Instance], platform: str) -> Iterator[Instance]:
    """Those of Hopper's instances that `platform` ships with the same axes."""
    for instance in hopper:
        if platform in instance.inherited_by and (PLATFORMS[platform].packed_weights or not instance.packed):
            yield replace(instance, platform=platform)


def each_of(tiles: Iterable[Tile], **axes: Any) -> Iterator[Instance]:
    for tile in tiles:
        yield from tile(**axes)


def experts(small: Tile, middle: Tile, large: Tile) -> Iterator[Instance]:
    yield from each_of((small, middle, large), dtype=TYPES, gated=True, **FIRST_GEMM)
    yield from middle(dtype=HALVES, layout="nn", gated=True, **FIRST_GEMM)
    yield from middle(dtype=TYPES, **FIRST_GEMM)


def every_kind(
    dense: list[Tile], stacked: list[Tile], padded: list[Tile], gated: list[Tile], **axes: Any
) -> Iterator[Instance]:
    """The products that a quantized format needs. An activation without a gate runs apart from its GEMM."""
    yield from each_of(dense, **axes)
    yield from each_of(stacked, groups="stacked", **axes)
    yield from each_of(padded, groups="padded", **axes)
    yield from each_of(gated, gated=True, **FIRST_GEMM, **axes)
