"""The kernel that copies a caller's FP8 operand into the blocks of an FP8 weight gradient."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ..spec import Instance


@dataclass(frozen=True, kw_only=True)
class BlockCodes(Instance):
    family = "block_codes"
    params = "BlockCodesParams"

    def objections(self) -> Iterator[str]:
        yield from ()

    @property
    def name(self) -> str:
        return f"{self.platform}_block_codes"

    @property
    def threads(self) -> int:
        return 256

    def config(self) -> dict[str, Any]:
        return {"threads": self.threads}
