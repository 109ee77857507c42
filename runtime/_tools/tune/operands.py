"""Random operands in each format, and the values that they stand for."""

from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from ..._core.device import card, own_e4m3
from ..._core.vocabulary import BLOCK
from ..._formats.packed_weight import PackedWeight
from ..._formats.weights import WeightOnly
from ..._ops.quantize import reference
from ..names import DTYPES, HALVES, WEIGHTS, inputs_of
from .shape import Shape


@dataclass(frozen=True)
class Operand:
    values: Any
    scale: Tensor | None = None
    block_rows: int = 0  # that share a block scale, if it has those

    @property
    def nbytes(self) -> int:
        return int(self.values.nbytes)

    def copy(self) -> Self:
        return replace(self, values=self.values.clone())

    def exact(self, group: int | None = None) -> Tensor:
        """The values in float32: all of them, or one matrix of a stack."""
        index = ... if group is None else group
        values: Tensor = self.values[index].float()
        if self.scale is None:
            return values
        if not self.block_rows:
            return values * self.scale[index][..., None]
        scales = self.scale[index].repeat_interleave(self.block_rows, -2).repeat_interleave(BLOCK, -1)
        return values * scales[..., : values.shape[-2], : values.shape[-1]]


class Packed(Operand):
    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in self.values.buffers())

    def copy(self) -> Self:
        return replace(self, values=PackedWeight.cat([self.values]))

    def exact(self, group: int | None = None) -> Tensor:
        weight: PackedWeight = self.values
        return weight.dequantize() if group is None else weight._experts(slice(group, group + 1)).dequantize()[0]


def _stored_type(name: str, place: torch.device) -> torch.dtype:
    if name == "e5m2" and own_e4m3(place) != DTYPES["e4m3"]:
        return card(place.index).fp8[1]
    return own_e4m3(place) if name == "e4m3" else DTYPES[name]


def _quantized(values: Tensor, name: str, block_rows: int) -> Operand:
    """Quantizes with plain PyTorch, a matrix at a time so that a large layer needs little more memory."""
    dtype, matrices = _stored_type(name, values.device), values.view(-1, *values.shape[-2:])
    if block_rows:
        parts = [reference.quantize_blockwise(matrix, dtype, block_rows) for matrix in matrices]
    else:
        parts = [reference.quantize_rowwise(matrix, dtype) for matrix in matrices]
    codes = torch.stack([each.view(torch.uint8) for each, _ in parts]).view(dtype).view(values.shape)
    scale = torch.stack([each for _, each in parts])
    return Operand(codes, scale if values.dim() > 2 else scale[0], block_rows)


def _turned(values: Tensor) -> Tensor:
    return values.mT.contiguous().mT


def weights(s: Shape, shape: tuple[int, ...], place: torch.device) -> Operand:
    """Random weights, of a size that keeps results near 1."""
    dtype = DTYPES[s.dtype if s.dtype in HALVES else "bf16"]
    values = torch.randn(shape, dtype=dtype, device=place).mul_(shape[-1] ** -0.5)
    if s.weights in HALVES:
        return Operand(_turned(values) if (s.layout or "nt")[1] == "n" else values)
    if isinstance(format := WEIGHTS[s.weights], WeightOnly):
        return Packed(PackedWeight.quantize(values, format.name, group_size=format.usual.get("group_size")))
    return _quantized(values, inputs_of(WEIGHTS[s.weights])[0], BLOCK * WEIGHTS[s.weights].blockwise)


def activations(s: Shape, rows: tuple[int, ...], place: torch.device) -> Operand:
    values, weight_format = torch.randn(*rows, s.k, device=place), WEIGHTS[s.weights]
    if s.dtype not in HALVES:
        return _quantized(values, s.dtype, int(weight_format.blockwise))
    if weight_format.quantizes_inputs:  # values that quantizing leaves alone, so that every path has the same answer
        values = _quantized(values, inputs_of(weight_format)[0], int(weight_format.blockwise)).exact()
    values = values.to(DTYPES[s.dtype])
    return Operand(_turned(values) if (s.layout or "nt")[0] == "t" else values)
