"""The kernel that multiplies a few tokens by a router's weights and picks their experts."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ..spec import Instance, enumerator, one_of
from ..vocabulary import HALVES

TOKENS, TILE_EXPERTS = 8, 16  # of one matrix instruction
WARPS = 16
MAX_CLUSTER = 16


@dataclass(frozen=True, kw_only=True)
class Router(Instance):
    family = "router"
    params = "RouterParams"

    dtype: str = "bf16"
    experts: int = 256  # the most that it takes; each has a thread
    unroll: int = 4  # 16-byte loads in flight for each weight row of a lane

    def objections(self) -> Iterator[str]:
        yield from one_of("dtype", self.dtype, HALVES)
        yield from one_of("experts", self.experts, (32, 64, 128, 256, 512))
        yield from one_of("unroll", self.unroll, (1, 2, 4))

    @property
    def tile_k(self) -> int:
        """What a warp takes of K in one pass, as in the direct family."""
        return 32 * self.unroll

    @property
    def name(self) -> str:
        return f"{self.platform}_router_{self.dtype}_e{self.experts}_k{self.tile_k}"

    @property
    def threads(self) -> int:
        return WARPS * self.warp

    @property
    def shared_bytes(self) -> int:
        """A token's partial logits from every block. With few experts, the warps of a block divide K further."""
        return 4 * MAX_CLUSTER * max(self.experts, WARPS * TILE_EXPERTS)

    def derived(self) -> dict[str, Any]:
        return {"tile": [TOKENS, TILE_EXPERTS], "tile_k": self.tile_k}

    def config(self) -> dict[str, Any]:
        return {"type": enumerator("Type", self.dtype), "experts": self.experts, "unroll": self.unroll}
