"""The gradient of `activation(gate) * up`."""

from typing import Any

import torch
from torch import Tensor

from .._ops import moe_checks
from .._ops.row_stages import activate


def activation_gradients(a: Any, gate: Tensor, up: Tensor | None, dy: Tensor) -> tuple[Tensor, Tensor | None]:
    """For gate and up. `a` holds activation, alpha and limit. Elementwise steps round as they do in torch's own."""
    aten, name = torch.ops.aten, a.activation
    if name == "swiglu_clamped":
        return _clamped(gate, up, dy, *moe_checks.activation(name, a.alpha, a.limit))
    inner = dy if up is None else dy * up
    if name == "silu":
        d_gate = aten.silu_backward(inner, gate)
    elif name in ("gelu", "gelu_tanh"):
        d_gate = aten.gelu_backward(inner, gate, approximate="none" if name == "gelu" else "tanh")
    else:
        d_gate = aten.threshold_backward(inner if name == "relu" else inner * gate * 2, gate, 0)
    return d_gate, None if up is None else activate(gate, dy, activation=name)


def _clamped(gate: Tensor, up: Tensor | None, dy: Tensor, alpha: float, limit: float) -> tuple[Tensor, Tensor | None]:
    dtype, gate = gate.dtype, gate.float()
    capped = gate.clamp(max=limit)
    sigmoid = (alpha * capped).sigmoid()
    d_gate = (dy * sigmoid * (1 + alpha * capped * (1 - sigmoid))).where(gate <= limit, 0)
    if up is None:
        return d_gate.to(dtype), None
    up = up.float()
    d_up = (dy * capped * sigmoid).where(up.abs() <= limit, 0)
    return (d_gate * (up.clamp(-limit, limit) + 1)).to(dtype), d_up.to(dtype)
