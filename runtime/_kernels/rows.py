"""Chooses and launches templates/rows."""

from typing import Any

from .._core.device import Device
from .._core.manifest import TYPE_NAMES, Instance
from .._core.plan import Launch
from .._core.view import View, ceil_div, round_up

PACK = 8
WARP = 32
ROWS_PER_BLOCK = 4  # where a warp takes a row
MAX_BLOCKS = 2**31 - 1


def is_aligned(*views: View) -> bool:
    """Whether these [rows, width] views can be moved a whole pack at a time."""
    return all(view.shape[1] % PACK == 0 and view.runs_along(1, min(16, PACK * view.dtype.itemsize)) for view in views)


def rows(view: View) -> dict[str, Any]:
    return {"data": view.address, "row_stride": view.strides[0], "col_stride": view.strides[1]}


def _threads(instance: Instance, width: int) -> int:
    return min(round_up(ceil_div(max(width, 1), PACK * instance.packs), WARP), int(instance.threads))


def choose(device: Device, count: int, width: int, **axes: Any) -> Instance:
    """Few rows are done soonest with a thread for every pack; many need more loads in flight from fewer threads."""
    found = [
        instance
        for instance in device.instances
        if instance.family == "rows" and all(getattr(instance, axis) == value for axis, value in axes.items())
    ]
    if not found:
        raise RuntimeError(f"this build has no row kernel with {axes}; a full build has one")
    wanted = 4 if count * width > device.sms * 2048 * PACK else 1
    holding = [each for each in found if each.packs * each.threads * PACK >= width]
    return min(holding or [max(found, key=lambda each: each.packs)], key=lambda each: abs(each.packs - wanted))


def launch(device: Device, instance: Instance, out: View, params: dict[str, Any], follows: bool = False) -> Launch:
    count, width = out.shape
    threads = _threads(instance, width)
    warp_per_row = threads == WARP
    per_block = min(ROWS_PER_BLOCK, ceil_div(count, device.sms)) if warp_per_row else 1
    blocks = min(ceil_div(count, per_block), MAX_BLOCKS)
    if params.get("valid") and not params.get("zero_rest"):
        # Blocks loop over the rows, so that none is started just to find that its row is padding.
        blocks = min(blocks, device.sms * min(2048 // (threads * per_block), 32))
    params = {**params, "out": rows(out), "rows": count, "width": width, "warp_per_row": warp_per_row}
    return Launch(instance, (blocks, 1, 1), threads * per_block, 0, params, dependent=follows)


def quantize(
    device: Device,
    x: View,
    q: View,
    scale: View,
    params: dict[str, Any],
    follows: bool = False,
    name: str | None = None,
) -> Launch:
    """`x` and `q` are [rows, width]; `params` adds the limit and the valid counts."""
    axes = {"dtype": TYPE_NAMES[x.dtype], "out_dtype": TYPE_NAMES[q.dtype], "aligned": is_aligned(x, q)}
    instance = choose(device, *x.shape, **axes, **({"name": name} if name else {}))
    params = {"in": rows(x), "scale": scale.address, "scale_stride": scale.strides[0], **params}
    return launch(device, instance, q, params, follows)
