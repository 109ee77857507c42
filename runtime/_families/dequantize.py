"""The kernel that writes a window of quantized weights in 16 bits: templates/dequantize."""

from .._core.device import Device
from .._core.instance import Instance
from .._core.layer import Projection
from .._core.plan import Launch
from .._core.product import Gating
from .._core.view import View, ceil_div
from .._core.vocabulary import BYTES
from . import params

PIECE_BYTES = 16  # of codes, that a thread takes
MOST_PER_PIECE = 32  # weights, which a row of the result must have room for


class Dequantize(Instance, family="dequantize"):
    weights: str  # their element type


def window(device: Device, weights: Projection, first_row: int, first_col: int, out: View) -> Launch:
    """Fills `out`, [groups, rows, columns], which is not empty. It begins at multiples of 128 in the weights."""
    (instance,) = device.built(Dequantize, lambda each: each.weights == weights.w_dtype, f"{weights.w_dtype} weights")
    groups, rows, cols = out.shape
    pieces = ceil_div(cols, int(PIECE_BYTES / BYTES[weights.w_dtype]))
    fields = {
        "w": params.operand(weights.w),
        "row_scale": params.vector(weights.row_scale),
        "blocks": params.blocks(None, weights.scale, weights.packing, Gating()),
        "out": params.output(out),
        "groups": groups,
        "n": weights.w.shape[1],
        "k": weights.k,
        "first_row": first_row,
        "first_col": first_col,
        "rows": rows,
        "pieces": pieces,
    }
    blocks = min(ceil_div(groups * rows * pieces, instance.threads), device.max_blocks)
    return Launch(instance, (blocks, 1, 1), instance.threads, 0, fields)
