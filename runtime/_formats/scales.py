"""Brings scales and zero points to the activations' type, and refuses those that it cannot hold."""

import torch
from torch import Tensor

from . import layout, microscaled
from .layout import Arranged, Rows, Scheme
from .weights import Microscaled, WeightOnly

# Float16 is spaced 2^-24 at its small end. From here on that rounds no worse than bfloat16 does.
LEAST_FLOAT16_SCALE = 2**-17


def check_underflow(scale: Tensor, dtype: torch.dtype) -> None:
    """`scale` ends in two dimensions for each matrix. Those far below their matrix's largest hardly count."""
    if dtype != torch.float16 or scale.dtype == dtype or scale.is_meta or not scale.numel():
        return
    largest = scale.detach().abs().nan_to_num_(0, 0, 0).amax((-2, -1))
    if (lost := largest[(largest > 0) & (largest < LEAST_FLOAT16_SCALE)]).numel():
        raise ValueError(
            f"scale is at most {float(lost[0]):.3g} in a whole matrix, which underflows {dtype}; use torch.bfloat16"
        )


def narrowed(scale: Tensor, offset: Tensor, format: WeightOnly, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Rounds both to nearest. What was finite must stay so with any code."""
    small = scale.to(dtype), offset.to(dtype)
    if scale.is_meta:
        return small
    ends = [(small[0].float() * code + small[1]).to(dtype).isfinite() for code in (format.least, format.most)]
    if (lost := scale.isfinite() & offset.isfinite() & ~(ends[0] & ends[1])).any():
        advice = "; use torch.bfloat16" * (dtype == torch.float16)
        raise ValueError(
            f"a scale of {float(scale[lost][0]):.6g} with an offset of {float(offset[lost][0]):.6g} makes "
            f"{format.short_name} weights overflow {dtype}{advice}"
        )
    return small


def with_zero_points(codes: Tensor, scale: Tensor, zero_point: Tensor, scheme: Scheme, dtype: torch.dtype) -> Rows:
    """`(codes - zero_point) * scale`, of which the last two are `[..., groups]` in float32."""
    if not scheme.group_size:
        return Rows(codes, *narrowed(torch.ones_like(scale), 0 - zero_point, scheme.format, dtype), scale[..., 0])
    rounded = scale.to(dtype).float().nan_to_num(0, 0, 0)  # one that overflows is refused by its own value
    return Rows(codes, *narrowed(scale, 0 - zero_point * rounded, scheme.format, dtype), None)


def span_objection(weights: Arranged, scheme: Scheme, dtype: torch.dtype) -> str | None:
    """Why microscaled weights would be rounded beside activations of this type, if they would."""
    span = scheme.format.spans.get(dtype) if isinstance(scheme.format, Microscaled) else None
    if span is None or weights.pairs.is_meta or not weights.pairs.numel():
        return None
    if weights.pairs.amin() >= microscaled.TOP - span:
        return None
    for index in layout.chunks(weights.codes.shape[:-1], scheme.k):
        below = microscaled.TOP - layout.held_scales(weights.pairs, scheme, index).int()
        magnitudes = microscaled.unshuffled(weights.codes[index], 2 * scheme.row_bytes) & 0x77
        used = magnitudes.unflatten(-1, (scheme.groups, -1)).amax(-1) > 0
        if (widest := int((below * used).amax())) > span:
            return (
                f"the {scheme.format.short_name} scales of one row differ by a factor of 2^{widest}, and {dtype} holds "
                f"its weights exactly only up to 2^{span}" + "; use torch.bfloat16" * (dtype == torch.float16)
            )
    return None


def float16_objection(weights: Arranged, scheme: Scheme) -> str | None:
    """Why weights that were packed for bfloat16 cannot serve float16 activations, if they cannot."""
    pairs, format = weights.pairs, scheme.format
    if isinstance(format, Microscaled):
        return span_objection(weights, scheme, torch.float16)
    if pairs.dtype == torch.float16 or pairs.is_meta or not pairs.numel():
        return None
    matrices = pairs if pairs.dim() == 3 else pairs[None]
    try:
        for some in matrices.split(max(layout.CHUNK // matrices[0].numel(), 1)):
            check_underflow(some[..., ::2], torch.float16)
            narrowed(some[..., ::2], some[..., 1::2], format, torch.float16)
    except ValueError as error:
        return str(error)
    return None
