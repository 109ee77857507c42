"""The GEMM for every GPU but Hopper: cp.async and mma.sync on NVIDIA's, MFMA on AMD's."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

from ..epilogue import epilogue_op
from ..gathering import gather_tag, with_implied_gather
from ..platforms import PLATFORMS
from ..spec import (
    BITS,
    GROUP_LAYOUTS,
    INPUT_TYPES,
    PACKED_BITS,
    SCALE_BLOCK,
    Instance,
    enumerator,
    one_of,
    per_scale_word,
    weight_type,
)
from ..vocabulary import FP8, HALVES

ATOM = 16  # rows of x and of w in one MMA atom
PIECE = 16  # bytes that a thread fetches at once
STEP_BYTES = {"cuda": 32, "hip": 64}  # of K in one step of an atom
PADDING = {"cuda": 8, "hip": 4}  # of a row of partial sums, against bank conflicts
STAGES = {"cuda": (2, 3, 4, 5, 6, 8), "hip": (1, 2)}  # on AMD's GPUs one more waits in registers
FP8_MMA = ("sm_89", "sm_120")  # for sm_100, ptxas turns the instruction into conversions and float16 ones
LANE_REGISTERS = 512  # that the warps of a quarter of an SM share
MAX_REGISTERS = {"cuda": 256, "hip": 512}
SPARE_REGISTERS = {"cuda": 32, "hip": 104}  # clang keeps many more addresses in registers than ptxas


@dataclass(frozen=True, kw_only=True)
class Tiled(Instance):
    family = "tiled"
    params = "TiledParams"
    general_on = ("sm80", "cdna")
    platforms = ("sm90", *general_on)  # on Hopper it stands in for what needs a clipped tensor map

    platform: str = "sm80"
    groups: str = "dense"
    dtype: str = "e4m3"  # of x
    weights: str = "plain"  # or a packed format, beside 16-bit x
    blockwise: bool = False
    layout: str = "nt"  # as BLAS names x @ w.T: "nt" has K contiguous in both
    tile: tuple[int, int] = (128, 128)  # rows of x, rows of w
    warps: tuple[int, int] = (2, 2)  # along each
    warps_k: int = 1  # and along K, for tiles too small to share out otherwise
    row_bytes: int = 128  # of x's K in one stage
    stages: int = 2
    gather: bool = False  # the rows of x are picked by a list of tokens
    activation: str = "none"  # or "any": the epilogue applies the one that each launch names
    gated: bool = False  # w has a gate half and an up half, and the result is activation(gate) * up
    fast: bool = False  # uses the FP8 mma.sync, which accumulates in few bits on Ada; else NVIDIA's GPUs widen FP8

    @classmethod
    def from_flags(cls, flags: dict[str, Any]) -> Self:
        return cls(**with_implied_gather(flags))

    def objections(self) -> Iterator[str]:
        yield from one_of("groups", self.groups, GROUP_LAYOUTS)
        yield from one_of("dtype", self.dtype, INPUT_TYPES)
        yield from one_of("weights", self.weights, ("plain", *PACKED_BITS))
        yield from one_of("layout", self.layout, ("nt", "nn", "tn", "tt"))
        yield from one_of("activation", self.activation, ("none", "any"))
        yield from one_of("row_bytes", self.row_bytes, (64, 128, 256, 512))
        yield from one_of("stages", self.stages, STAGES[self.vendor])
        for count in (*self.warps, self.warps_k):
            yield from one_of("each number of warps", count, (1, 2, 4, 8))
        yield from one_of("the number of warps", self.threads // self.warp, (2, 4, 8))
        if any(rows <= 0 or rows % (ATOM * warps) for rows, warps in zip(self.tile, self.warps, strict=True)):
            yield f"each warp's part of the tile must be a multiple of {ATOM} in both directions"
        if self.row_bytes % (2 * STEP_BYTES[self.vendor] * self.warps_k):
            yield f"a stage must give each warp an even number of steps of {STEP_BYTES[self.vendor]} bytes"
        yield from self._layout_objections()
        yield from self._scale_objections()
        if self.gather and (self.groups != "stacked" or not self.x_k_major):
            yield "gathering needs stacked groups and x with K contiguous"
        if self.gated and not self.activates:
            yield "gating needs an activation"
        if self.fast and (self.vendor != "cuda" or self.dtype not in FP8 or self.blockwise):
            yield "only rowwise FP8 on NVIDIA's GPUs has a faster and less accurate instruction"
        if self.min_blocks < 1:
            yield f"it needs about {self.registers} registers a thread, and would spill"

    def _layout_objections(self) -> Iterator[str]:
        if BITS[self.w_dtype] < 16 and self.layout != "nt":
            yield "FP8, int8 and packed operands must have K contiguous (layout nt)"
        if self.groups == "k_grouped" and self.layout != "tn":
            yield "groups that split K need layout tn"
        if self.groups == "stacked" and not self.x_k_major:
            yield "x with M contiguous cannot start at any row, as stacked groups need"
        for rows, size, k_major in zip(self.tile, self.stage_row_bytes, (self.x_k_major, self.w_k_major), strict=True):
            if not k_major and rows not in (32, 64, 128, 256):
                yield "an operand without K contiguous needs 32, 64, 128 or 256 rows in the tile"
            at_once = self.threads * PIECE * (1 if k_major or self.vendor == "cuda" else 2)
            if rows * size % at_once:
                yield f"{rows} rows of {size} bytes cannot be fetched {at_once} bytes at a time"

    def _scale_objections(self) -> Iterator[str]:
        if self.packed and self.dtype not in HALVES:
            yield "packed weights are for 16-bit x"
        if self.stage_row_bytes[1] < 2 * PIECE:
            yield f"a stage must hold at least {2 * PIECE} bytes of each row of w"
        if self.blockwise and self.dtype != "e4m3":
            yield "block scales are for e4m3"
        if self.blockwise and self.tile_k > SCALE_BLOCK * self.warps_k:
            yield f"with block scales a warp takes at most {SCALE_BLOCK} elements of a stage's K"
        width, scale_rows = self.tile[1] // self.warps[1], SCALE_BLOCK // 2 if self.gated else SCALE_BLOCK
        if self.blockwise and (scale_rows % width or self.tile_cols % width):
            yield f"with block scales each warp's rows of w must lie within the {scale_rows} that share one"
        if self.slot_words > self.threads:
            yield f"it needs a thread for each of {self.slot_words} scales"

    @property
    def name(self) -> str:
        types = f"{self.dtype}_{self.weights}" if self.packed else self.dtype
        parts = [
            f"{self.platform}_{self.groups}_{types}_{self.layout}_t{self.tile[0]}x{self.tile[1]}x{self.tile_k}",
            f"w{self.warps[0]}x{self.warps[1]}x{self.warps_k}_s{self.stages}",
            self.fast and "fast",
            self.activates and ("gated" if self.gated else "activated"),
            gather_tag(self.groups, self.activation, self.gather),
            self.blockwise and "blockwise",
        ]
        return "_".join(part for part in parts if part)

    @property
    def archs(self) -> list[str]:
        return [arch for arch in super().archs if not self.fast or arch in FP8_MMA]

    @property
    def w_dtype(self) -> str:
        return weight_type(self.dtype, self.weights)

    @property
    def packed(self) -> bool:
        return self.weights in PACKED_BITS

    @property
    def activates(self) -> bool:
        return self.activation != "none"

    @property
    def x_k_major(self) -> bool:
        return self.layout[0] == "n"

    @property
    def w_k_major(self) -> bool:
        return self.layout[1] == "t"

    @property
    def tile_k(self) -> int:
        return self.row_bytes * 8 // BITS[self.dtype]

    @property
    def tile_cols(self) -> int:
        return self.tile[1] // 2 if self.gated else self.tile[1]

    @property
    def threads(self) -> int:
        return self.warps[0] * self.warps[1] * self.warps_k * self.warp

    @property
    def stage_row_bytes(self) -> tuple[int, int]:
        """The bytes that a row of x and a row of w have in one stage."""
        return self.row_bytes, self.tile_k * BITS[self.w_dtype] // 8

    @property
    def operand_bytes(self) -> int:
        return sum(rows * size for rows, size in zip(self.tile, self.stage_row_bytes, strict=True))

    @property
    def slot_words(self) -> int:
        """The scales of one block or quantization group of K, which templates/tiled/stage.cuh calls a slot."""
        return self.tile[0] + self.warps[1] if self.blockwise else self.tile[1] * self.packed

    @property
    def stage_bytes(self) -> int:
        """As in templates/tiled/stage.cuh."""
        slots = -(-self.tile_k // (SCALE_BLOCK if self.blockwise else per_scale_word(self.w_dtype)))
        return -(-(self.operand_bytes + 4 * slots * self.slot_words) // 128) * 128

    @property
    def shared_bytes(self) -> int:
        """The stages, or SharedStorage in templates/tiled/epilogue.cuh, which takes their place."""
        partials = self.warps_k * self.warps[0] * ATOM * (self.tile[1] + PADDING[self.vendor])
        return max(self.stages * self.stage_bytes, 4 * (partials + self.tile[0] + 2 * self.tile[1]))

    @property
    def registers(self) -> int:
        """An estimate: the accumulators, two steps' fragments, what each piece needs on its way, and the rest."""
        rows, cols = (size // warps for size, warps in zip(self.tile, self.warps, strict=True))
        accumulators = rows * cols // self.warp * (2 if self.blockwise else 1)
        pieces = self.operand_bytes // (PIECE * self.threads)
        rest = 48 + 16 * (self.gather or self.activates) if self.slot_words else 32
        return accumulators + (rows + cols) // 2 + pieces * (2 if self.vendor == "cuda" else 6) + rest

    @property
    def min_blocks(self) -> int:
        """As many as shared memory and the registers allow, with some to spare; none if one block would spill."""
        warps = -(-self.threads // self.warp // 4)
        if self.registers > min(MAX_REGISTERS[self.vendor], LANE_REGISTERS // warps):
            return 0
        by_registers = LANE_REGISTERS // (warps * (self.registers + SPARE_REGISTERS[self.vendor]))
        by_memory = max(PLATFORMS[self.platform].archs.values()) // self.shared_bytes
        return max(min(by_registers, by_memory, 4), 1)

    def derived(self) -> dict[str, Any]:
        return {
            "w_dtype": self.w_dtype,
            "tile_k": self.tile_k,
            "tile_cols": self.tile_cols,
            "min_blocks": self.min_blocks,
            "promote": not self.fast,
        }

    def config(self) -> dict[str, Any]:
        return {
            "groups": enumerator("Groups", self.groups),
            "x_type": enumerator("Type", self.dtype),
            "w_type": enumerator("Type", self.w_dtype),
            "x_k_major": self.x_k_major,
            "w_k_major": self.w_k_major,
            "tile_m": self.tile[0],
            "tile_n": self.tile[1],
            "tile_k": self.tile_k,
            "tile_cols": self.tile_cols,
            "row_step": self.tile[0],
            "cluster_m": 1,
            "cluster_n": 1,
            "warps_m": self.warps[0],
            "warps_n": self.warps[1],
            "warps_k": self.warps_k,
            "stages": self.stages,
            "gather": self.gather,
            "gated": self.gated,
            "EpilogueOp": epilogue_op(self.activation, self.gated),
            "fast": self.fast,
            "blockwise": self.blockwise,
            "threads": self.threads,
            "shared_bytes": self.shared_bytes,
        }
