"""Kernels that pass over each row of a matrix once."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ..platforms import PLATFORMS
from ..spec import SCALE_BLOCK, Instance, enumerator, one_of
from ..vocabulary import FP8, HALVES

HEADERS = {  # that define each source's kernel
    "quantize": "rows/kernel.cuh",
    "gather": "rows/sources.cuh",
    "activate": "rows/sources.cuh",
    "tiles": "rows/tiles.cuh",
}
LEAN_SOURCES = ("gather", "activate", "scatter")  # the last adds each row to another, atomically


@dataclass(frozen=True, kw_only=True)
class Rows(Instance):
    family = "rows"
    params = "RowParams"
    platforms = tuple(PLATFORMS)
    inherited_by = ("sm80", "cdna")

    source: str = "quantize"  # which takes rows as they are; "gather" and "activate" compute them
    dtype: str = "bf16"  # "any" is told at run time: 16 bits, or float32 too if not aligned
    out_dtype: str = "e4m3"  # "any" is told at run time: 16 or 32 bits, not quantized
    packs: int = 2  # of 8 elements, that a thread keeps in registers
    aligned: bool = True  # else it takes any strides and width, an element at a time
    blockwise: bool = False  # a scale for every 128 elements; the source "tiles" shares it among 128 rows
    lean: bool = False  # for the usual calls on Hopper only, which templates/rows/lean.cuh lists

    def objections(self) -> Iterator[str]:
        computed = self.source != "quantize"
        yield from one_of("source", self.source, LEAN_SOURCES if self.lean else HEADERS)
        yield from one_of("dtype", self.dtype, HALVES if self.lean else ("any",) if computed else (*HALVES, "f32"))
        yield from one_of("out_dtype", self.out_dtype, (*FP8, "i8", "any") if computed else (*FP8, "i8"))
        yield from one_of("packs", self.packs, (1, 2, 4) if self.dtype == "f32" or computed else (1, 2, 4, 8))
        if self.blockwise and self.out_dtype not in FP8:
            yield "block scales need an FP8 result"
        if self.source == "tiles" and (self.packs, self.aligned, self.blockwise) != (4, False, True):
            yield "tiles are blockwise, with 4 packs a thread and any strides"
        if self.lean and (self.platform != "sm90" or not self.aligned or self.blockwise):
            yield "a lean instance is for Hopper, aligned rows and a scale for each row"
        if self.source == "scatter" and self.out_dtype != "any":
            yield "a scatter adds rows in their own type"

    @property
    def name(self) -> str:
        layout = ("lean" if self.lean else "aligned" if self.aligned else "strided") + "_blockwise" * self.blockwise
        return f"{self.platform}_{self.source}_{self.dtype}_{self.out_dtype}_p{self.packs}_{layout}"

    @property
    def threads(self) -> int:
        if self.lean:
            return 512
        if self.source == "tiles":
            return SCALE_BLOCK * SCALE_BLOCK // 8 // self.packs
        if self.vendor == "hip" and self.source != "quantize":  # clang needs more registers for these
            return 512 if self.aligned else 256
        return 1024 if self.aligned or self.platform == "sm90" else 512

    @property
    def min_blocks(self) -> int:
        if not self.lean:
            return 1
        held = self.packs * (2 if self.source == "activate" else 1)
        return 4 if held <= 2 else 3

    @property
    def header(self) -> str:
        return "rows/lean.cuh" if self.lean else HEADERS[self.source]

    @property
    def entry(self) -> str:
        return f"rows::{'lean_' * self.lean}{self.source}"

    def config(self) -> dict[str, Any]:
        types = {"in_type": self.dtype, "out_type": self.out_dtype}
        return {
            **{name: enumerator("Type", dtype) for name, dtype in types.items() if dtype != "any"},
            "quantized": self.out_dtype != "any",
            "packs": self.packs,
            "aligned": self.aligned,
            "blockwise": self.blockwise,
        }
