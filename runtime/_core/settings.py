"""What a process may set that changes how calls are planned."""

import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from .memo import once


class Recorder(Protocol):
    path: Path

    def add(self, planner: Callable[..., Any], arguments: Mapping[str, Any]) -> None:
        """Hears of each call that has been planned."""


class Settings(NamedTuple):
    """They are part of each plan's key, so no plan serves other settings than its own."""

    batch_invariant: bool = False
    table: Any = None  # a tuned table, which only selection looks into
    record: Recorder | None = None
    observer: Callable[[Any], None] | None = None  # the tuner's, which hears each of selection's decisions
    # For `check`: an instance that is taken wherever it suits, and who hears the name of each kernel that is planned.
    preferred: str | None = None
    on_launch: Callable[[str], None] | None = None


# For each setting that has an environment variable, the function that reads it. `configure` supplies them, since
# tables and recordings belong to higher layers.
environment_readers: dict[str, Callable[[], Any]] = {}

_changes: list[tuple["weakref.ref[_Change]", dict[str, Any]]] = []  # in force, the latest last
_given: Settings | None = None  # what they add up to
_lock = threading.RLock()
_pinned: ContextVar[Settings | None] = ContextVar("pinned", default=None)


@once(len(Settings._fields))
def _from_environment(name: str) -> Any:
    """Read when a call needs it and not on import, so that a bad table cannot stop what would replace or mend it."""
    reader = environment_readers.get(name)
    return reader() if reader else Settings._field_defaults[name]


def _add_up() -> Settings:
    global _given
    with _lock:
        values = {name: value for _, fields in _changes for name, value in fields.items()}
        _given = Settings(*(values[name] if name in values else _from_environment(name) for name in Settings._fields))
        return _given


def current() -> Settings:
    return _given or _add_up()


def active() -> Settings:
    """The settings of the plan that this thread is making, whatever another thread sets meanwhile."""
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


def change(**values: Any) -> AbstractContextManager[object]:
    return _Change(values)


def use(settings: Settings) -> AbstractContextManager[object]:
    return change(**settings._asdict())
