"""The gradient of the routing weights, with the choice of experts held fixed."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from ..gemm import gemm
from .gradient_steps import first_rows
from .route import JITTER_EPS, RENORMALIZED, ROUTE
from .route_tokens import ROUTE_TOKENS


def _rivals(logits: Tensor, ids: Tensor, jitter_eps: float) -> Tensor:
    """The sparse mixer's softmax for each slot, `[T, k, E]`."""
    top, others = logits.gather(1, ids)[..., None], logits[:, None]
    own = ids[..., None] == torch.arange(logits.shape[1], device=ids.device)
    taken = own.cumsum(1).bool() & ~own
    far = top - others > 2 * jitter_eps * torch.maximum(others.abs(), top)
    return torch.where(taken | far, -torch.inf, others).softmax(-1)


def _of_logits(a: Any, logits: Tensor, upstream: Tensor) -> Tensor:
    logits, ids, method = logits.float(), a.ids.long(), a.method
    renormalize = method in RENORMALIZED if a.renormalize is None else a.renormalize
    if renormalize and method in ("softmax", "topk_softmax"):  # the same function, with no trace of the other experts
        method, renormalize = "topk_softmax", False

    if method == "softmax":
        shares = logits.softmax(-1)
        weights = shares.gather(1, ids)
    elif method == "sparse_mixer":
        shares = _rivals(logits, ids, JITTER_EPS if a.jitter_eps is None else a.jitter_eps)
        weights = shares.gather(2, ids[..., None])[..., 0]
    else:
        chosen = logits.gather(1, ids)
        weights = chosen.softmax(-1) if method == "topk_softmax" else chosen.sigmoid()

    upstream = upstream * a.scale
    if renormalize:
        total = weights.sum(-1, keepdim=True) + 1e-20
        upstream = (upstream - (upstream * weights).sum(-1, keepdim=True) / total) / total
    pull = upstream * weights
    if method == "softmax":
        result = (-shares * pull.sum(-1, keepdim=True)).scatter_add(1, ids, pull)
    elif method == "sparse_mixer":
        result = -(shares * pull[..., None]).sum(1).scatter_add(1, ids, -pull)
    else:
        push = pull.sum(-1, keepdim=True) if method == "topk_softmax" else pull
        result = torch.zeros_like(logits).scatter(1, ids, pull - weights * push)
    return first_rows(result, a.valid_tokens)


def _route(a: Any, needs: Collection[str], upstream: Tensor, _: Tensor) -> dict[str, Tensor | None]:
    return {"logits": _of_logits(a, a.logits, upstream), "bias": None}  # the bias only takes part in the choice


def _route_tokens(a: Any, needs: Collection[str], upstream: Tensor, _: Tensor) -> dict[str, Tensor | None]:
    """The forward pass keeps no logits, so this repeats its product."""
    x, w = first_rows(a.x, a.valid_tokens), a.router_weight
    d_logits = _of_logits(a, gemm(x, w, bias=a.logit_bias, out_dtype=a.logits_dtype), upstream)
    found: dict[str, Tensor | None] = {"bias": None}
    if "logit_bias" in needs:
        found["logit_bias"] = d_logits.sum(0)
    d_logits = d_logits.to(x.dtype)
    if "x" in needs:
        found["x"] = gemm(d_logits, w.T)
    if "router_weight" in needs:
        wanted = a.wanted["router_weight"]
        if wanted.transposed:
            found["router_weight"] = gemm(x.T, d_logits.T, out_dtype=wanted.out_dtype).T
        else:
            found["router_weight"] = gemm(d_logits.T, x.T, out_dtype=wanted.out_dtype)
    return found


ROUTE.differentiate(_route, saved_for={"bias": []}, results={"ids": 1})
ROUTE_TOKENS.differentiate(_route_tokens, saved_for={"bias": []}, results={"ids": 1})
