"""Checks of what these functions look at before an operator does."""

import math
from typing import Any

from torch import Tensor

from .._core.plan import require_dense


def tensor(name: str, value: Any, *shapes: str) -> None:
    """`shapes` spell those that it may have, as in "[M, K]"; none means any."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")
    require_dense(name, value)
    if shapes and value.dim() not in [shape.count(",") + 1 for shape in shapes]:
        raise ValueError(f"{name} must be shaped {' or '.join(shapes)}, not {list(value.shape)}")


def absent(function: str, **arguments: Any) -> None:
    for name, value in arguments.items():
        if value is not None:
            raise ValueError(f"{function} does not support {name}, so it must be None")


def as_rows(scale: Any, operand: Any) -> Any:
    """A scale with an element for each row, whatever its shape, as the operators take it. They judge any other."""
    if not isinstance(scale, Tensor) or not isinstance(operand, Tensor):
        return scale
    rows = operand.shape[:-1]
    return scale.reshape(rows) if scale.shape != rows and scale.numel() == math.prod(rows) else scale
