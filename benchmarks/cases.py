"""Which shapes a run covers, and where their tensors live."""

import tomllib
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from gemmsmith._tools.timing import COLD_BYTES, cold_copies


def read_tables(path: Path | None = None) -> dict[str, Any]:
    """The shipped cases, with each list or table of layers that `path` gives in its place."""
    tables = tomllib.loads(Path(__file__).with_name("cases.toml").read_text())
    for section, entries in (tomllib.loads(path.read_text()) if path else {}).items():
        tables[section] = tables.get(section, {}) | entries
    return tables


@dataclass(frozen=True)
class Cases:
    tables: dict[str, Any]
    only: str = ""  # a part of the layers' names
    row_counts: tuple[int, ...] = ()  # in place of the tables' rows or tokens
    device: str = "cuda"
    cold_bytes: float = COLD_BYTES

    def wants(self, name: str) -> bool:
        return self.only in name

    def layers(self, section: str) -> dict[str, list[int]]:
        return {name: sizes for name, sizes in self.tables[section]["layers"].items() if self.wants(name)}

    def rows(self, name: str, section: str, key: str = "rows") -> Iterator[int]:
        return self.seeded(name, self.row_counts or self.tables[section][key])

    def seeded(self, name: str, usual_rows: Sequence[int]) -> Iterator[int]:
        """Each row count of a layer. It seeds torch, so that a shape is routed alike however it was selected."""
        for rows in self.row_counts or usual_rows:
            torch.manual_seed(zlib.crc32(f"{name} {rows}".encode()))
            yield rows

    def copies(self, size: float) -> int:
        return cold_copies(size, self.cold_bytes)
