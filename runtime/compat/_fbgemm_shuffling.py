"""MSLK's reordering of the rows that ranks exchange: from rank by rank to expert by expert, and back."""

from typing import NamedTuple

import torch
from torch import Tensor

from .. import moe
from .._core.public import public
from . import _checks
from ._runs import clamped_ends, sources


class _Runs(NamedTuple):
    """The rows of each rank for each kept expert. All are `[EP, kept experts]`."""

    sizes: Tensor
    starts_by_rank: Tensor
    starts_by_expert: Tensor


def _runs(tokens: Tensor, token_counts: Tensor, start: int | None, end: int | None, is_padded: bool) -> _Runs:
    _checks.tensor("tokens", tokens, "[T, D]")
    _checks.counts("token_counts", token_counts, "[EP, E]")
    rows, (ranks, experts) = tokens.shape[0], token_counts.shape
    kept = slice(*_checks.expert_range("expert_start and expert_end", start, end, experts))
    if is_padded and (not ranks or rows % ranks):
        raise ValueError(f"is_padded needs an equal share for each of {ranks} ranks, but tokens has {rows} rows")
    ends = clamped_ends(token_counts, rows // ranks) if is_padded else clamped_ends(token_counts.flatten(), rows)
    starts = torch.nn.functional.pad(ends, (1, 0))[..., :-1]
    sizes, starts = (ends - starts).view(ranks, experts)[:, kept], starts.reshape(ranks, experts)[:, kept]
    if is_padded:
        starts = starts + torch.arange(ranks, device=starts.device)[:, None] * (rows // ranks)
    return _Runs(sizes, starts, sizes.T.flatten().cumsum(0).view(sizes.T.shape).T - sizes)


@public("gemmsmith.compat.fbgemm")
def combine_shuffling(
    tokens: Tensor,
    token_counts: Tensor,
    expert_start: int | None = None,
    expert_end: int | None = None,
    is_padded: bool = False,
) -> tuple[Tensor, Tensor]:
    """Packs the rows of these experts, expert by expert. Returns them, and each expert's count followed by their sum.

    `tokens` holds one rank after another, each with the `token_counts[rank]` rows of its experts in turn. With
    `is_padded` every rank has an equal share of the rows.
    """
    sizes, by_rank, by_expert = _runs(tokens, token_counts, expert_start, expert_end, is_padded)
    totals = torch.cat((sizes.sum(0), sizes.sum()[None])).to(token_counts.dtype)
    return moe.gather(tokens, sources(by_rank.T, by_expert.T, sizes.T, tokens.shape[0])), totals


@public("gemmsmith.compat.fbgemm")
def split_shuffling(
    tokens: Tensor,
    token_counts: Tensor,
    expert_start: int | None = None,
    expert_end: int | None = None,
    is_padded: bool = False,
    init_with_zeros: bool = False,
) -> Tensor:
    """The inverse of `combine_shuffling`. The other rows are zero even where the flag permits anything."""
    sizes, by_rank, by_expert = _runs(tokens, token_counts, expert_start, expert_end, is_padded)
    result: Tensor = moe.gather(tokens, sources(by_expert, by_rank, sizes, tokens.shape[0]))
    return result
