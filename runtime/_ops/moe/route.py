"""From a router's logits to each token's experts and their weights."""

from typing import Any

import torch
from torch import Tensor

from ..._core import checks
from ..._core.plan import Builder, Plan, Request, on_cpu
from ..._core.public import public
from ..._core.view import View
from ..._dispatch.operator import Operator
from ..._families import route as kernel
from ..._families.params import counts, vector
from ..results import deliver, used_rows
from . import reference

METHODS = ("softmax", "topk_softmax", "sigmoid", "grouped_sigmoid", "sparse_mixer")
RENORMALIZED = ("softmax", "grouped_sigmoid")  # by default
JITTER_EPS = 0.01
MAX_EXPERTS = 1024
MAX_CHOICES = 32  # of slots and of groups: each has a lane of a warp


@public("gemmsmith")
def route(
    logits: Tensor,
    top_k: int,
    *,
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
    """Returns int32 `ids` and float32 `weights`, both `[T, top_k]`, best first. Ties go to the lower expert.

    Args:
        logits: `[T, E]` in bfloat16, float16 or float32, with E up to 1024.
        top_k: up to 32.
        method: `softmax`, `topk_softmax` (gpt-oss), `sigmoid` (Llama 4), `grouped_sigmoid` (DeepSeek-V3) or
            `sparse_mixer` (Phi-3.5-MoE).
        renormalize: make a token's weights sum to 1. The default is yes for `softmax` and `grouped_sigmoid` only.
        valid_tokens: how many tokens count, on the device. The others are zero in a new result and untouched in `out`.
        bias: for `grouped_sigmoid`, `[E]`; added to the scores for the choice, but not to the weights.
        groups: for `grouped_sigmoid`, how many equal groups the experts form.
        top_groups: how many of those a token may choose from.
        scale: multiplies the weights last.
        jitter_eps: for `sparse_mixer`; 0.01 by default.
        out: an `(ids, weights)` pair to write to.
    """
    outs = checks.pair(out, "(ids, weights)")
    options = (top_k, method, renormalize, groups, top_groups, scale, jitter_eps)
    result: tuple[Tensor, Tensor] = ROUTE.run((logits, bias, valid_tokens, *outs), options)
    return result


def _candidates(experts: int, groups: Any, top_groups: Any) -> int:
    """Checks the grouping, and returns how many experts it leaves a token."""
    if groups is None and top_groups is None:
        return experts
    if groups is None or top_groups is None:
        raise ValueError(f"groups and top_groups must be given together, not as {groups} and {top_groups}")
    checks.whole("groups", groups, 1)
    checks.whole("top_groups", top_groups, 1)
    if groups > MAX_CHOICES or experts % groups or experts < 2 * groups:
        raise ValueError(
            f"groups must cut the {experts} experts into at most {MAX_CHOICES} equal parts of 2 or more, not {groups}"
        )
    if top_groups > groups:
        raise ValueError(f"top_groups must be at most the {groups} groups, not {top_groups}")
    return int(experts // groups * top_groups)


def plan(
    request: Request,
    logits: View,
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
) -> Plan:
    tokens, experts = checks.required("logits", logits, checks.FLOATS, "[T, E]").shape
    checks.within_limit("logits", tokens)
    if experts > MAX_EXPERTS:
        raise ValueError(f"logits has {experts} experts, and the limit is {MAX_EXPERTS}")
    checks.choice("method", method, METHODS)
    checks.only_for(["grouped_sigmoid"], method, bias=bias, groups=groups, top_groups=top_groups)
    checks.only_for(["sparse_mixer"], method, jitter_eps=jitter_eps)
    checks.whole("top_k", top_k, 0)
    if top_k > (most := min(_candidates(experts, groups, top_groups), MAX_CHOICES)):
        raise ValueError(f"top_k must be at most {most}, not {top_k}")
    if renormalize is None:
        renormalize = method in RENORMALIZED
    checks.flag("renormalize", renormalize)
    checks.floats("bias", bias, (experts,))
    checks.one_count("valid_tokens", valid_tokens)
    settings: dict[str, Any] = {
        "renormalize": renormalize,
        "groups": 0 if groups == top_groups else groups,
        "top_groups": top_groups or 0,
        "scale": checks.number("scale", scale),
        "jitter_eps": JITTER_EPS if jitter_eps is None else checks.number("jitter_eps", jitter_eps),
    }
    if settings["jitter_eps"] < 0:
        raise ValueError(f"jitter_eps must be at least 0, not {jitter_eps}")
    shape = (tokens, top_k)
    if out and out_weights:
        checks.output("out[0]", out, shape, (torch.int32,))
        checks.output("out[1]", out_weights, shape, (torch.float32,))

    if logits.device.type == "cpu":

        def compute(logits: Tensor, bias: Tensor | None, valid: Tensor | None, *outs: Tensor | None) -> Any:
            ids = weights = logits.new_empty(shape)
            if tokens * top_k:
                ids, weights = reference.route(logits, bias, top_k, method, **settings)
            used = used_rows(tokens, valid)
            return deliver(ids, used, outs[0], torch.int32), deliver(weights, used, outs[1], torch.float32)

        return on_cpu(compute)

    builder = Builder(request)
    ids, weights = out or builder.allocate(shape, torch.int32), out_weights or builder.allocate(shape, torch.float32)
    if ids.numel:
        params = {"bias": vector(bias and bias.with_leading()), "valid": counts(valid_tokens), "zero_rest": not out}
        builder.launches.append(kernel.route(builder.device, logits, ids, weights, method, params | settings))
    return builder.finish(ids, weights)


ROUTE = Operator(
    "route",
    plan,
    inputs="Tensor logits, Tensor? bias=None, Tensor? valid_tokens=None",
    options='int top_k, str method="softmax", bool? renormalize=None, int? groups=None, int? top_groups=None, '
    "float scale=1.0, float? jitter_eps=None",
    outputs=("out", "out_weights"),
    results=lambda a: [((a.logits.shape[0], a.top_k), dtype) for dtype in (torch.int32, torch.float32)],
    returns="(Tensor weights, Tensor ids)",
    reverse=True,
)
