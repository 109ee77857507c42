"""How the backward products read tokens in the order of a sort: in place where a kernel can, and else from a copy."""

import torch

from ..._core import checks
from ..._core.plan import Builder
from ..._core.view import ALIGNMENT, View
from ..._families import rows
from .experts_plan import MAX_EXPERTS, MAX_ROW_BYTES


def check_sorted(count: int, tokens: View, sizes: View, total: View) -> None:
    """They must be results of `sort_pairs`, as the kernels trust the tokens of every group."""
    checks.shaped("tokens", checks.required("tokens", tokens, (torch.int32,), "[R]"), (count,))
    if checks.required("sizes", sizes, checks.INTEGERS, "[E]").shape[0] > MAX_EXPERTS:
        raise ValueError(f"sizes has {sizes.shape[0]} experts, and the limit is {MAX_EXPERTS}")
    checks.one_count("total", total)


def can_gather(source: View, tokens: View) -> bool:
    has_whole_pieces = source.runs_along(1) and source.shape[1] * source.dtype.itemsize % ALIGNMENT == 0
    return has_whole_pieces and source.byte_stride(0) < MAX_ROW_BYTES and tokens.runs_along(0, tokens.dtype.itemsize)


def add_sorted_copy(builder: Builder, source: View, tokens: View, total: View) -> View:
    copy = builder.scratch((tokens.shape[0], source.shape[1]), source.dtype)
    if copy.numel:
        builder.launches.append(rows.gather(builder.device, source, tokens, copy, valid_rows=total))
    return copy
