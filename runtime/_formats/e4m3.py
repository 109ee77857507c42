"""Brings e4m3fn weights to the e4m3fnuz of an MI300."""

import torch
from torch import Tensor


def to_fnuz(w: Tensor, scale: Tensor | None) -> tuple[Tensor, Tensor]:
    """Exact: the values halve and the scale doubles."""
    # The same bits mean half as much, except that the code of minus zero is the only NaN.
    bits = w.detach().view(torch.uint8)
    magnitude = bits & 0x7F
    bits = bits.clone().masked_fill_(magnitude == 0, 0).masked_fill_(magnitude == 0x7F, 0x80)
    return bits.view(torch.float8_e4m3fnuz), 2 * (torch.ones((), device=w.device) if scale is None else scale.float())
