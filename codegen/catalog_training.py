"""The passes over rows and weights that only training needs. catalog.py explains how to read a line."""

from collections.abc import Iterator

from .families import BlockCodes, BlockRows, BlockTable, BlockWeights, Dequantize, HiddenGradient
from .families.dequantize import QUANTIZED_WEIGHTS
from .spec import Instance, each


def backward_stages() -> Iterator[Instance]:
    yield from each(HiddenGradient, aligned=[True, False])
    yield from each(Dequantize, weights=list(QUANTIZED_WEIGHTS))
    yield from _fp8_operands()


def _fp8_operands() -> Iterator[Instance]:
    yield from (BlockTable(), BlockCodes())
    yield from each(BlockRows, dtype=["bf16", "f16"])
    yield from each(BlockRows, source=["activate", "hidden_gradient"])
    yield from each(BlockWeights, dtype=["bf16", "f16", "f32"])
