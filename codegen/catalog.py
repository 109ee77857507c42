"""The instances that ship. Each line is a product of axes: a list gives several values, anything else one."""

from collections.abc import Iterator
from itertools import product
from typing import Any

from .families import Direct, Rows, Wgmma
from .spec import Instance

HALVES = ["bf16", "f16"]


def each(family: type[Instance], **axes: Any) -> Iterator[Instance]:
    for values in product(*(value if isinstance(value, list) else [value] for value in axes.values())):
        yield family(**dict(zip(axes, values, strict=True)))


def tiles(rows: int, *widths: int) -> list[tuple[int, int]]:
    return [(rows, width) for width in widths]


def _x() -> Iterator[Instance]:
    B = [False, True]
    yield from each(Direct, tile=[(8,16),(16,16),(8,32)], unroll=[2,4])
    yield from each(Direct, tile=(16,32), unroll=2)
    yield from each(Direct, tile=(8,16), unroll=8)
    yield from each(Direct, tile=[(32,16),(32,32)], unroll=2)
    yield from each(Direct, dtype="bf16", fp8_weights=True, tile=[(8,16),(16,16),(8,32),(16,32)], unroll=2)
    yield from each(Direct, dtype="bf16", fp8_weights=True, tile=[(8,16),(8,32)], unroll=4)
    yield from each(Wgmma, schedule="split_k", swap=True, promote=True, tile=[(32,64),(64,64),(32,128),(64,128)])
    yield from each(Wgmma, schedule="split_k", swap=True, promote=True, tile=(32,64), max_stages=8)
    yield from each(Wgmma, schedule="split_k", promote=B, tile=[(64,32),(64,64),(128,64),(128,128)])
    yield from each(Wgmma, schedule="split_k", tile=[(64,64)], max_stages=6)
    yield from each(Wgmma, schedule="split_k", tile=[(128,96),(128,160),(128,256)])
    yield from each(Wgmma, swap=True, promote=True, tile=[(32,64),(64,64),(32,128),(64,128)])
    yield from each(Wgmma, promote=True, tile=tiles(64,16,32,48,64,104))
    yield from each(Wgmma, tile=tiles(64,16,32,48,64,80,128))
    yield from each(Wgmma, tile=tiles(64,32,64), cluster=[(2,1),(1,2)])
    yield from each(Wgmma, tile=tiles(128,32,48,64,80,96,112,128), cluster=[(1,1),(1,2)])
    yield from each(Wgmma, tile=tiles(128,96,112,128,160,192,208,224,256), cluster=(2,1))
    yield from each(Wgmma, tile=tiles(128,160,256), cluster=[(1,1),(1,2)])
    yield from each(Wgmma, tile=tiles(256,104,112,128,160,192), cluster=(1,2))
    yield from each(Wgmma, tile=tiles(256,128,160), cluster=(2,1))
    yield from each(Wgmma, tile=tiles(128,112,128,160,192), cluster=(2,1), schedule="pingpong")
    yield from each(Wgmma, tile=tiles(128,64,128), schedule="pingpong")
    yield from each(Wgmma, tile=(256,128), swap=True, cluster=(1,2))
    yield from each(Wgmma, tile=(128,256), swap=True, cluster=(2,1))
    yield from each(Wgmma, promote=True, tile=tiles(128,32,48,64,112))
    yield from each(Wgmma, promote=True, tile=tiles(128,96,128,160,192), cluster=(2,1))
    yield from each(Wgmma, promote=True, tile=tiles(256,112,128), cluster=(1,2))
    yield from each(Wgmma, dtype="e5m2", promote=True, tile=(128,128))
    yield from each(Direct, dtype=["e5m2", *HALVES], tile=(16,16), unroll=2)
    yield from each(Wgmma, dtype=HALVES, layout=["nt","nn","tn"], tile=(128,128))
    S = dict(groups="stacked", swap=True)
    for d in ["e4m3", "bf16"]:
        yield from each(Direct, groups="stacked", dtype=d, tile=[(8,16),(8,32)], unroll=[2,4])
        yield from each(Wgmma, **S, dtype=d, promote=d=="e4m3", tile=[(32,64),(32,128),(64,128),(64,256)])
        yield from each(Wgmma, **S, dtype=d, promote=d=="e4m3", tile=(32,64), schedule="split_k")
        yield from each(Wgmma, **S, dtype=d, tile=[(256,128),(128,256)], cluster=[(1,1),(1,2)])
        yield from each(Wgmma, **S, dtype=d, tile=[(160,256)], cluster=(1,2))
        yield from each(Wgmma, **S, dtype=d, tile=[(128,128)], cluster=[(1,1),(1,2)], schedule="pingpong")
        yield from each(Wgmma, **S, dtype=d, tile=[(64,128)], schedule="pingpong")
        yield from each(Wgmma, **S, dtype=d, tile=[(192,128)], cluster=(1,2), schedule="pingpong")
        yield from each(Wgmma, groups="stacked", dtype=d, tile=(128,256), cluster=(1,2))
    yield from each(Wgmma, **S, dtype=["e5m2"], promote=True, tile=(128,128))
    yield from each(Wgmma, **S, dtype="f16", tile=(64,128))
    yield from each(Wgmma, **S, dtype="bf16", layout="nn", tile=(256,128), cluster=(1,2))
    yield from each(Wgmma, **S, dtype="bf16", layout="nn", tile=(64,128))
    yield from each(Wgmma, groups="padded", dtype=["e4m3","e5m2"], tile=(128,128), promote=True)
    yield from each(Wgmma, groups="padded", dtype=HALVES, tile=(64,128), swap=True)
    yield from each(Direct, groups="padded", tile=(8,16), unroll=2)
    K = dict(groups="k_grouped", layout="tn")
    yield from each(Wgmma, **K, dtype=HALVES, tile=(128,128), schedule="pingpong")
    yield from each(Wgmma, **K, dtype="bf16", tile=[(128,256)], cluster=[(1,1),(2,1)])
    yield from each(Wgmma, **K, dtype="bf16", tile=[(128,128)], cluster=(2,1), schedule="pingpong")
    yield from each(Rows, dtype="bf16", packs=[1,2,4,8])
    yield from each(Rows, dtype=["f16","f32"], packs=[2])
    yield from each(Rows, dtype=[*HALVES,"f32"], out_dtype="e5m2", packs=[2])
    yield from each(Rows, dtype=[*HALVES,"f32"], out_dtype=["e4m3","e5m2"], packs=[2], aligned=False)


def shipped() -> list[Instance]:
    return list(_x())
