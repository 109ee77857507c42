"""Sets how kernels are chosen, from arguments and from the environment."""

import os
from contextlib import AbstractContextManager
from pathlib import Path
from types import EllipsisType
from typing import Any

from .._core import settings
from .._core.public import public
from .._select.table import Table

File = str | os.PathLike[str]
FLAGS = {"": False, "0": False, "false": False, "1": True, "true": True}


def _absolute(name: str, path: Any) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"{name} must be a path or None, not {type(path).__name__}")
    return Path(path).expanduser().absolute()


def _table(path: File | None) -> Table | None:
    return None if path is None else Table.read(_absolute("table", path))


def _recording(path: File | None) -> settings.Recorder | None:
    if path is None:
        return None
    from .tune.record import Recording  # which most programs never need

    return Recording.at(_absolute("record", path))


def invariant_by_environment() -> bool:
    text = os.environ.get("GEMMSMITH_BATCH_INVARIANT", "")
    if (flag := FLAGS.get(text.strip().lower())) is None:
        raise ValueError(f"GEMMSMITH_BATCH_INVARIANT must be 0 or 1, not {text!r}")
    return flag


settings.environment_readers.update(
    batch_invariant=invariant_by_environment,
    table=lambda: _table(os.environ.get("GEMMSMITH_TABLE") or None),
    record=lambda: _recording(os.environ.get("GEMMSMITH_RECORD") or None),
)


@public("gemmsmith")
def configure(
    *,
    batch_invariant: bool | EllipsisType = ...,
    table: File | EllipsisType | None = ...,
    record: File | EllipsisType | None = ...,
) -> AbstractContextManager[object]:
    """Changes how kernels are chosen, in all threads: from now on, or for the length of a `with` block.

    What is not given stays as it is; at first that is as GEMMSMITH_BATCH_INVARIANT, GEMMSMITH_TABLE and
    GEMMSMITH_RECORD say. A captured CUDA graph keeps the kernels that it has.

    Args:
        batch_invariant: a row's bits depend neither on M, nor on the other rows, nor on the table.
        table: a file that `python -m gemmsmith tune` wrote, or None for the cost model alone.
        record: a CSV file that the shapes of calls are added to, for `tune` to read; or None.
    """
    changes: dict[str, Any] = {}
    if batch_invariant is not ...:
        if not isinstance(batch_invariant, bool):
            raise TypeError(f"batch_invariant must be True or False, not {batch_invariant!r}")
        changes["batch_invariant"] = batch_invariant
    if table is not ...:
        changes["table"] = _table(table)
    if record is not ...:
        changes["record"] = _recording(record)
    return settings.change(**changes)
