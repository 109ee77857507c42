"""Float64 answers for routing, activations and the expert layer. Only names and limits come from the package."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._core.vocabulary import ACTIVATIONS
from .answers import dequantize


def _swish(g: Tensor, alpha: float = 1) -> Tensor:
    return g * (alpha * g).sigmoid()


def _swiglu_clamped(g: Tensor, u: Tensor, alpha: float = 1.702, limit: float = 7.0) -> tuple[Tensor, Tensor]:
    return _swish(g.clamp(max=limit), alpha), u.clamp(-limit, limit) + 1


def _silu_clamped(g: Tensor, u: Tensor, limit: float = 10.0) -> tuple[Tensor, Tensor]:
    return _swish(g.clamp(max=limit)), u.clamp(-limit, limit)


# The two factors of each activation, with the documented constants. Without gating, the result is the first.
FORMULAS: dict[str, Callable[..., tuple[Tensor, Tensor]]] = {
    "silu": lambda g, u: (_swish(g), u),
    "gelu": lambda g, u: (g * (1 + (g / math.sqrt(2)).erf()) / 2, u),
    "gelu_tanh": lambda g, u: (g * (1 + (math.sqrt(2 / math.pi) * (g + 0.044715 * g**3)).tanh()) / 2, u),
    "relu": lambda g, u: (g.clamp(min=0), u),
    "relu2": lambda g, u: (g.clamp(min=0) ** 2, u),
    "swiglu_clamped": _swiglu_clamped,
    "silu_clamped": _silu_clamped,
}


def options_for(activation: str, **constants: float) -> dict[str, Any]:
    """The keywords for an activation, with those of the constants that it takes."""
    defaults = ACTIVATIONS[activation]._asdict()
    return {"activation": activation, **{name: each for name, each in constants.items() if defaults[name] is not None}}


def assert_clamps_bite(
    gate: Tensor, up: Tensor | None, activation: str = "silu", limit: float | None = None, **_: Any
) -> None:
    """If the activation clamps, some values lie beyond its limit on each side, and some within."""
    if limit := limit or ACTIVATIONS[activation].limit:
        for values in (gate,) if up is None else (gate, up):
            for part in (values < -limit, values.abs() < limit, values > limit):
                if not part.double().mean() > 0.01:
                    raise ValueError("these inputs would not show a missing clamp")


def expected_activation(
    gate: Tensor, up: Tensor | None = None, activation: str = "silu", *, biting: bool = False, **constants: Any
) -> Tensor:
    if biting:
        assert_clamps_bite(gate, up, activation, **constants)
    first, second = FORMULAS[activation](gate.double(), (gate if up is None else up).double(), **constants)
    return first if up is None else first * second


def expected_row(
    row: Sequence[float],
    top_k: int,
    method: str,
    renormalize: bool | None = None,
    bias: Tensor | None = None,
    groups: int = 1,
    top_groups: int = 1,
    scale: float = 1.0,
    jitter_eps: float = 0.01,
) -> tuple[list[int], list[float]]:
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


def expected_layer(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    *,
    gate_up: Tensor,
    down: Tensor,
    interleaved: bool = False,
    weight_input: bool = False,
    biting: bool = False,
    **options: Any,
) -> Tensor:
    """`options` holds the scales, the biases and those of the activation. `biting` asserts that clamps bite."""
    extras = {
        name: (options.pop(f"{name}_scale", None), options.pop(f"{name}_bias", None)) for name in ("gate_up", "down")
    }

    def project(rows: Tensor, name: str, matrices: Tensor, expert: int) -> Tensor:
        scale, bias = extras[name]
        scale = scale if scale is None or scale.numel() == 1 else scale[expert]
        return rows @ dequantize(matrices[expert], scale).T + (0 if bias is None else bias[expert].double())

    answer, all_halves = torch.zeros_like(x, dtype=torch.float64), []
    for expert in range(len(down)):
        tokens, slots = (ids == expert).nonzero(as_tuple=True)
        weight = weights[tokens, slots, None].double()
        first = project(x[tokens].double() * (weight if weight_input else 1), "gate_up", gate_up, expert)
        if gate_up.shape[1] == down.shape[2]:
            halves: Any = (first, None)
        else:
            halves = (first[:, ::2], first[:, 1::2]) if interleaved else first.chunk(2, -1)
        all_halves.append(halves)
        rows = project(expected_activation(*halves, **options), "down", down, expert)
        answer.index_add_(0, tokens, rows * (1 if weight_input else weight))
    if biting:
        gates, ups = zip(*all_halves, strict=True)
        assert_clamps_bite(torch.cat(gates), None if ups[0] is None else torch.cat(ups), **options)
    return answer
