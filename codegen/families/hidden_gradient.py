"""The kernel between an expert's two backward products."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ..platforms import PLATFORMS
from ..spec import Instance


@dataclass(frozen=True, kw_only=True)
class HiddenGradient(Instance):
    family = "hidden_gradient"
    params = "HiddenGradientParams"
    platforms = tuple(PLATFORMS)
    inherited_by = ("sm80", "cdna")

    aligned: bool = True  # else it takes any strides and width, an element at a time

    def objections(self) -> Iterator[str]:
        yield from ()

    @property
    def name(self) -> str:
        return f"{self.platform}_hidden_gradient_{'aligned' if self.aligned else 'strided'}"

    @property
    def threads(self) -> int:
        return 4 * self.warp

    def config(self) -> dict[str, Any]:
        return {"aligned": self.aligned}
