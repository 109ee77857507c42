"""The kernels that sum rows, for each token or for each target: templates/combine."""

from typing import Any

from .._core.device import Device
from .._core.instance import Instance
from .._core.plan import Launch
from .._core.view import View, ceil_div
from .params import counts, typed_matrix, vector
from .rows import PACK, is_aligned


class Combine(Instance, family="combine"):
    scatter: bool  # it adds sorted runs of rows to what the output holds
    slots: int  # rows that a thread loads at once
    packs: int  # from each of them
    aligned: bool
    min_blocks: int


def _sum_rows(device: Device, y: View, out: View, terms: int, params: dict[str, Any], follows: bool) -> Launch:
    """`terms` is how many rows of y a row of out is expected to receive."""
    scatter, (count, width) = "sizes" in params, out.shape
    axes = {"scatter": scatter, "aligned": (aligned := y.dtype.itemsize == 2 and is_aligned(y, out))}
    found = device.built(Combine, lambda each: (each.scatter, each.aligned) == (scatter, aligned), str(axes))
    instance = min(found, key=lambda each: (ceil_div(terms, each.slots), each.slots))
    pieces = ceil_div(width, instance.packs * device.warp * PACK)
    warps = min(instance.threads // device.warp, ceil_div(count * pieces, device.sms))
    blocks = min(ceil_div(count * pieces, warps), device.max_blocks)
    if scatter or (params["valid"] and not params["out"]["zero_rest"]):
        # Blocks loop over the pieces, so that none is started just to find that it has nothing to do.
        blocks = min(blocks, device.sms * instance.min_blocks)
    params = {"y": vector(y), "y_rows": y.shape[0], "rows": count, "width": width, "pieces": pieces, **params}
    return Launch(instance, (blocks, 1, 1), warps * device.warp, 0, params, dependent=follows)


def combine(
    device: Device,
    y: View,
    positions: View,
    weights: View | None,
    out: View,
    *,
    valid_tokens: View | None = None,
    zero_rest: bool = False,
    follows: bool = False,
) -> Launch:
    """out[t] = the sum over j of weights[t, j] * y[positions[t, j]]. `out` must not be empty.

    With `follows` it awaits only y, so the rest must be final when the kernel before lets it start.
    """
    params = {
        "positions": vector(positions),
        "weights": vector(weights),
        "top_k": positions.shape[1],
        "valid": counts(valid_tokens),
        "out": {**typed_matrix(out), "zero_rest": zero_rest},
    }
    return _sum_rows(device, y, out, positions.shape[1], params, follows)


def add_runs(
    device: Device, y: View, order: View, weights: View | None, starts: View, sizes: View, out: View
) -> Launch:
    """Adds to out[t] the sizes[t] rows of y that `order` lists from starts[t]. It follows the sort that wrote them."""
    params = {
        "positions": vector(order.with_leading()),
        "weights": vector(weights and weights.with_leading()),
        "starts": starts.address,
        "sizes": sizes.address,
        "out": typed_matrix(out),
    }
    return _sum_rows(device, y, out, ceil_div(y.shape[0], out.shape[0]), params, follows=True)
