"""Ranks the legal instances by predicted time."""

from collections.abc import Iterator
from typing import NamedTuple

from .._core.device import HOPPER, MAX_CLUSTER, Device
from .._core.manifest import Instance
from .._core.view import ceil_div
from . import cost, portable_cost
from .legal import MAX_FAST_K, by_kind, objection, splits_across_blocks, wanted
from .query import Query


class Choice(NamedTuple):
    instance: Instance
    splits: int  # the warps (direct) or the blocks of a cluster (split-K) that share out K
    micros: float  # predicted


def choice_of(instance: Instance, splits: int, query: Query, device: Device) -> Choice:
    predict = cost.predict if device.arch == HOPPER else portable_cost.predict
    return Choice(instance, splits, predict(instance, splits, query, device))


def splits_of(instance: Instance, query: Query, device: Device) -> list[int]:
    """The ways of sharing out K that are worth a prediction."""
    steps = max(ceil_div(query.k, instance.tile_k), 1)
    if instance.family == "direct":
        return [warps for warps in (1, 2, 4, 8, 16) if warps < 2 * steps]
    if not splits_across_blocks(instance):
        return [1]
    tiles = query.most_strips(instance.tile[0]) * ceil_div(query.n, instance.tile_cols)
    fitting = [
        size for size in range(2, min(MAX_CLUSTER, steps) + 1) if tiles <= device.clusters[size] * instance.min_blocks
    ]
    return fitting[-3:] or [1]


def choices_of(instance: Instance, query: Query, device: Device) -> Iterator[Choice]:
    for splits in splits_of(instance, query, device):
        yield choice_of(instance, splits, query, device)


def candidates(query: Query, device: Device) -> list[Choice]:
    """Every legal way to run the query, fastest first."""
    if query.k > MAX_FAST_K:
        query = query._replace(fast_accum=False)
    legal = [each for each in by_kind(device).get(wanted(query, device), ()) if not objection(each, query, device)]
    choices = [choice for instance in legal for choice in choices_of(instance, query, device)]
    return sorted(choices, key=lambda choice: choice.micros)


def fastest(query: Query, device: Device) -> Choice | None:
    return next(iter(candidates(query, device)), None)
