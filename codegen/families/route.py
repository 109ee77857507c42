"""The kernel that picks each token's experts from the router's logits."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ..platforms import PLATFORMS
from ..spec import Instance, one_of


@dataclass(frozen=True, kw_only=True)
class Route(Instance):
    family = "route"
    params = "RouteParams"
    platforms = tuple(PLATFORMS)
    inherited_by = ("sm80",)  # a wave of 64 lanes needs other sizes

    experts: int = 256  # the most that it takes; a warp holds them in registers

    def objections(self) -> Iterator[str]:
        yield from one_of(
            "experts", self.experts, [count for count in (32, 64, 128, 256, 512, 1024) if count >= self.warp]
        )

    @property
    def name(self) -> str:
        return f"{self.platform}_route_e{self.experts}"

    @property
    def threads(self) -> int:
        return 128

    def config(self) -> dict[str, Any]:
        return {"experts": self.experts}
