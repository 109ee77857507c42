"""A mixture-of-experts layer as a function, and its stages for those who build their own."""

from ._ops.moe.combine import combine, scatter_add
from ._ops.moe.experts import experts
from ._ops.moe.route import route
from ._ops.moe.route_tokens import route_tokens
from ._ops.moe.row_stages import activate, gather
from ._ops.moe.sort_pairs import SortedPairs, sort_pairs

__all__ = [
    "SortedPairs",
    "activate",
    "combine",
    "experts",
    "gather",
    "route",
    "route_tokens",
    "scatter_add",
    "sort_pairs",
]
