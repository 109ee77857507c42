"""Checks and plans the dense and the grouped matrix products."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._core import checks
from ..._core.plan import Builder, Copies, Plan, Request, aligned_copy, on_cpu
from ..._core.product import Packing, Product
from ..._core.view import View
from ..._formats import operands
from ..._formats.availability import require_kernels
from ..._select.choose import choose
from ..results import deliver
from . import reference
from .launch import add_product, copies_for, device_of, float32_scales

OPERANDS = (*checks.E4M3S, *checks.E5M2S, torch.int8, *checks.HALVES)


class _Options(NamedTuple):
    """The options that all products take, as yet unchecked."""

    out_dtype: Any
    fast_accum: Any
    instance: Any
    max_sms: Any


def _check_operands(x: View, w: View, dims: str, packing: Packing | None) -> torch.dtype:
    """Returns the result's default type."""
    checks.required("x", x, (x.dtype,) if packing else OPERANDS, "[..., K]")
    if packing:
        operands.check_activations(x, "w", packing)
    elif w and w.dtype in checks.QUANTIZED and x.dtype in checks.HALVES:
        raise TypeError(f"x is {x.dtype} but w is {w.dtype}: quantize x first, or call linear")
    else:
        checks.required("w", w, checks.E4M3S if x.dtype in checks.E4M3S + checks.E5M2S else (x.dtype,), dims)
        checks.summable("w", w)
    shape = [*w.shape[:-1], packing.k if packing else w.shape[-1]]
    if x.shape[-1] != shape[-1]:
        raise ValueError(f"x {list(x.shape)} and w {shape} must have the same K; w is {dims}")
    checks.within_limit("x or w", torch.Size(x.shape[:-1]).numel(), *shape)
    return torch.bfloat16 if x.dtype.itemsize == 1 else x.dtype


def _plain(tensors: Sequence[Any], packing: Packing | None) -> Sequence[Any]:
    """A call's tensors as the reference takes them."""
    if packing is None:
        return tensors
    x, codes, pairs, *others = tensors
    return (x, operands.widened(codes, pairs, packing), None, *others)


def _check_scales(x: View, w: View, x_scale: View | None, w_scale: View | None) -> tuple[View | None, View | None]:
    return checks.x_scale(x_scale, x, checks.is_blockwise(w_scale, w)), checks.weight_scale("w_scale", w_scale, w)


def _check_counts(sizes: View | None, ends: View | None, groups: int | None, needed: bool) -> View | None:
    if (sizes and ends) or (needed and not sizes and not ends):
        raise ValueError("give exactly one of group_sizes and group_ends")
    if counts := sizes or ends:
        name = "group_sizes" if sizes else "group_ends"
        checks.required(name, counts, checks.INTEGERS, "[G]")
        groups = counts.shape[0] if groups is None else groups
        checks.shaped(name, counts, (groups,))
    if groups and groups > checks.MAX_GROUPS:
        raise ValueError(f"w, group_sizes or group_ends has {groups} groups, and the limit is {checks.MAX_GROUPS}")
    return counts


def check_groups(x: View, w: View, group_sizes: View | None, group_ends: View | None) -> View | None:
    """Of a grouped product. It returns whichever counts were given."""
    groups, stacked = w.shape[0], len(x.shape) == 2
    if not stacked and (len(x.shape) != 3 or x.shape[0] != groups):
        raise ValueError(f"x must be shaped [M, K] or, as w has {groups} groups, [{groups}, M, K], not {list(x.shape)}")
    if group_ends and not stacked:
        raise ValueError("group_ends needs x shaped [M, K]; give group_sizes for a padded x")
    return _check_counts(group_sizes, group_ends, groups, needed=stacked)


def _plan(
    request: Request,
    options: _Options,
    result: tuple[tuple[int, ...], torch.dtype],
    describe: Callable[[View], Product | Copies | None],
    compute: Callable[..., Tensor],
) -> Plan:
    """`describe` takes the output. It gives the product, the inputs to copy first, or None if the output is unfit."""
    first, out, instance = request.views[0], request.arguments["out"], options.instance
    assert first
    allocates = out is None
    on_gpu = first.device.type == "cuda"
    if not on_gpu and instance is None:
        return on_cpu(compute)
    builder = Builder(request, device_of(first))
    out = out or builder.allocate(*result)
    product = describe(out)
    if product is None:
        return request.through_temporary(out.index)
    if not isinstance(product, Product):
        return request.after_copying(product)
    if product.blockwise and (copies := float32_scales(product.x_scale, product.w_scale)):
        return request.after_copying(copies)
    query = product.query(options.fast_accum, options.max_sms)
    if on_gpu:
        require_kernels(builder.device, "w", query.w_dtype, query.blockwise)
    if out.numel and (copies := copies_for(product, query, builder.device)):
        return request.after_copying(copies)
    if instance is not None:  # checked even if no kernel will run
        filled = query._replace(m=max(query.m, 1), n=max(query.n, 1), group_count=max(query.group_count, 1))
        choose(filled, builder.device, instance)
    if not on_gpu:
        return on_cpu(compute)
    if not product.group_count:  # no row is in a group, and there are no weights to describe to a kernel
        return _without_groups(out, allocates)
    add_product(builder, product, query, instance)
    return builder.finish(out)


def _without_groups(out: View, allocate: bool) -> Plan:
    if allocate:
        return lambda *_: torch.zeros(out.shape, dtype=out.dtype, device=out.device)
    return lambda tensors, _: tensors[-1]


def plan_dense(
    request: Request,
    x: View,
    w: View,
    x_scale: View | None,
    w_scale: View | None,
    bias: View | None,
    out: View | None,
    out_dtype: Any,
    fast_accum: Any,
    instance: Any,
    max_sms: Any,
) -> Plan:
    return _dense(request, _Options(out_dtype, fast_accum, instance, max_sms), None, x, w, x_scale, w_scale, bias, out)


def plan_packed_dense(
    request: Request,
    x: View,
    w: View,
    pairs: View,
    row_scale: View | None,
    bias: View | None,
    out: View | None,
    out_dtype: Any,
    fast_accum: Any,
    instance: Any,
    max_sms: Any,
    packing: Any,
    k: Any,
    group_size: Any,
) -> Plan:
    packed = operands.check("w", "[N, K]", w, pairs, row_scale, packing, k, group_size, x)
    return _dense(request, _Options(out_dtype, fast_accum, instance, max_sms), packed, x, w, None, row_scale, bias, out)


def _dense(
    request: Request,
    options: _Options,
    packing: Packing | None,
    x: View,
    w: View,
    x_scale: View | None,
    w_scale: View | None,
    bias: View | None,
    out: View | None,
) -> Plan:
    default = _check_operands(x, w, "[N, K]", packing)
    checks.gemm_options(options.fast_accum, options.instance, options.max_sms)
    rows, shape = x.shape[:-1], (*x.shape[:-1], w.shape[0])
    x_scale, w_scale = _check_scales(x, w, x_scale, w_scale)
    checks.floats("bias", bias, w.shape[:1])
    dtype = checks.result_dtype(out, options.out_dtype, shape, default)

    def describe(out: View) -> Product | Copies | None:
        flat_x, flat_out = x.flattened(len(rows)), out.flattened(len(rows))
        flat_scale = x_scale and x_scale.flattened(len(rows))
        if flat_x is None:
            return {x.index: aligned_copy}
        if x_scale and flat_scale is None:
            return {x_scale.index: Tensor.contiguous}
        if flat_out is None:
            return None
        parts: Any = (view and view.with_leading() for view in (flat_x, w, flat_out, flat_scale, w_scale, bias))
        return replace(Product("dense", 1, *parts), packing=packing)

    def compute(*tensors: Any) -> Tensor:
        return deliver(reference.gemm(*_plain(tensors[:-1], packing)), None, tensors[-1], dtype)

    return _plan(request, options, (shape, dtype), describe, compute)


def plan_grouped(
    request: Request,
    x: View,
    w: View,
    x_scale: View | None,
    w_scale: View | None,
    bias: View | None,
    group_sizes: View | None,
    group_ends: View | None,
    out: View | None,
    out_dtype: Any,
    fast_accum: Any,
    instance: Any,
    max_sms: Any,
) -> Plan:
    options = _Options(out_dtype, fast_accum, instance, max_sms)
    return _grouped(request, options, None, x, w, x_scale, w_scale, bias, group_sizes, group_ends, out)


def plan_packed_grouped(
    request: Request,
    x: View,
    w: View,
    pairs: View,
    row_scale: View | None,
    bias: View | None,
    group_sizes: View | None,
    group_ends: View | None,
    out: View | None,
    out_dtype: Any,
    fast_accum: Any,
    instance: Any,
    max_sms: Any,
    packing: Any,
    k: Any,
    group_size: Any,
) -> Plan:
    packed = operands.check("w", "[G, N, K]", w, pairs, row_scale, packing, k, group_size, x)
    options = _Options(out_dtype, fast_accum, instance, max_sms)
    return _grouped(request, options, packed, x, w, None, row_scale, bias, group_sizes, group_ends, out)


def _grouped(
    request: Request,
    options: _Options,
    packing: Packing | None,
    x: View,
    w: View,
    x_scale: View | None,
    w_scale: View | None,
    bias: View | None,
    group_sizes: View | None,
    group_ends: View | None,
    out: View | None,
) -> Plan:
    default = _check_operands(x, w, "[G, N, K]", packing)
    checks.gemm_options(options.fast_accum, options.instance, options.max_sms)
    groups, stacked = w.shape[0], len(x.shape) == 2
    counts = check_groups(x, w, group_sizes, group_ends)
    shape = (*x.shape[:-1], w.shape[1])
    x_scale, w_scale = _check_scales(x, w, x_scale, w_scale)
    checks.floats("bias", bias, w.shape[:2])
    dtype = checks.result_dtype(out, options.out_dtype, shape, default)
    zero_rest = out is None and counts is not None

    def describe(out: View) -> Product:
        def whole(view: View) -> View:
            return view.with_leading() if stacked else view

        grouping, factors = "stacked" if stacked else "padded", (x_scale and whole(x_scale), w_scale, bias)
        product = Product(grouping, groups, whole(x), w, whole(out), *factors, counts, bool(group_ends))
        return replace(product, zero_rest=zero_rest, packing=packing)

    def compute(*tensors: Any) -> Tensor:
        return deliver(*reference.grouped_gemm(*_plain(tensors[:-1], packing)), tensors[-1], dtype)

    return _plan(request, options, (shape, dtype), describe, compute)


def check_wgrad(
    dy: View,
    x: View,
    group_sizes: View | None,
    group_ends: View | None,
    out: View | None,
    out_dtype: Any,
    accumulate: Any,
    instance: Any,
    max_sms: Any,
) -> tuple[tuple[int, ...], torch.dtype]:
    """Checks all but `dy`, and returns the shape and the type of the result."""
    checks.required("x", x, (dy.dtype,), "[M, K]")
    if dy.shape[0] != x.shape[0]:
        raise ValueError(f"dy {list(dy.shape)} and x {list(x.shape)} must have the same number of rows")
    checks.within_limit("dy or x", *dy.shape, x.shape[1])
    checks.flag("accumulate", accumulate)
    checks.gemm_options(True, instance, max_sms)
    counts = _check_counts(group_sizes, group_ends, None, needed=True)
    assert counts
    shape = (counts.shape[0], dy.shape[1], x.shape[1])
    dtype = checks.result_dtype(out, out_dtype, shape, dy.dtype if dy.dtype in checks.HALVES else torch.bfloat16)
    if accumulate and out is None:
        raise ValueError("accumulate needs a float32 out to add to")
    if accumulate and dtype != torch.float32:
        raise TypeError(f"accumulate needs out to be torch.float32, not {dtype}")
    return shape, dtype


def plan_wgrad(
    request: Request,
    dy: View,
    x: View,
    group_sizes: View | None,
    group_ends: View | None,
    out: View | None,
    out_dtype: Any,
    accumulate: Any,
    instance: Any,
    max_sms: Any,
) -> Plan:
    checks.required("dy", dy, checks.HALVES, "[M, N]")
    shape, dtype = check_wgrad(dy, x, group_sizes, group_ends, out, out_dtype, accumulate, instance, max_sms)
    counts = group_sizes or group_ends

    def describe(out: View) -> Product:
        left, right = (view.permuted(1, 0).with_leading() for view in (dy, x))
        return Product(
            "k_grouped", shape[0], left, right, out, counts=counts, cumulative=bool(group_ends), accumulate=accumulate
        )

    def compute(*tensors: Any) -> Tensor:
        result = reference.grouped_gemm_wgrad(*tensors[:-1])
        return deliver(result + tensors[-1] if accumulate else result, None, tensors[-1], dtype)

    return _plan(request, _Options(out_dtype, True, instance, max_sms), (shape, dtype), describe, compute)
