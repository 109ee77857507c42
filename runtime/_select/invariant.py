"""The instances that give a row the same bits whatever M is.

A sum's bits follow from the order of its terms and from the accumulator. An instance in which one warp adds all of K
in turn has the same order for any tile, schedule and operand order; tests/test_invariance.py holds every instance to
that. So the mode fixes the accumulator by what does not change with M, and ranks those instances as usual.
"""

import functools
from collections import Counter

from .._core.device import Device
from .._core.manifest import Instance
from .legal import MAX_FAST_K, Kind, by_kind, is_accurate, wanted
from .query import BYTES, Query
from .rank import Choice, candidates

USUAL_STEP_BYTES = 128


def adds_in_order(instance: Instance) -> bool:
    if instance.family == "wgmma":
        return instance.schedule in ("cooperative", "pingpong")
    # Ada's narrow accumulator has no small tiles, and has never been seen to keep a row's bits.
    return bool(instance.family == "tiled" and instance.warps_k == 1 and not instance.fast)


def _is_narrow(query: Query, device: Device) -> bool:
    """The narrow accumulator is the faster one, but it needs an instance that accepts every call."""
    return (
        query.fast_accum
        and query.k <= MAX_FAST_K
        and any(
            adds_in_order(each) and not is_accurate(each) and tuple(each.cluster) == (1, 1)
            for each in by_kind(device).get(wanted(query, device), ())
        )
    )


@functools.lru_cache(maxsize=1024)
def _tiled_step(axes: Kind, device: Device) -> int:
    """The tiled family takes the last step of K first, so all must step alike. The layout of x may change with M."""
    layouts = ((*axes[:3], x + axes[3][1], *axes[4:]) for x in "nt")
    kinds = [[each for each in by_kind(device).get(own, ()) if adds_in_order(each)] for own in layouts]
    steps = [Counter(each.tile_k for each in instances) for instances in kinds if instances]
    common = [step for step in steps[0] if all(step in others for others in steps)] or list(steps[0])
    usual = USUAL_STEP_BYTES / BYTES[axes[1]]  # which has both small and large tiles
    return int(max(common, key=lambda step: (step == usual, steps[0][step], step)))


def objection(instance: Instance, query: Query, device: Device) -> str | None:
    if query.dtype == "i8":
        return None  # whole sums are exact in any order
    if not adds_in_order(instance):
        return "it adds along K in an order of its own, which the batch-invariant mode forbids"
    if instance.family == "tiled" and instance.tile_k != _tiled_step(wanted(query, device), device):
        return "the batch-invariant mode takes this product's K in steps of another length"
    if is_accurate(instance) == _is_narrow(query, device):
        return "the batch-invariant mode sums this product in the other accumulator"
    return None


def allowed(query: Query, device: Device) -> list[Choice]:
    """Fastest first."""
    choices = candidates(query, device)
    fit = {each: not objection(each, query, device) for each in {choice.instance for choice in choices}}
    return [choice for choice in choices if fit[choice.instance]]


@functools.lru_cache(maxsize=16384)
def best(query: Query, device: Device) -> Choice | None:
    return next(iter(allowed(query, device)), None)
