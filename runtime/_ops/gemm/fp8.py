"""The dense and the grouped product with `precision="fp8"`, and the operator that is their backward pass."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_exporting

from ..._core import checks
from ..._core.plan import Plan, Request, listed
from ..._core.view import View, round_up
from ..._core.vocabulary import BLOCK
from ..._dispatch.operator import Layout, Operator
from ..._families.rows import PACK
from ..quantize import row_blocks, weight_cache
from ..quantize.two_layouts import Quantized, quantize
from .fp8_products import in_16_bits, in_steps, project, weight_gradient
from .plan import check_groups


def run(
    operator: Operator, x: Any, w: Any, others: tuple[Any, ...], out_dtype: Any, instance: Any, max_sms: Any
) -> Tensor:
    """`others` are the operator's remaining tensors, of which `out` is the last."""
    x, default = in_16_bits(x)
    # A program that is saved must not depend on whether its parameters required gradients.
    keep = isinstance(w, Tensor) and (is_exporting() or (w.requires_grad and torch.is_grad_enabled()))
    out_dtype = default if out_dtype is None and others[-1] is None else out_dtype
    return listed(operator.run((x, w, *others), (out_dtype, instance, max_sms, keep and others[-1] is None)))[0]


def fingerprint_layout(w: Any) -> Layout:
    tiles = [(size + BLOCK - 1) // BLOCK for size in w.shape[-2:]]
    return (math.prod([*w.shape[:-2], *tiles]),), torch.int64


def _results(a: Any) -> list[Layout]:
    """The product, the fingerprints of `w` and, if kept, the codes and scales of `x` for the weight gradient.

    Those are flat, because a compiler would make a graph of its own for a dimension of one block.
    """
    groups, width = a.w.shape[0] if a.w.dim() == 3 else None, (a.x.shape[-1] + PACK - 1) // PACK * PACK
    rows = math.prod(a.x.shape[:-1]) if groups is None else a.x.shape[-2]
    blocks = row_blocks.most_blocks(rows, groups, padded=a.x.dim() == 3)
    kept = blocks * width if a.keep else 0
    product = ((*a.x.shape[:-1], a.w.shape[-2]), a.out_dtype or a.x.dtype)
    return [product, fingerprint_layout(a.w), ((kept * BLOCK,), checks.E4M3), ((kept,), torch.float32)]


def _cut(rows: Tensor, w: Tensor, sizes: Tensor | None, ends: Tensor | None) -> row_blocks.RowBlocks:
    if w.dim() == 2:
        return row_blocks.RowBlocks()
    if rows.dim() == 3 and sizes is None:
        sizes = torch.full(w.shape[:1], rows.shape[1], device=rows.device)
    return row_blocks.cut(rows.shape[-2], sizes, ends, padded=rows.dim() == 3)


def _quantize(values: Tensor, blocks: row_blocks.RowBlocks, **layouts: Any) -> tuple[Any, Any]:
    """The rows keep their leading dimensions."""
    leading = values.shape[:-1]
    flat = values.reshape(math.prod(leading), values.shape[-1])
    rows, columns = quantize(flat, blocks, **layouts)
    return rows and Quantized(*(part.view(*leading, part.shape[1]) for part in rows)), columns


def _check_operands(x: View, w: View, dims: str) -> None:
    checks.required("x", x, checks.HALVES, "[..., K]")
    checks.required("w", w, checks.FLOATS, dims)
    if x.shape[-1] != w.shape[-1]:
        raise ValueError(f"x {list(x.shape)} and w {list(w.shape)} must have the same K; w is {dims}")
    checks.within_limit("x or w", math.prod(x.shape[:-1]), *w.shape)


def _plan(
    x: View, w: View, bias: View | None, out: View | None, out_dtype: Any, instance: Any, max_sms: Any, keep: Any
) -> Plan:
    checks.gemm_options(False, instance, max_sms)
    checks.flag("keep", keep)
    checks.floats("bias", bias, w.shape[:-1])
    dtype = checks.result_dtype(out, out_dtype, (*x.shape[:-1], w.shape[-2]), x.dtype)

    def compute(x: Tensor, w: Tensor, bias: Tensor | None, *others: Any) -> Any:
        sizes, ends, out = others if w.dim() == 3 else (None, None, *others)
        weights, fingerprints = weight_cache.for_forward(w)
        rows, columns = _quantize(x, _cut(x, w, sizes, ends), by_rows=True, by_columns=keep, is_activation=True)
        y = project(
            rows, weights, dtype, bias=bias, sizes=sizes, ends=ends, out=out, instance=instance, max_sms=max_sms
        )
        if out is not None:
            return y
        kept = columns or (y.new_empty(0, dtype=each) for each in (checks.E4M3, torch.float32))
        return [y, fingerprints, *(each.flatten() for each in kept)]

    return in_steps(x, compute)


def plan_dense(
    request: Request,
    x: View,
    w: View,
    bias: View | None,
    out: View | None,
    out_dtype: Any,
    instance: Any,
    max_sms: Any,
    keep: Any,
) -> Plan:
    _check_operands(x, w, "[N, K]")
    return _plan(x, w, bias, out, out_dtype, instance, max_sms, keep)


def plan_grouped(
    request: Request,
    x: View,
    w: View,
    bias: View | None,
    group_sizes: View | None,
    group_ends: View | None,
    out: View | None,
    out_dtype: Any,
    instance: Any,
    max_sms: Any,
    keep: Any,
) -> Plan:
    _check_operands(x, w, "[G, N, K]")
    check_groups(x, w, group_sizes, group_ends)
    return _plan(x, w, bias, out, out_dtype, instance, max_sms, keep)


def _gradients(a: Any) -> list[Layout]:
    dw = (*a.w.shape[:-2], a.w.shape[-1], a.w.shape[-2]) if a.transposed else a.w.shape
    layouts = [((*a.dy.shape[:-1], a.w.shape[-1]), a.dx_dtype), (dw, a.dw_dtype)]
    return [layout for layout in layouts if layout[1] is not None]


def plan_backward(
    request: Request,
    dy: View,
    w: View,
    fingerprints: View,
    x_codes: View,
    x_scales: View,
    group_sizes: View | None,
    group_ends: View | None,
    dx_dtype: Any,
    dw_dtype: Any,
    transposed: Any,
    max_sms: Any,
) -> Plan:
    """Gives the gradients that have a type. With `transposed`, that of `w` has its last two dimensions swapped."""

    def compute(
        dy: Tensor, w: Tensor, fingerprints: Tensor, codes: Tensor, scales: Tensor, sizes: Any, ends: Any
    ) -> Any:
        blocks, found = _cut(dy, w, sizes, ends), []
        rows, columns = _quantize(dy, blocks, by_rows=dx_dtype is not None, by_columns=dw_dtype is not None)
        if rows:
            weights = weight_cache.for_backward(w, fingerprints)
            found.append(project(rows, weights, dx_dtype, sizes=sizes, ends=ends, max_sms=max_sms))
        del rows
        if columns:
            shape = (len(columns.codes), round_up(w.shape[-1], PACK))
            x = Quantized(codes.view(*shape, BLOCK), scales.view(shape))
            dw = weight_gradient(columns, x, blocks, w.shape, dw_dtype, transposed=transposed, max_sms=max_sms)
            found.append(dw if w.dim() == 3 else dw[0])
        return found

    return in_steps(dy, compute)


_COUNTS = "Tensor? group_sizes=None, Tensor? group_ends=None"
_OPTIONS = "ScalarType? out_dtype=None, str? instance=None, int? max_sms=None, bool keep=False"
FP8_DENSE = Operator(
    "fp8_gemm",
    plan_dense,
    inputs="Tensor x, Tensor w, Tensor? bias=None",
    options=_OPTIONS,
    results=_results,
    returns="Tensor[]",
)
FP8_GROUPED = Operator(
    "fp8_grouped_gemm",
    plan_grouped,
    inputs=f"Tensor x, Tensor w, Tensor? bias=None, {_COUNTS}",
    options=_OPTIONS,
    results=_results,
    returns="Tensor[]",
)
FP8_BACKWARD = Operator(
    "fp8_gemm_backward",
    plan_backward,
    inputs=f"Tensor dy, Tensor w, Tensor fingerprints, Tensor x_codes, Tensor x_scales, {_COUNTS}",
    options="ScalarType? dx_dtype=None, ScalarType? dw_dtype=None, bool transposed=False, int? max_sms=None",
    outputs=(),
    results=_gradients,
    returns="Tensor[]",
)
