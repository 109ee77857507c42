"""Writes down the shapes that a running program calls."""

import inspect
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from .._core.manifest import TYPE_NAMES
from .._core.memo import once
from .._core.plan import Planner
from .._core.view import View
from .._ops import checks
from .._ops.experts import EXPERTS
from .._ops.gemm import DENSE, GROUPED, WGRAD
from .._ops.linear import LINEAR
from .._select.decision import log
from .._select.formats import HALVES, dtype_name
from .shape import HEADER, Shape, shapes

OPERATORS = {each.planner: each for each in (DENSE, GROUPED, WGRAD, LINEAR, EXPERTS)}
STEPS = 4  # values of M that are kept, from one power of two to the next
MAX_REMEMBERED = 65536


def _weights(w: View, scale: View | None) -> str:
    return "block" if checks.is_blockwise(scale, w) else dtype_name(w.dtype)


def _layout(x: View, w: View) -> str | None:
    if dtype_name(w.dtype) not in HALVES:
        return None
    x_turned, w_turned = (len(v.shape) > 1 and not v.runs_along(-1) and v.runs_along(-2) for v in (x, w))
    return "nt"[x_turned] + "tn"[w_turned]


def _out_dtype(a: dict[str, Any], x: View) -> str | None:
    dtype = a["out"].dtype if a["out"] else a["out_dtype"]
    return None if dtype in (None, x.dtype if x.dtype.itemsize == 2 else torch.bfloat16) else TYPE_NAMES[dtype]


def _columns(name: str, a: dict[str, Any]) -> dict[str, Any]:
    x = a["x"]
    common = {"dtype": dtype_name(x.dtype), "fast_accum": a.get("fast_accum"), "max_sms": a.get("max_sms")}
    if name == "experts":
        w, (tokens, top_k), hidden = a["gate_up"], a["ids"].shape, x.shape[1]
        inner = a["down"].shape[2]
        sizes = {"m": tokens, "n": inner, "k": hidden, "groups": w.shape[0], "top_k": top_k}
        layer = {"activation": a["activation"], "gated": w.shape[1] != inner, "layout": _layout(w.sliced(0, 0, 0), w)}
        return {"operator": name, "weights": _weights(w, a["gate_up_scale"])} | common | sizes | layer
    if name == "grouped_gemm_wgrad":
        (m, n), groups = a["dy"].shape, (a["group_sizes"] or a["group_ends"]).shape[0]
        sizes = {"m": m, "n": n, "k": x.shape[1], "groups": groups}
        return {"operator": "wgrad", "out_dtype": _out_dtype(a, x)} | common | sizes
    w = a["w"]
    common |= {"m": math.prod(x.shape[:-1]), "n": w.shape[-2], "k": x.shape[-1], "weights": _weights(w, a["w_scale"])}
    if name == "linear":
        return {"operator": name} | common
    common |= {"layout": _layout(x, w), "out_dtype": _out_dtype(a, x)}
    if name == "gemm":
        return {"operator": name} | common
    return common | {"operator": "grouped" if len(x.shape) == 2 else "padded", "groups": w.shape[0], "m": x.shape[-2]}


class Recording:
    """A CSV file that any number of threads and processes add to."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._slot = once(MAX_REMEMBERED)(lambda _: iter([True]))
        try:
            with path.open("a+b") as file:
                file.seek(0)
                if not (content := file.read()):
                    file.write(f"{HEADER}\n".encode())
                elif not content.startswith(HEADER.encode()):
                    raise ValueError(f"{path} exists and is no recording; record to another file")
                elif not content.endswith(b"\n"):
                    file.write(b"\n")
        except OSError as error:
            raise ValueError(f"cannot record to {path}: {error.strerror}") from None

    def add(self, planner: Planner, views: Sequence[View | None], options: Sequence[Any]) -> None:
        if operator := OPERATORS.get(planner):
            arguments = dict(zip(inspect.getargs(planner.__code__).args, views, strict=False))
            arguments |= zip(operator.option_names, options, strict=False)
            try:
                (shape,) = shapes(_columns(operator.name, arguments), (), "")
            except ValueError:  # an empty call, for instance, which leaves nothing to tune
                return
            self._write(shape)

    def _write(self, shape: Shape) -> None:
        # A server calls with thousands of values of M, and an entry serves its neighbours too.
        if next(self._slot(replace(shape, m=math.ceil(STEPS * math.log2(shape.m)))), False):
            try:
                with self.path.open("a") as file:
                    file.write(f"{shape.line()}\n")
            except OSError as error:  # which must not stop the program
                log.warning("cannot record to %s: %s", self.path, error.strerror)
