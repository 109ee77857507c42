"""Kernels that pass over each row of a matrix once."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ..spec import Instance, enumerator, one_of


@dataclass(frozen=True, kw_only=True)
class Rows(Instance):
    family = "rows"
    params = "RowParams"

    dtype: str = "bf16"
    out_dtype: str = "e4m3"
    packs: int = 2  # of 8 elements, that a thread keeps in registers
    aligned: bool = True  # else it takes any strides and width, an element at a time

    def objections(self) -> Iterator[str]:
        yield from one_of("dtype", self.dtype, ("bf16", "f16", "f32"))
        yield from one_of("out_dtype", self.out_dtype, ("e4m3", "e5m2"))
        yield from one_of("packs", self.packs, (1, 2, 4) if self.dtype == "f32" else (1, 2, 4, 8))

    @property
    def name(self) -> str:
        return f"sm90_quantize_{self.dtype}_{self.out_dtype}_p{self.packs}_{'aligned' if self.aligned else 'strided'}"

    @property
    def threads(self) -> int:
        return 1024

    @property
    def entry(self) -> str:
        return "rows::quantize"

    def config(self) -> dict[str, Any]:
        return {
            "in_type": enumerator("Type", self.dtype),
            "out_type": enumerator("Type", self.out_dtype),
            "packs": self.packs,
            "aligned": self.aligned,
        }
