"""Builds tiles beyond the shipped set, as rivals for the search."""

import importlib
import math
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from .._core.device import Device
from .._select import extra
from .._select.choose import name_of, unasked, use
from .._select.decision import Decision, with_rows
from .._select.legal import by_kind, wanted
from .._select.rank import choices_of
from .._select.table import Entry


def sizes_of(name: str) -> tuple[int, int]:
    if not (sizes := re.fullmatch(r"([1-9]\d*)x([1-9]\d*)", str(name))):
        raise ValueError(f"{name!r} is no tile, such as 128x120")
    return int(sizes[1]), int(sizes[2])


class Tiles:
    def __init__(self, names: Sequence[str], device: Device, scratch: Path) -> None:
        self.names = tuple(names)
        self.trial_table = scratch / "trial"  # never written, but its libraries lie where a table's would
        self._device, self._scratch = device, scratch
        self._libraries: dict[tuple[object, ...], str | None] = {}

    def _build(self, kind: tuple[object, ...], names: Sequence[str]) -> str | None:
        """The tiles, in each schedule and cluster that this kind of product ships with."""
        codegen = importlib.import_module("gemmsmith.codegen.extra")  # which only an installed package has here
        models = [each.name for each in by_kind(self._device).get(kind, ())]
        instances, notes = codegen.variants(models, list(map(sizes_of, names)), self._device.arch)
        for note in notes:
            print(note, file=sys.stderr)
        built = codegen.build_library(instances, self._device.arch, self._scratch / "build")
        if built is None:
            return None
        content, folder = built.read_bytes(), extra.folder_of(self.trial_table)
        folder.mkdir(exist_ok=True)
        (folder / extra.name_of(content)).write_bytes(content)
        return extra.name_of(content)

    def rivals(self, decision: Decision, names: tuple[str, ...]) -> Iterator[tuple[str, str]]:
        """Each legal use of a new instance, and its library."""
        assert decision.query
        query, device = unasked(decision.query), self._device
        kind = wanted(query, device)
        if names and (kind, names) not in self._libraries:
            self._libraries[kind, names] = self._build(kind, names)
        if not (library := self._libraries.get((kind, names))):
            return
        for instance in extra.load(self.trial_table, library).values():
            try:
                use(instance, "", query, device)
            except ValueError:
                continue
            yield from ((name_of(choice), library) for choice in choices_of(instance, query, device))

    def predict(self, entry: Entry, decision: Decision, rows: int) -> float:
        assert entry.library and decision.query
        name, _, splits = entry.choice.partition("/")
        instance = extra.load(self.trial_table, entry.library)[name]
        try:
            return use(instance, splits, unasked(with_rows(decision.query, rows)), self._device).micros
        except ValueError:
            return math.inf
