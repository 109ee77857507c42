"""The kernel that cuts groups of rows into the blocks of an FP8 weight gradient."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ..spec import Instance


@dataclass(frozen=True, kw_only=True)
class BlockTable(Instance):
    family = "block_table"
    params = "BlockTableParams"

    def objections(self) -> Iterator[str]:
        yield from ()

    @property
    def name(self) -> str:
        return f"{self.platform}_block_table"

    @property
    def threads(self) -> int:
        return 128

    def config(self) -> dict[str, Any]:
        return {"threads": self.threads}
