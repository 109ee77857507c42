"""The kernel that writes quantized weights in 16 bits, for a backward pass."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ..platforms import PLATFORMS
from ..spec import PACKED_BITS, Instance, enumerator, one_of

QUANTIZED_WEIGHTS = ("e4m3", "i8", *PACKED_BITS)


@dataclass(frozen=True, kw_only=True)
class Dequantize(Instance):
    family = "dequantize"
    params = "DequantizeParams"
    platforms = tuple(PLATFORMS)
    inherited_by = ("sm80", "cdna")

    weights: str = "e4m3"  # their element type

    def objections(self) -> Iterator[str]:
        yield from one_of("weights", self.weights, QUANTIZED_WEIGHTS)

    @property
    def name(self) -> str:
        return f"{self.platform}_dequantize_{self.weights}"

    @property
    def threads(self) -> int:
        return 256

    def config(self) -> dict[str, Any]:
        return {"w_type": enumerator("Type", self.weights)}
