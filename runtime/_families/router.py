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

MAX_PARTS = 32  # of K in a cluster, since one warp adds them up
MAX_PARTITIONS = 8  # of a chip; a cluster lies within one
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
    parts: int  # in each block


def split(product: Product, device: Device) -> Split | None:
    """None if no instance can read these operands."""
    wanted = TYPE_NAMES[product.x.dtype]
    found = [
        each
        for each in device.instances
        if isinstance(each, Router) and each.dtype == wanted and each.experts >= product.n
    ]
    if not found or product.layout != "nt" or not product.k or product.k * product.x.dtype.itemsize % ALIGNMENT:
        return None
    instance = min(found, key=lambda each: (each.experts, abs(each.tile_k - 128)))
    if product.m > instance.tile[0] * MAX_GRID_ROWS:
        return None
    steps, workers = ceil_div(product.k, instance.tile_k), instance.threads // device.warp - 1
    has_room = device.clusters[8] > MAX_PARTITIONS  # then one of them holds two clusters of 8
    blocks = 16 if has_room and steps > 8 and product.m <= 32 else 8
    spare = workers // ceil_div(product.n, instance.tile[1])
    return Split(instance, blocks, max(min(spare, ceil_div(steps, blocks), MAX_PARTS // blocks), 1))


def launch(
    device: Device, how: Split, product: Product, ids: View, weights: View, method: str, routing: dict[str, Any]
) -> Launch:
    """The product's result says only what the logits are rounded to. `routing` is as for the route family."""
    instance, blocks, parts = how
    clusters, tiles = ceil_div(product.m, instance.tile[0]), ceil_div(product.n, instance.tile[1])
    fields = {
        "x": params.operand(product.x),
        "w": params.operand(product.w),
        "logit_bias": params.vector(product.bias),
        "prefetch": params.prefetch(product.w, params.PREFETCH_BYTES, blocks * clusters),
        "route": route.fields(device, product.n, ids, weights, method)
        | routing
        | {"logits": {"type": product.out.dtype}},
        "k": product.k,
        "parts": parts,
        "rehearse": True,
    }
    threads = min((tiles * parts + 1) * device.warp, instance.threads)
    inbox_bytes = 4 * blocks * parts * tiles * instance.tile[1]
    return Launch(instance, (blocks, clusters, 1), threads, inbox_bytes, fields, cluster=blocks, waits_first=True)
