"""The two kernels of an expert layer for a few tokens."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ..platforms import PLATFORMS
from ..spec import BITS, PACKED_BITS, SCALE_BLOCK, Instance, enumerator, one_of, weight_type
from ..vocabulary import HALVES
from .direct import weight_objections


@dataclass(frozen=True, kw_only=True)
class Decode(Instance):
    family = "decode"
    params = "DecodeParams"
    platforms = tuple(PLATFORMS)
    inherited_by = ("sm80", "cdna")

    stage: str = "up"  # the projection: "up" with its activation, or "down" with the sum over a token's experts
    dtype: str = "bf16"  # of the tokens
    fp8_weights: bool = False
    weights: str = "plain"  # or int8, or a packed format
    blockwise: bool = False
    unroll: int = 4  # 16-byte loads in flight for each weight row of a lane

    def objections(self) -> Iterator[str]:
        yield from one_of("stage", self.stage, ("up", "down"))
        yield from one_of("dtype", self.dtype, HALVES)
        yield from weight_objections(self.dtype, self.weights, self.fp8_weights)
        yield from one_of("unroll", self.unroll, (1, 2, 3, 4))
        if self.blockwise and (not self.fp8_weights or self.tile_k != SCALE_BLOCK):
            yield f"block scales need FP8 weights and a pass of {SCALE_BLOCK} elements"

    @property
    def packed(self) -> bool:
        return self.weights in PACKED_BITS

    @property
    def w_dtype(self) -> str:
        return "e4m3" if self.fp8_weights else weight_type(self.dtype, self.weights)

    @property
    def tile_k(self) -> int:
        """What a warp takes of K in one pass, as in the direct family."""
        return 512 * self.unroll // BITS[self.w_dtype]

    @property
    def name(self) -> str:
        types = f"{self.dtype}_{self.w_dtype}"
        return f"{self.platform}_decode_{self.stage}_{types}_k{self.tile_k}" + "_blockwise" * self.blockwise

    @property
    def threads(self) -> int:
        return 16 * self.warp

    @property
    def min_blocks(self) -> int:
        # With two, a thread has 64 registers.
        if self.packed:
            return 2 if self.unroll == 1 and self.platform == "sm90" else 1
        if self.platform != "sm90" and (BITS[self.w_dtype] < 16 or self.vendor == "hip"):
            return 1
        return 2 if self.unroll <= 2 and not (self.blockwise and self.stage == "down") else 1

    @property
    def entry(self) -> str:
        return f"decode::{self.stage}"

    def derived(self) -> dict[str, Any]:
        return {
            "w_dtype": self.w_dtype,
            "tile_k": self.tile_k,
            "resident_warps": self.threads // self.warp * self.min_blocks,
        }

    def config(self) -> dict[str, Any]:
        return {
            "x_type": enumerator("Type", self.dtype),
            "w_type": enumerator("Type", self.w_dtype),
            "tile_m": self.warp // 4,
            "tile_n": 16,
            "one_token": True,
            "unroll": self.unroll,
            "blockwise": self.blockwise,
        }
