"""Writes down the shapes that a running program calls."""

import math
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import torch

from ..._core import checks
from ..._core.files import read_bounded
from ..._core.plan import Planner
from ..._core.view import View
from ..._core.vocabulary import TYPE_NAMES
from ..._formats.weights import format_of
from ..._ops.gemm.functions import DENSE, GROUPED, PACKED_DENSE, PACKED_GROUPED, WGRAD
from ..._ops.gemm.linear import LINEAR
from ..._ops.moe.down_gradient import DOWN_GRADIENT
from ..._ops.moe.experts import EXPERTS, PACKED_EXPERTS
from ..._ops.moe.gathered_wgrad import GATHERED_WGRAD
from ..._ops.moe.training import TRAINING_EXPERTS
from ..._select.decision import warn
from ..names import dtype_name, label_of
from .shape import HEADER, Shape, shapes

OPERATORS = {
    each.planner: each.name.removeprefix("packed_")
    for each in (DENSE, GROUPED, WGRAD, LINEAR, EXPERTS, PACKED_DENSE, PACKED_GROUPED, PACKED_EXPERTS)
} | {
    TRAINING_EXPERTS.planner: EXPERTS.name,
    DOWN_GRADIENT.planner: DOWN_GRADIENT.name,
    GATHERED_WGRAD.planner: GATHERED_WGRAD.name,
}
SIGNATURE = "operator,m,n,k,"  # of a header, whatever columns its release has
STEPS = 4  # values of M that are kept, from one power of two to the next
MAX_REMEMBERED = 65536

_recordings: WeakValueDictionary[Path, "Recording"] = WeakValueDictionary()  # kept alive by their plans


def _weights(w: View, scale: View | None, packing: str | None) -> str:
    return label_of(format_of(packing or TYPE_NAMES[w.dtype], checks.is_blockwise(scale, w)))


def _is_turned(view: View) -> bool:
    return len(view.shape) > 1 and not view.runs_along(-1) and view.runs_along(-2)


def _layout(x: View | None, w: View) -> str | None:
    return "nt"[bool(x and _is_turned(x))] + "tn"[_is_turned(w)] if w.dtype.itemsize == 2 else None


def _out_dtype(a: Mapping[str, Any], x: View) -> str | None:
    dtype = a["out"].dtype if a["out"] else a.get("out_dtype")
    return None if dtype in (None, x.dtype if x.dtype.itemsize == 2 else torch.bfloat16) else TYPE_NAMES[dtype]


def _sorted(source: View, tokens: View) -> View:
    return View.contiguous(0, (tokens.shape[0], source.shape[1]), source.dtype, source.device)


def _columns(name: str, a: Mapping[str, Any]) -> dict[str, Any]:
    # The backward products that gather are recorded as those that run on a GPU which first copies their rows.
    if name == DOWN_GRADIENT.name:
        w = a["down"].permuted(0, 2, 1)
        return _columns(GROUPED.name, {"x": _sorted(a["dy"], a["tokens"]), "w": w, "out": None, "fast_accum": True})
    if name == GATHERED_WGRAD.name:
        dy, x = (a["rows"], _sorted(a["source"], a["tokens"]))[:: -1 if a["source_first"] else 1]
        return _columns(
            WGRAD.name, {"dy": dy, "x": x, "group_sizes": a["sizes"], "out": None, "out_dtype": a["out_dtype"]}
        )
    x = a["x"]
    common = {"dtype": dtype_name(x.dtype), "fast_accum": a.get("fast_accum"), "max_sms": a.get("max_sms")}
    if name == "experts":
        w, (tokens, top_k), hidden = a["gate_up"], a["ids"].shape, x.shape[1]
        inner, weights = (
            a.get("down_k") or a["down"].shape[2],
            _weights(w, a.get("gate_up_scale"), a.get("down_packing")),
        )
        sizes = {"m": tokens, "n": inner, "k": hidden, "groups": w.shape[0], "top_k": top_k}
        layer = {"activation": a["activation"], "interleaved": a["interleaved"]}
        layer |= {"gated": w.shape[1] != inner, "layout": _layout(None, w)}
        if a.get("x_scale"):  # its GEMMs are those of a layer that quantizes the tokens itself
            common["dtype"] = dtype_name(torch.bfloat16)
        return {"operator": name, "weights": weights} | common | sizes | layer
    if name == "grouped_gemm_wgrad":
        (m, n), groups = a["dy"].shape, (a["group_sizes"] or a["group_ends"]).shape[0]
        sizes = {"m": m, "n": n, "k": x.shape[1], "groups": groups}
        return {"operator": "wgrad", "out_dtype": _out_dtype(a, x)} | common | sizes
    w = a["w"]
    weights = _weights(w, a.get("w_scale"), a.get("packing"))
    common |= {"m": math.prod(x.shape[:-1]), "n": w.shape[-2], "k": x.shape[-1], "weights": weights}
    if name == "linear":
        return {"operator": name, "out_dtype": _out_dtype(a, x)} | common
    common |= {"layout": _layout(x, w), "out_dtype": _out_dtype(a, x)}
    if name == "gemm":
        return {"operator": name} | common
    return common | {"operator": "grouped" if len(x.shape) == 2 else "padded", "groups": w.shape[0], "m": x.shape[-2]}


def _ready(path: Path) -> list[str]:
    """Makes the file end with a whole line under this release's header, and returns the lines that it had."""
    try:
        with path.open("a") as file:
            lines = re.split(r"\r\n?|\n", read_bounded(path).decode("utf-8-sig", "replace"))
            if any(lines) and not lines[0].startswith(SIGNATURE):
                raise ValueError(f"{path} exists and is no recording; record to another file")
            headers = [line for line in lines if line.startswith(SIGNATURE)]
            file.write("\n" * bool(lines[-1]) + f"{HEADER}\n" * (headers[-1:] != [HEADER]))
    except OSError as error:
        raise ValueError(f"cannot record to {path}: {error.strerror}") from None
    return lines


class Recording:
    """A CSV file that any number of threads and processes add to."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._seen: dict[Shape, str] = {}  # with the line that was written

    @classmethod
    def at(cls, path: Path) -> "Recording":
        """The same object while the file has all that it wrote. Plans are remembered by their recording, and only a new
        plan is recorded."""
        lines, last = _ready(path), _recordings.get(path)
        if last is None or not set(last._seen.values()) <= set(lines):
            last = _recordings[path] = cls(path)
        return last

    def add(self, planner: Planner, arguments: Mapping[str, Any]) -> None:
        if name := OPERATORS.get(planner):
            try:
                (shape,) = shapes(_columns(name, arguments), (), "")
            except ValueError:  # an empty call, for instance, which leaves nothing to tune
                return
            self._write(shape)

    def _write(self, shape: Shape) -> None:
        # A server calls with thousands of values of M, and an entry serves its neighbours too.
        rounded = replace(shape, m=math.ceil(STEPS * math.log2(shape.m)))
        if rounded in self._seen:
            return
        if len(self._seen) >= MAX_REMEMBERED:
            self._seen.clear()
        try:
            with self.path.open("a") as file:
                if is_new := not file.tell():  # it was taken away meanwhile
                    self._seen.clear()
                self._seen[rounded] = shape.line()  # two threads may both write it, and `tune` reads it once
                file.write(f"{HEADER}\n" * is_new + f"{shape.line()}\n")
        except OSError as error:  # which must not stop the program
            warn(f"cannot record to {self.path}: {error.strerror}")
