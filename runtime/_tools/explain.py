"""Shows what selection would choose, and why."""

from dataclasses import dataclass, replace

import torch

from .._core import checks
from .._core.device import Device, card, profile
from .._core.memo import once
from .._core.profiles import profile_key
from .._core.public import public
from .._core.query import Query
from .._core.view import ceil_div
from .._core.vocabulary import TYPE_NAMES
from .._families.gemm import Choice
from .._formats.availability import require_kernels
from .._formats.weights import FORMATS, format_named
from .._select import decision, paths
from .._select.choose import decide, permitted
from .names import DTYPES, HALVES, WEIGHTS, dtype_name, inputs_of, label_of, plain_weights

RIVALS = 6


@public("gemmsmith", formerly="_select.explain")
@dataclass(frozen=True, repr=False)
class Explanation:
    """What `explain` returns. It prints as a table, and `instance` is the chosen name, as `instance=` takes it."""

    instance: str
    _text: str

    def __repr__(self) -> str:
        return self._text


def _row(choice: Choice, query: Query, device: Device) -> tuple[str, ...]:
    instance = choice.instance
    cluster_m, cluster_n = instance.cluster
    strips = round(query.active_groups) * ceil_div(round(query.rows_per_group), instance.tile[0] * cluster_m)
    blocks = strips * cluster_m * ceil_div(query.n, instance.tile[1] * cluster_n) * cluster_n
    if instance.splits_across_blocks:
        blocks *= choice.splits
    waves = ceil_div(blocks, device.sms)
    return (
        instance.name,
        f"{choice.micros:.1f}",
        str(choice.splits),
        str(blocks),
        f"{blocks / (waves * device.sms):.0%}",
        "int32" if instance.dtype == "i8" else "float32" if instance.is_accurate else "fast",
    )


def _table(choices: list[Choice], query: Query, device: Device) -> list[str]:
    """The lines of the table, in which the first of `choices` is marked as chosen."""
    table: list[tuple[str, ...]] = [("instance", "predicted µs", "K splits", "tiles", "SMs filled", "sums")]
    table += [_row(choice, query, device) for choice in choices]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return [
        f"{'*' if i == 1 else ' '} {row[0]:{widths[0]}}" + "".join(map(str.rjust, row[1:], (w + 2 for w in widths[1:])))
        for i, row in enumerate(table)
    ]


def _types(dtype: torch.dtype | None, weights: str | None, grouped: bool) -> tuple[str, str]:
    if weights is not None:
        weights = label_of(format_named("weights", weights, FORMATS.values()))
    if dtype is None:
        return inputs_of(WEIGHTS[weights or "e4m3"])[0], weights or "e4m3"
    checks.dtype_in("dtype", dtype, (*checks.E4M3S, *checks.E5M2S, torch.int8, *checks.HALVES))
    name = dtype_name(dtype)
    weights = weights or plain_weights(name)
    inputs = inputs_of(WEIGHTS[weights]) + HALVES * (WEIGHTS[weights].quantizes_inputs and not grouped)
    if name not in inputs:
        raise TypeError(f"dtype must be {' or '.join(inputs)} beside {weights} weights, not {name}")
    return name, weights


def _linear(fused: Query, device: Device) -> tuple[Query, str]:
    quantized = fused._replace(dtype=fused.w_dtype, follows=True)
    path, decider = paths.linear_path(fused, quantized, device)
    does = "multiplies x as it is" if path == paths.FUSED else "quantizes x first"
    return fused if path == paths.FUSED else quantized, f"`linear` {does}, as {decider} decides."


@once(64)
def _renamed(device: Device, name: str) -> Device:
    return replace(device, name=name)


def _profile(key: str) -> Device:
    """The profile, under the name that the tuned table has for such a card, which is the driver's."""
    device, table = profile(key), decision.tuned_table()
    for gpu in table.gpus if table else ():
        if (gpu.arch, gpu.sms) == (device.arch, device.sms) and key in gpu.name.lower().replace(" ", ""):
            return _renamed(device, gpu.name)
    return device


def _verdict(decider: str, count: int) -> str:
    if decider == decision.MODEL:
        return f"Of {count} legal instances, the one with the least predicted time is chosen (*):"
    if decider == decision.MODE:
        return f"Of {count} instances that {decider} allows, the one with the least predicted time is chosen (*):"
    return f"Of {count} legal instances, {decider} chooses (*):"


@public("gemmsmith")
def explain(
    m: int,
    n: int,
    k: int,
    *,
    groups: int | None = None,
    dtype: torch.dtype | None = None,
    weights: str | None = None,
    device: str | None = None,
    fast_accum: bool = True,
) -> Explanation:
    """The instance that `gemm`, `grouped_gemm` or `linear` would run for contiguous operands, and its rivals.

    It needs no GPU, and follows the tuned table and the batch-invariant mode as a call would.

    Args:
        groups: for `grouped_gemm`, how many stacked groups share the `m` rows.
        dtype: of x; by default e4m3, or what `weights` need. Either e4m3 stands for the device's own.
        weights: "fp8_rowwise", "fp8_block" or "int8", beside which a 16-bit `dtype` means `linear`; or
            "int4_weights", "int8_weights" or "fp8_weights" for a `PackedWeight`. By default they follow `dtype`.
        device: a profile such as "h100", in any case; by default the current card, or an H100 if there is none.
    """
    for name, size in (("m", m), ("n", n), ("k", k), ("groups", 1 if groups is None else groups)):
        checks.whole(name, size, 0 if name == "k" else 1)
    x_name, weights = _types(dtype, weights, groups is not None)
    checks.flag("fast_accum", fast_accum)
    if device is None and torch.cuda.is_available():
        target = card(torch.cuda.current_device())
    else:
        target = _profile("h100" if device is None else profile_key(str(device)))

    stored, layout, notes = WEIGHTS[weights], "dense" if groups is None else "stacked", []
    require_kernels(target, "weights", stored.w_dtype, stored.blockwise)
    query = Query(layout, groups or 1, m, n, k, TYPE_NAMES[DTYPES[x_name]], stored.w_dtype, blockwise=stored.blockwise)
    query = query._replace(fast_accum=fast_accum, tma_store=n % 8 == 0)
    if x_name not in inputs_of(stored):
        query, note = _linear(query, target)
        notes.append(note)
    chosen, decider = decide(query, target)
    ranked = {chosen.instance.name: chosen}
    for choice in permitted(query, target):
        ranked.setdefault(choice.instance.name, choice)

    types = x_name if weights == plain_weights(x_name) else f"{x_name} x {weights}"
    moved = (query.active_groups * n * query.w_bytes + m * query.x_bytes) * k + 2 * m * n
    lines = [
        f"{m} x {n} x {k}, {types}{f' in {groups} groups' if groups else ''}, on {target.name} "
        f"({target.sms} SMs, {target.shared_bytes} bytes of shared memory a block)",
        *notes,
        f"{2 * m * n * k / 1e9:.3g} GFLOP over {moved / 1e6:.3g} MB. {_verdict(decider, len(ranked))}",
        *_table(list(ranked.values())[: RIVALS + 1], query, target),
    ]
    return Explanation(chosen.instance.name, "\n".join(lines))
