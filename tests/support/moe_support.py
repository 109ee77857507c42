"""Float64 answers for routing, the stages and the layer. Only names and limits come from the package under test."""

import math

import torch
from support import BF16, E4M3, F16, F32, dequantize

from gemmsmith._core import vocabulary

ACTIVATIONS = list(vocabulary.ACTIVATIONS)
CLAMPED = [name for name, each in vocabulary.ACTIVATIONS.items() if each.limit is not None]
HALF_ERROR, FP8_ERROR = 0.006, 0.06  # relative, of a layer with 16-bit and with FP8 weights

# For values near 1. It lies halfway between two bfloat16 numbers, so that rounding to that type takes no value across
# it. Otherwise rounding would decide some gradients, which jump at a clamp.
LOW_LIMIT = 1 + 2**-8


def _swish(g, alpha=1):
    return g * (alpha * g).sigmoid()


# The two factors of each activation, with the documented constants. Without gating, the result is the first.
FORMULAS = {
    "silu": lambda g, u: (_swish(g), u),
    "gelu": lambda g, u: (g * (1 + (g / math.sqrt(2)).erf()) / 2, u),
    "gelu_tanh": lambda g, u: (g * (1 + (math.sqrt(2 / math.pi) * (g + 0.044715 * g**3)).tanh()) / 2, u),
    "relu": lambda g, u: (g.clamp(min=0), u),
    "relu2": lambda g, u: (g.clamp(min=0) ** 2, u),
    "swiglu_clamped": lambda g, u, alpha=1.702, limit=7.0: (
        _swish(g.clamp(max=limit), alpha),
        u.clamp(-limit, limit) + 1,
    ),
    "silu_clamped": lambda g, u, limit=10.0: (_swish(g.clamp(max=limit)), u.clamp(-limit, limit)),
}


def options_for(activation, **constants):
    """The keywords for an activation, with those of the constants that it takes."""
    defaults = vocabulary.ACTIVATIONS[activation]._asdict()
    return {"activation": activation} | {name: each for name, each in constants.items() if defaults[name] is not None}


def assert_clamps_bite(gate, up, activation="silu", limit=None, **_):
    """If the activation clamps, some values lie beyond its limit on each side, and some within."""
    if limit := limit or vocabulary.ACTIVATIONS[activation].limit:
        for values in (gate,) if up is None else (gate, up):
            for part in (values < -limit, values.abs() < limit, values > limit):
                assert part.double().mean() > 0.01, "these inputs would not show a missing clamp"


def expected_activation(gate, up=None, activation="silu", *, biting=False, **constants):
    if biting:
        assert_clamps_bite(gate, up, activation, **constants)
    first, second = FORMULAS[activation](gate.double(), (gate if up is None else up).double(), **constants)
    return first if up is None else first * second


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


def overflowing_layer(tokens, top_k, bias, device, hidden=128, inner=64):
    """Float16 tensors by name, x, ids and weights. With relu, each expert gives 98304 everywhere, and weighs 1/8."""

    def full(value, *shape):
        return torch.full(shape, value, dtype=F16, device=device)

    w = {"gate_up": full(8 / hidden, 2, 2 * inner, hidden), "down": full((98304 - bias) / 64 / inner, 2, hidden, inner)}
    w |= {"down_bias": full(bias, 2, hidden)} if bias else {}
    ids = torch.arange(tokens * top_k, device=device).view(tokens, top_k) % 2
    return w, full(1, tokens, hidden), ids, full(1 / 8, tokens, top_k)


def expected_layer(x, ids, weights, *, gate_up, down, interleaved=False, weight_input=False, biting=False, **options):
    """`options` holds the scales, the biases and those of the activation. `biting` asserts that clamps bite."""
    extras = {
        name: (options.pop(f"{name}_scale", None), options.pop(f"{name}_bias", None)) for name in ("gate_up", "down")
    }

    def project(rows, name, matrices, expert):
        scale, bias = extras[name]
        scale = scale if scale is None or scale.numel() == 1 else scale[expert]
        return rows @ dequantize(matrices[expert], scale).T + (0 if bias is None else bias[expert].double())

    answer, all_halves = torch.zeros_like(x, dtype=torch.float64), []
    for expert in range(len(down)):
        tokens, slots = (ids == expert).nonzero(as_tuple=True)
        weight = weights[tokens, slots, None].double()
        first = project(x[tokens].double() * (weight if weight_input else 1), "gate_up", gate_up, expert)
        if gate_up.shape[1] == down.shape[2]:
            halves = (first, None)
        else:
            halves = (first[:, ::2], first[:, 1::2]) if interleaved else first.chunk(2, -1)
        all_halves.append(halves)
        rows = project(expected_activation(*halves, **options), "down", down, expert)
        answer.index_add_(0, tokens, rows * (1 if weight_input else weight))
    if biting:
        gates, ups = zip(*all_halves, strict=True)
        assert_clamps_bite(torch.cat(gates), None if ups[0] is None else torch.cat(ups), **options)
    return answer
