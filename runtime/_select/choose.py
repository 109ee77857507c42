"""Filters the instances by legality and ranks them by predicted time."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

from .._core.device import HOPPER, MAX_CLUSTER, Device
from .._core.manifest import Instance
from .._core.view import ALIGNMENT, ceil_div
from . import cost, portable_cost
from .query import Query

FAMILIES = ("wgmma", "tiled", "direct")
MAX_GRID_ROWS = 65534
MAX_DIRECT_K = 1 << 29
# Past this length the narrow accumulator's error would pass 0.005 even on normal inputs.
MAX_FAST_K = 20480


Kind = tuple[str, str, str, str, bool, str, bool]


class Choice(NamedTuple):
    instance: Instance
    splits: int  # the warps (direct) or the blocks of a cluster (split-K) that share out K
    micros: float  # predicted


def kind(instance: Instance) -> Kind:
    """The axes that must equal the query's."""
    activation, gated = getattr(instance, "activation", "none"), getattr(instance, "gated", False)
    blockwise = getattr(instance, "blockwise", False)
    return instance.groups, instance.dtype, instance.w_dtype, instance.layout, blockwise, activation, gated


def _wanted(query: Query, device: Device) -> Kind:
    """Only Hopper has an instance for each activation; the others are told theirs at run time."""
    activation = query.activation if query.activation == "none" or device.arch == HOPPER else "any"
    return query.groups, query.dtype, query.w_dtype, query.layout, query.blockwise, activation, query.gated


def _spell(axes: Kind) -> str:
    groups, dtype, w_dtype, layout, blockwise = axes[:5]
    return f"{groups} {dtype} x {w_dtype} in layout {layout}{' with block scales' * blockwise}"


@functools.cache
def _by_kind(device: Device) -> dict[tuple[object, ...], list[Instance]]:
    kinds: dict[tuple[object, ...], list[Instance]] = {}
    for instance in device.instances:
        if instance.family in FAMILIES:
            kinds.setdefault(kind(instance), []).append(instance)
    return kinds


def has_kind(query: Query, device: Device) -> bool:
    return _wanted(query, device) in _by_kind(device)


def is_accurate(instance: Instance) -> bool:
    """Whether it sums in float32."""
    return bool(instance.family == "direct" or instance.promote or instance.w_dtype != "e4m3")


def objection(instance: Instance, query: Query, device: Device) -> str | None:
    """Why an instance of the right kind cannot serve the query, if it cannot."""
    if not query.fast_accum and not is_accurate(instance):
        return "it does not promote, as fast_accum=False asks"
    sms = min(query.max_sms or device.sms, device.sms)
    if instance.family == "tiled":
        return None
    if instance.family == "direct":
        if query.k * query.w_bytes % ALIGNMENT or query.k > MAX_DIRECT_K:
            return f"it needs rows of w that are whole multiples of {ALIGNMENT} bytes"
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


def _splits_across_blocks(instance: Instance) -> bool:
    return bool(instance.family == "wgmma" and instance.schedule == "split_k")


def _choice(instance: Instance, splits: int, query: Query, device: Device) -> Choice:
    predict = cost.predict if device.arch == HOPPER else portable_cost.predict
    return Choice(instance, splits, predict(instance, splits, query, device))


def splits_of(instance: Instance, query: Query, device: Device) -> list[int]:
    """The ways of sharing out K that are worth a prediction."""
    steps = max(ceil_div(query.k, instance.tile_k), 1)
    if instance.family == "direct":
        return [warps for warps in (1, 2, 4, 8, 16) if warps < 2 * steps]
    if not _splits_across_blocks(instance):
        return [1]
    tiles = query.most_strips(instance.tile[0]) * ceil_div(query.n, instance.tile_cols)
    fitting = [
        size for size in range(2, min(MAX_CLUSTER, steps) + 1) if tiles <= device.clusters[size] * instance.min_blocks
    ]
    return fitting[-3:] or [1]


def _choices(instance: Instance, query: Query, device: Device) -> Iterator[Choice]:
    for splits in splits_of(instance, query, device):
        yield _choice(instance, splits, query, device)


def candidates(query: Query, device: Device) -> list[Choice]:
    """Every legal way to run the query, fastest first."""
    if query.k > MAX_FAST_K:
        query = query._replace(fast_accum=False)
    legal = [each for each in _by_kind(device).get(_wanted(query, device), ()) if not objection(each, query, device)]
    choices = [choice for instance in legal for choice in _choices(instance, query, device)]
    return sorted(choices, key=lambda choice: choice.micros)


@functools.lru_cache(maxsize=16384)
def best(query: Query, device: Device) -> Choice | None:
    return next(iter(candidates(query, device)), None)


def choose(query: Query, device: Device, name: str | None = None) -> Choice:
    """The best choice, or the best use of the named instance. A name may end in /splits to fix those too."""
    if query.blockwise:
        device.check_blockwise("w_scale")
    if name is None:
        if choice := best(query, device):
            return choice
        raise RuntimeError(
            f"this build has no instance for {device.name} that serves {query}; `pip install .` builds the full catalog"
        )
    name, _, splits = name.partition("/")
    instance = device.manifest.instances.get(name)
    if instance is None or instance.family not in FAMILIES:
        raise ValueError(f"instance {name!r} is no GEMM of this build; `python -m gemmsmith.codegen list` shows them")
    if instance.shared_bytes > device.shared_bytes:
        raise ValueError(
            f"instance {name} needs {instance.shared_bytes} bytes of shared memory, not {device.shared_bytes}"
        )
    if instance not in device.instances:
        raise ValueError(f"instance {name} is built for {', '.join(instance.archs)}, not {device.arch}")
    if kind(instance) != _wanted(query, device):
        raise ValueError(
            f"instance {name} is for {_spell(kind(instance))}, but the operands are {_spell(_wanted(query, device))}"
        )
    if reason := objection(instance, query, device):
        raise ValueError(f"instance {name} cannot serve this call: {reason}")
    if not splits:
        return min(_choices(instance, query, device), key=lambda choice: choice.micros)
    most = 16 if instance.family == "direct" else MAX_CLUSTER if _splits_across_blocks(instance) else 1
    if not splits.isdecimal() or not 1 <= int(splits) <= most:
        raise ValueError(f"instance {name} can share out K in 1 to {most} ways, not {splits!r}")
    return _choice(instance, int(splits), query, device)
