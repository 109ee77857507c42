"""The quantizer of activations and gradients in FP8 training."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ..spec import SCALE_BLOCK, Instance, enumerator, one_of
from ..vocabulary import HALVES

INPUTS = {"copy": 1, "activate": 2, "hidden_gradient": 3}  # the tiles that each source loads


@dataclass(frozen=True, kw_only=True)
class BlockRows(Instance):
    family = "block_rows"
    params = "BlockRowsParams"

    source: str = "copy"
    dtype: str = "bf16"

    def objections(self) -> Iterator[str]:
        yield from one_of("source", self.source, INPUTS)
        yield from one_of("dtype", self.dtype, HALVES)

    @property
    def name(self) -> str:
        return f"{self.platform}_block_rows_{self.source}_{self.dtype}"

    @property
    def threads(self) -> int:
        return 256

    @property
    def shared_bytes(self) -> int:
        return INPUTS[self.source] * SCALE_BLOCK * SCALE_BLOCK * 2

    @property
    def min_blocks(self) -> int:
        """One block loads while another computes."""
        return 5 - INPUTS[self.source]

    def config(self) -> dict[str, Any]:
        return {"source": enumerator("BlockSource", self.source), "type": enumerator("Type", self.dtype)}
