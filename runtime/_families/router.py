"""A router's product and its top-k in one kernel, for a few tokens: templates/router."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from .._core.device import Device
from .._core.instance import Instance
from .._core.plan import Launch
from .._core.product import Product
from .._core.view import ALIGNMENT, View, ceil_div
from .._core.vocabulary import TYPE_NAMES
from . import params, route

MAX_PARTS = 64  # of K in a cluster, since one thread adds them up
MAX_ROW_BYTES = 2**30
MAX_PARTITIONS = 8  # of a chip; a cluster lies within one
MAX_LARGE_CLUSTERS = 4  # of 16 blocks; not every partition has room for one
MAX_GRID_ROWS = 65535


class Router(Instance, family="router"):
    dtype: str
    experts: int  # the most that it takes
    tile: Sequence[int]  # the tokens of a cluster, and the experts that a warp takes at once
    tile_k: int


class Split(NamedTuple):
    """How a cluster shares out K."""

    instance: Router
    blocks: int
    parts: int  # in each block; a power of two


def _is_readable(product: Product) -> bool:
    row_bytes = product.k * product.x.dtype.itemsize
    longest = max(row_bytes, product.x.byte_stride(1), product.w.byte_stride(1))
    return product.layout == "nt" and row_bytes > 0 and row_bytes % ALIGNMENT == 0 and longest <= MAX_ROW_BYTES


def split(product: Product, device: Device) -> Split | None:
    """None if no instance can read these operands."""
    wanted = TYPE_NAMES[product.x.dtype]
    found = [
        each
        for each in device.instances
        if isinstance(each, Router) and each.dtype == wanted and each.experts >= product.n
    ]
    if not (found and device.clusters[8] and _is_readable(product)):
        return None
    instance = min(found, key=lambda each: each.experts)
    if product.m > instance.tile[0] * MAX_GRID_ROWS:
        return None
    steps, warps = ceil_div(product.k, instance.tile_k), instance.threads // device.warp
    has_room = device.clusters[8] > MAX_PARTITIONS  # then one of them holds two clusters of 8
    blocks = 16 if has_room and steps > 8 and product.m <= instance.tile[0] * MAX_LARGE_CLUSTERS else 8
    spare = warps // ceil_div(product.n, instance.tile[1])
    parts = 1
    while blocks * parts < min(steps, MAX_PARTS) and 2 * parts <= spare:
        parts *= 2
    return Split(instance, blocks, parts)


def launch(
    device: Device, how: Split, product: Product, ids: View, weights: View, method: str, routing: dict[str, Any]
) -> Launch:
    """The product's result says only what the logits are rounded to. `routing` is as for the route family."""
    instance, blocks, parts = how
    clusters, tiles = ceil_div(product.m, instance.tile[0]), ceil_div(product.n, instance.tile[1])
    threads = min(max(tiles * parts * device.warp, instance.experts), instance.threads)
    logits = {"type": product.out.dtype}
    fields = {
        "x": params.operand(product.x),
        "w": params.operand(product.w),
        "logit_bias": params.vector(product.bias),
        "row_bytes": product.k * product.x.dtype.itemsize,
        "part_shift": parts.bit_length() - 1,
        "tiles": tiles,
        "route": {"logits": logits, **route.fields(device, product.n, ids, weights, method), **routing},
    }
    inbox_bytes = 4 * blocks * parts * tiles * instance.tile[1]
    return Launch(instance, (blocks, clusters, 1), threads, inbox_bytes, fields, cluster=blocks, waits_first=True)
