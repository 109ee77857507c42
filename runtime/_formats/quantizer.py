"""Rounds weights to the nearest code."""

import torch
from torch import Tensor

from .layout import Rows, Scheme, in_groups
from .scales import with_zero_points


def _rounded_up(scale: Tensor, dtype: torch.dtype) -> Tensor:
    """Rounds up, so that no weight is clipped. One that overflows is kept, to be refused by its value."""
    nearest = scale.to(dtype)
    above = (nearest.view(torch.int16) + (nearest < scale)).view(dtype).float()
    return above.where(above.isfinite(), scale)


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
