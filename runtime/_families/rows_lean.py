"""How Hopper's kernels for the usual rows are chosen and launched: templates/rows/lean.cuh."""

import math
from typing import TYPE_CHECKING, Any

from .._core.checks import MIN_AMAX
from .._core.device import Device
from .._core.plan import Launch
from .._core.view import View, ceil_div, round_up
from .params import matrix
from .wgmma_rules import EVICT_NORMAL

if TYPE_CHECKING:
    from .rows import Rows

PACK = 8
ROWS_PER_BLOCK = 4  # where a warp takes a row
SLICE_THREADS = 128
MAX_SLICES = 65535
MOST_BLOCKS = 32  # on one SM


def is_usual(x: View, out: View, params: dict[str, Any]) -> bool:
    """Whether a call on aligned rows asks for nothing that these kernels leave out."""
    limited = params.get("amax_limit", math.inf) != math.inf or params.get("amax_limit_tensor")
    padded = params.get("valid") and (params.get("zero_rest") or params.get("rows_per_count"))
    types = x.dtype.itemsize == 2 and (out.dtype == x.dtype or out.dtype.itemsize == 1)
    return types and not limited and not padded and out.numel > 0 and out.shape[0] < 2**30


def holds(instance: "Rows", width: int) -> bool:
    """A row that is quantized must fit the registers of one block."""
    return width <= instance.packs * PACK * (
        MAX_SLICES * SLICE_THREADS if instance.out_dtype == "any" else instance.threads
    )


def launch(device: Device, found: list["Rows"], count: int, out: View, params: dict[str, Any], follows: bool) -> Launch:
    width = out.shape[1]
    packs = 2 if count * width > device.sms * 1024 * PACK and width > device.warp * PACK else 1
    instance = min(found, key=lambda each: abs(each.packs - packs))
    threads, slices = ceil_div(width, PACK * instance.packs), 1
    if instance.out_dtype == "any":
        slices = ceil_div(threads, SLICE_THREADS)
    threads = round_up(ceil_div(threads, slices), device.warp)
    per_block = min(ROWS_PER_BLOCK, ceil_div(count, device.sms)) if threads == device.warp else 1
    blocks = ceil_div(count, per_block)
    if params.get("valid"):
        # Blocks loop over the rows, so that none is started just to find that its row is padding.
        resident = min(instance.min_blocks * instance.threads // (threads * per_block), MOST_BLOCKS)
        blocks = min(blocks, device.sms * resident)
    params = {"min_amax": MIN_AMAX, **params, "out": matrix(out), "rows": count, "width": width}
    params |= {"warp_per_row": threads == device.warp, "in_policy": EVICT_NORMAL, "out_policy": EVICT_NORMAL}
    grid = (blocks, slices, 1)
    return Launch(instance, grid, threads * per_block, 0, params, dependent=follows, waits_first=not follows)
