"""Launches templates/wgmma."""

from typing import Any

from .._core.device import Device
from .._core.plan import Launch
from .._core.view import View, ceil_div
from .._select.query import Query
from .._select.rank import Choice
from .._select.work import BAND_ROWS, streams_weights
from .product import MAX_CLIPPED_PITCH, Product

CLIP, WRAP = 2**30, MAX_CLIPPED_PITCH  # see templates/wgmma/tma.cuh
ROW_BYTES = 128
CHUNK = 64
L2_PROMOTION = 256  # bytes that a miss fetches: the rows of two stages
BRIEF_ELEMENTS = 2**20  # of x; a quantizer of no more leaves the SMs almost at once
EARLY_LIMIT = 18_000  # microseconds times K, at which an early start loses what it gains
EVICT_NORMAL, EVICT_FIRST = 0x1000000000000000, 0x12F0000000000000


def _eviction(query: Query, strip_rows: int) -> dict[str, int]:
    """Weights that pass only once should not displace anything in L2.

    With groups the result passes as quickly. At a higher rank it would push out weights that a second strip wants.
    """
    dense = query.groups == "dense"
    w = EVICT_FIRST if streams_weights(query) or (dense and query.m <= strip_rows) else EVICT_NORMAL
    return {"w_policy": w, "out_policy": EVICT_NORMAL if dense else w}


def _is_alone(choice: Choice) -> bool:
    """Whether its blocks are in no cluster, and so share reads only with the SMs that happen to lie near."""
    return choice.splits == 1 and tuple(choice.instance.cluster) == (1, 1)


def _leans_on_l2(query: Query, choice: Choice) -> bool:
    """Whether its tiles share so much that it loses more than the microsecond or two that an early start gains.

    Blocks that start early take the SMs in the order in which they fall free, and then meet less well in L2. A dense
    product so loses a part of its time that grows with K.
    """
    if query.groups != "dense":
        return query.rows_per_group > 48 and choice.micros > 75
    limit = EARLY_LIMIT * (3 if query.m * query.k <= BRIEF_ELEMENTS else 1)
    return _is_alone(choice) and query.m > choice.instance.tile[0] and choice.micros * query.k > limit


def _abreast(query: Query, choice: Choice) -> int:
    """Columns of tiles that are walked together.

    About 16 consecutive blocks land on SMs that share their reads of L2, so their tiles should form a square.
    Clusters land apart, and stacked groups gain under 1%.
    """
    tile_m, tile_n = choice.instance.tile
    if not _is_alone(choice) or query.groups not in ("dense", "padded") or query.m <= 4 * tile_m:
        return 1
    return 4 if tile_m >= tile_n else 2


def _map(
    view: View, dims: list[int], strides: list[int], cols: int, rows: int, swizzle: int = ROW_BYTES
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


def _operand_map(view: View, k_major: bool, clipped: bool, box_rows: int, row_bytes: int) -> dict[str, Any]:
    tile_k = row_bytes // view.dtype.itemsize
    (groups, rows, k), (group_pitch, row_pitch, k_pitch) = view.shape, map(view.byte_stride, range(3))
    if clipped:
        return _map(view, [rows, CLIP, k + 1, CLIP + 1], [k_pitch, k_pitch, WRAP - k_pitch], box_rows, tile_k)
    if k_major:
        return _map(view, [k, rows, groups], [row_pitch, group_pitch], tile_k, box_rows, row_bytes)
    return _map(view, [rows, k, groups], [k_pitch, group_pitch], box_rows, tile_k)


def _output_map(view: View, box_cols: int) -> dict[str, Any]:
    (groups, rows, cols), pitch = view.shape, view.byte_stride(1)
    strides = [pitch, pitch, view.byte_stride(0), WRAP - pitch]
    return _map(
        view, [cols, CLIP, rows + 1, groups, CLIP + 1], strides, box_cols, CHUNK, ROW_BYTES * (box_cols == CHUNK)
    )


def launch(product: Product, query: Query, choice: Choice, device: Device) -> Launch:
    instance = choice.instance
    split_k, clipped = instance.schedule == "split_k", product.layout == "k_grouped"
    tma_store = product.tma_store and not split_k

    maps, edges = {}, {}
    operands = (
        ("x", product.x if instance.activation == "none" else None, instance.layout[0] == "n", instance.x_box),
        ("w", product.w, instance.layout[1] == "t", instance.w_box),
        ("up", product.up, instance.layout[1] == "t", instance.w_box),
    )
    for name, view, k_major, box_rows in operands:
        if view and product.k:
            row_bytes = ROW_BYTES if name == "x" else int(instance.tile_k * query.w_bytes)
            maps[name] = _operand_map(view, k_major, clipped, box_rows, row_bytes)
            if k_major and not instance.gated and (edge_rows := view.shape[1] % box_rows):
                maps[f"{name}_edge"] = _operand_map(view, k_major, clipped, edge_rows, row_bytes)
                edges[f"{name}_edge_rows"] = edge_rows
    if tma_store:
        maps["out"] = _output_map(product.out, CHUNK)
        if instance.tile_cols % CHUNK:
            maps["out_tail"] = _output_map(product.out, instance.tile_cols % CHUNK)

    strip_rows = instance.tile[0] * instance.cluster[0]
    units = query.most_strips(strip_rows) * ceil_div(product.n, instance.tile_cols * instance.cluster[1])
    cluster = choice.splits if split_k else instance.cluster[0] * instance.cluster[1]
    clusters = units if split_k else min(units, query.resident_clusters(device, cluster))
    if query.groups == "dense":
        # Blocks that save no wave only crowd L2, but it takes most of the SMs to keep memory busy.
        clusters = max(ceil_div(units, ceil_div(units, clusters)), clusters * 5 // 6)
    strips = ceil_div(product.m, strip_rows)
    return Launch(
        instance,
        grid=(clusters * cluster, 1, 1),
        threads=instance.threads,
        shared_bytes=instance.shared_bytes,
        cluster=cluster,
        dependent=product.follows and not _leans_on_l2(query, choice),
        maps=maps,
        params={
            "problem": product.params(),
            "blocks": product.block_params,
            "band": ceil_div(strips, ceil_div(strips * strip_rows, BAND_ROWS)),
            "abreast": _abreast(query, choice),
            "splits": choice.splits,
            "tma_store": tma_store,
            "early_weights": product.early_weights,
            **_eviction(query, strip_rows),
            **edges,
            **product.extra,
        },
    )
