"""Keeps pickles loading that name a public class or function by the private module where it once lay."""

import importlib
import sys
from types import ModuleType
from typing import Any

import torch

from ._models.layers import Linear, QuantizedExperts
from ._ops.moe.module import Experts
from ._ops.moe.sort_pairs import SortedPairs

# Each former module, the public module that now has its definitions, and their names. Those that still lie where they
# did need no entry. The list is closed, since pickles now hold public paths.
MOVED = (
    ("_checkpoints.pretrained", "gemmsmith.transformers", ["from_pretrained"]),
    ("_core.settings", "gemmsmith", ["configure"]),
    ("_ops.combine", "gemmsmith.moe", ["combine", "scatter_add"]),
    ("_ops.experts", "gemmsmith.moe", ["experts"]),
    ("_ops.linear", "gemmsmith", ["linear"]),
    ("_ops.module", "gemmsmith", ["Experts"]),
    ("_ops.quantize_blocks", "gemmsmith", ["quantize_blockwise"]),
    ("_ops.route", "gemmsmith", ["route"]),
    ("_ops.row_stages", "gemmsmith.moe", ["activate", "gather"]),
    ("_ops.sort_pairs", "gemmsmith.moe", ["SortedPairs", "sort_pairs"]),
    ("_select.explain", "gemmsmith", ["Explanation", "explain"]),
)


def _forward(former: str, home: str, names: list[str]) -> None:
    def find(name: str) -> Any:
        if name not in names:
            raise AttributeError(f"module {former!r} has no attribute {name!r}")
        return getattr(importlib.import_module(home), name)

    vars(sys.modules.setdefault(former, ModuleType(former)))["__getattr__"] = find


for former, home, names in MOVED:
    _forward(f"gemmsmith.{former}", home, names)

# `torch.load` matches a class that its caller allows by the present path, which an old file does not have.
torch.serialization.add_safe_globals(
    [
        (Experts, "gemmsmith._ops.module.Experts"),
        (Linear, "gemmsmith._models.layers.Linear"),
        (QuantizedExperts, "gemmsmith._models.layers.QuantizedExperts"),
        (SortedPairs, "gemmsmith._ops.sort_pairs.SortedPairs"),
    ]
)
