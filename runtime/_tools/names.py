"""The names by which `explain` and `tune` are told the sizes and types of a product, and by which they print them."""

import re

import torch

from .._core import vocabulary
from .._formats.weights import FORMATS, WeightFormat, spellings

# Recordings and the output of `tune --list` have always had these aliases. A newer format prints its main name.
_PRINTED = {
    "fp8_rowwise": "e4m3",
    "fp8_block": "block",
    "int4_weights": "packed-int4",
    "int8_weights": "packed-int8",
    "fp8_weights": "packed-fp8",
}


def _dtype_label(element: str) -> str:
    return {"i8": "int8"}.get(element, element)


def label_of(format: WeightFormat) -> str:
    return _PRINTED.get(format.name, format.name)


def inputs_of(format: WeightFormat) -> tuple[str, ...]:
    """The types of x that `gemm` takes beside it, the usual one first."""
    return tuple(map(_dtype_label, format.inputs))


def sizes_in(text: str) -> list[int] | None:
    """Those of a shape such as 16x4096x4096, or None if the text is no such shape."""
    parts = re.split("[xX\u00d7]", text)
    return list(map(int, parts)) if all(re.fullmatch(r"-?\d+", part) for part in parts) else None


def dtype_name(dtype: torch.dtype) -> str:
    return _dtype_label(vocabulary.TYPE_NAMES[dtype])


def plain_weights(dtype: str) -> str:
    """The label of the weights that go with such an x by default."""
    return label_of(next(each for each in FORMATS.values() if dtype in inputs_of(each)))


WEIGHTS = spellings(FORMATS.values())  # by every name and alias
WEIGHTS_METAVAR = "{" + ",".join(FORMATS) + "}"  # help lists only the main names
DTYPES = {_dtype_label(name): vocabulary.DTYPES[name] for each in FORMATS.values() for name in each.inputs}  # of x
HALVES = tuple(name for name, dtype in DTYPES.items() if dtype.itemsize == 2)
