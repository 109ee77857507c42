"""Kernels that sum rows: the slots of each token, or all rows with the same target."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ..platforms import PLATFORMS
from ..spec import Instance, one_of


@dataclass(frozen=True, kw_only=True)
class Combine(Instance):
    family = "combine"
    params = "CombineParams"
    platforms = tuple(PLATFORMS)
    inherited_by = ("sm80", "cdna")

    scatter: bool = False  # adds any number of rows, sorted by target, to what the output holds
    slots: int = 2  # rows that a thread loads at once
    packs: int = 2  # of 8 elements, from each of them
    aligned: bool = True  # else it takes any strides and width, an element at a time; a scatter, rows of 32 bits too

    def objections(self) -> Iterator[str]:
        yield from one_of("slots", self.slots, (1, 2, 4, 8))
        yield from one_of("packs", self.packs, (1, 2, 4))
        if self.slots * self.packs > 8:
            yield "more than 8 packs in flight do not fit in the registers"

    @property
    def name(self) -> str:
        kind = "scatter_add" if self.scatter else "combine"
        return f"{self.platform}_{kind}_s{self.slots}_p{self.packs}_{'aligned' if self.aligned else 'strided'}"

    @property
    def threads(self) -> int:
        return 4 * self.warp

    @property
    def min_blocks(self) -> int:
        """As many as leave room for the accumulators, the packs in flight and their addresses."""
        if self.vendor == "hip":
            return 2
        if self.scatter or not self.aligned:
            return 4
        return 5 if self.slots == 8 else 6 if self.packs == 4 else 8

    def config(self) -> dict[str, Any]:
        return {"scatter": self.scatter, "slots": self.slots, "packs": self.packs, "aligned": self.aligned}

    def derived(self) -> dict[str, Any]:
        return {"min_blocks": self.min_blocks}
