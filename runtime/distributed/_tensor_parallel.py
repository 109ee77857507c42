"""Each rank holds a slice of every expert's inner dimension."""

from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor

from .._core.checks import is_blockwise
from .._core.public import public
from .._core.sharding import inner_share
from .._core.view import ceil_div
from .._core.vocabulary import BLOCK
from .._formats.packed_weight import PackedWeight
from .._ops.moe.module import Experts
from ._collectives import Group, Shared, Summed
from ._shards import place, rebuilt, sizes


@public("gemmsmith.distributed", formerly="distributed._tensor_parallel")
class TensorParallel(torch.nn.Module):
    """Called like `Experts`, with the same tokens and routing on every rank. Every rank gets the whole result.

    Args:
        experts: this rank's slice: some gate rows, the matching up rows and those columns of `down`. Only rank 0's
            may have a `down_bias`.
        group: the ranks; all of them by default.
    """

    def __init__(self, experts: Experts, group: Group = None) -> None:
        super().__init__()
        sizes(experts)
        if place(group)[0] and experts.down_bias is not None:
            raise ValueError("only the experts of the group's rank 0 may have a down_bias, or it is added many times")
        self.experts, self.group = experts, group

    @classmethod
    def shard(cls, experts: Experts, group: Group = None) -> Self:
        """Copies this rank's slice out of a whole layer."""
        (count, _, inner), (rank, ranks) = sizes(experts), place(group)
        packed = isinstance(down := experts.down, PackedWeight)
        group_size = down.group_size if isinstance(down, PackedWeight) else None
        blocks = [
            f"{name}_scale"
            for name in ("gate_up", "down")
            if not packed and is_blockwise(getattr(experts, f"{name}_scale"), getattr(experts, name))
        ]
        gate_up: Any = experts.gate_up
        rows = gate_up.shape[1]
        if "gate_up_scale" in blocks and inner % BLOCK and rows != inner and not experts.interleaved:
            raise ValueError(
                f"the inner size of {inner} is no multiple of {BLOCK}, so the blocks of gate_up_scale do not begin "
                "with the up rows and cannot be cut with them; use ExpertParallel"
            )
        own = inner_share(inner, rank, ranks, BLOCK if blocks else group_size or 1)

        def part(name: str, tensor: Any, dim: int, start: int, stop: int) -> Any:
            first, last = (ceil_div(each, BLOCK if name in blocks else 1) for each in (start, stop))
            return tensor.narrow(dim, first, last - first)

        def cut(name: str, tensor: Any) -> Any:
            if name == "down" or (name == "down_scale" and name in blocks):
                return part(name, tensor, 2, own.start, own.stop)
            if name == "down_bias" and rank:
                return None
            if not name.startswith("gate_up") or (name not in blocks and tensor.shape[:2] != (count, rows)):
                return tensor
            if rows == inner:
                return part(name, tensor, 1, own.start, own.stop)
            if experts.interleaved:
                return part(name, tensor, 1, 2 * own.start, 2 * own.stop)
            halves = [part(name, tensor, 1, first + own.start, first + own.stop) for first in (0, inner)]
            return PackedWeight.cat(halves) if isinstance(tensor, PackedWeight) else torch.cat(halves, 1)

        return cls(rebuilt(experts, cut), group)

    def forward(self, x: Tensor, ids: Tensor, weights: Tensor, *, valid_tokens: Tensor | None = None) -> Tensor:
        if torch.is_grad_enabled() and isinstance(x, Tensor) and isinstance(weights, Tensor):
            x, weights = Shared.apply(self.group, x, weights)
        result: Tensor = self.experts(x, ids, weights, valid_tokens=valid_tokens)
        if result.requires_grad:
            result = Summed.apply(self.group, result)
        else:
            dist.all_reduce(result, group=self.group)
        return result
