"""Cuts an expert layer into the ranks' parts."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from .._formats.packed_weight import PackedWeight
from .._ops.moe.experts_plan import OPTIONS
from .._ops.moe.module import TENSORS, Experts
from ._collectives import Group


def place(group: Group) -> tuple[int, int]:
    """This rank, and how many there are."""
    if (rank := dist.get_rank(group)) < 0:
        raise ValueError(f"rank {dist.get_rank()} is not in group")
    return rank, dist.get_world_size(group)


def sizes(experts: Any) -> tuple[int, int, int]:
    """E, H and I."""
    if not isinstance(experts, Experts):
        raise TypeError(f"experts must be a gemmsmith.Experts, not {type(experts).__name__}")
    down: Any = experts.down
    return down.shape[0], down.shape[1], down.shape[2]


def rebuilt(experts: Experts, cut: Callable[[str, Any], Any]) -> Experts:
    """A layer with the same options, and copies of the cut tensors so that the whole ones can be freed."""
    arguments: dict[str, Any] = {name: getattr(experts, name) for name in (*OPTIONS, "recompute")}
    for name in TENSORS:
        whole = getattr(experts, name)
        if isinstance(whole, PackedWeight):
            arguments[name] = cut(name, whole)
        elif whole is not None and (part := cut(name, whole.detach())) is not None:
            trained = isinstance(whole, torch.nn.Parameter)
            arguments[name] = torch.nn.Parameter(part.clone(), whole.requires_grad) if trained else part.clone()
    return type(experts)(**arguments).train(experts.training)
