"""Collectives with gradients. Each takes all its tensors at once, so every rank's backward pass keeps one order."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

Group = dist.ProcessGroup | None


def _returnable(result: Tensor) -> Tensor:
    """Traced by torch 2.11, a Function that returns a tensor which it changed in place gets zeros for its gradient."""
    return result.clone() if torch.compiler.is_compiling() else result


def _all_to_all(rows: Tensor, sent: list[int], received: list[int], group: Group) -> Tensor:
    result = rows.new_empty(sum(received), rows.shape[1])
    dist.all_to_all_single(result, rows.contiguous(), received, sent, group=group)
    return _returnable(result)


def _all_reduce(values: Tensor, group: Group) -> Tensor:
    result = values.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(result, group=group)
    return _returnable(result)


def _mark_constants(ctx: Any, results: Sequence[Tensor], needs: Sequence[bool]) -> None:
    ctx.mark_non_differentiable(*[result for result, needed in zip(results, needs, strict=True) if not needed])


class Exchange(torch.autograd.Function):
    """Sends `sent[r]` rows of each tensor to rank r, and receives `received[r]` from it."""

    @staticmethod
    def forward(ctx: Any, group: Group, sent: list[int], received: list[int], *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.way_back, ctx.needs = (received, sent, group), [tensor.requires_grad for tensor in tensors]
        results = tuple(_all_to_all(tensor, sent, received, group) for tensor in tensors)
        _mark_constants(ctx, results, ctx.needs)
        return results

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        pairs = zip(upstream, ctx.needs, strict=True)
        return None, None, None, *[_all_to_all(each, *ctx.way_back) if needed else None for each, needed in pairs]


class Shared(torch.autograd.Function):
    """Tensors that are the same on every rank, each of which finds a part of their gradients."""

    @staticmethod
    def forward(ctx: Any, group: Group, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.group, ctx.needs = group, [tensor.requires_grad for tensor in tensors]
        results = tuple(tensor.view_as(tensor) for tensor in tensors)
        _mark_constants(ctx, results, ctx.needs)
        return results

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        pairs = zip(upstream, ctx.needs, strict=True)
        return None, *[_all_reduce(each, ctx.group) if needed else None for each, needed in pairs]


class Summed(torch.autograd.Function):
    """The sum of the ranks' parts. All ranks go on alike, so each has the whole gradient."""

    @staticmethod
    def forward(ctx: Any, group: Group, part: Tensor) -> Tensor:
        return _all_reduce(part, group)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[None, Tensor]:
        return None, upstream
