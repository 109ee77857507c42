"""FBGEMM's rowwise quantizers."""

import math

import torch
from torch import Tensor

from .._core import checks
from .._core.checks import MIN_AMAX
from .._core.public import public
from .._ops.quantize import quantize_rowwise
from . import _checks
from ._products import refuse_int8

EPS = 1e-12  # MSLK's floor under a row's maximum, wherever it has no other


def on_device(q: Tensor, scale: Tensor, device: torch.device | None) -> tuple[Tensor, Tensor]:
    return (q, scale) if device is None else (q.to(device), scale.to(device))


@public("gemmsmith.compat.fbgemm")
def quantize_fp8_per_row(
    input: Tensor,
    bs: Tensor | None = None,
    scale_ub: Tensor | None = None,
    output_dtype: torch.dtype | None = None,
    stochastic_rounding: bool = False,
) -> list[Tensor]:
    """Returns `[q, scale]`. Every row is quantized whatever `bs` holds, as in FBGEMM."""
    if stochastic_rounding:
        raise ValueError("quantize_fp8_per_row rounds to nearest, so stochastic_rounding must be False")
    refuse_int8("output_dtype", output_dtype)
    return list(quantize_rowwise(input, dtype=output_dtype, scale_ub=scale_ub))


@public("gemmsmith.compat.fbgemm")
def quantize_fp8_row(
    a: Tensor,
    scale_ub: Tensor | None = None,
    zero_start_index_M: Tensor | None = None,
    use_triton: bool = True,
    output_device: torch.device | None = None,
    align_rows_to: int | None = None,
    eps_opt: float | None = MIN_AMAX,
) -> tuple[Tensor, Tensor]:
    """Returns `(q, scale)`. There is one implementation, so `use_triton` has nothing to choose."""
    return on_device(*triton_quantize_fp8_row(a, scale_ub, zero_start_index_M, align_rows_to, eps_opt), output_device)


@public("gemmsmith.compat.fbgemm")
def triton_quantize_fp8_row(
    a: Tensor,
    scale_ub: Tensor | None = None,
    zero_start_index_M: Tensor | None = None,
    align_rows_to: int | None = None,
    eps_opt: float | None = MIN_AMAX,
) -> tuple[Tensor, Tensor]:
    """Returns `(q, scale)`. `eps_opt` is the floor under a row's maximum, and None means 1e-12."""
    _checks.tensor("a", a)
    floor = EPS if eps_opt is None else checks.number("eps_opt", eps_opt)
    if floor < 0:
        raise ValueError(f"eps_opt must not be negative, as {eps_opt} is")
    if align_rows_to is not None:
        checks.whole("align_rows_to", align_rows_to, 1)
        if padding := -a.shape[-1] % align_rows_to:
            a = torch.nn.functional.pad(a, (0, padding))
    valid = zero_start_index_M
    if valid is not None:
        _checks.tensor("zero_start_index_M", valid)
        if valid.numel() != math.prod(a.shape[:-2]):
            raise ValueError(f"zero_start_index_M {list(valid.shape)} must count each matrix of a {list(a.shape)}")
        valid = valid.reshape(a.shape[:-2])
    q, scale = quantize_rowwise(a, scale_ub=scale_ub, min_amax=floor, valid_rows=valid)
    if valid is not None:  # callers may divide by the scales of unused rows
        scale = scale.where(scale != 0, checks.amax_floor(floor, q.dtype) / checks.largest(q.dtype))
    return q, scale
