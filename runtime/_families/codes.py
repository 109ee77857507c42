"""The kernel that gathers tokens that are already quantized: templates/codes."""

from .._core.device import Device
from .._core.instance import Instance
from .._core.plan import Launch
from .._core.view import View, ceil_div
from .params import counts, matrix, operand, vector

RESIDENT_BLOCKS = 16  # of an SM


class Codes(Instance, family="codes"):
    pieces: int  # that a lane loads at once


def _in_blocks(scale: View) -> View:
    return scale if len(scale.shape) == 2 else scale.reshaped((*scale.shape, 1), (*scale.strides, 0))


def gather(
    device: Device, x: View, x_scale: View, tokens: View, weights: View | None, total: View, out: View, out_scale: View
) -> Launch:
    """out[i] = x[tokens[i]] with its scales times weights[i], for the first `total` rows. It follows the sort."""
    instance, (rows, width) = (
        max(device.built(Codes, lambda _: True, "quantized tokens"), key=lambda each: each.pieces),
        out.shape,
    )
    x_scale, out_scale = _in_blocks(x_scale), _in_blocks(out_scale)
    params = {
        "x": operand(x.with_leading()),
        "x_scale": vector(x_scale),
        "tokens": tokens.address,
        "weights": weights and weights.address,
        "valid": counts(total),
        "out": matrix(out),
        "out_scale": matrix(out_scale),
        "rows": rows,
        "width": width,
        "scales": out_scale.shape[1],
    }
    blocks = min(ceil_div(rows, instance.threads // device.warp), device.sms * RESIDENT_BLOCKS)
    return Launch(instance, (blocks, 1, 1), instance.threads, 0, params, dependent=True)
