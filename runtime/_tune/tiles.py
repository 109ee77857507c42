"""Builds tiles beyond the shipped set, as rivals for the search."""

import importlib
import math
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


class Tiles:
    def __init__(self, tiles: Sequence[tuple[int, int]], device: Device, scratch: Path) -> None:
        self.names = tuple(f"{rows}x{cols}" for rows, cols in tiles)
        self.trial_table = scratch / "trial"  # never written, but its libraries lie where a table's would
        self._tiles, self._device, self._scratch = tiles, device, scratch
        self._libraries: dict[tuple[object, ...], str | None] = {}

    def _build(self, kind: tuple[object, ...]) -> str | None:
        """The tiles, in each schedule and cluster that this kind of product ships with."""
        codegen = importlib.import_module("gemmsmith.codegen.extra")  # which only an installed package has here
        models = [each.name for each in by_kind(self._device).get(kind, ())]
        instances, notes = codegen.variants(models, self._tiles, self._device.arch)
        for note in notes:
            print(note, file=sys.stderr)
        built = codegen.build_library(instances, self._device.arch, self._scratch / "build")
        if built is None:
            return None
        content, folder = built.read_bytes(), extra.folder_of(self.trial_table)
        folder.mkdir(exist_ok=True)
        (folder / extra.name_of(content)).write_bytes(content)
        return extra.name_of(content)

    def rivals(self, decision: Decision) -> Iterator[tuple[str, str]]:
        """Each legal use of a new instance, and its library."""
        assert decision.query
        query, device = unasked(decision.query), self._device
        kind = wanted(query, device)
        if self._tiles and kind not in self._libraries:
            self._libraries[kind] = self._build(kind)
        if not (library := self._libraries.get(kind)):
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
