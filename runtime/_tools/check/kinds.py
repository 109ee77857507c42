"""Operands on the GPU, of the types and layouts that an instance is compiled for."""

import random
from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from ..._core.device import card
from ..._core.vocabulary import DTYPES, FP8
from ..._formats.weights import WEIGHT_ONLY
from .memory import laid_out
from .operands import F32, FP4_GROUPS, GROUP_SIZES, I8, block_scales, int8_operand, operand, packed

PACKED = {name: each.short_name for name, each in WEIGHT_ONLY.items()}

Operands = tuple[Tensor, Any, Any, Any]  # x, w and their scales


class Types(Protocol):
    """An instance, or what stands for several. Without a `layout`, K is contiguous in both operands."""

    @property
    def dtype(self) -> str: ...

    @property
    def w_dtype(self) -> str: ...

    @property
    def blockwise(self) -> bool: ...


def dtype_of(name: str) -> torch.dtype:
    """FP8 is that of the card."""
    return card(0).fp8[name == "e5m2"] if name in FP8 else DTYPES[name]


def half_for(kind: Types) -> torch.dtype:
    """The 16-bit type that goes with its x."""
    return torch.float16 if kind.dtype == "f16" else torch.bfloat16


def group_sizes(kind: Types) -> Sequence[int | None]:
    return GROUP_SIZES if kind.w_dtype in PACKED and kind.w_dtype not in FP4_GROUPS else [None]


def _scaled(shape: Sequence[int], dtype: torch.dtype, whole: bool, positive: bool) -> tuple[Tensor, Tensor]:
    if dtype == I8:
        return int8_operand(shape, "cuda", whole, positive)
    if not whole:
        return operand(shape, dtype, "cuda", positive)
    # As `integers`, but drawn on the GPU: the host would take most of a check's time for it.
    values, exponents = (torch.randint(-2, 3, each, dtype=F32, device="cuda") for each in (shape, shape[:-1]))
    return values.to(dtype), exponents.clamp(max=1).exp2()


def weights_for(
    kind: Types,
    shape: Sequence[int],
    group_size: int | None,
    whole: bool = False,
    positive: bool = False,
    gain: float = 1,
) -> tuple[Any, Any]:
    """w and w_scale."""
    if kind.w_dtype in PACKED:
        format, dtype = PACKED[kind.w_dtype], dtype_of(kind.dtype)
        return packed(shape, format, dtype, "cuda", group_size, whole=whole, positive=positive, gain=gain), None
    w, scale = _scaled(shape, dtype_of(kind.w_dtype), whole, positive)
    scale = block_scales(w, 128) if kind.blockwise else scale
    return laid_out(w, getattr(kind, "layout", "nt")[1] == "t"), scale * gain


def operands(
    kind: Types,
    x_shape: Sequence[int],
    w_shape: Sequence[int],
    group_size: int | None = None,
    whole: bool = True,
    positive: bool = False,
    gain: float = 1,
) -> Operands:
    """`whole` ones have an exact product."""
    x, by_row = _scaled(x_shape, dtype_of(kind.dtype), whole, positive)
    x_scale = block_scales(x, 1) if kind.blockwise else None if kind.w_dtype in PACKED else by_row
    w, w_scale = weights_for(kind, w_shape, group_size, whole, positive, gain)
    return laid_out(x, getattr(kind, "layout", "nt")[0] == "n"), w, x_scale, w_scale


def size_patterns(groups: int, rows: int) -> list[list[int]]:
    """Empty groups first, last and everywhere; one giant; multiples of nothing; too few and too many rows."""
    ragged = [random.randrange(1, 2 * rows // groups) | 1 for _ in range(groups)]
    return [
        [0, *ragged[1:-1], 0],
        [0] * groups,
        [0, 0, rows, *[0] * (groups - 3)],
        [size * (i % 2) // 2 for i, size in enumerate(ragged)],
        [rows // 2 + 1, -5, *[rows // 3 + 2] * (groups - 2)],
        [1, 15, 17, 33, *ragged[4:]],
    ]
