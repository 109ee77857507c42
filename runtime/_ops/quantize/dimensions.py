"""How ranks can share out a quantizer: anywhere but within what has one scale."""

from typing import Any

from ..._core.vocabulary import BLOCK
from ..._dispatch.dtensor import LEADING, Dimensions, pieces_of
from . import blockwise, rowwise


def _rowwise(a: Any) -> Dimensions:
    rows, counts = LEADING[: a.x.dim() - 1], ""
    if a.valid_rows is not None:  # a count runs along the rows of each matrix, or along all
        rows = counts = rows[:-1] if a.valid_rows.numel() > 1 else ""
    return Dimensions({"x": rows, "valid_rows": counts}, [rows, rows])


def _blockwise(a: Any) -> Dimensions:
    letters, pieces = LEADING[: a.x.dim() - 1] + "k", {"k": pieces_of(a.x.shape[-1], BLOCK)}
    if a.block_rows > 1 and len(letters) > 1:
        pieces[letters[-2]] = pieces_of(a.x.shape[-2], BLOCK)
    return Dimensions({"x": letters}, [letters, letters], pieces)


rowwise.QUANTIZE.describe(_rowwise)
blockwise.QUANTIZE.describe(_blockwise)
