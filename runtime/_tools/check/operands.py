"""Random operands, with the values that the manual says they stand for."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._core.checks import E4M3
from ..._formats.packed_weight import PackedWeight
from .memory import Place

F32, I8 = torch.float32, torch.int8
RANGES = {"int4": (-8, 7), "int8": (-128, 127), "fp8": (-448, 448)}
GROUP_SIZES = [32, None, 64, 128]
FP4_GROUPS = {"mxfp4": 32, "nvfp4": 16}
E2M1 = torch.tensor([sign * each for sign in (1, -1) for each in (0, 0.5, 1, 1.5, 2, 3, 4, 6)], dtype=torch.float64)


def operand(shape: Sequence[int], dtype: torch.dtype, device: Place, positive: bool = False) -> tuple[Tensor, Tensor]:
    """Normal values, and a float32 scale for each row."""
    values = torch.randn(shape, device=device)
    return (values.abs() if positive else values).to(dtype), torch.rand(shape[:-1], device=device) + 0.5


def integers(shape: Sequence[int], dtype: torch.dtype, device: Place) -> tuple[Tensor, Tensor]:
    """Small whole values and power-of-two scales: every accumulator sums them exactly, so each bit can be checked."""
    values = torch.randint(-2, 3, shape, dtype=F32).to(dtype)
    return values.to(device), torch.randint(-2, 2, shape[:-1], dtype=F32).exp2().to(device)


def block_scales(values: Tensor, rows: int) -> Tensor:
    """A power of two for each block of `rows` x 128."""
    *leading, height, width = values.shape
    return torch.randint(-2, 2, (*leading, -(-height // rows), -(-width // 128)), dtype=F32).exp2().to(values.device)


def integer_bias(shape: Sequence[int], device: Place, dtype: torch.dtype = F32) -> Tensor:
    """A bias that keeps a product of `integers` exact in float32."""
    return torch.randint(-60, 61, shape, dtype=F32).div(4).to(dtype).to(device)


def counts(values: Sequence[int], device: Place, dtype: torch.dtype = torch.int32) -> Tensor:
    return torch.tensor(values, dtype=dtype, device=device)


def int8_operand(
    shape: Sequence[int], device: Place, whole: bool = False, positive: bool = False
) -> tuple[Tensor, Tensor]:
    """Every code. With `whole` the scales are powers of two that keep a product and its bias exact in float32."""
    values = torch.randint(0 if positive else -128, 128, shape, dtype=I8, device=device)
    if whole:
        return values, torch.randint(-5, -1, shape[:-1], device=device).float().exp2()
    return values, (torch.rand(shape[:-1], device=device) + 0.5) / 74


def join_codes(codes: Tensor) -> Tensor:
    return codes[..., ::2] | codes[..., 1::2] << 4


def from_fp4(
    format: str, codes: Tensor, scales: Tensor, global_scale: Any = None, dtype: torch.dtype | None = None
) -> PackedWeight:
    """From one code to an element, and the bytes of the scales."""
    if format == "mxfp4":
        return PackedWeight.from_mxfp4(join_codes(codes), scales, dtype=dtype)
    return PackedWeight.from_nvfp4(join_codes(codes), scales, global_scale, dtype=dtype)


def fp4_values(format: str, codes: Tensor, scales: Tensor, global_scale: Any = None) -> Tensor:
    """In float64, as the formats' specifications define them."""
    if format == "mxfp4":
        powers = torch.tensor([*(2.0 ** (each - 127) for each in range(255)), torch.nan], dtype=torch.float64)
        factors = powers.to(scales.device)[scales.long()]
    else:
        whole = torch.as_tensor(global_scale, dtype=torch.float32, device=scales.device).double()
        factors = scales.view(E4M3).float().double() * whole[..., None]
    factors = factors.repeat_interleave(FP4_GROUPS[format], -1)[..., : codes.shape[-1]]
    return E2M1.to(codes.device)[codes.long()] * factors


def logits_with_ties(tokens: int, experts: int, device: Place, dtype: torch.dtype = F32) -> Tensor:
    """Every type holds these exactly, and none lies on the sparse mixer's threshold."""
    return torch.randint(-47, 48, (tokens, experts)).div(16).to(dtype).to(device)


def _packed_fp4(
    shape: Sequence[int], format: str, dtype: torch.dtype, device: Place, whole: bool, positive: bool, gain: float
) -> PackedWeight:
    """An odd K is cut from a longer one."""
    *rows, k = shape
    codes = torch.randint(8 if positive else 16, (*rows, k + k % 2), dtype=torch.uint8, device=device)
    scale = torch.rand((*rows, -(-k // FP4_GROUPS[format])), device=device)
    if format == "mxfp4":
        exponents = scale * 4 - 3 if whole else scale * 3 - 3 + math.log2(gain)
        scales, global_scale = (exponents.floor() + 127).to(torch.uint8), None
    else:
        scales = ((scale * 3).floor().exp2() if whole else scale * 200 + 100).to(E4M3).view(torch.uint8)
        global_scale = torch.rand(rows, device=device)
        global_scale = (global_scale * 2 - 3).floor().exp2() if whole else (global_scale + 0.5) * gain / 600
    weights = from_fp4(format, codes, scales, global_scale, dtype)
    weights = weights.narrow(-1, 0, k) if k % 2 else weights
    weights.expected = fp4_values(format, codes, scales, global_scale)[..., :k].float()
    return weights


def packed(
    shape: Sequence[int],
    format: str,
    dtype: torch.dtype,
    device: Place,
    group_size: int | None = None,
    *,
    zero_points: bool = True,
    whole: bool = False,
    positive: bool = False,
    gain: float = 1,
) -> PackedWeight:
    """A PackedWeight whose attribute `expected` holds its values, which are about as large as `gain`.

    With `whole` they are multiples of 1/16 instead, whose products with small whole numbers sum exactly.
    """
    if format in FP4_GROUPS:
        return _packed_fp4(shape, format, dtype, device, whole, positive, gain)
    (*rows, k), (least, most) = shape, RANGES[format]
    codes = torch.randint(0 if positive else least, most + 1, shape, device=device).to(E4M3 if format == "fp8" else I8)
    groups = (*rows, -(-k // group_size) if group_size else 1)
    scale = torch.rand(groups, device=device)
    scale = (scale * 4 - 4).floor().exp2() if whole else (scale + 0.5) * gain * 3**0.5 / most
    scale = scale.to(dtype) if group_size else scale
    zero_point = None
    if zero_points and not positive and format != "fp8":
        # Kernels widen a stretch without zero points in a way of its own, so the two kinds alternate.
        stretches = torch.arange(groups[-1], device=device) * (group_size or 0) // 192
        is_offset = (torch.arange(rows[-1], device=device)[:, None] // 64 + stretches) % 2 == 0
        zero_point = torch.randint(least // 2, most // 2, groups, device=device) * is_offset

    weights = PackedWeight(codes, scale, zero_point, format=format, group_size=group_size, dtype=dtype)
    zero_point = torch.zeros_like(scale) if zero_point is None else zero_point
    if group_size:
        factors = (scale.float(), (-zero_point * scale.float()).to(dtype))
        scale, offset = (each.repeat_interleave(group_size, -1)[..., :k] for each in factors)
        weights.expected = (codes.float() * scale + offset).to(dtype).float()
    else:
        weights.expected = (codes.float() - zero_point) * scale
    return weights


def plain(w: Any) -> Any:
    """What the float64 answers take."""
    return getattr(w, "expected", w)
