"""The quantizer of weights in FP8 training."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ..spec import Instance, enumerator, one_of
from ..vocabulary import HALVES


@dataclass(frozen=True, kw_only=True)
class BlockWeights(Instance):
    family = "block_weights"
    params = "BlockWeightsParams"

    dtype: str = "bf16"

    def objections(self) -> Iterator[str]:
        yield from one_of("dtype", self.dtype, (*HALVES, "f32"))

    @property
    def name(self) -> str:
        return f"{self.platform}_block_weights_{self.dtype}"

    @property
    def threads(self) -> int:
        return 256

    @property
    def min_blocks(self) -> int:
        return 2 if self.dtype == "f32" else 3

    def config(self) -> dict[str, Any]:
        return {"type": enumerator("Type", self.dtype)}
