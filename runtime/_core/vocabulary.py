"""The element types, weight formats and activations that codegen/vocabulary.py defines."""

import json
from typing import Any, NamedTuple

import torch

from .installation import ROOT

ROWS: dict[str, list[dict[str, Any]]] = json.loads((ROOT / "generated" / "vocabulary.json").read_bytes())

BLOCK = 128  # elements of K, and rows of w, that share a block scale

# An instance takes the FP8 of the GPU that it is built for, so both kinds of e4m3 have one name.
TYPE_NAMES: dict[torch.dtype, str] = {
    getattr(torch, dtype): row["name"] for row in ROWS["elements"] for dtype in row["dtypes"]
}
DTYPES: dict[str, torch.dtype] = {
    row["name"]: getattr(torch, row["dtypes"][0]) for row in ROWS["elements"] if row["dtypes"]
}
BYTES: dict[str, float] = {row["name"]: row["bits"] / 8 for row in ROWS["elements"]}
FP8 = tuple(name for name, dtype in DTYPES.items() if dtype.is_floating_point and dtype.itemsize == 1)
PACKED = tuple(row["element"] for row in ROWS["formats"] if row["packing"])  # the weight-only formats' element types


class Activation(NamedTuple):
    """An activation with its constants. A constant that it does not take is None."""

    name: str
    alpha: float | None = None
    limit: float | None = None


ACTIVATIONS = {row["name"]: Activation(**row) for row in ROWS["activations"]}  # with their default constants
NO_ACTIVATION = Activation("none")
