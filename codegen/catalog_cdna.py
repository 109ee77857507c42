"""The instances that ship for AMD's MI200, MI300 and MI350. catalog.py explains how to read a line."""

from collections.abc import Iterable, Iterator
from functools import partial

from .catalog_portable import HALVES, TYPES, experts, inherited, quantized_products
from .families import Direct, Route, Tiled
from .spec import PACKED_BITS, Instance, each

tiled = partial(each, Tiled, platform="cdna")
direct = partial(each, Direct, platform="cdna", tile=(16, 16), unroll=2)

t16x64 = partial(tiled, tile=(16, 64), warps=(1, 2), warps_k=2, row_bytes=256, stages=1)
t32x32 = partial(tiled, tile=(32, 32), warps=(1, 1), warps_k=4, row_bytes=512)
t32x128 = partial(tiled, tile=(32, 128), warps=(1, 4), stages=1)
t64x64 = partial(tiled, tile=(64, 64), row_bytes=256)
t64x128 = partial(tiled, tile=(64, 128), stages=1)
t128x128 = partial(tiled, tile=(128, 128))
large = partial(tiled, stages=1)


def dense() -> Iterator[Instance]:
    yield from direct(dtype=[*TYPES, "e5m2"])
    yield from direct(tile=(16, 32), dtype=TYPES)
    yield from direct(tile=[(16, 16), (16, 32)], dtype=HALVES, fp8_weights=True)
    for tile in (t32x32, t64x64, t64x128, t128x128):
        yield from tile(dtype=TYPES)
    yield from large(tile=[(256, 96), (256, 128), (256, 192)], dtype=TYPES)
    yield from t128x128(dtype="e5m2")
    yield from t64x64(dtype=HALVES, layout=["nn", "tn"])
    yield from t128x128(dtype=HALVES, layout=["nn", "tn", "tt"])


def grouped() -> Iterator[Instance]:
    yield from direct(groups=["stacked", "padded"], dtype=TYPES)
    for tile in (t16x64, t64x128, t128x128, partial(large, tile=(256, 128))):
        yield from tile(groups="stacked", dtype=TYPES)
    for tile in (t32x128, t128x128):
        yield from tile(groups="stacked", dtype=HALVES, layout="nn")
        yield from tile(groups="padded", dtype=TYPES)
    yield from t64x128(groups=["stacked", "padded"], dtype="e5m2")
    yield from t128x128(groups="padded", dtype=HALVES, layout=["nn", "tn"])
    yield from t128x128(groups="k_grouped", dtype=HALVES, layout="tn")


def int8() -> Iterator[Instance]:
    yield from direct(dtype="i8", groups=["dense", "stacked", "padded"])
    yield from direct(dtype=HALVES, weights="i8")
    yield from quantized_products(
        dense=[t32x32, t64x128, t128x128, partial(large, tile=(256, 128))],
        stacked=[t16x64, t64x128, t128x128],
        padded=[t64x128],
        gated=[t32x128, t64x128, t128x128],
        dtype="i8",
    )


def block_scaled() -> Iterator[Instance]:
    """Two stages of the larger tiles would fill LDS and leave no room for the scales."""
    small, wide = partial(t32x32, stages=1), partial(large, tile=(128, 128))
    yield from direct(groups=["dense", "stacked"], blockwise=True)
    yield from direct(dtype=HALVES, fp8_weights=True, blockwise=True)
    yield from quantized_products(
        dense=[small, t64x128, wide],
        stacked=[t16x64, t64x128, wide],
        padded=[t64x128],
        gated=[t32x128, t64x128, wide],
        blockwise=True,
    )


def weight_only() -> Iterator[Instance]:
    """Every wave widens its own weights, so waves lie side by side along w."""
    middle, formats = partial(t64x128, warps=(1, 4)), {"dtype": HALVES, "weights": list(PACKED_BITS)}
    yield from direct(groups=["dense", "stacked"], unroll=1, **formats)
    yield from quantized_products(
        dense=[middle, partial(large, tile=(128, 128), warps=(1, 4))],
        stacked=[t16x64, middle],
        padded=[middle],
        gated=[t32x128, middle],
        **formats,
    )


def shipped(hopper: Iterable[Instance]) -> Iterator[Instance]:
    yield from (*dense(), *grouped(), *experts(t32x128, t64x128, t128x128), *int8(), *block_scaled())
    yield from weight_only()
    yield from each(Route, platform="cdna", experts=[64, 128, 256, 512, 1024])
    yield from inherited(hopper, "cdna")
