"""A checked expert layer, in the form that both of its plans take."""

from dataclasses import dataclass, field, replace
from typing import Any

import torch

from .._core.manifest import TYPE_NAMES
from .._core.view import View
from .product import Packing, blocks


@dataclass(frozen=True)
class Projection:
    w: View  # [experts, n, k], or the bytes of each row if packed
    scale: View | None  # [experts, n], or [experts, blocks of n, blocks of k]
    bias: View | None  # [experts, n]
    input_scale: View | None = None  # static, of one element
    packing: Packing | None = None

    @property
    def k(self) -> int:
        return self.packing.k if self.packing else self.w.shape[2]

    @property
    def w_dtype(self) -> str:
        return self.packing.name if self.packing else TYPE_NAMES[self.w.dtype]

    @property
    def input_dtype(self) -> torch.dtype:
        """What a GEMM multiplies the weights by."""
        return self.packing.dtype if self.packing else self.w.dtype

    @property
    def blockwise(self) -> bool:
        return self.scale is not None and len(self.scale.shape) == 3

    @property
    def row_scale(self) -> View | None:
        return None if self.blockwise else self.scale

    def blocks(self, x_scale: View | None, row_step: int = 1, up_row: int = 0) -> dict[str, Any] | None:
        if self.packing:
            return self.packing.blocks(row_step, up_row)
        return blocks(x_scale, self.scale, row_step, up_row) if self.scale and self.blockwise else None

    def rows(self, start: int, count: int, step: int) -> "Projection":
        """Block scales stay whole, because a block may hold both gate and up rows, and so do those of groups."""
        scale, bias = (view and view.sliced(1, start, count, step) for view in (self.row_scale, self.bias))
        return replace(self, w=self.w.sliced(1, start, count, step), scale=scale or self.scale, bias=bias)


@dataclass(frozen=True)
class Layer:
    x: View  # [tokens, hidden]
    ids: View  # [tokens, top_k]
    weights: View  # [tokens, top_k]
    gate_up: Projection
    down: Projection
    out: View
    zero_rest: bool = False
    valid_tokens: View | None = None
    expert_map: View | None = None
    first_expert: int = 0
    activation: str = "silu"
    clamp: dict[str, float] = field(default_factory=dict)  # a Clamp of templates/common/params.h
    gated: bool = True
    interleaved: bool = False
    weight_input: bool = False
    fast_accum: bool = True

    @property
    def experts(self) -> int:
        return self.down.w.shape[0]

    @property
    def hidden(self) -> int:
        return self.down.w.shape[1]

    @property
    def inner(self) -> int:
        return self.down.k

    @property
    def between(self) -> torch.dtype:
        """The type of a GEMM's result. Beside FP8 the range of bfloat16 matters more than the precision of float16."""
        return torch.bfloat16 if self.down.input_dtype.itemsize == 1 else self.x.dtype

    def half(self, up: bool) -> tuple[int, int, int]:
        """The start, count and step of the gate or the up rows."""
        return (int(up), self.inner, 2) if self.interleaved else (up * self.inner, self.inner, 1)

    @property
    def gate(self) -> Projection:
        return self.gate_up.rows(*self.half(up=False))

    @property
    def up(self) -> Projection | None:
        return self.gate_up.rows(*self.half(up=True)) if self.gated else None

    def gate_up_blocks(self, x_scale: View | None) -> dict[str, Any] | None:
        """The block scales of a kernel that pairs gate and up rows."""
        up_row, _, step = self.half(up=True)
        return self.gate_up.blocks(x_scale, step, up_row)

    @property
    def gating(self) -> dict[str, Any]:
        """A Gating of templates/common/params.h."""
        start = self.half(up=True)[0] if self.gated else 0
        views = {"w_scale_offset": self.gate_up.row_scale, "bias_offset": self.gate_up.bias}
        return {name: start * view.strides[1] for name, view in views.items() if view}
