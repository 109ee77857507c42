"""What every choice passes through: the tuned table, the log, and the tuner when it is listening."""

import logging
from collections.abc import Callable
from typing import Any, NamedTuple

from .._core import settings
from .._core.device import Device
from .._core.memo import once
from .._core.query import Query
from .table import Entry, Gpu, Problem, Table, problem_of

MODEL, MODE = "the cost model", "the batch-invariant mode"

log = logging.getLogger("gemmsmith")


class Decision(NamedTuple):
    problem: Problem
    m: int
    choice: str
    rivals: Callable[[int], dict[str, float]]  # the predicted time of each legal choice, at any M
    query: Query | None = None  # if it is between instances, and not between paths


def rows_of(query: Query) -> int:
    """The size that follows the batch."""
    return query.k if query.groups == "k_grouped" else query.m


def with_rows(query: Query, rows: int) -> Query:
    return query._replace(k=rows) if query.groups == "k_grouped" else query._replace(m=rows)


def describe(query: Query, **more: Any) -> Problem:
    """A query in the words of stored tables, which must never change."""
    wgrad = query.groups == "k_grouped"
    return problem_of(
        {
            "kind": query.groups,
            "groups": query.groups != "dense" and query.group_count,
            "n": query.m if wgrad else query.n,
            "k": query.n if wgrad else query.k,
            "x": query.dtype,
            "w": query.w_dtype,
            "layout": query.layout,
            "blockwise": query.blockwise,
            "activation": query.activation,
            "gated": query.gated,
            "gathered": query.gather and query.activation == "none" and "xw"[query.gather_w],
            "epilogue": query.epilogue != "store" and query.epilogue,
            "chained": query.follows,
            "plain_stores": not query.tma_store,
            "accurate": not query.fast_accum,
            "max_sms": query.max_sms,
            "batch_invariant": settings.active().batch_invariant,
            **more,
        }
    )


def spell(problem: Problem) -> str:
    return " ".join(name if value is True else f"{name}={value}" for name, value in problem)


@once(16384)
def _say(level: int, text: str) -> None:
    log.log(level, "%s", text)


def warn(text: str) -> None:
    if log.isEnabledFor(logging.WARNING):
        _say(logging.WARNING, text)


def tuned_table() -> Table | None:
    table: Table | None = settings.active().table
    return table


def tuned(problem: Problem, m: int, device: Device) -> Entry | None:
    table, gpu = tuned_table(), Gpu.of(device)
    if table is None:
        return None
    if gpu not in table.gpus:
        others = " and ".join(map(str, table.gpus)) or "no GPU"
        warn(f"{table.path} was tuned for {others}, not for {gpu}, where the cost model chooses instead")
    return table.find(gpu, problem, m)


def table_name() -> str:
    table = tuned_table()
    assert table
    return f"the table {table.path}"


def skip(entry: Entry, reason: object) -> None:
    warn(f"skipping the entry of {table_name()} for m={entry.m} {spell(entry.problem)}: {reason}")


def is_heard() -> bool:
    return settings.active().observer is not None or log.isEnabledFor(logging.INFO)


def announce(decision: Decision, decider: str) -> None:
    if observer := settings.active().observer:
        observer(decision)
    elif log.isEnabledFor(logging.INFO):
        _say(logging.INFO, f"m={decision.m} {spell(decision.problem)}: {decision.choice}, chosen by {decider}")
