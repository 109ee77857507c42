"""Reads a tuned table. docs/tuning.md describes the format."""

import json
import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

from .._core.device import Device
from .._core.files import read_bounded
from .._core.memo import once

FORMAT, VERSION = "gemmsmith-table", 1
MAX_REMEMBERED = 32  # tables

Problem = tuple[tuple[str, str | int | bool], ...]  # named values, sorted by name


class Gpu(NamedTuple):
    name: str
    arch: str
    sms: int

    @classmethod
    def of(cls, device: Device) -> Self:
        return cls(device.name, device.arch, device.sms)

    def __str__(self) -> str:
        return f"{self.name} ({self.arch}, {self.sms} SMs)"


class Entry(NamedTuple):
    problem: Problem
    m: int  # at which it was measured
    rows: tuple[int, int]  # the first and the last M that it serves
    choice: str  # an instance with its splits, or a path
    library: str | None = None  # beside the table, for an instance that does not ship
    tiles: tuple[str, ...] = ()  # beyond the shipped ones, that it was raced against


def problem_of(values: Mapping[str, Any]) -> Problem:
    """What is false or absent is left out, so that tables outlast new options."""
    return tuple(sorted((name, value) for name, value in values.items() if value not in (None, False, "none")))


def _field(record: Any, name: str, kind: type, default: Any = ...) -> Any:
    if not isinstance(record, dict):
        raise ValueError(f"{json.dumps(record)[:40]} stands where an object should")
    if name not in record and default is not ...:
        return default
    if type(record.get(name)) is not kind:
        raise ValueError(f'"{name}" is missing or is no {kind.__name__}')
    return record[name]


def parse_gpu(record: Any) -> Gpu:
    return Gpu(_field(record, "name", str), _field(record, "arch", str), _field(record, "sms", int))


def parse_entry(record: Any) -> Entry:
    problem, m, rows = _field(record, "problem", dict), _field(record, "m", int), _field(record, "rows", list)
    tiles = _field(record, "tiles", list, [])
    if any(isinstance(value, dict | list) for value in (*problem.values(), *tiles)):
        raise ValueError('"problem" and "tiles" must hold plain values')
    if [type(each) for each in rows] != [int, int] or not 1 <= rows[0] <= m <= rows[1]:
        raise ValueError(f'"rows" must be a first and a last M on either side of "m", not {rows}')
    choice, library = _field(record, "choice", str), _field(record, "library", str, None)
    return Entry(problem_of(problem), m, (rows[0], rows[1]), choice, library, tuple(tiles))


def _content(path: Path) -> bytes:
    try:
        return read_bounded(path)
    except OSError as error:
        raise ValueError(f"cannot read the tuned table {path}: {error.strerror}") from None


def read_document(path: Path) -> dict[str, Any]:
    return _document(path, _content(path))


def _document(path: Path, content: bytes) -> dict[str, Any]:
    try:
        document = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is damaged or is no tuned table, as it is not JSON ({error})") from None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise ValueError(f"{path} is no tuned table of gemmsmith; `python -m gemmsmith tune` writes one")
    if type(version := document.get("version")) is not int or version < 1:
        raise ValueError(f"the tuned table {path} is damaged, as no release writes version {version!r}")
    if version > VERSION:
        raise ValueError(
            f"the tuned table {path} has version {version!r}, and this release reads up to version {VERSION}; "
            "upgrade gemmsmith, or tune into a new file"
        )
    return document


class Table:
    def __init__(self, path: Path, entries: Mapping[Gpu, Iterable[Entry]]) -> None:
        self.path, self.gpus = path, list(entries)
        self._entries: dict[tuple[Gpu, Problem], list[Entry]] = {}
        for gpu, own in entries.items():
            for entry in own:
                self._entries.setdefault((gpu, entry.problem), []).append(entry)

    @staticmethod
    def read(path: Path) -> "Table":
        """The same object for as long as the file is the same, because plans are remembered by their table."""
        return _table(path, _content(path))

    @classmethod
    def parse(cls, path: Path, document: dict[str, Any]) -> Self:
        entries: dict[Gpu, list[Entry]] = {}
        place = "the top"
        try:
            for index, device in enumerate(_field(document, "devices", list), 1):
                place = f"device {index}"
                own = entries.setdefault(parse_gpu(device), [])
                for number, record in enumerate(_field(device, "entries", list), 1):
                    place = f"entry {number} of device {index}"
                    own.append(parse_entry(record))
        except ValueError as error:
            raise ValueError(f"the tuned table {path} is damaged at {place}: {error}") from None
        return cls(path, entries)

    def find(self, gpu: Gpu, problem: Problem, m: int) -> Entry | None:
        """The entry that serves this M and was measured nearest to it."""
        serving = [each for each in self._entries.get((gpu, problem), ()) if each.rows[0] <= m <= each.rows[1]]
        return min(serving, key=lambda each: abs(math.log(each.m) - math.log(m)), default=None)


@once(MAX_REMEMBERED)
def _table(path: Path, content: bytes) -> Table:
    return Table.parse(path, _document(path, content))
