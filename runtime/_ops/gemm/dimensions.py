"""The dimensions of the matrix products: how ranks can share them out, and how many FLOPs they make.

A FLOP count cannot read the device, so it takes every row to be in a group.
"""

import math
from typing import Any

from torch import Tensor

from ..._core.checks import is_blockwise
from ..._core.vocabulary import BLOCK
from ..._dispatch.dtensor import LEADING, WHOLE, Dimensions, broadcast_letters, pieces_of
from .dequantized import DEQUANTIZED
from .fp8 import FP8_BACKWARD, FP8_DENSE, FP8_GROUPED
from .functions import DENSE, FP8_WGRAD, GROUPED, PACKED_DENSE, PACKED_GROUPED, WGRAD
from .linear import LINEAR


def scale_letters(scale: Tensor | None, w: Tensor, letters: str) -> tuple[str, dict[str, int]]:
    """The letters of the scales of weights that have these `letters`, and the pieces that block scales leave them."""
    if not is_blockwise(scale, w):
        return broadcast_letters(scale, letters[:-1], w.shape), {}
    sizes = zip(letters[-2:], w.shape[-2:], strict=False)
    return letters, {letter: pieces_of(size, BLOCK) for letter, size in sizes if letter != WHOLE}


def _rows_and_groups(a: Any) -> tuple[str, str]:
    """The letters of x but for K, and of the groups of w. Counts run along the rows, which therefore stay whole."""
    if a.w.dim() < 3:
        return LEADING[: a.x.dim() - 1], ""
    if a.x.dim() == 2:
        return WHOLE, WHOLE
    return "gm" if a.group_sizes is None else "g" + WHOLE, "g"


def _plain(a: Any) -> Dimensions:
    rows, groups = _rows_and_groups(a)
    w_scale, pieces = scale_letters(getattr(a, "w_scale", None), a.w, groups + "nk")
    x_scale = rows + "k" if pieces else broadcast_letters(getattr(a, "x_scale", None), rows, a.x.shape)
    inputs = {"x": rows + "k", "w": groups + "nk", "x_scale": x_scale, "w_scale": w_scale, "bias": groups + "n"}
    return Dimensions({**inputs, "group_sizes": groups}, [rows + "n"], pieces, addends=["bias"])


def _packed(a: Any) -> Dimensions:
    """Codes lie shuffled along K, and the words of scales have several elements for each row."""
    rows, groups = _rows_and_groups(a)
    inputs = {"x": rows, "w": groups + "n", "pairs": groups + WHOLE + "n", "row_scale": groups + "n"}
    return Dimensions({**inputs, "bias": groups + "n", "group_sizes": groups}, [rows + "n"], {"n": a.w.shape[-2]})


def _wgrad(a: Any) -> Dimensions:
    inputs = {"dy": WHOLE + "n", "x": WHOLE + "k"}
    for name, letter in (("dy_scale", "n"), ("x_scale", "k")):
        scale = getattr(a, name, None)
        if scale is not None and scale.numel() != 1:
            inputs[name] = WHOLE * (scale.dim() - 1) + letter
    return Dimensions(inputs, [WHOLE + "nk"])


def _backward_flops(a: Any) -> int:
    products = (a.dx_dtype is not None) + (a.dw_dtype is not None)
    return int(2 * products * math.prod(a.dy.shape) * a.w.shape[-1])


def _flops(a: Any) -> int:
    return int(2 * math.prod(a.x.shape) * a.w.shape[-2])


def _dequantized_flops(a: Any) -> int:
    return int(2 * math.prod(a.x.shape[:-1]) * a.w.shape[-2] * (a.w.shape[-1] if a.pairs is None else a.k))


for _operator in (DENSE, GROUPED, LINEAR, FP8_DENSE, FP8_GROUPED):
    _operator.describe(_plain, _flops)
for _operator in (PACKED_DENSE, PACKED_GROUPED):
    _operator.describe(_packed, _flops)
for _operator in (WGRAD, FP8_WGRAD):
    _operator.describe(_wgrad, lambda a: 2 * math.prod(a.dy.shape) * a.x.shape[1])
FP8_BACKWARD.describe(flops=_backward_flops)
DEQUANTIZED.describe(flops=_dequantized_flops)
