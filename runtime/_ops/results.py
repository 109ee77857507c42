"""How every CPU reference hands over its result."""

import math

import torch
from torch import Tensor

from .._core.checks import BITS


def valid_mask(rows: tuple[int, ...], valid: Tensor) -> Tensor:
    """Which of `rows` count: the first of them all, or the first of each matrix."""
    if valid.numel() == 1:
        return torch.arange(math.prod(rows), device=valid.device).view(rows) < valid.reshape(())
    return torch.arange(rows[-1], device=valid.device) < valid[..., None]


def used_rows(rows: int, valid: Tensor | None) -> Tensor | None:
    return None if valid is None else valid_mask((rows,), valid)


def deliver(result: Tensor, used: Tensor | None, out: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Rounds once. Rows that are not `used` are zero in a new result, and keep their bits in `out`."""
    result = result.to(dtype).contiguous()
    if used is not None:
        bits = BITS[dtype.itemsize]
        used = used.reshape(*used.shape, *[1] * (result.dim() - used.dim()))
        result = torch.where(used, result.view(bits), 0 if out is None else out.view(bits)).view(dtype)
    return result if out is None else out.copy_(result)
