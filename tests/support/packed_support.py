"""Random int8 operands and packed weights, with the values that the manual says they stand for."""

import torch
from support import E4M3

import gemmsmith as gs

I8 = torch.int8
RANGES = {"int4": (-8, 7), "int8": (-128, 127), "fp8": (-448, 448)}
GROUP_SIZES = [32, None, 64, 128]


def int8_operand(shape, device, whole=False, positive=False):
    """Every code. With `whole` the scales are powers of two that keep a product and its bias exact in float32."""
    values = torch.randint(0 if positive else -128, 128, shape, dtype=I8, device=device)
    if whole:
        return values, torch.randint(-5, -1, shape[:-1], device=device).float().exp2()
    return values, (torch.rand(shape[:-1], device=device) + 0.5) / 74


def packed(shape, format, dtype, device, group_size=None, *, zero_points=True, whole=False, positive=False, gain=1):
    """A PackedWeight whose attribute `expected` holds its values, which are about as large as `gain`.

    With `whole` they are multiples of 1/16 instead, whose products with small whole numbers sum exactly.
    """
    (*rows, k), (least, most) = shape, RANGES[format]
    codes = torch.randint(0 if positive else least, most + 1, shape, device=device).to(E4M3 if format == "fp8" else I8)
    groups = (*rows, -(-k // group_size) if group_size else 1)
    scale = torch.rand(groups, device=device)
    scale = (scale * 4 - 4).floor().exp2() if whole else (scale + 0.5) * gain * 3**0.5 / most
    scale = scale.to(dtype) if group_size else scale
    zero_point = None
    if zero_points and not positive and format != "fp8":
        zero_point = torch.randint(least // 2, most // 2, groups, device=device)

    weights = gs.PackedWeight(codes, scale, zero_point, format=format, group_size=group_size, dtype=dtype)
    zero_point = torch.zeros_like(scale) if zero_point is None else zero_point
    if group_size:
        factors = (scale.float(), (-zero_point * scale.float()).to(dtype))
        scale, offset = (each.repeat_interleave(group_size, -1)[..., :k] for each in factors)
        weights.expected = (codes.float() * scale + offset).to(dtype).float()
    else:
        weights.expected = (codes.float() - zero_point) * scale
    return weights


def plain(w):
    """What the float64 answers take."""
    return getattr(w, "expected", w)
