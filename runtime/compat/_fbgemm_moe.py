"""FBGEMM's operators for a mixture of experts."""

from typing import Any

import torch
from torch import Tensor

from .. import moe
from .._core import checks
from .._core.device import own_e4m3
from .._core.public import public
from .._ops.quantize import quantize_rowwise
from . import _checks
from ._fbgemm_quantize import EPS
from ._products import refuse_int8


@public("gemmsmith.compat.fbgemm")
def index_shuffling(
    routing_scores: Tensor,
    expert_index_start: int | None = None,
    expert_index_end: int | None = None,
    valid_token_count: Tensor | None = None,
    top_k: int = 1,
) -> tuple[Tensor, Tensor, Tensor]:
    """Picks each token's best experts. Returns the counts, and each kept pair's expert and token, sorted by expert.

    The counts are `[E + 2]`: each expert's pairs, then T, then the pairs kept. Expert indices count from the start.
    """
    _checks.tensor("routing_scores", routing_scores, "[T, E]")
    tokens, experts = routing_scores.shape
    names = "expert_index_start and expert_index_end"
    start, end = _checks.expert_range(names, expert_index_start, expert_index_end, experts)
    ids, _ = moe.route(routing_scores.detach(), top_k, method="sigmoid")
    counts, row_experts, row_tokens = ids.new_zeros(experts + 2 + 2 * tokens * top_k).split(
        (experts + 2, tokens * top_k, tokens * top_k)
    )
    counts[experts].fill_(tokens)
    out = moe.SortedPairs(counts[start:end], counts[-1:], row_tokens, row_experts, torch.empty_like(ids))
    moe.sort_pairs(ids, end - start, first_expert=start, valid_tokens=valid_token_count, out=out)
    return counts, row_experts, row_tokens


def _e4m3_for(rows: Tensor) -> torch.dtype:
    """torch.compile cannot follow a question to the card, but it can read the type of a result that nothing uses."""
    return quantize_rowwise(rows[:0])[0].dtype if torch.compiler.is_compiling() else own_e4m3(rows.device)


def _gather(x: Tensor, tokens: Tensor, experts: Tensor, scores: Tensor, **keywords: Any) -> Any:
    _checks.tensor("x", x, "[T, D]")
    _checks.tensor("token_indices", tokens, "[a]")
    _checks.tensor("expert_indices", experts, "[a]")
    _checks.tensor("scores", scores, "[T, E]")
    if tokens.shape != experts.shape or scores.shape[0] != x.shape[0]:
        raise ValueError(
            f"token_indices {list(tokens.shape)} must be as long as expert_indices {list(experts.shape)}, "
            f"and scores {list(scores.shape)} as x {list(x.shape)}"
        )
    # Indices past the valid count may hold anything, which torch's indexing would not survive.
    places = torch.add(experts, tokens.long() if scores.numel() > checks.MAX_SIZE else tokens, alpha=scores.shape[1])
    return moe.gather(x, tokens, moe.gather(scores.reshape(-1, 1), places)[:, 0], **keywords)


@public("gemmsmith.compat.fbgemm")
def gather_scale_dense_tokens(
    x: Tensor, token_indices: Tensor, expert_indices: Tensor, scores: Tensor, valid_token_count: Tensor | None = None
) -> Tensor:
    """Row i is `x[t] * scores[t, e]`, for the token t and the expert e at place i."""
    result: Tensor = _gather(x, token_indices, expert_indices, scores, valid_rows=valid_token_count)
    return result


@public("gemmsmith.compat.fbgemm")
def gather_scale_quant_dense_tokens(
    x: Tensor,
    token_indices: Tensor,
    expert_indices: Tensor,
    scores: Tensor,
    scale_ub: Tensor | None = None,
    valid_token_count: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`gather_scale_dense_tokens`, quantized per row."""
    _checks.tensor("x", x)
    keywords = {"out_dtype": _e4m3_for(x), "scale_ub": scale_ub, "min_amax": EPS, "valid_rows": valid_token_count}
    result: tuple[Tensor, Tensor] = _gather(x, token_indices, expert_indices, scores, **keywords)
    return result


@public("gemmsmith.compat.fbgemm")
def scatter_add_dense_tokens(
    out_tokens: Tensor, in_tokens: Tensor, token_indices: Tensor, valid_token_count: Tensor | None = None
) -> None:
    """Adds `in_tokens[i]` to `out_tokens[token_indices[i]]`."""
    moe.scatter_add(in_tokens, token_indices, out=out_tokens, valid_rows=valid_token_count)


@public("gemmsmith.compat.fbgemm")
def scatter_add_padded_tokens(
    in_tokens: Tensor, token_counts: Tensor, token_indices: Tensor, out_tokens: Tensor
) -> None:
    """Adds `in_tokens[r, i]` to `out_tokens[token_indices[i]]`, where rank r holds the expert of sorted pair i."""
    _checks.tensor("in_tokens", in_tokens, "[EP, T * k, D]")
    _checks.counts("token_counts", token_counts, "[E]")
    ranks, pairs, _ = in_tokens.shape
    _checks.shaped("token_indices", token_indices, (pairs,))
    if not ranks or token_counts.shape[0] % ranks:
        raise ValueError(f"token_counts has {token_counts.shape[0]} experts, which {ranks} ranks cannot share equally")
    sizes = token_counts.clamp(0, pairs).reshape(ranks, token_counts.shape[0] // ranks).sum(1, keepdim=True)
    ends, places = sizes.cumsum(0), torch.arange(pairs, device=in_tokens.device)
    targets = token_indices.where((ends - sizes <= places) & (places < ends), -1)
    moe.scatter_add(in_tokens.flatten(0, 1), targets.flatten(), out=out_tokens)


@public("gemmsmith.compat.fbgemm")
def scatter_add_along_first_dim(Dst: Tensor, Src: Tensor, Index: Tensor) -> None:
    """Adds `Src[i]` to `Dst[Index[i]]`."""
    moe.scatter_add(Src, Index, out=Dst)


@public("gemmsmith.compat.fbgemm")
def silu_mul(x0: Tensor, x1: Tensor, valid_token_count: Tensor | None = None) -> Tensor:
    """`silu(x0) * x1`."""
    _checks.tensor("x1", x1)
    result: Tensor = moe.activate(x0, x1, valid_rows=valid_token_count)
    return result


@public("gemmsmith.compat.fbgemm")
def silu_mul_quant(
    x0: Tensor, x1: Tensor, scale_ub: Tensor | None = None, valid_token_count: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """`silu_mul`, quantized per row."""
    _checks.tensor("x1", x1)
    q, scale = moe.activate(
        x0, x1, out_dtype=_e4m3_for(x1), scale_ub=scale_ub, min_amax=EPS, valid_rows=valid_token_count
    )
    return q, scale


@public("gemmsmith.compat.fbgemm")
def fused_moe(
    input: Tensor,
    gate_up_weight: Tensor,
    down_weight: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    input_scales: Tensor | None = None,
    gate_up_scales: Tensor | None = None,
    down_scales: Tensor | None = None,
    smooth_scales: Tensor | None = None,
    block_m: int = 32,
    gate_only: bool = True,
    fused_quant: int = 0,
) -> Tensor:
    """A SiLU expert layer on plain weights, not on CK's permuted ones. The tile is chosen here, not by `block_m`."""
    scales = {"input_scales": input_scales, "gate_up_scales": gate_up_scales, "down_scales": down_scales}
    _checks.absent("fused_moe", **scales, smooth_scales=smooth_scales)
    if fused_quant:
        raise ValueError(f"fused_quant must be 0, not {fused_quant}; gemmsmith.Experts takes FP8 weights")
    _checks.tensor("gate_up_weight", gate_up_weight, "[E, I or 2I, H]")
    _checks.tensor("down_weight", down_weight, "[E, H, I]")
    if gate_up_weight.shape[1] != (rows := down_weight.shape[2] * (1 if gate_only else 2)):
        raise ValueError(f"with gate_only={gate_only}, gate_up_weight needs {rows} rows, not {gate_up_weight.shape[1]}")
    refuse_int8("gate_up_weight", gate_up_weight)
    return moe.experts(input, topk_ids, topk_weights, gate_up_weight, down_weight)
