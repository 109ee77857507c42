"""Which instances can serve a query."""

import functools

from .._core.device import Device
from .._core.query import Kind, Query
from .._families.gemm import GemmInstance

# Past this length the narrow accumulator's error would pass 0.005 even on normal inputs.
MAX_FAST_K = 20480


@functools.cache
def by_kind(device: Device) -> dict[Kind, list[GemmInstance]]:
    found: dict[Kind, list[GemmInstance]] = {}
    for instance in device.instances:
        if isinstance(instance, GemmInstance):
            for kind in instance.kinds():
                found.setdefault(kind, []).append(instance)
    return found


def has_kind(query: Query, device: Device) -> bool:
    return query.kind in by_kind(device)


def with_safe_accumulator(query: Query) -> Query:
    """What an instance must serve if the caller did not name it."""
    return query._replace(fast_accum=False) if query.k > MAX_FAST_K else query


def objection(instance: GemmInstance, query: Query, device: Device) -> str | None:
    """Why an instance of the right kind cannot serve the query, if it cannot."""
    if not query.fast_accum and not instance.is_accurate:
        return "it does not promote, as fast_accum=False asks"
    return instance.objection(query, device)
