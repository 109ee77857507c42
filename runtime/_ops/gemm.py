"""The dense and the grouped matrix products."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._core.plan import Builder, Plan, Planner, after_copying, aligned_copy, on_cpu, through_temporary
from .._core.view import View
from .._kernels.product import Product
from .._library.operator import Layout, Operator
from .._select.choose import choose
from . import checks, reference
from .product import Copies, add, copies_for, device_of, widened

OPERANDS = (*checks.E4M3S, *checks.E5M2S, *checks.HALVES)


def gemm(
    x: Tensor,
    w: Tensor,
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
        x: `[..., K]` in e4m3, e5m2, bfloat16 or float16.
        w: `[N, K]`; e4m3 beside FP8 `x`, else of x's type.
        x_scale: one for each row of `x`, or one in all.
        w_scale: one for each row of `w`, or one in all; or `[ceil(N / 128), ceil(K / 128)]` for blocks of e4m3, and
            then `x_scale` is `[..., ceil(K / 128)]`.
        bias: `[N]`.
        out: a tensor to write to, of any strides.
        out_dtype: bfloat16, float16 or float32; by default bfloat16 for FP8 operands, else their type.
        fast_accum: permits Hopper's narrow FP8 accumulator; False promises sums in float32.
        instance: the name of a kernel to use instead of the chosen one.
        max_sms: use no more SMs than this.
    """
    y: Tensor = DENSE.run((x, w, x_scale, w_scale, bias, out), (out_dtype, fast_accum, instance, max_sms))
    return y


def grouped_gemm(
    x: Tensor,
    w: Tensor,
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
    tensors = (x, w, x_scale, w_scale, bias, group_sizes, group_ends, out)
    y: Tensor = GROUPED.run(tensors, (out_dtype, fast_accum, instance, max_sms))
    return y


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


def _check_operands(x: View, w: View | None, dims: str) -> tuple[View, torch.dtype]:
    """Returns w, and the result's default type."""
    checks.required("x", x, OPERANDS, "[..., K]")
    fp8 = x.dtype.itemsize == 1
    if w and w.dtype in checks.E4M3S and not fp8:
        raise TypeError(f"x is {x.dtype} but w is {w.dtype}: quantize x first, or call linear")
    w = checks.required("w", w, checks.E4M3S if fp8 else (x.dtype,), dims)
    if x.shape[-1] != w.shape[-1]:
        raise ValueError(f"x {list(x.shape)} and w {list(w.shape)} must have the same K; w is {dims}")
    return w, torch.bfloat16 if fp8 else x.dtype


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


def _plan(
    planner: Planner,
    views: Sequence[View | None],
    options: tuple[Any, ...],
    result: tuple[tuple[int, ...], torch.dtype],
    describe: Callable[[View], Product | Copies | None],
    compute: Callable[..., Tensor],
) -> Plan:
    """`describe` takes the output. It gives the product, the inputs to copy first, or None if the output is unfit."""
    first, out = views[0], views[-1]
    assert first
    instance, max_sms = options[2:]
    on_gpu = first.device.type == "cuda"
    if not on_gpu and instance is None:
        return on_cpu(compute)
    builder = Builder(device_of(first), views, planner, options)
    out = out or builder.allocate(*result)
    product = describe(out)
    if product is None:
        return through_temporary(planner, options, out.index)
    if not isinstance(product, Product):
        return after_copying(planner, options, product)
    if product.blockwise and (copies := widened(product.x_scale, product.w_scale)):
        return after_copying(planner, options, copies)
    query = product.query(options[1] or product.layout == "k_grouped", max_sms)
    if out.numel and (copies := copies_for(product, query, builder.device)):
        return after_copying(planner, options, copies)
    if instance is not None:  # checked even if no kernel will run
        filled = query._replace(m=max(query.m, 1), n=max(query.n, 1), group_count=max(query.group_count, 1))
        choose(filled, builder.device, instance)
    if not on_gpu:
        return on_cpu(compute)
    if not product.groups:  # no row is in a group, and there are no weights to describe to a kernel
        return _without_groups(out, views[-1] is None)
    add(builder, product, query, instance)
    return builder.finish(out)


def _without_groups(out: View, allocate: bool) -> Plan:
    if allocate:
        return lambda *_: torch.zeros(out.shape, dtype=out.dtype, device=out.device)
    return lambda tensors, _: tensors[-1]


def plan_dense(
    x: View, w: View, x_scale: View | None, w_scale: View | None, bias: View | None, out: View | None, *options: Any
) -> Plan:
    views = (x, w, x_scale, w_scale, bias, out)
    w, default = _check_operands(x, w, "[N, K]")
    checks.gemm_options(*options[1:])
    rows, shape = x.shape[:-1], (*x.shape[:-1], w.shape[0])
    checks.within_limit("x or w", torch.Size(rows).numel(), *w.shape)
    x_scale, w_scale = _check_scales(x, w, x_scale, w_scale)
    checks.floats("bias", bias, w.shape[:1])
    dtype = checks.result_dtype(out, options[0], shape, default)

    def describe(out: View) -> Product | Copies | None:
        flat_x, flat_out = x.flattened(len(rows)), out.flattened(len(rows))
        flat_scale = x_scale and x_scale.flattened(len(rows))
        if flat_x is None:
            return {x.index: aligned_copy}
        if x_scale and flat_scale is None:
            return {x_scale.index: Tensor.contiguous}
        if flat_out is None:
            return None
        factors = (view and view.with_leading() for view in (flat_scale, w_scale, bias))
        scale_x, scale_w, offset = factors
        return Product(
            "dense", 1, flat_x.with_leading(), w.with_leading(), flat_out.with_leading(), scale_x, scale_w, offset
        )

    def compute(*tensors: Any) -> Tensor:
        return reference.deliver(reference.gemm(*tensors[:-1]), None, tensors[-1], dtype)

    return _plan(plan_dense, views, options, (shape, dtype), describe, compute)


def plan_grouped(
    x: View,
    w: View,
    x_scale: View | None,
    w_scale: View | None,
    bias: View | None,
    group_sizes: View | None,
    group_ends: View | None,
    out: View | None,
    *options: Any,
) -> Plan:
    views = (x, w, x_scale, w_scale, bias, group_sizes, group_ends, out)
    w, default = _check_operands(x, w, "[G, N, K]")
    checks.gemm_options(*options[1:])
    groups, stacked = w.shape[0], len(x.shape) == 2
    if not stacked and (len(x.shape) != 3 or x.shape[0] != groups):
        raise ValueError(f"x must be shaped [M, K] or, as w has {groups} groups, [{groups}, M, K], not {list(x.shape)}")
    if group_ends and not stacked:
        raise ValueError("group_ends needs x shaped [M, K]; give group_sizes for a padded x")
    counts = _check_counts(group_sizes, group_ends, groups, needed=stacked)
    rows, shape = x.shape[:-1], (*x.shape[:-1], w.shape[1])
    checks.within_limit("x or w", torch.Size(rows).numel(), *w.shape)
    x_scale, w_scale = _check_scales(x, w, x_scale, w_scale)
    checks.floats("bias", bias, w.shape[:2])
    dtype = checks.result_dtype(out, options[0], shape, default)
    zero_rest = out is None and counts is not None

    def describe(out: View) -> Product:
        def whole(view: View) -> View:
            return view.with_leading() if stacked else view

        layout, factors = "stacked" if stacked else "padded", (x_scale and whole(x_scale), w_scale, bias)
        return Product(layout, groups, whole(x), w, whole(out), *factors, counts, bool(group_ends), zero_rest=zero_rest)

    def compute(*tensors: Any) -> Tensor:
        return reference.deliver(*reference.grouped_gemm(*tensors[:-1]), tensors[-1], dtype)

    return _plan(plan_grouped, views, options, (shape, dtype), describe, compute)


def plan_wgrad(
    dy: View, x: View, group_sizes: View | None, group_ends: View | None, out: View | None, *options: Any
) -> Plan:
    out_dtype, accumulate, instance, max_sms = options
    checks.required("dy", dy, checks.HALVES, "[M, N]")
    checks.required("x", x, (dy.dtype,), "[M, K]")
    if dy.shape[0] != x.shape[0]:
        raise ValueError(f"dy {list(dy.shape)} and x {list(x.shape)} must have the same number of rows")
    checks.within_limit("dy or x", *dy.shape, x.shape[1])
    checks.flag("accumulate", accumulate)
    checks.gemm_options(True, instance, max_sms)
    counts = _check_counts(group_sizes, group_ends, None, needed=True)
    assert counts
    shape = (counts.shape[0], dy.shape[1], x.shape[1])
    dtype = checks.result_dtype(out, out_dtype, shape, dy.dtype)
    if accumulate and out is None:
        raise ValueError("accumulate needs a float32 out to add to")
    if accumulate and dtype != torch.float32:
        raise TypeError(f"accumulate needs out to be torch.float32, not {dtype}")

    def describe(out: View) -> Product:
        left, right = (view.permuted(1, 0).with_leading() for view in (dy, x))
        return Product(
            "k_grouped", shape[0], left, right, out, counts=counts, cumulative=bool(group_ends), accumulate=accumulate
        )

    def compute(*tensors: Any) -> Tensor:
        result = reference.grouped_gemm_wgrad(*tensors[:-1])
        return reference.deliver(result + tensors[-1] if accumulate else result, None, tensors[-1], dtype)

    return _plan(plan_wgrad, (dy, x, group_sizes, group_ends, out), options, (shape, dtype), describe, compute)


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
