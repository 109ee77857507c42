"""The shorthand that the catalogs for Hopper share."""

from functools import partial

from .families import Direct, Wgmma
from .spec import each

SHARE_W, SHARE_X = (2, 1), (1, 2)  # clusters
FIRST_GEMM = {"gather": True, "activation": "silu", "gated": True}  # of an expert

cooperative = partial(each, Wgmma, schedule="cooperative")
pingpong = partial(each, Wgmma, schedule="pingpong")
split_k = partial(each, Wgmma, schedule="split_k")
direct = partial(each, Direct, unroll=2)


def tiles(rows: int, *widths: int) -> list[tuple[int, int]]:
    return [(rows, width) for width in widths]
