"""A PackedWeight as operators see it: three tensors and three options."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .._core import checks
from .._core.product import Packing
from .._core.view import View
from . import layout, sources
from .weights import WEIGHT_ONLY


def schema(prefix: str = "") -> str:
    """The three options as an operator's schema declares them."""
    return f'str {prefix}packing="pi4", int {prefix}k=0, int {prefix}group_size=0'


def refuse(**arguments: Any) -> None:
    for name, value in arguments.items():
        if value is not None:
            raise ValueError(f"{name} must be None beside a PackedWeight, which holds its scales and takes x as it is")


def check(
    name: str, dims: str, codes: View, pairs: View, row_scale: View | None, packing: Any, k: Any, group_size: Any
) -> Packing:
    """Only a caller of torch.ops can get more than the rank wrong."""
    checks.choice("packing", packing, WEIGHT_ONLY)
    checks.whole("k", k, 0)
    scheme = sources.scheme_of(WEIGHT_ONLY[packing], k, group_size or None)
    checks.required(name, codes, (torch.uint8,), "[..., K]")
    *rows, _ = checks.required(name, codes.reshaped((*codes.shape[:-1], k), codes.strides), (torch.uint8,), dims).shape
    checks.shaped(name, codes, (*rows, scheme.row_bytes))
    checks.shaped(
        "pairs", checks.required("pairs", pairs, checks.HALVES, dims), (*rows[:-1], scheme.groups, 2 * rows[-1])
    )
    checks.floats("row_scale", row_scale, tuple(rows))
    whole = View.contiguous(0, pairs.shape, pairs.dtype, pairs.device)
    if pairs.numel and (pairs.misalignment % 4 or not pairs.runs_along(-1, 2) or pairs.span_bytes != whole.span_bytes):
        raise ValueError("pairs must be contiguous and start on 4 bytes")
    if (row_scale is None) != bool(group_size):
        raise ValueError("row_scale must be given exactly if group_size is 0")

    strides = (pairs.strides[0] // 2 if len(rows) == 2 else 0, 1, pairs.strides[-2] // 2)
    words = replace(pairs, dtype=torch.int32).reshaped(((1, *rows)[-2], rows[-1], scheme.groups), strides)
    return Packing(packing, k, group_size, words, pairs.dtype)


def check_activations(x: View, name: str, packing: Packing) -> None:
    if x.dtype != packing.dtype:
        raise TypeError(f"x must have 16 bits beside a PackedWeight, but is {x.dtype} while {name} has {packing.dtype}")


def widened(codes: Tensor, pairs: Tensor, packing: Packing) -> Tensor:
    """The 16-bit weights that kernels multiply by, before the scale of their row."""
    scheme = layout.Scheme(WEIGHT_ONLY[packing.w_dtype], packing.k, packing.group_size)
    return layout.dequantize(layout.Arranged(codes, pairs, None), scheme, pairs.dtype)
