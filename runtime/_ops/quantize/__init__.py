"""Quantization to FP8 and int8, by rows and by blocks."""

from . import dimensions  # noqa: F401 (it describes the operators)
from .blockwise import quantize_blockwise
from .rowwise import quantize_rowwise

__all__ = ["quantize_blockwise", "quantize_rowwise"]
