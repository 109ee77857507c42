"""The dense and the grouped matrix products."""

from typing import Any

import torch
from torch import Tensor

from ..._core import checks
from ..._core.public import public
from ..._dispatch.operator import Layout, Operator
from ..._formats import operands
from ..._formats.packed_weight import PackedWeight
from . import fp8, fp8_wgrad
from .fp8_products import check_precision, check_weights_are_floats, in_16_bits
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
    precision: str | None = None,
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
        precision: "fp8" quantizes 16-bit or float32 operands in blocks, for this product and the two of its gradient.
    """
    if precision is not None:
        _check_unquantized(precision, w, x_scale, w_scale, fast_accum)
        return fp8.run(fp8.FP8_DENSE, x, w, (bias, out), out_dtype, instance, max_sms)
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
    precision: str | None = None,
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
    if precision is not None:
        _check_unquantized(precision, w, x_scale, w_scale, fast_accum)
        return fp8.run(fp8.FP8_GROUPED, x, w, (bias, group_sizes, group_ends, out), out_dtype, instance, max_sms)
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
    dy_scale: Tensor | None = None,
    x_scale: Tensor | None = None,
    *,
    group_sizes: Tensor | None = None,
    group_ends: Tensor | None = None,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    accumulate: bool = False,
    instance: str | None = None,
    max_sms: int | None = None,
    precision: str | None = None,
) -> Tensor:
    """The weight gradient of `grouped_gemm`: `[G, N, K]`, with `dy[rows].T @ x[rows]` for each group's rows.

    Args:
        dy: `[M, N]` in bfloat16, float16 or e4m3.
        x: `[M, K]` of the same type.
        dy_scale: for e4m3, one in all, `[N]`, `[G, 1, N]`, or `[ceil(M / 128), N]` for blocks of 128 rows.
        x_scale: the same, with K for N.
        accumulate: add to `out`, which must be float32. Without it an empty group's gradient is exactly zero.
        precision: "fp8" quantizes 16-bit or float32 operands, with a scale for each 128 rows of a group's column.
    """
    if precision is not None:
        check_precision(precision, dy_scale=dy_scale, x_scale=x_scale)
        (dy, default), (x, _) = in_16_bits(dy), in_16_bits(x)
        out_dtype = default if out_dtype is None and out is None else out_dtype
    options = (out_dtype, accumulate, instance, max_sms)
    if precision is None and dy_scale is None and x_scale is None and getattr(dy, "dtype", None) != checks.E4M3:
        dw: Tensor = WGRAD.run((dy, x, group_sizes, group_ends, out), options)
    else:
        dw = FP8_WGRAD.run((dy, x, dy_scale, x_scale, group_sizes, group_ends, out), options)
    return dw


def _check_unquantized(precision: Any, w: Any, x_scale: Any, w_scale: Any, fast_accum: Any) -> None:
    check_precision(precision, x_scale=x_scale, w_scale=w_scale)
    checks.flag("fast_accum", fast_accum)
    check_weights_are_floats("w", w)


def _unless_quantized(operand: Tensor) -> torch.dtype:
    return operand.dtype if operand.itemsize > 1 else torch.bfloat16


def _product_result(a: Any) -> list[Layout]:
    return [((*a.x.shape[:-1], a.w.shape[-2]), a.out_dtype or _unless_quantized(a.x))]


def _wgrad_result(a: Any) -> list[Layout]:
    counts = a.group_ends if a.group_sizes is None else a.group_sizes
    return [((counts.shape[0], a.dy.shape[1], a.x.shape[1]), a.out_dtype or _unless_quantized(a.dy))]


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
FP8_WGRAD = Operator(
    "fp8_grouped_gemm_wgrad",
    fp8_wgrad.plan,
    inputs=f"Tensor dy, Tensor x, Tensor? dy_scale=None, Tensor? x_scale=None, {_COUNTS}",
    options=f"ScalarType? out_dtype=None, bool accumulate=False, {_CHOICE}",
    results=_wgrad_result,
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
