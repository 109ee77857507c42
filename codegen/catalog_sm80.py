"""The instances that ship for Ampere, Ada and Blackwell. catalog.py explains how to read a line."""

from collections.abc import Iterable, Iterator
from functools import partial

from .catalog_portable import FIRST_GEMM, HALVES, TYPES, experts, inherited, quantized_products
from .families import Direct, Tiled
from .spec import PACKED_BITS, Instance, each, packed_with

tiled = partial(each, Tiled, platform="sm80")
direct = partial(each, Direct, platform="sm80", unroll=2)

# Small tiles wait for memory, so they keep many bytes in flight. Large ones leave room for a second block.
t16x64 = partial(tiled, tile=(16, 64), warps=(1, 2), warps_k=2, row_bytes=256, stages=3)
t16x32 = partial(tiled, tile=(16, 32), warps=(1, 1), warps_k=4, row_bytes=256, stages=6)
t32x32 = partial(tiled, tile=(32, 32), warps=(1, 1), warps_k=4, row_bytes=256, stages=6)
t32x64 = partial(tiled, tile=(32, 64), warps=(1, 2), warps_k=4, row_bytes=256, stages=4)
t32x128 = partial(tiled, tile=(32, 128), warps=(1, 4), stages=3)
t64x64 = partial(tiled, tile=(64, 64), stages=4)
t64x128 = partial(tiled, tile=(64, 128), stages=4)
t128x128 = partial(tiled, tile=(128, 128), row_bytes=64, stages=4)
t128x256 = partial(tiled, tile=(128, 256), warps=(2, 4), row_bytes=64, stages=4)


def dense() -> Iterator[Instance]:
    yield from direct(tile=[(8, 16), (16, 16)], dtype=TYPES)
    yield from direct(tile=[(8, 16), (16, 16)], unroll=1)
    yield from direct(tile=(16, 16), dtype="e5m2")
    yield from direct(tile=(8, 16), dtype=HALVES, fp8_weights=True)
    yield from direct(tile=[(16, 16), (32, 32)], dtype=HALVES, fp8_weights=True, unroll=1)
    for tile in (t16x32, t32x32, t32x64, t64x64, t64x128, t128x128, t128x256):
        yield from tile(dtype=TYPES)
    yield from t128x256(dtype=HALVES, row_bytes=128, stages=3)  # too large for all but the A100 and the B200
    yield from t64x128(dtype="e5m2")
    yield from t64x64(dtype=HALVES, layout=["nn", "tn", "tt"])
    yield from t128x128(dtype=HALVES, layout=["nn", "tn", "tt"])


def grouped() -> Iterator[Instance]:
    yield from direct(groups="stacked", tile=(8, 16), dtype=TYPES, unroll=4)
    yield from direct(groups="padded", tile=(8, 16), dtype=TYPES)
    for tile in (t16x64, t32x128, t64x128):
        yield from tile(groups="stacked", dtype=TYPES)
    # A warp widens its rows of x for its own rows of w alone, so with few rows of FP8 it takes many of w.
    yield from tiled(groups="stacked", tile=(16, 128), warps=(1, 2), warps_k=2, stages=3)
    yield from t16x64(warps=(1, 1), warps_k=4, gated=True, **FIRST_GEMM)
    yield from t128x128(groups="stacked", dtype=HALVES)  # with widening it would spill on an A100
    for tile in (t32x128, t128x128):
        yield from tile(groups="stacked", dtype=HALVES, layout="nn")
        yield from tile(groups="padded", dtype=HALVES)
    for tile in (t32x128, t64x128):
        yield from tile(groups="padded")
    yield from t64x128(groups=["stacked", "padded"], dtype="e5m2")
    yield from t128x128(groups="padded", dtype=HALVES, layout=["nn", "tn"])
    yield from t128x128(groups="k_grouped", dtype=HALVES, layout="tn")


def int8() -> Iterator[Instance]:
    yield from direct(tile=[(8, 16), (16, 16)], dtype="i8")
    yield from direct(tile=[(8, 16), (16, 16)], dtype=HALVES, weights="i8")
    yield from direct(tile=(8, 16), dtype="i8", groups=["stacked", "padded"])
    yield from quantized_products(
        dense=[t32x32, t64x64, t128x128, t128x256],
        stacked=[t16x64, t64x128, t128x128],
        padded=[t64x128],
        gated=[t32x128, t64x128, t128x128],
        dtype="i8",
    )


def block_scaled() -> Iterator[Instance]:
    """A warp holds two sets of accumulators, so the largest tile needs eight warps."""
    large = partial(tiled, tile=(128, 128), warps=(2, 4), stages=3)
    yield from direct(tile=[(8, 16), (16, 16)], blockwise=True)
    yield from direct(tile=[(8, 16), (16, 16)], dtype=HALVES, fp8_weights=True, blockwise=True)
    yield from direct(tile=(8, 16), groups="stacked", blockwise=True)
    yield from quantized_products(
        dense=[t32x32, t64x64, large],
        stacked=[t16x64, t64x64, large],
        padded=[t64x64],
        gated=[t32x128, partial(t64x128, warps=(2, 4))],  # the largest would spill on an A100
        blockwise=True,
    )


def weight_only() -> Iterator[Instance]:
    """Every warp widens its own weights, so warps lie side by side along w."""
    small = partial(tiled, tile=(16, 64), warps=(1, 2), warps_k=2, row_bytes=256, stages=4)
    middle = partial(t64x128, warps=(1, 4))
    formats = {"dtype": HALVES, "weights": list(PACKED_BITS)}
    yield from direct(tile=(8, 16), groups=["dense", "stacked"], **formats)
    yield from direct(tile=(16, 32), unroll=1, **formats)
    yield from t128x256(dtype=HALVES, weights=packed_with(4), row_bytes=128, stages=3)
    yield from t128x256(dtype=HALVES, weights=packed_with(8))
    yield from quantized_products(
        dense=[partial(t32x64, stages=5), middle],
        stacked=[small, middle],
        padded=[middle],
        gated=[partial(t32x128, row_bytes=256), middle],
        **formats,
    )


def fast_fp8() -> Iterator[Instance]:
    """Only where the tensor cores are the limit."""
    for tile in (t64x64, t64x128, t128x128, t128x256):
        yield from tile(fast=True)
    yield from t128x128(dtype="e5m2", fast=True)
    for tile in (t64x128, t128x128):
        yield from tile(groups=["stacked", "padded"], fast=True)
        yield from tile(gated=True, fast=True, **FIRST_GEMM)


def shipped(hopper: Iterable[Instance]) -> Iterator[Instance]:
    yield from (
        *dense(),
        *grouped(),
        *experts(t32x128, t64x128, t128x128),
        *int8(),
        *block_scaled(),
        *weight_only(),
        *fast_fp8(),
    )
    yield from inherited(hopper, "sm80")
