"""What a process may set that changes how calls are planned."""

import os
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from pathlib import Path
from types import EllipsisType
from typing import TYPE_CHECKING, Any, NamedTuple

from .memo import once

if TYPE_CHECKING:
    from .._select.decision import Decision
    from .._select.table import Table
    from .._tune.record import Recording

File = str | os.PathLike[str]
FLAGS = {"": False, "0": False, "false": False, "1": True, "true": True}


class Settings(NamedTuple):
    """They are part of each plan's key, so no plan serves other settings than its own."""

    batch_invariant: bool = False
    table: "Table | None" = None
    record: "Recording | None" = None
    observer: "Callable[[Decision], None] | None" = None  # the tuner's


_changes: list[tuple["weakref.ref[_Change]", dict[str, Any]]] = []  # in force, the latest last
_given: Settings | None = None  # what they add up to
_lock = threading.RLock()
_pinned: ContextVar[Settings | None] = ContextVar("pinned", default=None)


def _table(path: File | None) -> "Table | None":
    from .._select.table import Table

    return None if path is None else Table.read(_absolute("table", path))


def _recording(path: File | None) -> "Recording | None":
    if path is None:
        return None
    from .._tune.record import Recording

    return Recording(_absolute("record", path))


def _absolute(name: str, path: Any) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"{name} must be a path or None, not {type(path).__name__}")
    return Path(path).expanduser().absolute()


def invariant_by_environment() -> bool:
    text = os.environ.get("GEMMSMITH_BATCH_INVARIANT", "")
    if (flag := FLAGS.get(text.strip().lower())) is None:
        raise ValueError(f"GEMMSMITH_BATCH_INVARIANT must be 0 or 1, not {text!r}")
    return flag


@once(len(Settings._fields))
def _from_environment(name: str) -> Any:
    """Read when a call needs it and not on import, so that a bad table cannot stop what would replace or mend it."""
    if name == "batch_invariant":
        return invariant_by_environment()
    reader = {"table": _table, "record": _recording}.get(name)
    return reader and reader(os.environ.get(f"GEMMSMITH_{name.upper()}") or None)


def _add_up() -> Settings:
    global _given
    with _lock:
        values = {name: value for _, fields in _changes for name, value in fields.items()}
        _given = Settings(*(values[name] if name in values else _from_environment(name) for name in Settings._fields))
        return _given


def current() -> Settings:
    return _given or _add_up()


def active() -> Settings:
    """Those of the plan that this thread is making, whatever another thread sets meanwhile."""
    return _pinned.get() or current()


@contextmanager
def pinned(settings: Settings) -> Iterator[None]:
    token = _pinned.set(settings)
    try:
        yield
    finally:
        _pinned.reset(token)


class _Change(AbstractContextManager[object]):
    """Takes effect at once. The end of a `with` block undoes this change alone, as blocks of threads may overlap."""

    def __init__(self, fields: dict[str, Any]) -> None:
        self._fields = fields
        self._apply()

    def __enter__(self) -> object:
        with _lock:
            if not any(holder() is self for holder, _ in _changes):  # an earlier block has undone it
                self._apply()
        return self

    def _apply(self) -> None:
        global _given
        with _lock:
            # A change that nobody holds can never be undone, so it buries earlier values for good.
            buried: set[str] = set()
            for holder, own in reversed(_changes):
                for name in buried & own.keys():
                    del own[name]
                if holder() is None:
                    buried |= own.keys()
            _changes[:] = [*(each for each in _changes if each[1]), (weakref.ref(self), dict(self._fields))]
            _given = None

    def __exit__(self, *_: object) -> None:
        global _given
        with _lock:
            _changes[:] = [each for each in _changes if each[0]() is not self]
            _given = None


def use(settings: Settings) -> AbstractContextManager[object]:
    return _Change(settings._asdict())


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
    return _Change(changes)
