"""Hopper's products with weight-only formats. catalog.py explains how to read a line."""

from collections.abc import Iterator
from functools import partial

from .catalog_hopper import FIRST_GEMM, SHARE_X, direct, tiles
from .catalog_portable import HALVES
from .families import Decode, Wgmma
from .spec import ACTIVATIONS, MICROSCALED, PACKED_BITS, Instance, each, packed_with


def weight_only() -> Iterator[Instance]:
    formats = {"dtype": HALVES, "weights": list(PACKED_BITS)}
    yield from direct(tile=(8, 16), groups=["dense", "stacked"], unroll=1, **formats)
    yield from direct(tile=(16, 32), unroll=1, **formats)
    yield from direct(tile=(1, 16), unroll=1, dtype=HALVES, weights=packed_with(4))
    yield from each(Decode, stage=["up", "down"], unroll=1, **formats)
    wide = partial(each, Wgmma, swap=True, **formats)
    yield from wide(tile=[(32, 128), (128, 128)], schedule="split_k")
    yield from wide(tile=(32, 128), groups="stacked")
    yield from wide(tile=(128, 128), groups=["dense", "stacked", "padded"])
    yield from wide(tile=(96, 256), groups="stacked", **FIRST_GEMM)
    narrow = partial(wide, weights=packed_with(4))
    yield from narrow(tile=[(16, 64), (64, 128), (128, 64)], schedule="split_k")
    yield from narrow(tile=[(64, 64), (128, 64), (64, 128)])
    yield from narrow(tile=[(192, 128), (128, 256)], cluster=SHARE_X)
    yield from narrow(tile=tiles(16, 128, 256), groups="stacked")
    yield from narrow(tile=[(64, 256), (128, 256)], groups="stacked")
    yield from narrow(tile=[(32, 128), (16, 256)], schedule="split_k", resident=2)
    yield from narrow(tile=[(32, 128), (16, 256), (32, 256)], groups="stacked", resident=2)
    first = partial(narrow, groups="stacked", **FIRST_GEMM)
    yield from first(tile=[(32, 256), (64, 256), (128, 256)], activation=["silu", "swiglu_clamped"])
    yield from first(tile=[(16, 256), (32, 256)], activation=["silu", "swiglu_clamped"], resident=2)
    fp4 = partial(first, weights=list(MICROSCALED))
    yield from fp4(tile=(96, 256), activation=[each for each in ACTIVATIONS if each != "silu"])
    yield from fp4(tile=(32, 256), activation="silu_clamped")
