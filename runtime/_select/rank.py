"""Ranks the legal instances by predicted time."""

import functools
from collections.abc import Iterable, Iterator

from .._core.device import HOPPER, Device
from .._core.query import Kind, Query
from .._families.gemm import Choice, GemmInstance
from . import hopper_cost, portable_cost
from .legal import by_kind, objection, with_safe_accumulator
from .tiling import Candidate, Candidates, candidates_of

Model = hopper_cost.Model | portable_cost.Model


def _model(candidates: Iterable[Candidate], device: Device, max_sms: int | None) -> Model:
    found = Candidates(candidates, device, max_sms)
    is_fitted = device.arch == HOPPER and all(instance.hopper_limits for instance, _ in found.each)
    return hopper_cost.Model(found) if is_fitted else portable_cost.Model(found)


@functools.lru_cache(maxsize=256)
def _model_of_kind(kind: Kind, device: Device, max_sms: int | None) -> Model | None:
    candidates = candidates_of(by_kind(device).get(kind, ()))
    return _model(candidates, device, max_sms) if candidates else None


_model_of_few = functools.lru_cache(maxsize=1024)(_model)


def _ranked(model: Model, query: Query) -> Iterator[Choice]:
    micros, sensible = model.predict(query)
    order, each = micros.argsort(kind="stable"), model.candidates.each
    return (Choice(each[i][0], each[i][1], micros.item(i)) for i in order[sensible[order]].tolist())


def choice_of(instance: GemmInstance, splits: int, query: Query, device: Device) -> Choice:
    micros, _ = _model_of_few(((instance, splits),), device, query.max_sms).predict(query)
    return Choice(instance, splits, float(micros[0]))


def choices_of(instance: GemmInstance, query: Query, device: Device) -> Iterator[Choice]:
    """The instance with each sensible number of splits, fastest first."""
    return _ranked(_model_of_few(candidates_of([instance]), device, query.max_sms), query)


def _legal(query: Query, device: Device) -> Iterator[Choice]:
    """Asking for objections is slower than predicting, so it comes last and stops at the first that has none."""
    query = with_safe_accumulator(query)
    if model := _model_of_kind(query.kind, device, query.max_sms):
        yield from (choice for choice in _ranked(model, query) if not objection(choice.instance, query, device))


def legal_choices(query: Query, device: Device) -> list[Choice]:
    """Every legal choice for the query, fastest first."""
    return list(_legal(query, device))


def fastest(query: Query, device: Device) -> Choice | None:
    return next(_legal(query, device), None)
