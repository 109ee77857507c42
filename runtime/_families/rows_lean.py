"""How Hopper's kernels for the usual rows are chosen and launched: templates/rows/lean.cuh."""

import math
from typing import TYPE_CHECKING, Any

from .._core.checks import MIN_AMAX
from .._core.device import Device
from .._core.plan import Launch
from .._core.view import View, ceil_div, round_up
from .l2 import L2_MEGABYTES
from .params import matrix
from .wgmma_rules import EVICT_FIRST, EVICT_NORMAL

if TYPE_CHECKING:
    from .rows import Rows

PACK = 8
ROWS_PER_BLOCK = 4  # where a warp takes a row
MAX_ROWS, MAX_SLICES = 2**30, 65535
SM_THREADS = 2048


def is_usual(x: View, out: View, params: dict[str, Any]) -> bool:
    """Whether a call on aligned rows needs no limit and no other type of result, which these kernels leave out."""
    limited = params.get("amax_limit", math.inf) != math.inf or params.get("amax_limit_tensor")
    types = out.dtype == x.dtype or out.dtype.itemsize == 1
    return types and not limited and out.numel > 0 and max(x.shape[0], out.shape[0]) < MAX_ROWS


def holds(instance: "Rows", width: int, device: Device) -> bool:
    """A row that is quantized must fit the registers of one block."""
    threads = MAX_SLICES * device.warp if instance.out_dtype == "any" else instance.threads
    return width <= threads * instance.packs * PACK


def _packs(device: Device, like: "Rows", count: int, width: int) -> int:
    """Few rows are done soonest by many threads. Many need more loads in flight, and fewer blocks to start."""
    waves = count * width / PACK / (device.sms * SM_THREADS)
    if like.source == "gather" and like.out_dtype == "any":
        return 1 if count >= device.sms and waves <= 8 else 2  # under a row an SM, more blocks only take time to start
    if like.source == "gather":
        return 4 if waves > 3 else 2
    return 2 if waves > 16 and width > 2048 else 1


def launch(device: Device, found: list["Rows"], count: int, out: View, params: dict[str, Any]) -> Launch:
    """`count` rows are gathered, activated or scattered."""
    width, others = out.shape[1], params.get("in_rows", count)
    # Where rows are met again after they would have left L2, slices that stay there spare memory the second trip.
    returns = count > others and 2e-6 * others * width > L2_MEGABYTES
    narrow = returns and found[0].out_dtype == "any"
    packs = 2 if narrow else _packs(device, found[0], count, width)
    instance = min(found, key=lambda each: abs(each.packs - packs))
    threads, slices = ceil_div(width, PACK * instance.packs), 1
    if instance.out_dtype == "any":
        slices = ceil_div(threads, device.warp if narrow else 256 if count < device.sms or packs == 1 else 512)
    threads = round_up(ceil_div(threads, slices), device.warp)
    per_block = min(ROWS_PER_BLOCK, ceil_div(count, device.sms)) if threads == device.warp else 1

    # The input leaves L2 first unless it is needed again much later, and the result does if it cannot stay anyway.
    keeps_input = returns and instance.source == "gather"
    passes_out = keeps_input or (
        instance.source != "activate" and count <= others and 2e-6 * count * width > 2 * L2_MEGABYTES
    )
    params = {"min_amax": MIN_AMAX, **params, "out": matrix(out), "rows": count, "width": width}
    params |= {
        "warp_per_row": threads == device.warp,
        "in_policy": EVICT_NORMAL if keeps_input else EVICT_FIRST,
        "out_policy": EVICT_FIRST if passes_out else EVICT_NORMAL,
    }
    return Launch(instance, (ceil_div(count, per_block), slices, 1), threads * per_block, 0, params)
