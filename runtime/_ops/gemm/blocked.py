"""The weight gradient in FP8, from operands in blocks of 128 rows."""

import torch

from ..._core.plan import Builder
from ..._core.product import Product
from ..._core.view import View
from ..._core.vocabulary import BLOCK
from ..._select.legal import has_kind
from .launch import add_product


def add_blocked_wgrad(
    builder: Builder,
    a: View,
    a_scales: View,
    b: View,
    b_scales: View,
    padded_sizes: View | None,
    out: View,
    *,
    accumulate: bool = False,
    follows: bool = True,
    shared_scales: bool = False,
    max_sms: int | None = None,
    instance: str | None = None,
) -> None:
    """`out[g]` is the sum of `(a[i] * a_scales[i]) @ (b[i] * b_scales[i]).T` over the blocks `i` of group `g`.

    Each group starts a new block, and fills its last with zero codes under finite scales.

    Args:
        a, b: e4m3 `[blocks, M, 128]` and `[blocks, N, 128]`. Blocks past the last group are never read.
        a_scales, b_scales: float32 `[blocks, M]` and `[blocks, N]`, contiguous within a block.
        padded_sizes: `[G]`, each group's rows rounded up to whole blocks. None is one group of all blocks.
        out: `[G, M, N]`.
        shared_scales: as a rule, each 128 of a block's `b_scales` are equal. That changes only the speed.
    """
    assert all(each.dtype == torch.float32 and each.runs_along(1, 4) for each in (a_scales, b_scales))
    x_scale, w_scale = (each.permuted(1, 0).with_leading() for each in (a_scales, b_scales))
    product = Product(
        "k_grouped",
        out.shape[0],
        a,
        b,
        out,
        x_scale,
        w_scale,
        counts=padded_sizes,
        accumulate=accumulate,
        follows=follows,
    )
    query = product.query(False, max_sms)
    if instance is None:  # a small result has too few of the wide tiles that make use of shared scales
        fills_gpu = out.shape[2] > BLOCK and out.numel >= builder.device.sms * BLOCK * BLOCK
        query = query._replace(shared_scales=shared_scales and fills_gpu)
    if not has_kind(query, builder.device):
        raise RuntimeError(
            f"a weight gradient in FP8 needs a Hopper GPU, and this build has none for {builder.device.name}"
        )
    add_product(builder, product, query, instance)
