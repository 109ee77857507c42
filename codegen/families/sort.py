"""The two kernels that sort token-expert pairs by expert."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ..platforms import PLATFORMS
from ..spec import Instance, one_of


@dataclass(frozen=True, kw_only=True)
class Sort(Instance):
    family = "sort"
    params = "SortParams"
    platforms = tuple(PLATFORMS)
    inherited_by = ("sm80", "cdna")

    step: str = "place"  # or "count", which runs first unless the pairs are few

    def objections(self) -> Iterator[str]:
        yield from one_of("step", self.step, ("count", "place"))

    @property
    def name(self) -> str:
        return f"{self.platform}_sort_{self.step}"

    @property
    def threads(self) -> int:
        return 1024

    @property
    def entry(self) -> str:
        return f"sort::{self.step}"

    def config(self) -> dict[str, Any]:
        return {"threads": self.threads}
