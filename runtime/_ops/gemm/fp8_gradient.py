"""Gradients of the products that are trained in FP8. They pass straight through the quantization."""

from collections.abc import Collection
from typing import Any, NoReturn

import torch
from torch import Tensor

from ..._core.plan import listed
from .fp8 import FP8_BACKWARD, FP8_DENSE, FP8_GROUPED
from .gradient import bias_gradient, grouped_bias_gradient


def no_second_derivative(*_: Any) -> NoReturn:
    raise RuntimeError('an operator with precision="fp8" has no second derivative')


def for_quantizer(dy: Tensor) -> Tensor:
    """The quantizers read 16 bits. Bfloat16 has the range of any gradient."""
    return dy.bfloat16() if dy.dtype == torch.float32 else dy


def _product(a: Any, needs: Collection[str], dy: Tensor | None, *of_kept: Tensor | None) -> dict[str, Any]:
    if any(each is not None for each in of_kept):
        no_second_derivative()
    if dy is None:
        return dict.fromkeys(needs)
    found = (grouped_bias_gradient if hasattr(a, "group_sizes") else bias_gradient)(a, needs, dy)
    names, x, w = [name for name in ("x", "w") if name in needs], a.wanted.get("x"), a.wanted.get("w")
    if not names:
        return found
    if w and not a.keep:
        raise RuntimeError("the gradient of w needs a forward pass with keep=True")
    counts = (getattr(a, "group_sizes", None), getattr(a, "group_ends", None))
    options = (x and x.dtype, w and (w.out_dtype or w.dtype), bool(w and w.transposed), a.max_sms)
    results = FP8_BACKWARD.run((for_quantizer(dy), a.w, a.fingerprints, a.x_codes, a.x_scales, *counts), options)
    found |= zip(names, listed(results), strict=True)
    if w and w.transposed:
        found["w"] = found["w"].mT
    return found


for _operator in (FP8_DENSE, FP8_GROUPED):
    _operator.differentiate(
        _product,
        saved_for={"x": [], "w": ["x", "w"], "bias": []},
        results={"fingerprints": 1, "x_codes": 2, "x_scales": 3},
        absent_as_zeros=False,
    )
FP8_BACKWARD.differentiate(no_second_derivative)
