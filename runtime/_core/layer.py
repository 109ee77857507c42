"""A checked expert layer, in the form that its decode path and its sorted path both take."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from .checks import MIN_AMAX
from .product import Gating, Packing
from .view import View
from .vocabulary import ACTIVATIONS, TYPE_NAMES, Activation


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
        return self.packing.w_dtype if self.packing else TYPE_NAMES[self.w.dtype]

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

    def rows(self, start: int, count: int, step: int) -> "Projection":
        """Block scales stay whole, because a block may hold both gate and up rows, and so do those of groups."""
        scale, bias = (view and view.sliced(1, start, count, step) for view in (self.row_scale, self.bias))
        return replace(self, w=self.w.sliced(1, start, count, step), scale=scale or self.scale, bias=bias)


class Kept(NamedTuple):
    """What a layer that is trained writes for its backward pass. All but the first are results of the sort."""

    preactivation: View  # [pairs, rows of gate_up]
    sizes: View
    total: View
    tokens: View
    experts: View
    positions: View
    row_weights: View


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
    x_scale: View | None = None  # [tokens] or [tokens, blocks of hidden], if x is already quantized
    expert_map: View | None = None
    first_expert: int = 0
    activation: Activation = ACTIVATIONS["silu"]
    gated: bool = True
    interleaved: bool = False
    weight_input: bool = False
    fast_accum: bool = True
    kept: Kept | None = None
    min_amax: float = MIN_AMAX  # the floor under the maximum of a row that the layer quantizes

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
    def intermediate_dtype(self) -> torch.dtype:
        """The type of a GEMM's result. Beside FP8 the range of bfloat16 matters more than the precision of float16."""
        return torch.bfloat16 if self.down.input_dtype.itemsize == 1 else self.x.dtype

    def half(self, up: bool) -> tuple[int, int, int]:
        """The start, count and step of the gate or the up rows."""
        return (int(up), self.inner, 2) if self.interleaved else (up * self.inner, self.inner, 1)

    @property
    def gate(self) -> Projection:
        return self.gate_up.rows(*self.half(up=False))

    @property
    def gating(self) -> Gating:
        up_row, _, step = self.half(up=True)
        if not self.gated:
            return Gating(None, step, up_row)
        w_scale_offset, bias_offset = (
            up_row * view.strides[1] if view else 0 for view in (self.gate_up.row_scale, self.gate_up.bias)
        )
        return Gating(self.gate_up.rows(*self.half(up=True)).w, step, up_row, w_scale_offset, bias_offset)
