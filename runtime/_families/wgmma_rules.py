"""How a wgmma instance is launched. The rules read only the shape and the card, so a refit cannot change them."""

from .._core.device import Device
from .._core.query import Query
from .._core.view import ceil_div
from .gemm import Choice, GemmInstance
from .l2 import BAND_ROWS, streams_weights
from .tensor_maps import L2_PROMOTION

BRIEF_ELEMENTS = 2**20  # of x; a quantizer of no more leaves the SMs almost at once
EARLY_LIMIT = 18_000  # microseconds times K, at which an early start loses what it gains
EVICT_NORMAL, EVICT_FIRST = 0x1000000000000000, 0x12F0000000000000
SM_PRODUCTS = 5e6  # of 8-bit operands, that an SM adds in a microsecond
START_MICROS = 3
DRAWN_TILE_MICROS, DRAWN_WAVES = 4, 8  # from which on a dynamic schedule pays


def _has_short_rows(query: Query) -> bool:
    """Whether a stage takes only 64 bytes of each row of w, so that a miss in L2 fetches for three stages to come."""
    return query.w_bytes < 1


def _evicts_w_first(query: Query, strip_rows: int) -> bool:
    """Short rows would often be evicted before those stages came, which costs an expert layer up to a quarter."""
    one_strip = query.groups == "dense" and query.m <= strip_rows
    return one_strip or (streams_weights(query) and not _has_short_rows(query))


def w_promotion(query: Query, strip_rows: int) -> int:
    """The bytes that a miss of w fetches."""
    return L2_PROMOTION // 2 if _has_short_rows(query) and _evicts_w_first(query, strip_rows) else L2_PROMOTION


def eviction(query: Query, strip_rows: int) -> dict[str, int]:
    """Weights that pass only once should not displace anything in L2.

    With groups the result passes as quickly. At a higher rank it would push out weights that a second strip wants.
    """
    return {
        "w_policy": EVICT_FIRST if _evicts_w_first(query, strip_rows) else EVICT_NORMAL,
        "out_policy": EVICT_FIRST if query.groups != "dense" and streams_weights(query) else EVICT_NORMAL,
    }


def _is_unclustered(choice: Choice) -> bool:
    """Whether its blocks are in no cluster, and so share reads only with the SMs that happen to lie near."""
    return choice.splits == 1 and tuple(choice.instance.cluster) == (1, 1)


def _rough_micros(query: Query, device: Device) -> float:
    """The time of a good kernel, from the work and the card's rates alone."""
    rows = query.m * (query.group_count if query.groups == "padded" else 1)
    multiplying = rows * query.n * query.k * (1 + query.gated) * query.x_bytes / (SM_PRODUCTS * device.sms)
    moving = sum(query.megabytes) / (0.9 * device.terabytes)
    return START_MICROS + max(multiplying, moving) + min(multiplying, moving) / 4


def starts_early(query: Query, choice: Choice, device: Device) -> bool:
    """An early start gains a microsecond or two, which tiles that share much through L2 lose again.

    Blocks that start early take the SMs in the order in which they fall free, and then meet less well in L2. A dense
    product so loses a part of its time that grows with K.
    """
    micros = _rough_micros(query, device)
    if query.groups != "dense":
        return query.rows_per_group <= 48 or micros <= 75
    limit = EARLY_LIMIT * (3 if query.m * query.k <= BRIEF_ELEMENTS else 1)
    return not _is_unclustered(choice) or query.m <= choice.instance.tile[0] or micros * query.k <= limit


def draws_units(instance: GemmInstance, query: Query, device: Device) -> bool:
    """Whether the clusters should draw their units from a counter. That evens out unequal groups, but each draw takes a
    microsecond, and the counter must be cleared."""
    if query.limits_sms(device):  # it shares the card, so its blocks may also start late
        return True
    tile_m, tile_n = instance.tile
    if query.groups == "k_grouped":
        k, strips = query.k / query.group_count, query.most_strips(tile_m)
    else:
        k, strips = query.k * min(query.rows_per_group / tile_m, 1), query.m // tile_m
    is_long = tile_m * tile_n * k * query.x_bytes >= DRAWN_TILE_MICROS * SM_PRODUCTS
    return (
        query.group_count > 1
        and is_long
        and strips * ceil_div(query.n, instance.result_cols) >= DRAWN_WAVES * device.sms
    )


def clusters_to_start(query: Query, units: int, resident: int) -> int:
    """Blocks that save no wave only crowd L2, but it takes most of the SMs to keep memory busy."""
    if query.groups != "dense":
        return resident
    return max(ceil_div(units, ceil_div(units, resident)), resident * 5 // 6)


def _band_columns(query: Query, choice: Choice) -> int:
    """Columns of tiles that are walked together.

    About 16 consecutive blocks land on SMs that share their reads of L2, so their tiles should form a square.
    Clusters land apart, and stacked groups gain under 1%.
    """
    tile_m, tile_n = choice.instance.tile
    if not _is_unclustered(choice) or query.groups not in ("dense", "padded") or query.m <= 4 * tile_m:
        return 1
    return 4 if tile_m >= tile_n else 2


def bands(query: Query, choice: Choice, strip_rows: int) -> dict[str, int]:
    """The order in which the tiles are walked."""
    strips = ceil_div(query.m, strip_rows)
    height = ceil_div(strips, ceil_div(strips * strip_rows, BAND_ROWS))
    return {"band_strips": height, "band_columns": _band_columns(query, choice)}
