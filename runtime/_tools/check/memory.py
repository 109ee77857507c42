"""Poisoned outputs between guard bands, which show what a kernel wrote and what it left alone."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..._core.checks import BITS

GUARD_ELEMENTS = 4096

Place = torch.device | str


def bits(tensor: Tensor) -> Tensor:
    return tensor.view(BITS[tensor.dtype.itemsize])


def poison(tensor: Tensor) -> Tensor:
    """Set every bit, which is a NaN in each floating type but an MI300's FP8."""
    bits(tensor).fill_(-1)
    return tensor


def untouched(tensor: Tensor) -> bool:
    return bool((bits(tensor) == -1).all())


def guarded(
    shape: Sequence[int], dtype: torch.dtype, device: Place, pad: int = 0, offset: int = 0
) -> tuple[Tensor, Callable[[], None]]:
    """A poisoned output between guard bands, and a function that asserts that the bands are intact.

    `pad` adds that many guard elements after each row; `offset` moves the output off its aligned address.
    """
    *leading, width = shape
    start, size = GUARD_ELEMENTS + offset, math.prod(leading) * (width + pad)
    buffer = poison(torch.empty(start + size + GUARD_ELEMENTS, dtype=dtype, device=device))
    rows = buffer[start : start + size].view(*leading, width + pad)

    def check_guards() -> None:
        bands = {"before": buffer[:start], "after": buffer[start + size :], "between the rows of": rows[..., width:]}
        intact = torch.stack([(bits(band) == -1).all() for band in bands.values()]).tolist()  # in one wait for the GPU
        for place, is_intact in zip(bands, intact, strict=True):
            if not is_intact:
                raise AssertionError(f"written {place} the output")

    return rows[..., :width], check_guards


def laid_out(values: Tensor, k_major: bool = True) -> Tensor:
    """A copy whose last or second last dimension is contiguous, in aligned rows with NaN between them."""
    stored = values if k_major else values.mT
    copy = guarded(stored.shape, stored.dtype, stored.device, pad=16 + -stored.shape[-1] % 16)[0]
    if stored.dtype in (torch.float8_e4m3fnuz, torch.float8_e5m2fnuz):
        copy.untyped_storage().fill_(0x80)  # type: ignore[attr-defined]
    copy.copy_(stored)
    return copy if k_major else copy.mT
