"""Random int8 operands and packed weights, with the values that the manual says they stand for."""

import math

import torch
from support import E4M3

import gemmsmith as gs

I8 = torch.int8
RANGES = {"int4": (-8, 7), "int8": (-128, 127), "fp8": (-448, 448)}
GROUP_SIZES = [32, None, 64, 128]
FP4_GROUPS = {"mxfp4": 32, "nvfp4": 16}
E2M1 = torch.tensor([sign * each for sign in (1, -1) for each in (0, 0.5, 1, 1.5, 2, 3, 4, 6)], dtype=torch.float64)


def int8_operand(shape, device, whole=False, positive=False):
    """Every code. With `whole` the scales are powers of two that keep a product and its bias exact in float32."""
    values = torch.randint(0 if positive else -128, 128, shape, dtype=I8, device=device)
    if whole:
        return values, torch.randint(-5, -1, shape[:-1], device=device).float().exp2()
    return values, (torch.rand(shape[:-1], device=device) + 0.5) / 74


def join_codes(codes):
    return codes[..., ::2] | codes[..., 1::2] << 4


def from_fp4(format, codes, scales, global_scale=None, dtype=None):
    """From one code to an element, and the bytes of the scales."""
    if format == "mxfp4":
        return gs.PackedWeight.from_mxfp4(join_codes(codes), scales, dtype=dtype)
    return gs.PackedWeight.from_nvfp4(join_codes(codes), scales, global_scale, dtype=dtype)


def fp4_values(format, codes, scales, global_scale=None):
    """In float64, as the formats' specifications define them."""
    if format == "mxfp4":
        powers = torch.tensor([*(2.0 ** (each - 127) for each in range(255)), torch.nan], dtype=torch.float64)
        factors = powers.to(scales.device)[scales.long()]
    else:
        whole = torch.as_tensor(global_scale, dtype=torch.float32, device=scales.device).double()
        factors = scales.view(E4M3).float().double() * whole[..., None]
    factors = factors.repeat_interleave(FP4_GROUPS[format], -1)[..., : codes.shape[-1]]
    return E2M1.to(codes.device)[codes.long()] * factors


def every_fp4_value(format, dtype, device, leading=(), k=384, span=None):
    """Weights with each code under each of the 256 scales, and their product with the identity.

    Row r has the scale r in some of its groups, and others as far below as the type of x allows.
    """
    codes = (torch.arange(k) + torch.arange(256)[:, None] + torch.arange(k) // 16).to(torch.uint8) % 16
    own, groups = torch.arange(256)[:, None], torch.arange(k // FP4_GROUPS[format])
    if format == "mxfp4":
        span = span or (133 if dtype == torch.bfloat16 else 24)
        scales = (own - torch.tensor([span, 0, 1, 7, 2])[groups % 5]).clamp(min=0)
        scales[:, 3], codes[:, 96:128] = (own[:, 0] - 127).clamp(min=0), 0  # zeros may have any scale
    else:
        scales = torch.where(groups % 3 == 1, own, groups * 11 % 126 + 1)
    parts = [each.to(device, torch.uint8).expand(*leading, -1, -1) for each in (codes, scales)]
    values = fp4_values(format, *parts, 0.375).view(256, k)
    return from_fp4(format, *parts, 0.375, dtype), (values + 0 * values.sum(1, keepdim=True)).T.float()


def _packed_fp4(shape, format, dtype, device, whole, positive, gain):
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


def packed(shape, format, dtype, device, group_size=None, *, zero_points=True, whole=False, positive=False, gain=1):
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
