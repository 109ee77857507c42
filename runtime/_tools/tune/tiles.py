"""Builds tiles beyond the shipped set, as rivals for the search."""

import importlib
import math
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from ..._core.device import Device
from ..._core.query import Kind
from ..._families.gemm import GemmInstance
from ..._select import tuned_libraries
from ..._select.choose import name_of, use
from ..._select.decision import Decision, with_rows
from ..._select.legal import by_kind, with_safe_accumulator
from ..._select.rank import choices_of
from ..._select.table import Entry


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

    def _build(self, kind: Kind, names: Sequence[str]) -> str | None:
        """The tiles, in each schedule and cluster that this kind of product ships with."""
        codegen = importlib.import_module("gemmsmith.codegen.tuned_tiles")  # which only an installed package has here
        models = [each.name for each in by_kind(self._device).get(kind, ())]
        instances, notes = codegen.variants(models, list(map(sizes_of, names)), self._device.arch)
        for note in notes:
            print(note, file=sys.stderr)
        built = codegen.build_library(instances, self._device.arch, self._scratch / "build")
        if built is None:
            return None
        content, folder = built.read_bytes(), tuned_libraries.folder_of(self.trial_table)
        folder.mkdir(exist_ok=True)
        (folder / tuned_libraries.name_of(content)).write_bytes(content)
        return tuned_libraries.name_of(content)

    def _instances(self, library: str) -> dict[str, GemmInstance]:
        loaded = tuned_libraries.load(self.trial_table, library)
        return {name: each for name, each in loaded.items() if isinstance(each, GemmInstance)}

    def rivals(self, decision: Decision, names: tuple[str, ...]) -> Iterator[tuple[str, str]]:
        """Each legal use of a new instance, and its library."""
        assert decision.query
        query, device = with_safe_accumulator(decision.query), self._device
        kind = query.kind
        if names and (kind, names) not in self._libraries:
            self._libraries[kind, names] = self._build(kind, names)
        if not (library := self._libraries.get((kind, names))):
            return
        for instance in self._instances(library).values():
            try:
                use(instance, "", query, device)
            except ValueError:
                continue
            yield from ((name_of(choice), library) for choice in choices_of(instance, query, device))

    def predict(self, entry: Entry, decision: Decision, rows: int) -> float:
        assert entry.library and decision.query
        name, _, splits = entry.choice.partition("/")
        instance = self._instances(entry.library)[name]
        try:
            return use(instance, splits, with_safe_accumulator(with_rows(decision.query, rows)), self._device).micros
        except ValueError:
            return math.inf
