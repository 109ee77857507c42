"""The passes over rows and weights that only training needs. catalog.py explains how to read a line."""

from collections.abc import Iterator

from .families import Dequantize, HiddenGradient
from .families.dequantize import QUANTIZED_WEIGHTS
from .spec import Instance, each


def backward_stages() -> Iterator[Instance]:
    yield from each(HiddenGradient, aligned=[True, False])
    yield from each(Dequantize, weights=list(QUANTIZED_WEIGHTS))
