"""Routing and the stages of a mixture of experts in plain PyTorch, for CPU tensors. Arguments have been checked."""

import torch
from torch import Tensor

from ..._core.vocabulary import Activation
from ..._formats.activations import formula_of
from ..results import used_rows


def _ranked(scores: Tensor) -> Tensor:
    """Indices from the best down: NaN first, and the lower of equals first."""
    return scores.argsort(dim=-1, descending=True, stable=True)


def _in_best_groups(scores: Tensor, order: Tensor, groups: int, top_groups: int) -> Tensor:
    """`order` with the experts of the losing groups moved to its end."""
    size = scores.shape[1] // groups
    sums = scores.unflatten(1, (groups, size)).topk(2).values.sum(-1)
    lost = torch.ones_like(sums, dtype=torch.bool).scatter_(1, _ranked(sums)[:, :top_groups], False)
    return order.gather(1, lost.gather(1, order // size).argsort(dim=-1, stable=True))


def _sparse_mixer(ranked: Tensor, top_k: int, jitter_eps: float) -> Tensor:
    weights = []
    for slot in range(top_k):
        top, others = ranked[:, slot, None], ranked[:, slot:]
        far = top - others > 2 * jitter_eps * torch.maximum(others.abs(), top)
        weights.append(1 / (others - top).exp().masked_fill(far, 0).sum(-1))
    return torch.stack(weights, -1)


def route(
    logits: Tensor,
    bias: Tensor | None,
    top_k: int,
    method: str,
    renormalize: bool,
    groups: int,
    top_groups: int,
    scale: float,
    jitter_eps: float,
) -> tuple[Tensor, Tensor]:
    scores = logits = logits.float().contiguous()
    if method == "grouped_sigmoid":
        scores = logits.double().sigmoid().float()  # float32's last bit differs along a row, which would break ties
        scores = scores if bias is None else scores + bias
    order = _ranked(scores)
    ids = (_in_best_groups(scores, order, groups, top_groups) if groups else order)[:, :top_k]
    if method == "softmax":
        weights = logits.softmax(-1).gather(1, ids)
    elif method == "topk_softmax":
        weights = logits.gather(1, ids).softmax(-1)
    elif method == "sparse_mixer":
        weights = _sparse_mixer(logits.gather(1, order), top_k, jitter_eps)
    else:
        weights = logits.gather(1, ids).sigmoid()
    if renormalize:
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
    return ids, weights * scale


def take(x: Tensor, index: Tensor, absent: int = 0) -> Tensor:
    """x[index], with `absent` where the index is out of range."""
    result = x.new_full((*index.shape, *x.shape[1:]), absent)
    exists = (index >= 0) & (index < len(x))
    result[exists] = x[index[exists]]
    return result


def local_ids(ids: Tensor, experts: int, expert_map: Tensor | None, first_expert: int, valid: Tensor | None) -> Tensor:
    """Each pair's local expert, or `experts` if it is dropped."""
    local = ids.long() - first_expert if expert_map is None else take(expert_map, ids, -1).long()
    kept = (local >= 0) & (local < experts)
    if (used := used_rows(len(ids), valid)) is not None:
        kept &= used[:, None]
    return local.where(kept, experts)


def sort_pairs(local: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """The experts' sizes, the pair of each sorted row with the dropped ones last, and each pair's row."""
    order = local.flatten().argsort(stable=True)
    sizes = local.flatten().bincount(minlength=experts)[:experts]
    return sizes, order, order.argsort().view(local.shape).where(local < experts, -1)


def gather(x: Tensor, index: Tensor, scale: Tensor | None) -> Tensor:
    rows = take(x, index).float()
    return rows if scale is None else rows * scale.where((index >= 0) & (index < len(x)), 1)[:, None]


def activate(gate: Tensor, up: Tensor | None, activation: Activation) -> Tensor:
    return formula_of(activation).apply(gate.float().contiguous(), None if up is None else up.float())


def combine(y: Tensor, positions: Tensor, weights: Tensor | None) -> Tensor:
    result = y.new_zeros(len(positions), y.shape[1], dtype=torch.float32)
    for slot in range(positions.shape[1]):
        result += gather(y, positions[:, slot], None if weights is None else weights[:, slot])
    return result


def scatter_add(y: Tensor, index: Tensor, scale: Tensor | None, valid: Tensor | None, out: Tensor) -> Tensor:
    kept = local_ids(index[:, None], len(out), None, 0, valid).flatten() < len(out)
    dtype = torch.float32 if y.is_floating_point() else y.dtype
    rows = y[kept].to(dtype) if scale is None else y[kept].float() * scale[kept, None]
    targets, places = index[kept].unique(return_inverse=True)
    out[targets] = out[targets].to(dtype).index_add_(0, places, rows).to(out.dtype)
    return out
