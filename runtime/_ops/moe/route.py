"""From a router's logits to each token's experts and their weights."""

from collections.abc import Callable
from dataclasses import dataclass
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


@dataclass(frozen=True)
class Routing:
    """What a call asks for once the logits are there."""

    shape: tuple[int, int]  # of the ids and of the weights
    method: str
    settings: dict[str, Any]  # of the method
    bias: View | None
    valid_tokens: View | None
    outs: tuple[View | None, View | None]

    def on_cpu(self, logits_of: Callable[..., Tensor]) -> Plan:
        """`logits_of` takes the call's tensors."""

        def compute(*tensors: Any) -> Any:
            views = (self.bias, self.valid_tokens, *self.outs)
            bias, valid, out, out_weights = (tensors[view.index] if view else None for view in views)
            ids = weights = tensors[0].new_empty(self.shape)
            if ids.numel():
                ids, weights = reference.route(logits_of(*tensors), bias, self.shape[1], self.method, **self.settings)
            used = used_rows(self.shape[0], valid)
            return deliver(ids, used, out, torch.int32), deliver(weights, used, out_weights, torch.float32)

        return on_cpu(compute)

    def results(self, builder: Builder) -> tuple[View, View]:
        ids, weights = self.outs
        return ids or builder.allocate(self.shape, torch.int32), weights or builder.allocate(self.shape, torch.float32)

    @property
    def params(self) -> dict[str, Any]:
        bias, valid = vector(self.bias and self.bias.with_leading()), counts(self.valid_tokens)
        return {"bias": bias, "valid": valid, "zero_rest": not self.outs[0], **self.settings}


def check_routing(
    name: str,
    tokens: int,
    experts: int,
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
) -> Routing:
    """`name` is the argument that gives the number of experts."""
    if experts > MAX_EXPERTS:
        raise ValueError(f"{name} has {experts} experts, and the limit is {MAX_EXPERTS}")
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
    return Routing(shape, method, settings, bias, valid_tokens, (out, out_weights))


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
    options = (top_k, method, renormalize, groups, top_groups, scale, jitter_eps)
    routing = check_routing("logits", tokens, experts, bias, valid_tokens, out, out_weights, *options)
    if logits.device.type == "cpu":
        return routing.on_cpu(lambda logits, *_: logits)
    builder = Builder(request)
    ids, weights = routing.results(builder)
    if ids.numel:
        builder.launches.append(kernel.route(builder.device, logits, ids, weights, method, routing.params))
    return builder.finish(ids, weights)


OPTIONS = (
    'int top_k, str method="softmax", bool? renormalize=None, int? groups=None, int? top_groups=None, '
    "float scale=1.0, float? jitter_eps=None"
)
ROUTE = Operator(
    "route",
    plan,
    inputs="Tensor logits, Tensor? bias=None, Tensor? valid_tokens=None",
    options=OPTIONS,
    outputs=("out", "out_weights"),
    results=lambda a: [((a.logits.shape[0], a.top_k), dtype) for dtype in (torch.int32, torch.float32)],
    returns="(Tensor weights, Tensor ids)",
    reverse=True,
)
