"""Which instances can serve a query."""

import functools

from .._core.device import HOPPER, Device
from .._core.manifest import Instance
from .._core.view import ALIGNMENT
from .query import PACKED, Query

FAMILIES = ("wgmma", "tiled", "direct")
MAX_GRID_ROWS = 65534
MAX_DIRECT_K = 1 << 29
# Past this length the narrow accumulator's error would pass 0.005 even on normal inputs.
MAX_FAST_K = 20480


Kind = tuple[str, str, str, str, bool, str, bool]


def kind(instance: Instance) -> Kind:
    """The axes that must equal the query's."""
    activation, gated = getattr(instance, "activation", "none"), getattr(instance, "gated", False)
    blockwise = getattr(instance, "blockwise", False)
    return instance.groups, instance.dtype, instance.w_dtype, instance.layout, blockwise, activation, gated


def wanted(query: Query, device: Device) -> Kind:
    """Only Hopper has an instance for each activation; the others are told theirs at run time."""
    activation = query.activation if query.activation == "none" or device.arch == HOPPER else "any"
    return query.groups, query.dtype, query.w_dtype, query.layout, query.blockwise, activation, query.gated


@functools.cache
def by_kind(device: Device) -> dict[tuple[object, ...], list[Instance]]:
    kinds: dict[tuple[object, ...], list[Instance]] = {}
    for instance in device.instances:
        if instance.family in FAMILIES:
            kinds.setdefault(kind(instance), []).append(instance)
    return kinds


def has_kind(query: Query, device: Device) -> bool:
    return wanted(query, device) in by_kind(device)


def is_accurate(instance: Instance) -> bool:
    """Whether it sums in float32, or exactly."""
    return bool(instance.family == "direct" or instance.promote or instance.dtype not in ("e4m3", "e5m2"))


def objection(instance: Instance, query: Query, device: Device) -> str | None:
    """Why an instance of the right kind cannot serve the query, if it cannot."""
    if not query.fast_accum and not is_accurate(instance):
        return "it does not promote, as fast_accum=False asks"
    sms = min(query.max_sms or device.sms, device.sms)
    if instance.family == "tiled":
        return None
    if instance.family == "direct":
        operand, size = ("x", query.x_bytes) if query.w_dtype in PACKED else ("w", query.w_bytes)
        if query.k * size % ALIGNMENT or query.k > MAX_DIRECT_K:
            return f"it needs rows of {operand} that are whole multiples of {ALIGNMENT} bytes"
        if query.most_strips(instance.tile[0]) > MAX_GRID_ROWS or query.n > instance.tile[1] * device.max_blocks:
            return "there are too many rows for its grid"
        if sms < device.sms:
            return "it is not persistent, so it cannot keep to max_sms"
    elif instance.schedule == "split_k":
        if sms < device.sms:
            return "it is not persistent, so it cannot keep to max_sms"
    elif not query.resident_clusters(device, instance.cluster[0] * instance.cluster[1]):
        return "its cluster needs more SMs than it may use"
    return None


def splits_across_blocks(instance: Instance) -> bool:
    return bool(instance.family == "wgmma" and instance.schedule == "split_k")
