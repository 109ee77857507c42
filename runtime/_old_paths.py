"""Keeps pickles loading that name a public class or function by the private module where it once lay."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from typing import Any

from ._core import settings  # noqa: F401 (this former module still exists, so no stand-in may take its name)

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

    module = sys.modules.setdefault(former, module_from_spec(ModuleSpec(former, None)))
    vars(module)["__getattr__"] = find


for former, home, names in MOVED:
    _forward(f"gemmsmith.{former}", home, names)
