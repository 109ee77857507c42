"""Rounds weights to the nearest code."""

import torch
from torch import Tensor

from . import microscaled
from .layout import Rows, Scheme, chunks, in_groups, join_nibbles
from .scales import with_zero_points
from .weights import Microscaled


def _rounded_up(scale: Tensor, dtype: torch.dtype) -> Tensor:
    """Rounds up, so that no weight is clipped. One that overflows is kept, to be refused by its value."""
    nearest = scale.to(dtype)
    above = (nearest.view(torch.int16) + (nearest < scale)).view(dtype).float()
    return above.where(above.isfinite(), scale)


def global_scales(w: Tensor) -> Tensor:
    """For each row, the scale that brings the largest finite weight of its matrix to NVFP4's largest value."""
    amax = w.new_zeros((*w.shape[:-2], 1), dtype=torch.float32)
    for index in chunks(w.shape[:-1], w.shape[-1]) if w.numel() and not w.is_meta else ():
        some = w[index].detach().abs().nan_to_num_(0, 0, 0).amax((-2, -1))
        amax[index[:-1]] = amax[index[:-1]].maximum(some[..., None])
    scale = amax / torch.full_like(amax, 6 * 448)
    return scale.where(scale > 0, 1).expand(w.shape[:-1])


def quantize_microscaled(w: Tensor, format: Microscaled, dtype: torch.dtype, global_scale: Tensor | None) -> Rows:
    values = in_groups(w.float(), Scheme(format, w.shape[-1], format.group_size))
    scales, divisors = format.choose_scales(values.abs().amax(-1), dtype, global_scale)
    codes = microscaled.nearest_codes(values / divisors[..., None]).flatten(-2)[..., : w.shape[-1]]
    return Rows(join_nibbles(codes), scales, None, global_scale)


def quantize(w: Tensor, scheme: Scheme, zero_points: bool, dtype: torch.dtype) -> Rows:
    format, values = scheme.format, in_groups(w.float(), scheme)
    low, high = values.amin(-1).clamp(max=0), values.amax(-1).clamp(min=0)
    # Divided by a tensor, because CUDA turns a division by a number into a product with its reciprocal.
    steps = torch.full_like(low, format.most - format.least * zero_points)
    scale = high / steps - low / steps if zero_points else torch.maximum(high, 0 - low) / steps
    scale = scale.where(scale.isfinite(), torch.nan)
    if scheme.group_size:
        scale = _rounded_up(scale, dtype)
    zero_point = (format.least - low / scale).round().nan_to_num(0, 0, 0) if zero_points else torch.zeros_like(low)

    rows = with_zero_points(w, scale, zero_point, scheme, dtype)
    if scheme.group_size:  # against the offset as it was rounded
        codes = (values - rows.offset[..., None]).div_(scale[..., None])
    else:
        codes = (values / scale[..., None]).add_(zero_point[..., None])
    codes = codes.nan_to_num_(0).clamp_(format.least, format.most).flatten(-2)[..., : scheme.k]
    return rows._replace(codes=format.encode(codes))
