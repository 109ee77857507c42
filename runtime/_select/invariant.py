"""The instances that give a row the same bits whatever M is.

A sum's bits follow from the order of its terms and from the accumulator. An instance in which one warp adds all of K
in turn has the same order for any tile, schedule and operand order; the tests hold every instance to
that. So the mode fixes the accumulator by what does not change with M, and ranks those instances as usual.
"""

import functools
from collections import Counter

from .._core.device import Device
from .._core.query import Kind, Query
from .._core.vocabulary import BYTES
from .._families.gemm import Choice, GemmInstance
from .legal import MAX_FAST_K, by_kind
from .rank import legal_choices

USUAL_STEP_BYTES = 128


def _is_narrow(query: Query, device: Device) -> bool:
    """The narrow accumulator is the faster one, but it needs an instance that accepts every call."""
    return (
        query.fast_accum
        and query.k <= MAX_FAST_K
        and any(
            each.adds_in_order and not each.is_accurate and tuple(each.cluster) == (1, 1)
            for each in by_kind(device).get(query.kind, ())
        )
    )


@functools.lru_cache(maxsize=1024)
def _common_step(kind: Kind, device: Device) -> int:
    """Where the order of a sum follows tile_k, all instances must step alike. The layout of x may change with M."""
    layouts = (kind._replace(layout=x + kind.layout[1]) for x in "nt")
    kinds = [[each for each in by_kind(device).get(own, ()) if each.adds_in_order] for own in layouts]
    steps = [Counter(each.tile_k for each in instances) for instances in kinds if instances]
    common = [step for step in steps[0] if all(step in others for others in steps)] or list(steps[0])
    usual = USUAL_STEP_BYTES / BYTES[kind.dtype]  # which has both small and large tiles
    return int(max(common, key=lambda step: (step == usual, steps[0][step], step)))


def objection(instance: GemmInstance, query: Query, device: Device) -> str | None:
    if query.dtype == "i8":
        return None  # whole sums are exact in any order
    if not instance.adds_in_order:
        return "it adds along K in an order of its own, which the batch-invariant mode forbids"
    if instance.order_follows_tile_k and instance.tile_k != _common_step(query.kind, device):
        return "the batch-invariant mode takes this product's K in steps of another length"
    if instance.is_accurate == _is_narrow(query, device):
        return "the batch-invariant mode sums this product in the other accumulator"
    return None


def allowed(query: Query, device: Device) -> list[Choice]:
    """The choices that the mode allows, fastest first."""
    choices = legal_choices(query, device)
    fit = {each: not objection(each, query, device) for each in {choice.instance for choice in choices}}
    return [choice for choice in choices if fit[choice.instance]]


@functools.lru_cache(maxsize=16384)
def best(query: Query, device: Device) -> Choice | None:
    return next(iter(allowed(query, device)), None)
