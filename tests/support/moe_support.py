"""Operands and float64 answers for routing, the stages and the layer: those of the `check` command, and a few more."""

import torch
from support import BF16, E4M3, F16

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


def overflowing_layer(tokens, top_k, bias, device, hidden=128, inner=64):
    """Float16 tensors by name, x, ids and weights. With relu, each expert gives 98304 everywhere, and weighs 1/8."""

    def full(value, *shape):
        return torch.full(shape, value, dtype=F16, device=device)

    w = {"gate_up": full(8 / hidden, 2, 2 * inner, hidden), "down": full((98304 - bias) / 64 / inner, 2, hidden, inner)}
    w |= {"down_bias": full(bias, 2, hidden)} if bias else {}
    ids = torch.arange(tokens * top_k, device=device).view(tokens, top_k) % 2
    return w, full(1, tokens, hidden), ids, full(1 / 8, tokens, top_k)
