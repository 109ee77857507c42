"""Checks of what these functions look at before an operator does."""

import math
from typing import Any

from torch import Tensor

from .._core import checks
from .._core.plan import require_dense


def tensor(name: str, value: Any, *shapes: str) -> None:
    """`shapes` spell those that it may have, as in "[M, K]"; none means any."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")
    require_dense(name, value)
    if shapes and value.dim() not in [shape.count(",") + 1 for shape in shapes]:
        raise ValueError(f"{name} must be shaped {' or '.join(shapes)}, not {list(value.shape)}")


def shaped(name: str, value: Any, shape: tuple[int, ...]) -> None:
    tensor(name, value)
    if value.shape != shape:
        raise ValueError(f"{name} must be shaped {list(shape)}, not {list(value.shape)}")


def counts(name: str, value: Any, shape: str) -> None:
    tensor(name, value, shape)
    checks.dtype_in(name, value.dtype, checks.INTEGERS)


def expert_range(names: str, start: int | None, end: int | None, experts: int) -> tuple[int, int]:
    """All experts by default."""
    start, end = start or 0, experts if end is None else end
    if not 0 <= start <= end <= experts:
        raise ValueError(f"{names} must lie in order in 0..{experts}, not {start}, {end}")
    return start, end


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


def as_result(out: Any, *shape: int) -> Any:
    """A flat buffer of the result's size, viewed in its shape. The operators judge any other."""
    return out.view(shape) if isinstance(out, Tensor) and out.shape == (math.prod(shape),) else out
