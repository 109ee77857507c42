"""Small steps on rows that several formulas share. None reads the device from the host."""

import torch
from torch import Tensor

from .._ops.gemm import grouped_gemm_wgrad
from .._ops.row_stages import gather


def first_rows(values: Tensor, valid: Tensor | None) -> Tensor:
    """Zero past the count, whatever was there."""
    if valid is None:
        return values
    return values.where(torch.arange(values.shape[0], device=values.device)[:, None] < valid.reshape(()), 0)


def row_dots(a: Tensor, b: Tensor) -> Tensor:
    return (a.float() * b).sum(-1)


def scaled_rows(values: Tensor, factors: Tensor) -> Tensor:
    """In one pass and rounded once, where torch would round the factors or widen the result."""
    result: Tensor = gather(values, torch.arange(values.shape[0], device=values.device), factors)
    return result


def unsorted(per_row: Tensor, positions: Tensor, valid_tokens: Tensor | None) -> Tensor:
    """Each pair's value, from its sorted row; zero for dropped pairs and padding tokens."""
    return first_rows(gather(per_row[:, None], positions.flatten()).view(positions.shape), valid_tokens)


def group_sums(rows: Tensor, sizes: Tensor | None, ends: Tensor | None = None) -> Tensor:
    """`[G, N]` in float32."""
    ones = rows.new_ones(rows.shape[0], 8)  # the narrowest aligned operand
    return grouped_gemm_wgrad(rows, ones, group_sizes=sizes, group_ends=ends, out_dtype=torch.float32)[..., 0]


def weight_gradient(dy: Tensor, x: Tensor, transposed: bool, sizes: Tensor) -> Tensor:
    """In the weights' own memory order, which saves autograd a copy."""
    if transposed:
        return grouped_gemm_wgrad(x, dy, group_sizes=sizes).mT
    return grouped_gemm_wgrad(dy, x, group_sizes=sizes)
