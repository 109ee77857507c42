"""The gradient of the expert layer.

It needs the sort and the pre-activation, and computes them again if the forward pass has not kept them. The second
projection is never repeated: a routing weight's gradient, `dy · (down @ hidden)`, is also `(dy @ down) · hidden`.
"""

from collections.abc import Collection
from typing import Any, NoReturn

from torch import Tensor

from ..._core.checks import HALVES
from ..._core.layer import Kept
from ..._core.plan import listed
from ..gemm import grouped_gemm
from ..gemm.dequantized import Frozen, dequantized_gemm
from ..gemm.gradient import group_sums
from .down_gradient import DOWN_GRADIENT
from .experts import EXPERTS, PACKED_EXPERTS
from .gathered_wgrad import GATHERED_WGRAD
from .gradient_steps import (
    gathered_weight_gradient,
    input_gradients,
    output_weights_gradient,
    passes_activation,
    reaches_rows,
    sorted_rows,
    weight_gradient,
)
from .hidden_gradient import HIDDEN_GRADIENT
from .sort_pairs import SortedPairs, sort_pairs
from .training import TRAINING_EXPERTS

Weights = Tensor | Frozen


def _project(rows: Tensor, w: Weights, sizes: Tensor, bias: Tensor | None) -> Tensor:
    if isinstance(w, Frozen):
        return dequantized_gemm(rows, w, over_rows=False, group_sizes=sizes, bias=bias)
    return grouped_gemm(rows, w, group_sizes=sizes, bias=bias)


def _project_back(rows: Tensor, w: Weights, sizes: Tensor) -> Tensor:
    if isinstance(w, Frozen):
        return dequantized_gemm(rows, w, over_rows=True, group_sizes=sizes)
    return grouped_gemm(rows, w.mT, group_sizes=sizes)


def _shape(w: Weights) -> tuple[int, ...]:
    if isinstance(w, Frozen):
        return w.w.shape if w.pairs is None else (*w.w.shape[:2], w.k)
    return w.shape


def _through_activation(a: Any, dy: Tensor | None, down: Weights, pairs: SortedPairs, both: Tensor) -> list[Any]:
    """The gradients of the pre-activation and of the rows' weights, unless `dy` is None, and the weighted hidden rows,
    unless `down` is frozen."""
    weights, formula = None if a.weight_input else pairs.weights, (a.activation, a.alpha, a.limit)
    if dy is not None and not isinstance(down, Frozen):
        inputs = (dy, down, both, weights, pairs.tokens, pairs.sizes, pairs.total)
        return list(DOWN_GRADIENT.run(inputs, (*formula, a.interleaved)))
    d_hidden = None if dy is None else _project_back(sorted_rows(dy, pairs), down, pairs.sizes)
    gated = both.shape[1] == 2 * _shape(down)[2]
    results = HIDDEN_GRADIENT.run((both, d_hidden, weights, pairs.total), (*formula, gated, a.interleaved, dy is None))
    return [None, None, *listed(results)] if dy is None else [*results, None]


def _gradients(
    a: Any, needs: Collection[str], dy: Tensor, gate_up: Weights, down: Weights, pairs: SortedPairs
) -> dict[str, Tensor]:
    """For the peak of memory, rows are dropped as early as possible, and the largest gradient comes last."""
    found, dy, sizes = {}, dy.to(a.x.dtype), pairs.sizes
    on_input, on_output = (pairs.weights, None) if a.weight_input else (None, pairs.weights)
    goes_further = passes_activation(needs)
    if "down_bias" in needs:
        found["down_bias"] = group_sums(sorted_rows(dy, pairs), sizes, factors=on_output)
    if not goes_further and "down" not in needs:
        return found

    both, a.preactivation = getattr(a, "preactivation", None), None
    if both is None:
        both = _project(sorted_rows(a.x, pairs, on_input), gate_up, sizes, a.gate_up_bias)
    d_both, d_weights, hidden = _through_activation(a, dy if goes_further else None, down, pairs, both)
    del both
    if "down" in needs:
        found["down"] = gathered_weight_gradient(hidden, dy, pairs, a.wanted["down"], source_is_dy=True)
    del hidden

    if "weights" in needs and not a.weight_input:
        found["weights"] = output_weights_gradient(a, dy, d_weights, pairs)
    if reaches_rows(a, needs):
        found |= input_gradients(a, needs, _project_back(d_both, gate_up, sizes), pairs)
    if "gate_up_bias" in needs:
        found["gate_up_bias"] = group_sums(d_both, sizes)
    if "gate_up" in needs and a.weight_input:
        found["gate_up"] = weight_gradient(d_both, sorted_rows(a.x, pairs, on_input), sizes, a.wanted["gate_up"])
    elif "gate_up" in needs:
        found["gate_up"] = gathered_weight_gradient(d_both, a.x, pairs, a.wanted["gate_up"], source_is_dy=False)
    return found


def _recomputing(a: Any, needs: Collection[str], dy: Tensor, gate_up: Weights, down: Weights) -> dict[str, Tensor]:
    if isinstance(down, Frozen):
        needs = [name for name in needs if name in ("x", "weights", "gate_up_bias", "down_bias")]
    local = {"expert_map": a.expert_map, "first_expert": a.first_expert, "valid_tokens": a.valid_tokens}
    pairs = sort_pairs(a.ids, _shape(down)[0], weights=a.weights, **local)
    return _gradients(a, needs, dy, gate_up, down, pairs)


def _plain(a: Any, needs: Collection[str], dy: Tensor) -> dict[str, Tensor]:
    if a.x.dtype not in HALVES:
        return {}
    if a.down.dtype not in HALVES:
        return _recomputing(a, needs, dy, Frozen(a.gate_up, a.gate_up_scale), Frozen(a.down, a.down_scale))
    if a.gate_up_scale is not None or a.down_scale is not None:
        return {}
    return _recomputing(a, needs, dy, a.gate_up, a.down)


def _packed(a: Any, needs: Collection[str], dy: Tensor) -> dict[str, Tensor]:
    parts = ("", "_row_scale", "_pairs", "_packing", "_k", "_group_size")
    gate_up, down = (Frozen(*(getattr(a, name + part) for part in parts)) for name in ("gate_up", "down"))
    return _recomputing(a, needs, dy, gate_up, down)


def _no_second_derivative(*_: Any) -> NoReturn:
    raise RuntimeError("experts has no second derivative")


def _training(a: Any, needs: Collection[str], dy: Tensor | None, *of_kept: Tensor | None) -> dict[str, Any]:
    if any(each is not None for each in of_kept):
        _no_second_derivative()
    if dy is None:
        return dict.fromkeys(needs)
    pairs = SortedPairs(a.sizes, a.total, a.tokens, a.experts, a.positions, a.row_weights)
    return _gradients(a, needs, dy, a.gate_up, a.down, pairs)


for step in (HIDDEN_GRADIENT, DOWN_GRADIENT, GATHERED_WGRAD):
    step.differentiate(_no_second_derivative)
EXPERTS.differentiate(_plain)
PACKED_EXPERTS.differentiate(_packed)
TRAINING_EXPERTS.differentiate(
    _training, results={name: place for place, name in enumerate(Kept._fields, 1)}, absent_as_zeros=False
)
