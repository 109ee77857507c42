"""The kernel that gathers tokens that are already quantized."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ..platforms import PLATFORMS
from ..spec import Instance, one_of


@dataclass(frozen=True, kw_only=True)
class Codes(Instance):
    family = "codes"
    params = "CodesParams"
    platforms = tuple(PLATFORMS)
    inherited_by = ("sm80", "cdna")

    pieces: int = 4  # 16-byte loads in flight for each lane

    def objections(self) -> Iterator[str]:
        yield from one_of("pieces", self.pieces, (1, 2, 4, 8))

    @property
    def name(self) -> str:
        return f"{self.platform}_codes_p{self.pieces}"

    @property
    def threads(self) -> int:
        return 128

    def config(self) -> dict[str, Any]:
        return {"pieces": self.pieces}
