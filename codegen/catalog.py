"""The instances that ship. Each line is a product of axes: a list gives several values, anything else one.

Tiles are rows of x by rows of w. Every kind of problem needs one persistent instance that has no cluster and sums in
float32, because that is the only sort that accepts every call.
"""

from collections.abc import Iterator
from functools import partial

from . import catalog_cdna, catalog_sm80
from .catalog_16_bit import dense_16_bit
from .catalog_hopper import FIRST_GEMM, SHARE_W, SHARE_X, cooperative, direct, pingpong, split_k, tiles
from .catalog_portable import HALVES
from .catalog_stages import lean_stages, moe_stages, quantizers
from .catalog_training import backward_stages
from .catalog_weight_only import weight_only
from .families import Decode, Rows, Wgmma
from .spec import ACTIVATIONS, Instance, each
from .vocabulary import FP8


def dense_fp8() -> Iterator[Instance]:
    yield from direct(tile=[(8, 16), (16, 16)])
    yield from direct(tile=(8, 16), unroll=4)
    yield from direct(tile=[(8, 16), (16, 16), (16, 32)], dtype=HALVES, fp8_weights=True)
    yield from direct(tile=(16, 16), dtype=HALVES, fp8_weights=True, unroll=1)

    widened = {"dtype": HALVES, "weights": "e4m3", "swap": True}
    yield from split_k(tile=[(16, 64), (64, 64), (64, 128)], max_stages=8, **widened)
    yield from cooperative(tile=(64, 64), **widened)

    # Promotion is free where memory is the limit.
    yield from split_k(tile=(32, 64), swap=True, promote=True, max_stages=8)
    yield from split_k(tile=[(64, 64), *tiles(128, 64, 128)], promote=True)
    yield from cooperative(tile=tiles(64, 64, 128), swap=True, promote=True)
    yield from cooperative(tile=[(64, 32), *tiles(128, 48, 64, 80)], promote=True)
    yield from cooperative(tile=tiles(128, 96, 112, 128, 160, 192), cluster=SHARE_W, promote=True)
    yield from cooperative(tile=tiles(256, 112, 128), cluster=SHARE_X, promote=True)

    yield from split_k(tile=[*tiles(64, 32, 64), (128, 64)])
    yield from split_k(tile=(160, 64), swap=True)
    yield from cooperative(tile=tiles(64, 16, 32, 48, 64, 80, 96, 128))
    yield from cooperative(tile=tiles(128, 48, 64, 80, 96, 144, 160))
    yield from cooperative(tile=[*tiles(64, 80, 128), *tiles(128, 64, 112, 128, 208, 224, 256)], cluster=SHARE_W)
    yield from pingpong(tile=(128, 128))
    yield from pingpong(tile=tiles(128, 128, 144, 160, 176, 192), cluster=SHARE_W)
    yield from pingpong(tile=(128, 128), swap=True)
    yield from pingpong(tile=(192, 128), cluster=SHARE_X, swap=True)

    yield from direct(tile=(16, 16), dtype="e5m2")
    yield from cooperative(tile=tiles(128, 64, 128), dtype="e5m2", promote=True)
    yield from pingpong(tile=(128, 192), cluster=SHARE_W, dtype="e5m2")


def stacked() -> Iterator[Instance]:
    narrowing = partial(each, Wgmma, groups="stacked", swap=True)
    yield from direct(groups="stacked", tile=(8, 16), unroll=4, dtype=["e4m3", *HALVES])
    yield from direct(groups="stacked", tile=(8, 16))
    yield from narrowing(tile=[(32, 64), (32, 128), (128, 128), (128, 256)], promote=True)
    yield from narrowing(tile=[(64, 128), (128, 128)], schedule="pingpong")
    yield from narrowing(tile=(192, 128), cluster=SHARE_X, schedule="pingpong")
    yield from narrowing(tile=(128, 256), cluster=[(1, 1), SHARE_W])
    yield from narrowing(tile=(256, 128))
    yield from narrowing(tile=(128, 128), dtype="e5m2", promote=True)

    halves = partial(narrowing, dtype=HALVES, layout=["nt", "nn"])
    yield from halves(tile=(32, 128))
    yield from halves(tile=(128, 128), schedule="pingpong")
    yield from halves(tile=(192, 128), cluster=SHARE_X, schedule="pingpong")
    yield from halves(tile=(128, 256), cluster=SHARE_X, swap=False)
    yield from halves(tile=(128, 256), cluster=SHARE_W, layout="nt")


def padded() -> Iterator[Instance]:
    yield from direct(groups="padded", tile=(8, 16), dtype=["e4m3", *HALVES])
    yield from cooperative(groups="padded", tile=(128, 128), swap=True, promote=True, dtype=list(FP8))
    yield from pingpong(groups="padded", tile=(128, 128), swap=True, dtype=["e4m3", *HALVES])
    yield from cooperative(groups="padded", tile=(128, 256), cluster=SHARE_X, dtype=["e4m3", *HALVES])
    yield from pingpong(groups="padded", tile=(128, 128), dtype=HALVES, layout=["nn", "tn"])


def weight_gradients() -> Iterator[Instance]:
    axes = {"groups": "k_grouped", "layout": "tn", "dtype": HALVES}
    yield from cooperative(tile=(128, 256), cluster=[(1, 1), SHARE_W], **axes)
    yield from pingpong(tile=tiles(128, 128, 192), cluster=SHARE_W, **axes)
    yield from catalog_sm80.t128x128(platform="sm90", **axes)  # for a driver that refuses clipped tensor maps


def training() -> Iterator[Instance]:
    """The backward products that gather their tokens, and the weight gradient in FP8."""
    along_k = partial(cooperative, groups="k_grouped", layout="tn", dtype=HALVES, gather=True)
    yield from along_k(tile=(128, 256))
    yield from along_k(tile=(256, 128), swap=True)
    hidden = partial(cooperative, groups="stacked", swap=True, gather=True, epilogue="hidden_gradient")
    yield from hidden(tile=(128, 256), layout=["nn", "nt"], dtype=HALVES)
    fp8 = partial(cooperative, groups="k_grouped", promote=True, blockwise=True)
    yield from fp8(tile=(128, 128), cluster=[(1, 1), SHARE_W])
    yield from fp8(tile=(128, 256), cluster=[(1, 1), SHARE_X])  # for shared scales


def experts() -> Iterator[Instance]:
    """An expert's first GEMM. What has no instance here runs as a gather, a grouped GEMM and an activation."""
    first = partial(each, Wgmma, groups="stacked", swap=True, **FIRST_GEMM)
    yield from first(tile=(64, 128), schedule="pingpong", promote=True)
    yield from first(tile=(64, 128), schedule="pingpong", dtype=HALVES)
    yield from first(tile=(128, 128), schedule="pingpong", dtype=["e4m3", *HALVES])
    yield from first(tile=(128, 256))
    yield from first(tile=(128, 256), cluster=SHARE_W, dtype=["e4m3", *HALVES])
    yield from first(tile=(96, 256), activation=list(ACTIVATIONS), promote=True)
    yield from first(tile=(128, 256), activation=list(ACTIVATIONS), dtype=HALVES)
    yield from first(tile=(128, 256), activation=["silu", "swiglu_clamped"], dtype=HALVES, layout="nn")
    plain = partial(first, tile=(128, 128), gated=False, activation=list(ACTIVATIONS))
    yield from plain(promote=True)
    yield from plain(schedule="pingpong", dtype=HALVES)

    yield from each(Decode, stage="up", dtype=HALVES, fp8_weights=[False, True], unroll=2)
    yield from each(Decode, stage="down", fp8_weights=True, unroll=2)
    yield from each(Decode, stage="down", dtype=HALVES, unroll=4)


def block_scaled() -> Iterator[Instance]:
    """Unswapped tiles scale more cheaply, and swapped ones narrow to their rows."""
    narrow = partial(direct, blockwise=True)
    yield from narrow(tile=[(8, 16), (16, 16)])
    yield from narrow(tile=[(8, 16), (16, 16)], dtype=HALVES, fp8_weights=True)
    yield from narrow(tile=(8, 16), groups="stacked")

    wide = partial(each, Wgmma, promote=True, blockwise=True)
    yield from wide(tile=(32, 64), schedule="split_k", swap=True, max_stages=8)
    yield from wide(tile=[(64, 64), (128, 64)], schedule="split_k")
    yield from wide(tile=(64, 64), swap=True)
    yield from wide(tile=tiles(128, 64, 112, 192))
    yield from wide(tile=tiles(128, 96, 128, 192), cluster=SHARE_W)
    yield from wide(tile=(256, 128), cluster=[SHARE_W, SHARE_X])
    yield from wide(tile=[(32, 128), (128, 128)], groups="stacked", swap=True)
    yield from wide(tile=(128, 192), groups="stacked", cluster=SHARE_X)
    yield from wide(tile=(128, 128), groups="padded", swap=True)
    first = partial(wide, groups="stacked", swap=True, **FIRST_GEMM)
    yield from first(tile=(64, 128), schedule="pingpong")
    yield from first(tile=(96, 256))
    yield from first(tile=(128, 256), swap=False, epilogue="quantize")
    yield from wide(tile=(128, 256), groups="stacked", cluster=[(1, 1), SHARE_W])
    yield from wide(tile=(128, 256), cluster=SHARE_W)
    yield from each(Decode, stage="up", dtype=HALVES, fp8_weights=True, unroll=2, blockwise=True)
    yield from each(Decode, stage="down", fp8_weights=True, unroll=2, blockwise=True)

    rows = partial(each, Rows, blockwise=True)
    yield from rows(dtype=HALVES, packs=[2, 4])
    yield from rows(dtype="f32", packs=2)
    yield from rows(dtype=[*HALVES, "f32"], packs=1, aligned=False)
    yield from rows(source=["gather", "activate"], dtype="any", packs=1, aligned=[True, False])
    yield from rows(source="tiles", dtype="any", packs=4, aligned=False)


def int8() -> Iterator[Instance]:
    yield from direct(tile=[(8, 16), (16, 16)], dtype="i8")
    yield from direct(tile=[(8, 16), (16, 16)], dtype=HALVES, weights="i8")
    yield from direct(tile=(8, 16), dtype="i8", groups=["stacked", "padded"])
    wide = partial(each, Wgmma, dtype="i8")
    yield from wide(tile=(32, 64), schedule="split_k", swap=True, max_stages=8)
    yield from wide(tile=[(64, 64), (128, 64)], schedule="split_k")
    yield from wide(tile=[*tiles(64, 32, 64, 128), *tiles(128, 64, 112)])
    yield from wide(tile=tiles(128, 128, 224, 256), cluster=SHARE_W)
    yield from wide(tile=(128, 128), schedule="pingpong", groups=["dense", "stacked", "padded"], swap=True)
    yield from wide(tile=tiles(128, 160, 192), schedule="pingpong", cluster=SHARE_W)
    narrowing = partial(wide, groups="stacked", swap=True)
    yield from narrowing(tile=(32, 128))
    yield from narrowing(tile=(128, 256), cluster=SHARE_W)
    yield from narrowing(tile=(64, 128), schedule="pingpong", **FIRST_GEMM)
    yield from narrowing(tile=(128, 256), **FIRST_GEMM)
    yield from each(Decode, stage="up", dtype=HALVES, weights="i8", unroll=2)
    yield from each(Decode, stage="down", weights="i8", unroll=2)

    rows = partial(each, Rows, out_dtype="i8")
    yield from rows(dtype=HALVES, packs=[2, 4])
    yield from rows(dtype="f32", packs=4)
    yield from rows(dtype=[*HALVES, "f32"], packs=2, aligned=False)
    yield from rows(source=["gather", "activate"], dtype="any", packs=1, aligned=[True, False])


def shipped() -> list[Instance]:
    products = (
        dense_fp8,
        dense_16_bit,
        stacked,
        padded,
        weight_gradients,
        training,
        experts,
        block_scaled,
        int8,
        weight_only,
    )
    hopper = [instance for part in (*products, quantizers, moe_stages, backward_stages) for instance in part()]
    uninherited = [Decode(stage="down", fp8_weights=True, unroll=3)]  # for grids of one block an SM
    return [*hopper, *uninherited, *lean_stages(), *catalog_sm80.shipped(hopper), *catalog_cdna.shipped(hopper)]
