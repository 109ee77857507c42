"""Chooses the instance for a query: the one named, or the tuned table's, or the one predicted to be fastest."""

import functools

from .._core import settings
from .._core.device import Device
from .._core.instance import Instance
from .._core.query import Kind, Query
from .._families.gemm import Choice, GemmInstance
from . import decision, invariant, tuned_libraries
from .legal import objection, with_safe_accumulator
from .rank import choice_of, choices_of, fastest, legal_choices


def _spell(kind: Kind) -> str:
    extras = ["with block scales"] * kind.blockwise + [f"gathering {'xw'[kind.gather_w]}"] * kind.gather
    extras += [f"with the {kind.epilogue} epilogue"] * (kind.epilogue != "store")
    return " ".join([f"{kind.groups} {kind.dtype} x {kind.w_dtype} in layout {kind.layout}", *extras])


def name_of(choice: Choice) -> str:
    return f"{choice.instance.name}/{choice.splits}"


@functools.lru_cache(maxsize=16384)
def best(query: Query, device: Device) -> Choice | None:
    return fastest(query, device)


def permitted(query: Query, device: Device) -> list[Choice]:
    """Every choice that the settings allow, fastest first."""
    return (invariant.allowed if settings.active().batch_invariant else legal_choices)(query, device)


def use(instance: GemmInstance, splits: str, query: Query, device: Device) -> Choice:
    """The instance with these splits, or with its best if there are none. Raises if it cannot serve the query."""
    name = instance.name
    if instance.shared_bytes > device.shared_bytes:
        raise ValueError(
            f"instance {name} needs {instance.shared_bytes} bytes of shared memory, not {device.shared_bytes}"
        )
    if device.arch not in instance.archs:
        raise ValueError(f"instance {name} is built for {', '.join(instance.archs)}, not {device.arch}")
    if query.kind not in (kinds := list(instance.kinds())):
        raise ValueError(f"instance {name} is for {_spell(kinds[0])}, but the operands are {_spell(query.kind)}")
    reason = objection(instance, query, device)
    if reason := reason or (settings.active().batch_invariant and invariant.objection(instance, query, device)) or None:
        raise ValueError(f"instance {name} cannot serve this call: {reason}")
    if not splits:
        return min(choices_of(instance, query, device), key=lambda choice: choice.micros)
    most = instance.split_options[-1]
    if not splits.isdecimal() or not 1 <= int(splits) <= most:
        raise ValueError(f"instance {name} can share out K in 1 to {most} ways, not {splits!r}")
    return choice_of(instance, int(splits), query, device)


def _named(name: str, instances: dict[str, Instance], query: Query, device: Device) -> Choice:
    name, _, splits = name.partition("/")
    instance = instances.get(name)
    if not isinstance(instance, GemmInstance):
        raise ValueError(f"instance {name!r} is no GEMM of this build; `python -m gemmsmith.codegen list` shows them")
    return use(instance, splits, query, device)


def _tuned(query: Query, device: Device) -> Choice | None:
    table = decision.tuned_table()
    if table and (entry := decision.tuned(decision.describe(query), decision.rows_of(query), device)):
        try:
            instances = tuned_libraries.load(table.path, entry.library) if entry.library else device.manifest.instances
            return _named(entry.choice, instances, with_safe_accumulator(query), device)
        except ValueError as reason:
            decision.skip(entry, reason)
    return None


def decide(query: Query, device: Device) -> tuple[Choice, str]:
    """The choice, and who made it."""
    if choice := _tuned(query, device):
        return choice, decision.table_name()
    is_invariant = settings.active().batch_invariant
    if choice := (invariant.best if is_invariant else best)(query, device):
        return choice, decision.MODE if is_invariant else decision.MODEL
    raise RuntimeError(
        f"this build has no {'batch-invariant ' * is_invariant}instance for {device.name} that serves {query}; "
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
