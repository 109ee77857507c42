"""Products with the 16-bit values of quantized weights, which a backward pass needs.

A gradient sums over the weights' rows, and no kernel can apply their scales along that dimension. So the weights are
dequantized a window at a time, and each window gives some columns of the result.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._core import checks
from ..._core.layer import Projection
from ..._core.plan import Builder, Plan, Request, Tensors, aligned_copy, call, on_cpu
from ..._core.view import View, ceil_div, round_up
from ..._core.vocabulary import BLOCK
from ..._dispatch.operator import Layout, Operator
from ..._families import dequantize
from ..._formats import operands
from . import reference
from .launch import float32_scales
from .plan import plan_dense, plan_grouped

WINDOW_BYTES = 2**28  # unless 128 rows or columns of every group take more


class Frozen(NamedTuple):
    """Quantized weights of any format, as operators take them. Only packed ones have the last four fields."""

    w: Tensor
    scale: Tensor | None
    pairs: Tensor | None = None
    packing: str | None = None
    k: int = 0
    group_size: int = 0


def dequantized_gemm(
    x: Tensor,
    weights: Frozen,
    *,
    over_rows: bool,
    bias: Tensor | None = None,
    group_sizes: Tensor | None = None,
    group_ends: Tensor | None = None,
    max_sms: int | None = None,
) -> Tensor:
    """`gemm` or `grouped_gemm` with the weights' values in x's type. `over_rows` transposes them."""
    tensors = (x, *weights[:3], bias, group_sizes, group_ends)
    result: Tensor = DEQUANTIZED.run(tensors, (over_rows, max_sms, *weights[3:]))
    return result


def _checked(
    w: View, scale: View | None, pairs: View | None, dtype: torch.dtype, packing: Any, k: Any, group_size: Any
) -> Projection:
    """Weights without groups get one."""
    grouped, packed = len(w.shape) == 3, None
    dims = "[G, N, K]" if grouped else "[N, K]"
    if pairs:
        x = replace(w, dtype=dtype)
        packed = operands.check("w", dims, w, pairs, scale, packing, k, group_size, x)
        operands.check_activations(x, "w", packed)
    else:
        checks.required("w", w, checks.QUANTIZED, dims)
    scale = checks.weight_scale("scale", scale, w)
    if not grouped:
        w, scale = w.with_leading(), scale and scale.with_leading()
    return Projection(w, scale, None, packing=packed)


def plan_window(
    request: Request,
    w: View,
    scale: View | None,
    pairs: View | None,
    dtype: torch.dtype,
    rows: range,
    cols: range,
    packing: Any,
    k: Any,
    group_size: Any,
) -> Plan:
    """Its result is these rows and columns of each matrix, and then some columns of padding."""
    weights, builder = _checked(w, scale, pairs, dtype, packing, k, group_size), Builder(request)
    out = builder.allocate((*w.shape[:-2], len(rows), round_up(len(cols), dequantize.MOST_PER_PIECE)), dtype)
    if out.numel:
        unpadded = (out if len(w.shape) == 3 else out.with_leading()).sliced(2, 0, len(cols))
        builder.launches.append(dequantize.window(builder.device, weights, rows.start, cols.start, unpadded))
    return builder.finish(out)


def _windows(width: int, column_bytes: int) -> list[range]:
    """Cuts the result's columns evenly, at multiples of 128."""
    widest = max(WINDOW_BYTES // max(column_bytes, 1) // BLOCK, 1) * BLOCK
    if width <= widest:
        return [range(width)]
    step = round_up(ceil_div(width, ceil_div(width, widest)), BLOCK)
    return [range(start, min(start + step, width)) for start in range(0, width, step)]


def _multiply(x: Tensor, w: Tensor, bias: Any, counts: Tensors, out: Tensor | None, max_sms: int | None) -> Any:
    options = (None, True, None, max_sms)
    if w.dim() == 2:
        return call(plan_dense, (x, w, None, None, bias, out), options)
    return call(plan_grouped, (x, w, None, None, bias, *counts, out), options)


def plan(
    request: Request,
    x: View,
    w: View,
    scale: View | None,
    pairs: View | None,
    bias: View | None,
    group_sizes: View | None,
    group_ends: View | None,
    over_rows: Any,
    max_sms: Any,
    packing: Any,
    k: Any,
    group_size: Any,
) -> Plan:
    """The 16-bit products check the other arguments."""
    checks.required("x", x, checks.HALVES, "[..., K]")
    checks.flag("over_rows", over_rows)
    weights = _checked(w, scale, pairs, x.dtype, packing, k, group_size)
    groups, n, _ = weights.w.shape
    depth, width = (n, weights.k) if over_rows else (weights.k, n)
    checks.shaped("x", x, (*x.shape[:-1], depth))

    if x.device.type == "cpu":

        def compute(x: Tensor, w: Tensor, scale: Any, pairs: Any, bias: Any, *counts: Any) -> Any:
            codes = operands.widened(w, pairs, weights.packing) if weights.packing else w
            values = reference.dequantized_weights(codes, scale).to(x.dtype)
            return _multiply(x, values.mT if over_rows else values, bias, counts, None, max_sms)

        return on_cpu(compute)

    if not w.runs_along(-1):
        return request.after_copying({w.index: aligned_copy})
    if weights.blockwise and (copies := float32_scales(scale)):
        return request.after_copying(copies)
    windows = _windows(width, groups * depth * x.dtype.itemsize)

    def multiply_window(tensors: Tensors, window: range, out: Tensor | None) -> Any:
        x, w, scale, pairs, bias, *counts = tensors
        rows, cols = (range(depth), window) if over_rows else (window, range(depth))
        values = call(plan_window, (w, scale, pairs), (x.dtype, rows, cols, packing, k, group_size))[..., : len(cols)]
        bias = None if bias is None else bias[..., window.start : window.stop]
        return _multiply(x, values.mT if over_rows else values, bias, counts, out, max_sms)

    def run(tensors: Tensors, _: list[int]) -> Any:
        if len(windows) == 1:
            return multiply_window(tensors, windows[0], None)
        allocate = tensors[0].new_zeros if group_sizes or group_ends else tensors[0].new_empty
        result = allocate((*x.shape[:-1], width))
        for window in windows:
            multiply_window(tensors, window, result[..., window.start : window.stop])
        return result

    return run


def _results(a: Any) -> list[Layout]:
    k = a.w.shape[-1] if a.pairs is None else a.k
    return [((*a.x.shape[:-1], k if a.over_rows else a.w.shape[-2]), a.x.dtype)]


DEQUANTIZED = Operator(
    "dequantized_gemm",
    plan,
    inputs="Tensor x, Tensor w, Tensor? scale=None, Tensor? pairs=None, Tensor? bias=None, Tensor? group_sizes=None, "
    "Tensor? group_ends=None",
    options="bool over_rows=False, int? max_sms=None, str? packing=None, int k=0, int group_size=0",
    outputs=(),
    results=_results,
)
