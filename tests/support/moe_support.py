"""Float64 answers for routing, the stages and the layer. Nothing here uses the package under test."""

import math

import torch
from support import BF16, E4M3, F32, dequantize

ACTIVATIONS = ["silu", "gelu", "gelu_tanh", "relu", "relu2", "swiglu_clamped"]
HALF_ERROR, FP8_ERROR = 0.006, 0.06  # relative, of a layer with 16-bit and with FP8 weights


def expected_activation(gate, up=None, activation="silu", alpha=1.702, limit=7.0):
    g, u = gate.double(), None if up is None else up.double()
    if activation == "swiglu_clamped":
        g, u = g.clamp(max=limit), None if u is None else u.clamp(-limit, limit) + 1
    value = {
        "silu": lambda: g * g.sigmoid(),
        "gelu": lambda: g * (1 + (g / math.sqrt(2)).erf()) / 2,
        "gelu_tanh": lambda: g * (1 + (math.sqrt(2 / math.pi) * (g + 0.044715 * g**3)).tanh()) / 2,
        "relu": lambda: g.clamp(min=0),
        "relu2": lambda: g.clamp(min=0) ** 2,
        "swiglu_clamped": lambda: g * (alpha * g).sigmoid(),
    }[activation]()
    return value if u is None else value * u


def expected_row(row, top_k, method, renormalize=None, bias=None, groups=1, top_groups=1, scale=1.0, jitter_eps=0.01):
    """One token, in Python's own floats. Sorting is stable, so ties go to the lower index."""
    sigmoids = [1 / (1 + math.exp(-logit)) for logit in row]
    scores, size = row, len(row) // groups
    if method == "grouped_sigmoid":
        scores = sigmoids if bias is None else [a + b for a, b in zip(sigmoids, bias.tolist(), strict=True)]
    kept = sorted(range(groups), key=lambda g: -sum(sorted(scores[g * size : (g + 1) * size])[-2:]))[:top_groups]
    order = sorted((e for e in range(len(row)) if e // size in kept), key=lambda e: -scores[e])
    weights = []
    for slot, expert in enumerate(order[:top_k]):
        top = row[expert]
        rivals = order[:top_k] if method == "topk_softmax" else order
        if method == "sparse_mixer":
            rivals = [e for e in order[slot:] if top - row[e] <= 2 * jitter_eps * max(abs(row[e]), top)]
        weights.append(sigmoids[expert] if "sigmoid" in method else 1 / sum(math.exp(row[e] - top) for e in rivals))
    if method in ("softmax", "grouped_sigmoid") if renormalize is None else renormalize:
        weights = [weight / sum(weights) for weight in weights]
    return order[:top_k], [weight * scale for weight in weights]


def logits_with_ties(tokens, experts, device, dtype=F32):
    """Every type holds these exactly, and none lies on the sparse mixer's threshold."""
    return torch.randint(-47, 48, (tokens, experts)).div(16).to(dtype).to(device)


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


def expected_layer(x, ids, weights, *, gate_up, down, interleaved=False, weight_input=False, **options):
    """`options` holds the scales, the biases and those of the activation."""
    extras = {
        name: (options.pop(f"{name}_scale", None), options.pop(f"{name}_bias", None)) for name in ("gate_up", "down")
    }

    def project(rows, name, matrices, expert):
        scale, bias = extras[name]
        scale = scale if scale is None or scale.numel() == 1 else scale[expert]
        return rows @ dequantize(matrices[expert], scale).T + (0 if bias is None else bias[expert].double())

    answer = torch.zeros_like(x, dtype=torch.float64)
    for expert in range(len(down)):
        tokens, slots = (ids == expert).nonzero(as_tuple=True)
        weight = weights[tokens, slots, None].double()
        first = project(x[tokens].double() * (weight if weight_input else 1), "gate_up", gate_up, expert)
        if gate_up.shape[1] == down.shape[2]:
            halves = (first, None)
        else:
            halves = (first[:, ::2], first[:, 1::2]) if interleaved else first.chunk(2, -1)
        rows = project(expected_activation(*halves, **options), "down", down, expert)
        answer.index_add_(0, tokens, rows * (1 if weight_input else weight))
    return answer
