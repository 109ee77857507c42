"""A PackedWeight as operators see it: three tensors and three options."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .._core import checks
from .._core.product import Packing
from .._core.view import View
from . import layout, sources
from .weights import WEIGHT_ONLY, Microscaled


def schema(prefix: str = "") -> str:
    """The three options as an operator's schema declares them."""
    return f'str {prefix}packing="pi4", int {prefix}k=0, int {prefix}group_size=0'


def refuse(**arguments: Any) -> None:
    for name, value in arguments.items():
        if value is not None:
            raise ValueError(f"{name} must be None beside a PackedWeight, which holds its scales and takes x as it is")


def check(
    name: str,
    dims: str,
    codes: View,
    pairs: View,
    row_scale: View | None,
    packing: Any,
    k: Any,
    group_size: Any,
    x: View | None = None,
) -> Packing:
    """Only a caller of torch.ops can get more than the rank wrong. Microscaled weights take the type of `x`."""
    checks.choice("packing", packing, WEIGHT_ONLY)
    checks.whole("k", k, 0)
    scheme = sources.scheme_of(WEIGHT_ONLY[packing], k, group_size or None)
    checks.required(name, codes, (torch.uint8,), "[..., K]")
    *rows, _ = checks.required(name, codes.reshaped((*codes.shape[:-1], k), codes.strides), (torch.uint8,), dims).shape
    checks.shaped(name, codes, (*rows, scheme.row_bytes))
    microscaled = isinstance(scheme.format, Microscaled)
    checks.required("pairs", pairs, (torch.uint8,) if microscaled else checks.HALVES, dims)
    per_word = layout.WORD // pairs.dtype.itemsize
    checks.shaped("pairs", pairs, (*rows[:-1], scheme.words, per_word * rows[-1]))
    checks.floats("row_scale", row_scale, tuple(rows))
    whole = View.contiguous(0, pairs.shape, pairs.dtype, pairs.device)
    if pairs.numel and (
        pairs.misalignment % 4 or not pairs.runs_along(-1, per_word) or pairs.span_bytes != whole.span_bytes
    ):
        raise ValueError("pairs must be contiguous and start on 4 bytes")
    if (row_scale is None) == scheme.has_row_scale:
        raise ValueError("row_scale must be given exactly if group_size is 0 or the format is microscaled")

    strides = (pairs.strides[0] // per_word if len(rows) == 2 else 0, 1, pairs.strides[-2] // per_word)
    words = replace(pairs, dtype=torch.int32).reshaped(((1, *rows)[-2], rows[-1], scheme.words), strides)
    dtype = pairs.dtype if not microscaled else x.dtype if x and x.dtype in checks.HALVES else torch.bfloat16
    return Packing(packing, k, scheme.group_size, words, dtype, scheme.groups_per_word)


def check_activations(x: View, name: str, packing: Packing) -> None:
    if x.dtype != packing.dtype:
        raise TypeError(f"x must have 16 bits beside a PackedWeight, but is {x.dtype} while {name} has {packing.dtype}")


def widened(codes: Tensor, pairs: Tensor, packing: Packing) -> Tensor:
    """The 16-bit weights that kernels multiply by, before the scale of their row."""
    scheme = layout.Scheme(WEIGHT_ONLY[packing.w_dtype], packing.k, packing.group_size)
    return layout.dequantize(layout.Arranged(codes, pairs, None), scheme, packing.dtype)
