"""Chooses the instance for a query: the one named, or the tuned table's, or the one predicted to be fastest."""

import functools

from .._core import settings
from .._core.device import MAX_CLUSTER, Device
from .._core.manifest import Instance
from . import decision, extra, invariant
from .legal import FAMILIES, MAX_FAST_K, Kind, kind, objection, splits_across_blocks, wanted
from .query import Query
from .rank import Choice, candidates, choice_of, choices_of, fastest


def _spell(axes: Kind) -> str:
    groups, dtype, w_dtype, layout, blockwise = axes[:5]
    return f"{groups} {dtype} x {w_dtype} in layout {layout}{' with block scales' * blockwise}"


def name_of(choice: Choice) -> str:
    return f"{choice.instance.name}/{choice.splits}"


@functools.lru_cache(maxsize=16384)
def best(query: Query, device: Device) -> Choice | None:
    return fastest(query, device)


def permitted(query: Query, device: Device) -> list[Choice]:
    """Every choice that the settings allow, fastest first."""
    return (invariant.allowed if settings.active().batch_invariant else candidates)(query, device)


def use(instance: Instance, splits: str, query: Query, device: Device) -> Choice:
    """The instance with these splits, or with its best if there are none. Raises if it cannot serve the query."""
    name = instance.name
    if instance.shared_bytes > device.shared_bytes:
        raise ValueError(
            f"instance {name} needs {instance.shared_bytes} bytes of shared memory, not {device.shared_bytes}"
        )
    if device.arch not in instance.archs:
        raise ValueError(f"instance {name} is built for {', '.join(instance.archs)}, not {device.arch}")
    if kind(instance) != wanted(query, device):
        raise ValueError(
            f"instance {name} is for {_spell(kind(instance))}, but the operands are {_spell(wanted(query, device))}"
        )
    reason = objection(instance, query, device)
    if reason := reason or (settings.active().batch_invariant and invariant.objection(instance, query, device)) or None:
        raise ValueError(f"instance {name} cannot serve this call: {reason}")
    if not splits:
        return min(choices_of(instance, query, device), key=lambda choice: choice.micros)
    most = 16 if instance.family == "direct" else MAX_CLUSTER if splits_across_blocks(instance) else 1
    if not splits.isdecimal() or not 1 <= int(splits) <= most:
        raise ValueError(f"instance {name} can share out K in 1 to {most} ways, not {splits!r}")
    return choice_of(instance, int(splits), query, device)


def _named(name: str, instances: dict[str, Instance], query: Query, device: Device) -> Choice:
    name, _, splits = name.partition("/")
    instance = instances.get(name)
    if instance is None or instance.family not in FAMILIES:
        raise ValueError(f"instance {name!r} is no GEMM of this build; `python -m gemmsmith.codegen list` shows them")
    return use(instance, splits, query, device)


def unasked(query: Query) -> Query:
    """What an instance must serve if the caller did not name it."""
    return query._replace(fast_accum=False) if query.k > MAX_FAST_K else query


def _tuned(query: Query, device: Device) -> Choice | None:
    table = settings.active().table
    if table and (entry := decision.tuned(decision.describe(query), decision.rows_of(query), device)):
        try:
            instances = extra.load(table.path, entry.library) if entry.library else device.manifest.instances
            return _named(entry.choice, instances, unasked(query), device)
        except ValueError as reason:
            decision.skip(entry, reason)
    return None


def decide(query: Query, device: Device) -> tuple[Choice, str]:
    """The choice, and who made it."""
    if choice := _tuned(query, device):
        return choice, decision.table_name()
    held = settings.active().batch_invariant
    if choice := (invariant.best if held else best)(query, device):
        return choice, decision.MODE if held else decision.MODEL
    raise RuntimeError(
        f"this build has no {'batch-invariant ' * held}instance for {device.name} that serves {query}; "
        "`pip install .` builds the full catalog"
    )


def choose(query: Query, device: Device, name: str | None = None) -> Choice:
    """The best choice, or the best use of the named instance. A name may end in /splits to fix those too."""
    if name is not None:
        return _named(name, device.manifest.instances, query, device)
    choice, decider = decide(query, device)
    if decision.is_heard():

        def rivals(rows: int) -> dict[str, float]:
            return {name_of(each): each.micros for each in permitted(decision.with_rows(query, rows), device)}

        made = decision.Decision(decision.describe(query), decision.rows_of(query), name_of(choice), rivals, query)
        decision.announce(made, decider)
    return choice
