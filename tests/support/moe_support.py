"""Operands and float64 answers for routing, the stages and the layer: those of the `check` command, and a few more."""

import torch
from support import BF16, E4M3

from gemmsmith._core import vocabulary
from gemmsmith._tools.check.compare import FP8_ERROR, HALF_ERROR
from gemmsmith._tools.check.moe_answers import (
    FORMULAS,
    assert_clamps_bite,
    expected_activation,
    expected_layer,
    expected_row,
    options_for,
)
from gemmsmith._tools.check.operands import logits_with_ties

ACTIVATIONS = list(vocabulary.ACTIVATIONS)
CLAMPED = [name for name, each in vocabulary.ACTIVATIONS.items() if each.limit is not None]

# For values near 1. It lies halfway between two bfloat16 numbers, so that rounding to that type takes no value across
# it. Otherwise rounding would decide some gradients, which jump at a clamp.
LOW_LIMIT = 1 + 2**-8


def quantized(weights):
    scale = weights.float().abs().amax(-1) / 448
    return (weights / scale[..., None]).clamp(-448, 448).to(E4M3), scale


def expert_weights(experts, hidden, inner, device, dtype=BF16, fp8=False, gated=True, biases=False):
    """The layer's tensors by the names of its arguments, of a size that keeps values near 1."""
    tensors = {}
    for name, n, k in (("gate_up", inner * (1 + gated), hidden), ("down", hidden, inner)):
        values = torch.randn(experts, n, k, device=device) * (0.5 + torch.rand(experts, n, 1, device=device)) / k**0.5
        if fp8:
            tensors[name], tensors[f"{name}_scale"] = quantized(values)
        else:
            tensors[name] = values.to(dtype)
        if biases:
            tensors[f"{name}_bias"] = torch.randn(experts, n, device=device).mul(0.5).to(dtype)
    return tensors


def routed_tokens(tokens, hidden, experts, top_k, device, dtype=BF16):
    """x, ids and weights."""
    weights, ids = torch.randn(tokens, experts, device=device).topk(top_k)
    return torch.randn(tokens, hidden, device=device).to(dtype), ids.int(), weights.softmax(-1)
