"""The operators without int8, which the functions that these replace do not take: it may be FP8 under another type."""

from typing import Any

import torch
from torch import Tensor

from .._ops import gemm as own


def refuse_int8(name: str, value: Any) -> None:
    if getattr(value, "dtype", value) is torch.int8:
        raise TypeError(f"{name} must be of a floating type, not torch.int8; gemmsmith's own operators take int8")


def gemm(x: Tensor, w: Tensor, *scales: Any, **keywords: Any) -> Tensor:
    refuse_int8("w", w)
    return own.gemm(x, w, *scales, **keywords)


def grouped_gemm(x: Tensor, w: Tensor, *scales: Any, **keywords: Any) -> Tensor:
    refuse_int8("w", w)
    return own.grouped_gemm(x, w, *scales, **keywords)
