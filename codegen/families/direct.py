"""The GEMM for a few rows, which loads its operands straight into the matrix instruction."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ..platforms import PLATFORMS
from ..spec import BITS, INPUT_TYPES, PACKED_BITS, SCALE_BLOCK, Instance, enumerator, one_of, weight_type
from ..vocabulary import HALVES

MAX_LOAD_REGISTERS = 80


def weight_objections(dtype: str, weights: str, fp8_weights: bool) -> Iterator[str]:
    """The rules of templates/direct/dot.cuh, which the decode family shares."""
    yield from one_of("weights", weights, ("plain", "i8", *PACKED_BITS))
    if fp8_weights and weights != "plain":
        yield f"the weights cannot be both FP8 and {weights}"
    if (fp8_weights or weights != "plain") and dtype not in HALVES:
        yield "fp8_weights and weights are for 16-bit x; 8-bit x has weights of its own kind anyway"


@dataclass(frozen=True, kw_only=True)
class Direct(Instance):
    family = "direct"
    params = "DirectParams"
    platforms = tuple(PLATFORMS)

    groups: str = "dense"
    dtype: str = "e4m3"  # of x
    tile: tuple[int, int] = (8, 16)  # rows of x, rows of w
    unroll: int = 4  # 16-byte loads in flight for each weight row of a lane
    fp8_weights: bool = False  # beside 16-bit x, which then needs no quantizing
    weights: str = "plain"  # or, likewise, int8 or a packed format
    blockwise: bool = False

    def objections(self) -> Iterator[str]:
        yield from one_of("groups", self.groups, ("dense", "stacked", "padded"))
        yield from one_of("dtype", self.dtype, INPUT_TYPES)
        yield from weight_objections(self.dtype, self.weights, self.fp8_weights)
        if not (self.one_token and self.packed and self.tile[1] == 16):
            yield from one_of("the tile's M", self.tile[0], range(self.warp // 4, 33, self.warp // 4))
        yield from one_of("the tile's N", self.tile[1], (16, 32))
        yield from one_of("unroll", self.unroll, (1, 2, 4, 8))
        if self.blockwise and (self.w_dtype != "e4m3" or self.tile_k != SCALE_BLOCK):
            yield f"block scales need FP8 weights and a pass of {SCALE_BLOCK} elements"
        if self.load_registers > MAX_LOAD_REGISTERS:
            yield f"its loads take {self.load_registers} registers a thread, and more than {MAX_LOAD_REGISTERS} spill"

    @property
    def packed(self) -> bool:
        return self.weights in PACKED_BITS

    @property
    def one_token(self) -> bool:
        """Whether it folds its row of x, as templates/direct/folded_passes.cuh describes."""
        return self.tile[0] == 1 and self.vendor == "cuda"

    @property
    def instruction_rows(self) -> int:
        """Of x, which a lone token fills."""
        return max(self.tile[0], self.warp // 4)

    @property
    def w_dtype(self) -> str:
        return "e4m3" if self.fp8_weights else weight_type(self.dtype, self.weights)

    @property
    def name(self) -> str:
        types = f"{self.dtype}_{self.w_dtype}" if BITS[self.w_dtype] < BITS[self.dtype] else self.dtype
        tile = f"t{self.tile[0]}x{self.tile[1]}x{self.tile_k}"
        return f"{self.platform}_{self.groups}_{types}_nt_{tile}_direct" + "_blockwise" * self.blockwise

    @property
    def tile_k(self) -> int:
        """What a warp takes of K in one pass: four lanes share a row, and each loads `unroll` times 128 bits."""
        return 512 * self.unroll // BITS[self.w_dtype]

    @property
    def load_registers(self) -> int:
        return self.unroll * (self.tile[1] + self.tile[0] * BITS[self.dtype] // BITS[self.w_dtype]) * 16 // self.warp

    @property
    def threads(self) -> int:
        return 16 * self.warp

    @property
    def min_blocks(self) -> int:
        """Small instances are held to 64 registers, so that an SM takes 32 warps."""
        small = self.load_registers + self.tile[0] * self.tile[1] // self.warp <= 36 and not self.blockwise
        return 2 if small and self.vendor == "cuda" and (not self.packed or self.unroll == 1) else 1

    @property
    def warp_shared_bytes(self) -> int:
        return 4 * self.instruction_rows * (self.tile[1] + 4)

    @property
    def shared_bytes(self) -> int:
        return self.threads // self.warp * self.warp_shared_bytes

    def derived(self) -> dict[str, Any]:
        return {
            "w_dtype": self.w_dtype,
            "layout": "nt",
            "tile_k": self.tile_k,
            "warp_shared_bytes": self.warp_shared_bytes,
            "resident_warps": self.threads // self.warp * self.min_blocks,
        }

    def config(self) -> dict[str, Any]:
        return {
            "groups": enumerator("Groups", self.groups),
            "x_type": enumerator("Type", self.dtype),
            "w_type": enumerator("Type", self.w_dtype),
            "tile_m": self.instruction_rows,
            "tile_n": self.tile[1],
            "one_token": self.one_token,
            "unroll": self.unroll,
            "blockwise": self.blockwise,
            "warp_shared_bytes": self.warp_shared_bytes,
        }
