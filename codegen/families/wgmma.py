"""Hopper's persistent TMA and wgmma GEMM. templates/wgmma/config.h defines atom, span, subtile and box."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from ..epilogue import epilogue_op
from ..gathering import gather_tag, with_implied_gather
from ..spec import (
    ACTIVATIONS,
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
from . import wgmma_resources as resources
from .wgmma_resources import MAX_STAGES, SUBTILE, WARP_GROUP

SPAN_BYTES = 128
ATOM_ROWS = 64
MN_MAJOR_BOX = SPAN_BYTES // 2  # rows of a 16-bit operand whose K is not contiguous
FLOAT_BOX = SPAN_BYTES // 4  # columns of a float32 result
MAX_ACCUMULATOR_REGISTERS = 192
EPILOGUES = ("store", "quantize", "hidden_gradient")


@dataclass(frozen=True, kw_only=True)
class Wgmma(Instance):
    family = "wgmma"
    params = "WgmmaParams"
    general_on = ("sm90",)
    header_templates: ClassVar = {"wgmma_mma.cuh": "wgmma/mma.cuh.j2"}

    groups: str = "dense"
    dtype: str = "e4m3"  # of x
    weights: str = "plain"  # or, beside 16-bit x, e4m3 or a packed format, which is widened in registers
    layout: str = "nt"  # as BLAS names x @ w.T: "nt" has K contiguous in both
    tile: tuple[int, int] = (128, 128)  # rows of x, rows of w
    cluster: tuple[int, int] = (1, 1)  # tiles that share their loads by multicast
    schedule: str = "cooperative"
    swap: bool = False  # w takes the instruction's 64-row side, so a tile can narrow to the rows of x that it has
    promote: bool = False  # FP8 products are summed in float32
    blockwise: bool = False  # each stage is scaled as it is promoted
    gather: bool = False  # a list of tokens picks the rows of x, or the K of the 64-row side if groups split K
    activation: str = "none"  # that the epilogue applies
    gated: bool = False  # w has a gate half and an up half, and the result is activation(gate) * up
    epilogue: str = "store"  # see Epilogue in templates/wgmma/config.h
    max_stages: int = MAX_STAGES
    resident: int = 1  # blocks that share an SM, which hide each other's waits

    @classmethod
    def from_flags(cls, flags: dict[str, Any]) -> Self:
        return cls(**with_implied_gather(flags))

    def objections(self) -> Iterator[str]:
        yield from one_of("groups", self.groups, GROUP_LAYOUTS)
        yield from one_of("dtype", self.dtype, INPUT_TYPES)
        yield from one_of("weights", self.weights, ("plain", "e4m3", *PACKED_BITS))
        yield from one_of("layout", self.layout, ("nt", "nn", "tn", "tt"))
        yield from one_of("schedule", self.schedule, ("cooperative", "pingpong", "split_k"))
        yield from one_of("cluster", self.cluster, ((1, 1), (2, 1), (1, 2), (2, 2)))
        yield from one_of("activation", self.activation, ("none", *ACTIVATIONS))
        yield from one_of("epilogue", self.epilogue, EPILOGUES)
        yield from one_of("resident", self.resident, (1, 2))
        yield from self._tile_objections()
        yield from self._layout_objections()
        yield from self._gather_objections()
        yield from self._epilogue_objections()
        if self.promote and not self.fp8:
            yield "16-bit products are already summed in float32 and integers exactly, so there is nothing to promote"
        if self.widens and (self.dtype not in HALVES or not self.swap):
            yield "widened weights need 16-bit x and a swapped tile, as only the 64-row side can come from registers"
        is_low = self.packed and self.schedule != "pingpong" and self.tile[0] <= 32 and self.consumers == 2
        if self.resident > 1 and not is_low:
            yield "an SM is shared only by tiles of up to 32 rows by 128 or 256 packed ones, and not in pingpong"
        if self.blockwise and not self.promote:
            yield "block scales are applied while promoting, so they need promote"
        if self.schedule == "split_k" and self.cluster != (1, 1):
            yield "a split-K cluster shares out K, so it cannot also multicast"
        if (registers := self.accumulator_registers) > MAX_ACCUMULATOR_REGISTERS:
            yield f"its accumulators take {registers} registers a thread, and over {MAX_ACCUMULATOR_REGISTERS} spill"
        if self.stages < 3:
            limit = resources.shared_limit(self.resident)
            yield f"only {self.stages} stages fit in {limit} shared bytes or are allowed; it needs 3"
        if self.inbox_bytes > self.stages * self.stage_bytes:
            yield f"its partial sums ({self.inbox_bytes} bytes) do not fit in its stages"

    def _tile_objections(self) -> Iterator[str]:
        wide, narrow = ("N", "M") if self.swap else ("M", "N")
        yield from one_of(f"the tile's {wide}, on the instruction's 64-row side,", self.a_rows, (64, 128, 256))
        if self.b_rows % 8 or not 8 <= self.b_rows <= 256:
            yield f"the tile's {narrow} must be a multiple of 8 up to 256, not {self.b_rows}"
        if self.dtype == "i8" and self.b_rows % 16:
            yield f"with integers the tile's {narrow} must be a multiple of 16, not {self.b_rows}"
        if self.swap and self.tile[0] % 16:
            yield "a swapped tile narrows in steps of 16 rows, so its M must be a multiple of 16"

    def _layout_objections(self) -> Iterator[str]:
        if BITS[self.w_dtype] < 16 and self.layout != "nt":
            yield "FP8, integer and packed operands must have K contiguous (layout nt)"
        if not self.w_k_major and self.tile[1] % MN_MAJOR_BOX:
            yield "w with N contiguous loads in boxes of 64, so the tile's N must be a multiple of 64"
        if not self.x_k_major and self.groups != "k_grouped" and (self.swap or self.groups == "stacked"):
            yield "x with M contiguous cannot start at any row, as swapped tiles and stacked groups need"
        if not self.x_k_major and self.tile[0] % MN_MAJOR_BOX:
            yield "x with M contiguous loads in boxes of 64, so the tile's M must be a multiple of 64"
        if self.groups == "k_grouped" and self.layout != "tn" and not self.blockwise:
            yield "groups that split K need layout tn, or block scales"
        if self.is_fp8_gradient:
            if self.swap or self.a_rows != 128 or 160 < self.b_rows < 256:
                yield "with a scale for every row, registers hold an unswapped tile of 128 rows by at most 160, or 256"
            if self.schedule == "pingpong":
                yield "with a scale for every row, a consumer's registers hold only half a tile, unlike in pingpong"

    def _gather_objections(self) -> Iterator[str]:
        if not self.gather:
            return
        if self.groups == "k_grouped":
            if self.layout != "tn" or self.schedule == "split_k" or self.cluster[not self.swap] > 1:
                yield "gathering along K needs layout tn, and cannot be combined with split-K or multicast of that side"
        elif self.groups != "stacked" or not (self.swap or self.quantizes):
            yield "gathering needs stacked groups and a swapped tile"
        elif self.schedule == "split_k" or self.cluster[1] > 1:
            yield "gathering cannot be combined with split-K or multicast of x"

    def _epilogue_objections(self) -> Iterator[str]:
        if self.activates and self.schedule == "split_k":
            yield "an activation is applied on the way to the TMA store, which split-K does not use"
        if self.gated and not self.activates:
            yield "gating needs an activation"
        if self.epilogue != "store" and not (
            self.gather and self.groups == "stacked" and self.schedule == "cooperative"
        ):
            yield f"the {self.epilogue} epilogue is for a cooperative GEMM that gathers the rows of stacked groups"
        if self.quantizes:
            if not (self.gated and self.blockwise) or self.swap or self.tile != (2 * ATOM_ROWS, 2 * SCALE_BLOCK):
                yield "quantizing needs block scales and an unswapped 128x256 tile, with a block of gate and one of up"
        elif self.gated and (not self.swap or self.atoms % 2):
            yield "gating needs a swapped tile with two atoms of 64 weight rows for each consumer: gate and up"
        if self.differentiates and (self.activates or self.w_dtype not in HALVES):
            yield "the hidden gradient needs 16-bit weights, and is told its activation at run time"
        if self.differentiates and self.tile != (128, 256):
            yield "the hidden gradient needs a 128x256 tile, so that a gradient warp has a lane for each of its rows"

    @property
    def name(self) -> str:
        parts = [
            f"sm90_{self.groups}_{self.dtype}",
            self.widens and self.weights,
            f"{self.layout}_t{self.tile[0]}x{self.tile[1]}x{self.tile_k}",
            self.cluster != (1, 1) and f"c{self.cluster[0]}x{self.cluster[1]}",
            self.schedule,
            self.swap and "swapped",
            self.promote and "promoted",
            self.blockwise and "blockwise",
            self.gated and "gated",
            self.activates and self.activation,
            gather_tag(self.groups, self.activation, self.gather),
            self.epilogue != "store" and self.epilogue,
            self.max_stages != MAX_STAGES and f"s{self.max_stages}",
            self.resident > 1 and f"r{self.resident}",
        ]
        return "_".join(part for part in parts if part)

    @property
    def fp8(self) -> bool:
        return self.dtype in FP8

    @property
    def packed(self) -> bool:
        return self.weights in PACKED_BITS

    @property
    def widens(self) -> bool:
        return self.weights != "plain"

    @property
    def w_dtype(self) -> str:
        return weight_type(self.dtype, self.weights)

    @property
    def activates(self) -> bool:
        return self.activation != "none"

    @property
    def quantizes(self) -> bool:
        return self.epilogue == "quantize"

    @property
    def differentiates(self) -> bool:
        return self.epilogue == "hidden_gradient"

    @property
    def scatters(self) -> bool:
        """Whether it can be an expert's second GEMM that stores each row at its token."""
        plain = not self.gather and not self.activates
        return plain and self.groups == "stacked" and self.schedule != "split_k" and self.tile[1] % SUBTILE == 0

    @property
    def is_fp8_gradient(self) -> bool:
        """Whether it is a weight gradient of block-scaled operands."""
        return self.groups == "k_grouped" and self.blockwise

    @property
    def stores_floats(self) -> bool:
        """Whether TMA can also store, or add to, a float32 result."""
        return self.is_fp8_gradient and self.schedule == "cooperative" and self.tile[1] % FLOAT_BOX == 0

    @property
    def dynamic(self) -> bool:
        """Whether it can draw its units from a counter. Those that promise to allocate only their result cannot."""
        if self.groups == "k_grouped":
            return self.schedule != "split_k" and (self.gather or self.blockwise)
        return self.gather and self.tile == (128, 256) and (self.w_dtype in HALVES or self.quantizes)

    @property
    def clears_rest(self) -> bool:
        """Whether it can zero the rows in no group. Nothing reads those of an expert's first GEMM."""
        return not ((self.gather and self.activates) or self.differentiates)

    @property
    def x_k_major(self) -> bool:
        return self.layout[0] == "n"

    @property
    def w_k_major(self) -> bool:
        return self.layout[1] == "t"

    @property
    def tile_k(self) -> int:
        return SPAN_BYTES * 8 // max(BITS[self.w_dtype], 8)

    @property
    def a_rows(self) -> int:
        """The tile's rows of the instruction's operand A, which is x, or w if swapped. B is the other."""
        return self.tile[self.swap]

    @property
    def b_rows(self) -> int:
        return self.tile[not self.swap]

    @property
    def consumers(self) -> int:
        return 2 if self.schedule == "pingpong" or self.a_rows > ATOM_ROWS else 1

    @property
    def atoms(self) -> int:
        """The atoms that each consumer multiplies."""
        return self.a_rows // ATOM_ROWS // (1 if self.schedule == "pingpong" else self.consumers)

    @property
    def passes(self) -> int:
        """The shares of B in which an atom of a stage is multiplied and promoted."""
        return 2 if self.promote and not self.swap and self.b_rows == 256 else 1

    @property
    def shares_scales(self) -> bool:
        """Whether it is the FP8 weight gradient that is fast only where a tile's columns have one scale."""
        return self.groups == "k_grouped" and self.passes > 1

    @property
    def accumulator_registers(self) -> int:
        """A consumer thread's registers for accumulators, a promoted stage's product and widened weights."""
        return (
            self.atoms * self.b_rows + self.promote * self.b_rows // self.passes
        ) // 2 + self.widens * self.atoms * 24

    @property
    def threads(self) -> int:
        return WARP_GROUP * (1 + self.consumers + self.differentiates)

    @property
    def stage_bytes(self) -> int:
        return self.tile_k * (self.tile[0] * BITS[self.dtype] + self.tile[1] * BITS[self.w_dtype]) // 8

    @property
    def scales_in_stages(self) -> bool:
        """Whether scales come with each stage. Two commit groups take long enough to hide a load, and need the room."""
        has_one_each = self.swap or self.gather or self.groups == "k_grouped"  # for each column, or behind an index
        return self.packed or (self.blockwise and (has_one_each or self.atoms * self.passes == 1))

    @property
    def stage_scale_bytes(self) -> int:
        if self.packed:
            return 4 * self.tile[1] * self.tile_k // per_scale_word(self.w_dtype)
        return self.scales_in_stages * 16 * -(-(self.tile[0] + self.tile[1] // self.rows_per_scale) // 4)

    @property
    def rows_per_scale(self) -> int:
        """Rows of w that share a block scale wherever the tile lies."""
        if self.groups == "k_grouped":
            return 1
        return ATOM_ROWS if self.swap else math.gcd(self.tile[1], SCALE_BLOCK)

    @property
    def inbox_bytes(self) -> int:
        """Where a split-K block receives its share of its cluster's partial sums."""
        pitch = 4 * (self.tile[1] + (4 if self.swap else 8))
        return (self.tile[0] + 8) * pitch if self.schedule == "split_k" else 0

    @property
    def min_blocks(self) -> int:
        if self.resident > 1:
            return self.resident
        return 2 if self.consumers == 1 and self.shared_bytes <= resources.shared_limit(2) else 1

    @property
    def store_rows(self) -> int:
        """The rows of a subtile's buffer. Blocks that share an SM have no room for more than the tile has."""
        return min(self.tile[0], SUBTILE) if self.resident > 1 else SUBTILE

    @property
    def stages(self) -> int:
        return resources.shared_plan(self).stages

    @property
    def shared_bytes(self) -> int:
        return resources.storage_bytes(self, resources.shared_plan(self))

    @property
    def drains(self) -> bool:
        """Whether it needs a widened loop whose widths share their registers. That can be 3% slower on full tiles."""
        has_many_widths = self.groups == "stacked" and self.atoms > 1 and self.tile[0] % 64 == 0
        return self.packed and (self.resident > 1 or has_many_widths)

    @property
    def row_step(self) -> int:
        """What a tile narrows by. Each width is a main loop of its own, so wide tiles take longer steps."""
        if not self.swap or not self.x_k_major:
            return self.tile[0]
        if self.drains:
            return 16
        if self.widens and self.tile[0] > 64 and self.tile[0] % 32 == 0:
            return self.tile[0] // 2 if self.atoms > 1 else 32  # ptxas gives each loop's fragments their own registers
        return 32 if self.tile[0] > 128 and self.tile[0] % 32 == 0 else 16

    @staticmethod
    def _box_rows(rows: int, k_major: bool, sharers: int) -> int:
        """Rows of one TMA box. Blocks that share an operand load a box each, if it divides into swizzle units."""
        if not k_major:
            return MN_MAJOR_BOX
        return rows // sharers if rows % (8 * sharers) == 0 else rows

    @property
    def x_box(self) -> int:
        if self.swap and self.x_k_major:
            return 32 if self.tile[0] % 32 == 0 and self.tile[0] > 32 else 16
        return self._box_rows(self.tile[0], self.x_k_major, self.cluster[1])

    @property
    def w_box(self) -> int:
        if self.gated:
            return ATOM_ROWS if self.swap else SCALE_BLOCK
        return self._box_rows(self.tile[1], self.w_k_major, self.cluster[0])

    def derived(self) -> dict[str, Any]:
        return {
            "w_dtype": self.w_dtype,
            "tile_k": self.tile_k,
            "tile_cols": self.tile[1] // 2 if self.gated else self.tile[1],
            "row_step": self.row_step,
            "x_box": self.x_box,
            "w_box": self.w_box,
            "stages": self.stages,
            "consumers": self.consumers,
            "scatters": self.scatters,
            "dynamic": self.dynamic,
            "min_blocks": self.min_blocks,
            "store_rows": self.store_rows,
            "stores_floats": self.stores_floats,
            "shares_scales": self.shares_scales,
        }

    def config(self) -> dict[str, Any]:
        _, store_buffers, scale_bias_stages = resources.shared_plan(self)
        derived = self.derived()
        del derived["w_dtype"], derived["min_blocks"], derived["shares_scales"]
        return {
            "groups": enumerator("Groups", self.groups),
            "x_type": enumerator("Type", self.dtype),
            "w_type": enumerator("Type", self.w_dtype),
            "x_k_major": self.x_k_major,
            "w_k_major": self.w_k_major,
            "tile_m": self.tile[0],
            "tile_n": self.tile[1],
            "cluster_m": self.cluster[0],
            "cluster_n": self.cluster[1],
            "schedule": enumerator("Schedule", self.schedule),
            "swap": self.swap,
            "promote": self.promote,
            "blockwise": self.blockwise,
            "rows_per_scale": self.rows_per_scale,
            "scales_in_stages": self.scales_in_stages,
            "passes": self.passes,
            "epilogue": enumerator("Epilogue", self.epilogue),
            "EpilogueOp": epilogue_op(self.activation, self.gated),
            "clears_rest": self.clears_rest,
            "gated": self.gated,
            "gather": self.gather,
            **derived,
            "store_buffers": store_buffers,
            "scale_bias_stages": scale_bias_stages,
            "threads": self.threads,
            "shared_bytes": self.shared_bytes,
            **resources.register_plan(self)._asdict(),
            "drains": self.drains,
        }

    def macros(self) -> dict[str, str]:
        return dict(zip(("GS_MMA_TYPES", "GS_MMA_FLAGS"), self._instruction_text(), strict=True))

    def _instruction_text(self) -> tuple[str, str]:
        """What follows the instruction's width, and what follows its operands."""
        order = slice(None, None, -1 if self.swap else 1)
        if self.dtype == "i8":
            return "k32.s32.s8.s8", ""
        if self.fp8:
            return "k32.f32." + ".".join((self.dtype, self.w_dtype)[order]), ", 1, 1"
        if self.dtype in HALVES:
            transposed = [not self.x_k_major, not self.w_k_major][order][self.widens :]  # registers have no such flag
            return f"k16.f32.{self.dtype}.{self.dtype}", ", 1, 1" + "".join(f", {flag:d}" for flag in transposed)
        raise LookupError(f"no wgmma instruction is known for {self.dtype}")
