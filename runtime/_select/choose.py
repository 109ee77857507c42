"""Chooses the instance for a query."""

import functools

from .._core.device import MAX_CLUSTER, Device
from .legal import FAMILIES, Kind, kind, objection, splits_across_blocks, wanted
from .query import Query
from .rank import Choice, choice_of, choices_of, fastest


def _spell(axes: Kind) -> str:
    groups, dtype, w_dtype, layout, blockwise = axes[:5]
    return f"{groups} {dtype} x {w_dtype} in layout {layout}{' with block scales' * blockwise}"


@functools.lru_cache(maxsize=16384)
def best(query: Query, device: Device) -> Choice | None:
    return fastest(query, device)


def choose(query: Query, device: Device, name: str | None = None) -> Choice:
    """The best choice, or the best use of the named instance. A name may end in /splits to fix those too."""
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
    if kind(instance) != wanted(query, device):
        raise ValueError(
            f"instance {name} is for {_spell(kind(instance))}, but the operands are {_spell(wanted(query, device))}"
        )
    if reason := objection(instance, query, device):
        raise ValueError(f"instance {name} cannot serve this call: {reason}")
    if not splits:
        return min(choices_of(instance, query, device), key=lambda choice: choice.micros)
    most = 16 if instance.family == "direct" else MAX_CLUSTER if splits_across_blocks(instance) else 1
    if not splits.isdecimal() or not 1 <= int(splits) <= most:
        raise ValueError(f"instance {name} can share out K in 1 to {most} ways, not {splits!r}")
    return choice_of(instance, int(splits), query, device)
