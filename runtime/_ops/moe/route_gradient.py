"""The gradient of the routing weights, with the choice of experts held fixed."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from .gradient_steps import first_rows
from .route import JITTER_EPS, RENORMALIZED, ROUTE


def _rivals(logits: Tensor, ids: Tensor, jitter_eps: float) -> Tensor:
    """The sparse mixer's softmax for each slot, `[T, k, E]`."""
    top, others = logits.gather(1, ids)[..., None], logits[:, None]
    own = ids[..., None] == torch.arange(logits.shape[1], device=ids.device)
    taken = own.cumsum(1).bool() & ~own
    far = top - others > 2 * jitter_eps * torch.maximum(others.abs(), top)
    return torch.where(taken | far, -torch.inf, others).softmax(-1)


def _backward(a: Any, needs: Collection[str], upstream: Tensor, _: Tensor) -> dict[str, Tensor | None]:
    logits, ids, method = a.logits.float(), a.ids.long(), a.method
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
    return {"logits": first_rows(result, a.valid_tokens), "bias": None}  # the bias only takes part in the choice


ROUTE.differentiate(_backward, saved_for={"bias": []}, results={"ids": 1})
