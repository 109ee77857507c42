"""Shows what selection would choose, and why."""

from dataclasses import dataclass

import torch

from .._core.device import Device, card, profile
from .._core.manifest import TYPE_NAMES
from .._core.view import ceil_div
from .._ops import checks
from .choose import choose
from .legal import is_accurate
from .query import Query
from .rank import Choice, candidates

RIVALS = 6


@dataclass(frozen=True, repr=False)
class Explanation:
    """Print it. `instance` is the chosen name, as `instance=` takes it."""

    instance: str
    _text: str

    def __repr__(self) -> str:
        return self._text


def _row(choice: Choice, query: Query, device: Device) -> tuple[str, ...]:
    instance = choice.instance
    cluster_m, cluster_n = getattr(instance, "cluster", (1, 1))
    strips = round(query.active_groups) * ceil_div(round(query.rows_per_group), instance.tile[0] * cluster_m)
    blocks = strips * cluster_m * ceil_div(query.n, instance.tile[1] * cluster_n) * cluster_n
    if instance.family == "wgmma":
        blocks *= choice.splits
    waves = ceil_div(blocks, device.sms)
    return (
        instance.name,
        f"{choice.micros:.1f}",
        str(choice.splits),
        str(blocks),
        f"{blocks / (waves * device.sms):.0%}",
        "float32" if is_accurate(instance) else "fast",
    )


def explain(
    m: int,
    n: int,
    k: int,
    *,
    groups: int | None = None,
    dtype: torch.dtype = torch.float8_e4m3fn,
    device: str | None = None,
    fast_accum: bool = True,
) -> Explanation:
    """The instance that `gemm` or `grouped_gemm` would run for contiguous operands, and its rivals. Needs no GPU.

    Args:
        groups: for `grouped_gemm`, how many stacked groups share the `m` rows.
        dtype: of x. Either e4m3 stands for the device's own.
        device: a profile such as "h100"; by default the current card, or an H100 if there is none.
    """
    for name, size in (("m", m), ("n", n), ("k", k), ("groups", 1 if groups is None else groups)):
        checks.whole(name, size, 0 if name == "k" else 1)
    checks.dtype_in("dtype", dtype, (*checks.E4M3S, *checks.E5M2S, *checks.HALVES))
    checks.flag("fast_accum", fast_accum)
    if device is None and torch.cuda.is_available():
        target = card(torch.cuda.current_device())
    else:
        target = profile("h100" if device is None else str(device))

    x_type = TYPE_NAMES[dtype]
    w_type = "e4m3" if dtype.itemsize == 1 else x_type
    layout = "dense" if groups is None else "stacked"
    query = Query(layout, groups or 1, m, n, k, x_type, w_type, fast_accum=fast_accum, tma_store=n % 8 == 0)
    chosen = choose(query, target)
    ranked: dict[str, Choice] = {}
    for choice in candidates(query, target):
        ranked.setdefault(choice.instance.name, choice)

    table: list[tuple[str, ...]] = [("instance", "predicted µs", "K splits", "tiles", "SMs filled", "sums")]
    table += [_row(choice, query, target) for choice in list(ranked.values())[: RIVALS + 1]]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = [
        f"{'*' if i == 1 else ' '} {row[0]:{widths[0]}}" + "".join(map(str.rjust, row[1:], (w + 2 for w in widths[1:])))
        for i, row in enumerate(table)
    ]
    flops, moved = 2 * m * n * k, (query.active_groups * n + m) * k * dtype.itemsize + 2 * m * n
    heading = [
        f"{m} x {n} x {k}, {x_type}{f' in {groups} groups' if groups else ''}, on {target.name} "
        f"({target.sms} SMs, {target.shared_bytes} bytes of shared memory a block)",
        f"{flops / 1e9:.3g} GFLOP over {moved / 1e6:.3g} MB. Of {len(ranked)} legal instances, "
        "the one with the least predicted time is chosen (*):",
    ]
    return Explanation(chosen.instance.name, "\n".join(heading + lines))
