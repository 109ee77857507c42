"""One module for each kernel family: its axes, its legality rules and its resources."""

from ..spec import Instance
from .decode import Decode
from .direct import Direct
from .rows import Rows
from .wgmma import Wgmma

__all__ = ["FAMILIES", "Decode", "Direct", "Rows", "Wgmma"]

FAMILIES: dict[str, type[Instance]] = {family.family: family for family in (Wgmma, Direct, Decode, Rows)}
