"""Each rank holds a slice of every expert's inner dimension."""

from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor

from .._core.checks import is_blockwise
from .._core.public import public
from .._core.sharding import STEP, share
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
        if group_size and inner < group_size * ranks:
            raise ValueError(
                f"down is a PackedWeight, so each of the {ranks} ranks needs whole groups of {group_size}, "
                f"but the inner size is {inner}"
            )
        blocks = [
            f"{name}_scale"
            for name in ("gate_up", "down")
            if not packed and is_blockwise(getattr(experts, f"{name}_scale"), getattr(experts, name))
        ]
        if blocks and (inner % BLOCK or inner < BLOCK * ranks):
            raise ValueError(
                f"{blocks[0]} holds block scales, so each of the {ranks} ranks needs whole blocks of {BLOCK}, "
                f"but the inner size is {inner}"
            )
        step = BLOCK if blocks else max(group_size or 1, STEP if inner >= STEP * ranks else 1)
        steps = share(inner // step, rank, ranks)
        start, stop = steps.start * step, inner if rank == ranks - 1 else steps.stop * step
        gate_up: Any = experts.gate_up
        rows = gate_up.shape[1]

        def part(tensor: Any, dim: int, first: int, last: int) -> Any:
            return tensor.narrow(dim, first, last - first)

        def cut(name: str, tensor: Any) -> Any:
            unit = BLOCK if name in blocks else 1
            first, last, up = start // unit, stop // unit, inner // unit
            if name == "down" or (name == "down_scale" and name in blocks):
                return part(tensor, 2, first, last)
            if name == "down_bias" and rank:
                return None
            if not name.startswith("gate_up") or tensor.shape[:2] != (count, rows // unit):
                return tensor
            if rows == inner:
                return part(tensor, 1, first, last)
            if experts.interleaved:
                return part(tensor, 1, 2 * first, 2 * last)
            halves = [part(tensor, 1, first, last), part(tensor, 1, up + first, up + last)]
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
