"""An operator's own argument checks, for tensors that have no memory."""

from typing import Any

import torch

from .._core.plan import Planner, Request, Tensors
from .._core.view import SLOT_SHIFT, View


def check_on_stand_ins(planner: Planner, tensors: Tensors, options: tuple[Any, ...]) -> None:
    """Plans for CPU tensors of the example's sizes, which adds no guard. The real call checks again."""
    views: list[View | None] = []
    for slot, tensor in enumerate(tensors, 1):
        if tensor is None:
            views.append(None)
            continue
        shape: Any = tuple(size if isinstance(size, int) else size.node.hint for size in tensor.shape)
        if not all(isinstance(size, int) for size in shape):  # a size that depends on data has no example
            return
        views.append(View.contiguous(slot << SLOT_SHIFT, shape, tensor.dtype, torch.device("cpu")))
    Request(planner, views, options).plan()
