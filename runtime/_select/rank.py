"""Ranks the legal instances by predicted time."""

import functools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from .._core.device import HOPPER, Device
from .._core.manifest import Instance
from . import cost, portable_cost
from .legal import MAX_FAST_K, Kind, by_kind, objection, wanted
from .query import Query
from .ways import Way, Ways, ways_of

Model = cost.Model | portable_cost.Model


class Choice(NamedTuple):
    instance: Instance
    splits: int  # the warps (direct) or the blocks of a cluster (split-K) that share out K
    micros: float  # predicted


def _model(ways: Iterable[Way], device: Device, max_sms: int | None) -> Model:
    return (cost.Model if device.arch == HOPPER else portable_cost.Model)(Ways(ways, device, max_sms))


@functools.lru_cache(maxsize=256)
def _model_of_kind(kind: Kind, device: Device, max_sms: int | None) -> Model | None:
    ways = [way for instance in by_kind(device).get(kind, ()) for way in ways_of(instance)]
    return _model(ways, device, max_sms) if ways else None


_model_of_few = functools.lru_cache(maxsize=1024)(_model)


def _ranked(model: Model, query: Query) -> Iterator[Choice]:
    micros, sensible = model.predict(query)
    order, each = micros.argsort(kind="stable"), model.ways.each
    return (Choice(each[i][0], each[i][1], micros.item(i)) for i in order[sensible[order]].tolist())


def choice_of(instance: Instance, splits: int, query: Query, device: Device) -> Choice:
    micros, _ = _model_of_few(((instance, splits),), device, query.max_sms).predict(query)
    return Choice(instance, splits, float(micros[0]))


def choices_of(instance: Instance, query: Query, device: Device) -> Iterator[Choice]:
    """With each way of sharing out K that is worth a prediction."""
    return _ranked(_model_of_few(tuple(ways_of(instance)), device, query.max_sms), query)


def _legal(query: Query, device: Device) -> Iterator[Choice]:
    """Asking for objections is slower than predicting, so it comes last and stops at the first that has none."""
    if query.k > MAX_FAST_K:
        query = query._replace(fast_accum=False)
    if model := _model_of_kind(wanted(query, device), device, query.max_sms):
        yield from (choice for choice in _ranked(model, query) if not objection(choice.instance, query, device))


def candidates(query: Query, device: Device) -> list[Choice]:
    """Every legal way to run the query, fastest first."""
    return list(_legal(query, device))


def fastest(query: Query, device: Device) -> Choice | None:
    return next(_legal(query, device), None)
