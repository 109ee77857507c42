"""The dimensions of the expert layer and its stages: how ranks can share them out, and how many FLOPs they make.

As in torch, only matrix products have FLOPs. A count cannot read the device, so it includes dropped pairs.
"""

import math
from typing import Any

from torch import Tensor

from ..._dispatch.dtensor import WHOLE, Dimensions, broadcast_letters
from ..gemm.dimensions import scale_letters
from .combine import COMBINE, SCATTER_ADD
from .down_gradient import DOWN_GRADIENT
from .experts import EXPERTS, PACKED_EXPERTS
from .fp8_experts import FP8_EXPERTS
from .fp8_gradient import FP8_EXPERTS_BACKWARD
from .gathered_wgrad import GATHERED_WGRAD
from .gradient_steps import passes_activation, reaches_rows
from .route import ROUTE
from .route_tokens import ROUTE_TOKENS
from .row_stages import ACTIVATE, GATHER
from .sort_pairs import SORT_PAIRS
from .training import TRAINING_EXPERTS


def _unless_counted(letter: str, count: Tensor | None) -> str:
    return letter if count is None else WHOLE


def _layer(a: Any, inputs: dict[str, str], pieces: dict[str, int]) -> Dimensions:
    """The tokens are t, the experts e, and the inner dimension i. A map names experts by their place among all."""
    t = _unless_counted("t", a.valid_tokens)
    inputs = {"x": t, "ids": t, "weights": t, "down_bias": "e", **inputs}
    if getattr(a, "x_scale", None) is not None:
        inputs["x_scale"] = broadcast_letters(a.x_scale, t, a.x.shape)
    if a.expert_map is not None:
        pieces = {**pieces, "e": 1}
    return Dimensions(inputs, [t], pieces, addends=["down_bias"], offsets={"e": "first_expert"})


def _experts(a: Any) -> Dimensions:
    """A rank needs both the gate and the up row of its columns, which a shard has only if they are interleaved."""
    i = "i" if a.interleaved or a.gate_up.shape[1:2] == a.down.shape[2:] else WHOLE
    letters = {"gate_up": f"e{i}{WHOLE}", "down": f"e{WHOLE}{i}"}
    gate_up_scale, first = scale_letters(getattr(a, "gate_up_scale", None), a.gate_up, letters["gate_up"])
    down_scale, second = scale_letters(getattr(a, "down_scale", None), a.down, letters["down"])
    pieces = math.gcd(a.down.shape[-1], first.get("i", 0), second.get("i", 0))
    inputs = {**letters, "gate_up_scale": gate_up_scale, "down_scale": down_scale, "gate_up_bias": "e" + i}
    return _layer(a, inputs, {"i": pieces})


def _packed_experts(a: Any) -> Dimensions:
    names = [name + part for name in ("gate_up", "down") for part in ("", "_pairs", "_row_scale", "_bias")]
    return _layer(a, dict.fromkeys(names, "e"), {})


def _layer_flops(a: Any) -> int:
    inner = getattr(a, "down_k", a.down.shape[2])
    return int(2 * math.prod(a.ids.shape) * a.x.shape[1] * (a.gate_up.shape[1] + inner))


def _fp8_backward_flops(a: Any) -> int:
    needs = a.needs.split()
    first = ("gate_up" in needs) + reaches_rows(a, needs) + (not a.keep)
    second = ("down" in needs) + passes_activation(needs)
    return int(2 * math.prod(a.ids.shape) * a.x.shape[1] * (first * a.gate_up.shape[1] + second * a.down.shape[2]))


def _route(a: Any) -> Dimensions:
    t = _unless_counted("t", a.valid_tokens)
    return Dimensions({"logits": t, "x": t}, [t, t])


def _row_letters(a: Any) -> str:
    """Of a stage's result. A row that is quantized has one scale, and so stays whole."""
    dtype = a.out_dtype if a.out is None else a.out.dtype
    return _unless_counted("r", a.valid_rows) + (WHOLE if dtype is not None and dtype.itemsize == 1 else "h")


def _gather(a: Any) -> Dimensions:
    r, h = tuple(_row_letters(a))
    return Dimensions({"x": WHOLE + h, "index": r, "scale": r}, [r + h, r])


def _activate(a: Any) -> Dimensions:
    letters = _row_letters(a)
    return Dimensions({"gate": letters, "up": letters}, [letters, letters[0]])


def _combine(a: Any) -> Dimensions:
    t = _unless_counted("t", a.valid_tokens)
    return Dimensions({"y": WHOLE + "h", "positions": t, "weights": t}, [t + "h"])


EXPERTS.describe(_experts, _layer_flops)
PACKED_EXPERTS.describe(_packed_experts, _layer_flops)
TRAINING_EXPERTS.describe(flops=_layer_flops)
DOWN_GRADIENT.describe(flops=lambda a: 2 * a.tokens.shape[0] * math.prod(a.down.shape[1:]))
GATHERED_WGRAD.describe(flops=lambda a: 2 * math.prod(a.rows.shape) * a.source.shape[1])
FP8_EXPERTS.describe(_experts, _layer_flops)
FP8_EXPERTS_BACKWARD.describe(flops=_fp8_backward_flops)
ROUTE.describe(_route)
ROUTE_TOKENS.describe(_route, lambda a: 2 * math.prod(a.x.shape) * a.router_weight.shape[0])
GATHER.describe(_gather)
ACTIVATE.describe(_activate)
COMBINE.describe(_combine)
SCATTER_ADD.describe(lambda a: Dimensions({"y": WHOLE + "h"}, [WHOLE + "h"]))
SORT_PAIRS.describe(lambda a: Dimensions({}, [""] * 6))  # a sort is of all pairs
