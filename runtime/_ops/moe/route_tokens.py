"""From tokens to their experts and weights: the router's product together with its top-k."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..._core import checks
from ..._core.plan import Builder, Plan, Request
from ..._core.product import Product
from ..._core.public import public
from ..._core.view import View
from ..._dispatch.operator import Operator
from ..._families import route, router
from ..._select.paths import one_launch_pays
from ..gemm import reference
from ..gemm.launch import add_product, copies_for
from .route import OPTIONS, check_routing


@public("gemmsmith.moe")
def route_tokens(
    x: Tensor,
    router_weight: Tensor,
    top_k: int,
    *,
    logit_bias: Tensor | None = None,
    logits_dtype: torch.dtype | None = None,
    method: str = "softmax",
    renormalize: bool | None = None,
    valid_tokens: Tensor | None = None,
    bias: Tensor | None = None,
    groups: int | None = None,
    top_groups: int | None = None,
    scale: float = 1.0,
    jitter_eps: float | None = None,
    out: tuple[Tensor, Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns `route(x @ router_weight.T + logit_bias, top_k, ...)`, from one kernel where that is faster.

    `route` describes the results and the other arguments.

    Args:
        x: `[T, H]` in bfloat16 or float16.
        router_weight: `[E, H]` of the same type, with E up to 1024.
        logit_bias: `[E]`, the bias of the router's linear layer. Unlike `bias`, it is part of the logits.
        logits_dtype: what the logits are rounded to before routing: bfloat16, float16 or float32. The default is x's.
    """
    outs = checks.pair(out, "(ids, weights)")
    options = (top_k, method, renormalize, groups, top_groups, scale, jitter_eps, logits_dtype)
    result: tuple[Tensor, Tensor] = ROUTE_TOKENS.run((x, router_weight, logit_bias, bias, valid_tokens, *outs), options)
    return result


def plan(
    request: Request,
    x: View,
    router_weight: View,
    logit_bias: View | None,
    bias: View | None,
    valid_tokens: View | None,
    out: View | None,
    out_weights: View | None,
    top_k: Any,
    method: Any,
    renormalize: Any,
    groups: Any,
    top_groups: Any,
    scale: Any,
    jitter_eps: Any,
    logits_dtype: Any,
) -> Plan:
    tokens, hidden = checks.required("x", x, checks.HALVES, "[T, H]").shape
    experts, _ = checks.required("router_weight", router_weight, (x.dtype,), "[E, H]").shape
    checks.shaped("router_weight", router_weight, (experts, hidden))
    checks.within_limit("x", tokens, 2 * hidden)
    checks.floats("logit_bias", logit_bias, (experts,))
    dtype = x.dtype if logits_dtype is None else logits_dtype
    checks.dtype_in("logits_dtype", dtype, checks.FLOATS)
    options = (top_k, method, renormalize, groups, top_groups, scale, jitter_eps)
    routing = check_routing("router_weight", tokens, experts, bias, valid_tokens, out, out_weights, *options)
    if x.device.type == "cpu":
        return routing.on_cpu(lambda x, w, logit_bias, *_: reference.gemm(x, w, bias=logit_bias).to(dtype))

    builder = Builder(request)
    device, (ids, weights) = builder.device, routing.results(builder)
    if not ids.numel:
        return builder.finish(ids, weights)
    stand_in = View.contiguous(0, (1, tokens, experts), dtype, x.device)
    operands = (x.with_leading(), router_weight.with_leading(), stand_in)
    product = Product("dense", 1, *operands, bias=logit_bias and logit_bias.with_leading())
    if (split := router.split(product, device)) and one_launch_pays(product, split, device):
        builder.launches.append(router.launch(device, split, product, ids, weights, method, routing.params))
        return builder.finish(ids, weights)

    logits = builder.scratch((tokens, experts), dtype)
    product = replace(product, out=logits.with_leading())
    query = product.query(fast_accum=True)
    if copies := copies_for(product, query, device):
        return request.after_copying(copies)
    add_product(builder, product, query)
    builder.launches.append(route.route(device, logits, ids, weights, method, routing.params))
    return builder.finish(ids, weights)


ROUTE_TOKENS = Operator(
    "route_tokens",
    plan,
    inputs="Tensor x, Tensor router_weight, Tensor? logit_bias=None, Tensor? bias=None, Tensor? valid_tokens=None",
    options=f"{OPTIONS}, ScalarType? logits_dtype=None",
    outputs=("out", "out_weights"),
    results=lambda a: [((a.x.shape[0], a.top_k), dtype) for dtype in (torch.int32, torch.float32)],
    returns="(Tensor weights, Tensor ids)",
    reverse=True,
    operands=("x", "router_weight"),
)
