"""Arithmetic on runs of rows whose lengths only the device knows."""

import torch
from torch import Tensor


def clamped_ends(sizes: Tensor, rows: int) -> Tensor:
    """The running totals along the last dimension. Negative sizes count as zero, and no run passes `rows`."""
    return sizes.clamp(0, rows).cumsum(-1).clamp(max=rows)


def sources(from_starts: Tensor, to_starts: Tensor, sizes: Tensor, rows: int) -> Tensor:
    """The row that each of `rows` rows receives, or -1, when runs move. They are listed by where they land."""
    from_starts, to_starts, sizes = from_starts.flatten(), to_starts.flatten(), sizes.flatten()
    row = torch.arange(rows, device=sizes.device)
    run = torch.searchsorted(to_starts + sizes, row, right=True)
    offset = row - torch.nn.functional.pad(to_starts, (0, 1), value=rows)[run]  # negative in a gap and past the end
    return (torch.nn.functional.pad(from_starts, (0, 1))[run] + offset).where(offset >= 0, -1)
