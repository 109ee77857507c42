"""The dense and the grouped matrix products."""

from typing import Any

import torch
from torch import Tensor

from ..._core.public import public
from ..._dispatch.operator import Layout, Operator
from ..._formats import operands
from ..._formats.packed_weight import PackedWeight
from .plan import plan_dense, plan_grouped, plan_packed_dense, plan_packed_grouped, plan_wgrad


@public("gemmsmith")
def gemm(
    x: Tensor,
    w: Tensor | PackedWeight,
    x_scale: Tensor | None = None,
    w_scale: Tensor | None = None,
    *,
    bias: Tensor | None = None,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    fast_accum: bool = True,
    instance: str | None = None,
    max_sms: int | None = None,
) -> Tensor:
    """Returns `(x @ w.T) * x_scale[..., None] * w_scale + bias`, rounded once.

    Args:
        x: `[..., K]` in e4m3, e5m2, int8, bfloat16 or float16.
        w: `[N, K]`; e4m3 beside FP8 `x`, else of x's type. Or a `PackedWeight`, which holds its own scales.
        x_scale: one for each row of `x`, or one in all.
        w_scale: one for each row of `w`, or one in all; or `[ceil(N / 128), ceil(K / 128)]` for blocks of e4m3, and
            then `x_scale` is `[..., ceil(K / 128)]`.
        bias: `[N]`.
        out: a tensor to write to, of any strides.
        out_dtype: bfloat16, float16 or float32; by default bfloat16 for 8-bit operands, else their type.
        fast_accum: permits Hopper's narrow FP8 accumulator; False promises sums in float32.
        instance: the name of a kernel to use instead of the chosen one.
        max_sms: use no more SMs than this.
    """
    options = (out_dtype, fast_accum, instance, max_sms)
    if isinstance(w, PackedWeight):
        operands.refuse(x_scale=x_scale, w_scale=w_scale)
        y: Tensor = PACKED_DENSE.run((x, *w._operands(x), bias, out), options + w._options)
    else:
        y = DENSE.run((x, w, x_scale, w_scale, bias, out), options)
    return y


@public("gemmsmith")
def grouped_gemm(
    x: Tensor,
    w: Tensor | PackedWeight,
    x_scale: Tensor | None = None,
    w_scale: Tensor | None = None,
    *,
    group_sizes: Tensor | None = None,
    group_ends: Tensor | None = None,
    bias: Tensor | None = None,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    fast_accum: bool = True,
    instance: str | None = None,
    max_sms: int | None = None,
) -> Tensor:
    """Multiplies each group of rows of `x` by its own weights, in one launch. Other keywords are as for `gemm`.

    Rows in no group are zero in a new result and untouched in `out`.

    Args:
        x: `[M, K]` with the groups one after another, or `[G, M, K]` with each padded to M rows.
        w: `[G, N, K]`.
        x_scale: one for each row of `x`, or one in all.
        w_scale: `[G, N]`, `[G]`, one in all, or block scales for each group.
        group_sizes: `[G]` row counts, on x's device. Padded `x` without them is a batched product.
        group_ends: `[G]` running totals, instead of the sizes, for `[M, K]` only.
        bias: `[G, N]`.
    """
    options = (out_dtype, fast_accum, instance, max_sms)
    if isinstance(w, PackedWeight):
        operands.refuse(x_scale=x_scale, w_scale=w_scale)
        y: Tensor = PACKED_GROUPED.run((x, *w._operands(x), bias, group_sizes, group_ends, out), options + w._options)
    else:
        y = GROUPED.run((x, w, x_scale, w_scale, bias, group_sizes, group_ends, out), options)
    return y


@public("gemmsmith")
def grouped_gemm_wgrad(
    dy: Tensor,
    x: Tensor,
    *,
    group_sizes: Tensor | None = None,
    group_ends: Tensor | None = None,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    accumulate: bool = False,
    instance: str | None = None,
    max_sms: int | None = None,
) -> Tensor:
    """The weight gradient of `grouped_gemm`: `[G, N, K]`, with `dy[rows].T @ x[rows]` for each group's rows.

    Args:
        dy: `[M, N]` in bfloat16 or float16.
        x: `[M, K]` of the same type.
        accumulate: add to `out`, which must be float32. Without it an empty group's gradient is exactly zero.
    """
    dw: Tensor = WGRAD.run((dy, x, group_sizes, group_ends, out), (out_dtype, accumulate, instance, max_sms))
    return dw


def _product_result(a: Any) -> list[Layout]:
    return [((*a.x.shape[:-1], a.w.shape[-2]), a.out_dtype or (a.x.dtype if a.x.itemsize > 1 else torch.bfloat16))]


def _wgrad_result(a: Any) -> list[Layout]:
    counts = a.group_ends if a.group_sizes is None else a.group_sizes
    return [((counts.shape[0], a.dy.shape[1], a.x.shape[1]), a.out_dtype or a.dy.dtype)]


_FACTORS = "Tensor? x_scale=None, Tensor? w_scale=None, Tensor? bias=None"
_COUNTS = "Tensor? group_sizes=None, Tensor? group_ends=None"
_CHOICE = "str? instance=None, int? max_sms=None"
DENSE = Operator(
    "gemm",
    plan_dense,
    inputs=f"Tensor x, Tensor w, {_FACTORS}",
    options=f"ScalarType? out_dtype=None, bool fast_accum=True, {_CHOICE}",
    results=_product_result,
    operands=("x", "w"),
)
GROUPED = Operator(
    "grouped_gemm",
    plan_grouped,
    inputs=f"Tensor x, Tensor w, {_FACTORS}, {_COUNTS}",
    options=f"ScalarType? out_dtype=None, bool fast_accum=True, {_CHOICE}",
    results=_product_result,
    operands=("x", "w"),
)
WGRAD = Operator(
    "grouped_gemm_wgrad",
    plan_wgrad,
    inputs=f"Tensor dy, Tensor x, {_COUNTS}",
    options=f"ScalarType? out_dtype=None, bool accumulate=False, {_CHOICE}",
    results=_wgrad_result,
    operands=("dy", "x"),
)
_PACKED = "Tensor x, Tensor w, Tensor pairs, Tensor? row_scale=None, Tensor? bias=None"
PACKED_DENSE = Operator(
    "packed_gemm",
    plan_packed_dense,
    inputs=_PACKED,
    options=f"ScalarType? out_dtype=None, bool fast_accum=True, {_CHOICE}, {operands.schema()}",
    results=_product_result,
    operands=("x",),
)
PACKED_GROUPED = Operator(
    "packed_grouped_gemm",
    plan_packed_grouped,
    inputs=f"{_PACKED}, {_COUNTS}",
    options=f"ScalarType? out_dtype=None, bool fast_accum=True, {_CHOICE}, {operands.schema()}",
    results=_product_result,
    operands=("x",),
)
