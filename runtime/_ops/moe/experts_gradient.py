"""The gradient of the expert layer.

The forward pass is the fused one and keeps only its inputs, so this repeats the first projection. The second is not
repeated: a routing weight's gradient, `dy · (down @ hidden)`, is also `(dy @ down) · hidden`.
"""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from ..._core.checks import HALVES
from ..gemm import gemm, grouped_gemm
from ..gemm.gradient import group_sums
from .combine import combine
from .experts import EXPERTS
from .gradient_steps import activation_gradients, row_dots, scaled_rows, unsorted, weight_gradient
from .row_stages import activate, gather
from .sort_pairs import sort_pairs


def _halves(a: Any, both: Tensor) -> tuple[Tensor, Tensor | None]:
    inner = a.down.shape[2]
    if both.shape[1] == inner:
        return both, None
    return (both[:, ::2], both[:, 1::2]) if a.interleaved else (both[:, :inner], both[:, inner:])


def _joined(a: Any, gate: Tensor, up: Tensor | None) -> Tensor:
    if up is None:
        return gate
    return torch.stack((gate, up), 2).flatten(1) if a.interleaved else torch.cat((gate, up), 1)


def _backward(a: Any, needs: Collection[str], dy: Tensor) -> dict[str, Tensor]:
    if a.down.dtype not in HALVES or a.gate_up_scale is not None or a.down_scale is not None:
        return {}
    found, dy = {}, dy.to(a.x.dtype)
    local = {"expert_map": a.expert_map, "first_expert": a.first_expert, "valid_tokens": a.valid_tokens}
    pairs = sort_pairs(a.ids, a.down.shape[0], weights=a.weights, **local)
    assert pairs.weights is not None
    sizes, on_input = pairs.sizes, pairs.weights if a.weight_input else None

    def rows_of(tokens: Tensor, factors: Tensor | None = None) -> Any:
        return gather(tokens, pairs.tokens, factors, valid_rows=pairs.total)

    def weighted(rows: Tensor) -> Tensor:
        assert pairs.weights is not None
        return rows if a.weight_input else scaled_rows(rows, pairs.weights)

    x_rows, dy_rows = rows_of(a.x, on_input), rows_of(dy)
    gate, up = _halves(a, grouped_gemm(x_rows, a.gate_up, group_sizes=sizes, bias=a.gate_up_bias))
    hidden = activate(gate, up, activation=a.activation, alpha=a.alpha, limit=a.limit)
    if "down" in needs:
        found["down"] = weight_gradient(dy_rows, weighted(hidden), a.transposed["down"], sizes)
    if "down_bias" in needs:
        found["down_bias"] = group_sums(weighted(dy_rows), sizes)
    if all(name in ("down", "down_bias") for name in needs):
        return found

    d_hidden = grouped_gemm(dy_rows, a.down.mT, group_sizes=sizes)
    if "weights" in needs and not a.weight_input:
        dots = row_dots(d_hidden, hidden)
        if a.down_bias is not None and a.down.shape[0]:
            dots = dots + gemm(dy, a.down_bias.to(dy.dtype), out_dtype=torch.float32)[pairs.tokens, pairs.experts]
        found["weights"] = unsorted(dots, pairs.positions, a.valid_tokens)
    d_both = _joined(a, *activation_gradients(a, gate, up, weighted(d_hidden)))
    del dy_rows, d_hidden, hidden, gate, up  # or they would add to the peak of memory, which is in the steps below

    if "gate_up" in needs:
        found["gate_up"] = weight_gradient(d_both, x_rows, a.transposed["gate_up"], sizes)
    if "gate_up_bias" in needs:
        found["gate_up_bias"] = group_sums(d_both, sizes)
    del x_rows
    if "x" in needs or ("weights" in needs and a.weight_input):
        d_rows = grouped_gemm(d_both, a.gate_up.mT, group_sizes=sizes)
        factors = a.weights if a.weight_input else None
        found["x"] = combine(d_rows, pairs.positions, factors, valid_tokens=a.valid_tokens)
        if "weights" in needs and a.weight_input:
            found["weights"] = unsorted(row_dots(d_rows, rows_of(a.x)), pairs.positions, a.valid_tokens)
    return found


EXPERTS.differentiate(_backward)
