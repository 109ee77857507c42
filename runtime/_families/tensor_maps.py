"""Describes operands and results to TMA. templates/wgmma/tma.cuh explains the clipped maps."""

from typing import Any

from .._core.product import MAX_CLIPPED_PITCH
from .._core.view import ALIGNMENT, View, round_up

CLIP, WRAP = 2**30, MAX_CLIPPED_PITCH
SPAN_BYTES = 128  # of an operand in shared memory: one span of the swizzle
SUBTILE = 64  # rows and columns of the result that leave in one store
WARP_ROWS = 16  # of the result, that one warp holds
L2_PROMOTION = 256  # bytes that a miss fetches: the rows of two stages


def _map(
    view: View, dims: list[int], strides: list[int], cols: int, rows: int, swizzle: int = SPAN_BYTES
) -> dict[str, Any]:
    size = view.dtype.itemsize
    return {
        "address": view.address,
        "element_bytes": size,
        "dims": dims,
        "strides": strides,
        "box": [cols, rows, *[1] * (len(dims) - 2)],
        "swizzle": swizzle,
        "l2_promotion": L2_PROMOTION,
    }


def _plain_strides(view: View) -> list[int]:
    """Of a view shaped [groups, lines, elements]. The driver documents each as spanning the dimension below it, even
    where there is only one line or group."""
    groups, lines, elements = view.shape
    line = view.byte_stride(1) if lines > 1 else round_up(elements * view.dtype.itemsize, ALIGNMENT)
    return [line, view.byte_stride(0) if groups > 1 else lines * line]


def operand_map(view: View, k_major: bool, clipped: bool, box_rows: int, row_bytes: int) -> dict[str, Any]:
    tile_k = row_bytes // view.dtype.itemsize
    (groups, rows, k), k_pitch = view.shape, view.byte_stride(2)
    if clipped:
        return _map(view, [rows, CLIP, k + 1, CLIP + 1], [k_pitch, k_pitch, WRAP - k_pitch], box_rows, tile_k)
    if k_major:
        return _map(view, [k, rows, groups], _plain_strides(view), tile_k, box_rows, row_bytes)
    return _map(view, [rows, k, groups], _plain_strides(view.permuted(0, 2, 1)), box_rows, tile_k)


def float_output_map(view: View) -> dict[str, Any]:
    return operand_map(view, k_major=True, clipped=False, box_rows=WARP_ROWS, row_bytes=SPAN_BYTES)


def output_map(view: View, box_cols: int, box_rows: int = SUBTILE) -> dict[str, Any]:
    (groups, rows, cols), pitch = view.shape, view.byte_stride(1)
    strides = [pitch, pitch, view.byte_stride(0), WRAP - pitch]
    return _map(
        view, [cols, CLIP, rows + 1, groups, CLIP + 1], strides, box_cols, box_rows, SPAN_BYTES * (box_cols == SUBTILE)
    )
