"""From the gradient of an expert layer's result, back through the second projection and the activation."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..._core import checks
from ..._core.plan import Builder, Plan, Request, Tensors, aligned_copy, call, on_cpu
from ..._core.product import Gather, HiddenRows, Product
from ..._core.view import View, ceil_div
from ..._dispatch.operator import Layout, Operator
from ..._families import hidden_gradient as kernel
from ..._families.rows import is_aligned
from ..._formats.activations import checked_activation
from ..._select.choose import choose
from ..._select.legal import has_kind
from ..gemm import reference as products
from ..gemm.launch import add_choice, add_product
from ..results import deliver
from . import hidden_gradient, reference
from .sorted_tokens import add_sorted_copy, can_gather, check_sorted


def _layouts(preactivation: Any, down: Any) -> list[Layout]:
    count, dtype = preactivation.shape[0], preactivation.dtype
    return [(tuple(preactivation.shape), dtype), ((count,), torch.float32), ((count, down.shape[2]), dtype)]


def _with_summed_weights(fused: Plan) -> Plan:
    """Each column of tiles has its own share of a weight's gradient."""

    def run(tensors: Tensors, pointers: list[int]) -> tuple[Tensor, ...]:
        d_preactivation, shares, hidden = fused(tensors, pointers)
        return d_preactivation, shares.sum(0), hidden

    return run


def plan(
    request: Request,
    dy: View,
    down: View,
    preactivation: View,
    weights: View | None,
    tokens: View,
    sizes: View,
    total: View,
    activation: Any,
    alpha: Any,
    limit: Any,
    interleaved: Any,
    instance: str | None = None,
) -> Plan:
    """Its results are those of `hidden_gradient` with `d_hidden = dy[tokens] @ down`.

    The rows of no expert may hold anything. `instance`, which the operator lacks, lets tests name the kernel.
    """
    checks.required("dy", dy, checks.HALVES, "[T, H]")
    experts, _, inner = checks.required("down", down, (dy.dtype,), "[E, H, I]").shape
    count, width = checks.required("preactivation", preactivation, (dy.dtype,), "[R, 2I]").shape
    checks.within_limit("dy or preactivation", *dy.shape, count, width)
    check_sorted(count, tokens, sizes, total)
    checks.shaped("down", down, (sizes.shape[0], dy.shape[1], inner))
    checks.flag("interleaved", interleaved)
    gated = width == 2 * inner
    checks.shaped("preactivation", preactivation, (count, (1 + (gated or interleaved)) * inner))
    if weights:
        checks.shaped("weights", checks.required("weights", weights, (torch.float32,), "[R]"), (count,))
    formula = checked_activation(activation, alpha, limit)

    if dy.device.type == "cpu":

        def compute(dy: Tensor, down: Tensor, both: Tensor, weights: Any, tokens: Tensor, *counts: Tensor) -> Any:
            rows = reference.gather(dy, tokens, None)
            d_hidden = deliver(*products.grouped_gemm(rows, down.mT, sizes=counts[0]), None, dy.dtype)
            options = (activation, alpha, limit, gated, interleaved, True)
            return call(hidden_gradient.plan, (both, d_hidden, weights, counts[1]), options)

        return on_cpu(compute)

    if not (down.runs_along(1) or down.runs_along(2)):
        return request.after_copying({down.index: aligned_copy})
    builder = Builder(request)
    of_preactivation, of_weights, of_hidden = _layouts(preactivation, down)
    d_preactivation, hidden = builder.allocate(*of_preactivation), builder.allocate(*of_hidden)
    product = Product(
        "stacked", experts, dy.with_leading(), down.permuted(0, 2, 1), hidden.with_leading(), counts=sizes
    )

    fused = replace(product, gather=Gather(tokens))
    query = fused.query(True)._replace(epilogue="hidden_gradient")
    is_plain = preactivation.strides == d_preactivation.strides and is_aligned(preactivation, hidden)
    is_plain &= not weights or weights.runs_along(0, weights.dtype.itemsize)
    if experts and hidden.numel and is_plain and can_gather(dy, tokens) and has_kind(query, builder.device):
        choice = choose(query, builder.device, instance)
        shares = builder.allocate((ceil_div(inner, choice.instance.result_cols), count), torch.float32)
        fused = replace(
            fused, hidden_rows=HiddenRows(preactivation, weights, d_preactivation, shares, formula, interleaved)
        )
        add_choice(builder, fused, query, choice)
        return _with_summed_weights(builder.finish(d_preactivation, shares, hidden))

    d_weights = builder.allocate(*of_weights)
    product = replace(product, x=add_sorted_copy(builder, dy, tokens, total).with_leading())
    if experts:
        add_product(builder, product, product.query(True), instance)
    if count:
        matrices = kernel.Matrices(preactivation, hidden, d_preactivation, hidden)
        options = {"activation": formula, "gated": gated, "interleaved": interleaved}
        builder.launches.append(kernel.differentiate(builder.device, matrices, weights, total, d_weights, **options))
    return builder.finish(d_preactivation, d_weights, hidden)


DOWN_GRADIENT = Operator(
    "down_gradient",
    plan,
    inputs="Tensor dy, Tensor down, Tensor preactivation, Tensor? weights, Tensor tokens, Tensor sizes, Tensor total",
    options='str activation="silu", float? alpha=None, float? limit=None, bool interleaved=False',
    outputs=(),
    results=lambda a: _layouts(a.preactivation, a.down),
    returns="Tensor[]",
)
