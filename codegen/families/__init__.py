"""One module for each kernel family: its axes, its legality rules and its resources."""

from ..spec import Instance
from .combine import Combine
from .decode import Decode
from .direct import Direct
from .route import Route
from .rows import Rows
from .sort import Sort
from .tiled import Tiled
from .wgmma import Wgmma

__all__ = ["FAMILIES", "Combine", "Decode", "Direct", "Route", "Rows", "Sort", "Tiled", "Wgmma"]

FAMILIES: dict[str, type[Instance]] = {
    family.family: family for family in (Wgmma, Tiled, Direct, Decode, Rows, Route, Sort, Combine)
}
