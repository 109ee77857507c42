"""Small steps that the gradients of the layer and of its stages share. None reads the device from the host."""

from collections.abc import Collection
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..._dispatch.gradient import Wanted
from ..._formats.activations import Gradients, checked_activation, formula_of
from ..gemm import gemm, grouped_gemm_wgrad
from .combine import combine
from .gathered_wgrad import GATHERED_WGRAD
from .row_stages import activate, gather
from .sort_pairs import SortedPairs


def activation_gradients(a: Any, gate: Tensor, up: Tensor | None, dy: Tensor) -> Gradients:
    """`a` holds the call's activation, alpha and limit."""
    kernel = partial(activate, activation=a.activation, alpha=a.alpha, limit=a.limit)
    return formula_of(checked_activation(a.activation, a.alpha, a.limit)).gradients(gate, up, dy, kernel)


def first_rows(values: Tensor, valid: Tensor | None) -> Tensor:
    """Zero past the count, whatever was there."""
    if valid is None:
        return values
    return values.where(torch.arange(values.shape[0], device=values.device)[:, None] < valid.reshape(()), 0)


def row_dots(a: Tensor, b: Tensor) -> Tensor:
    return (a.float() * b).sum(-1)


def unsorted(per_row: Tensor, positions: Tensor, valid_tokens: Tensor | None) -> Tensor:
    """Each pair's value, from its sorted row; zero for dropped pairs and padding tokens."""
    return first_rows(pad(per_row, (0, 1))[positions], valid_tokens)  # -1 is the zero at the end


def sorted_rows(tokens: Tensor, pairs: SortedPairs, factors: Tensor | None = None) -> Any:
    return gather(tokens, pairs.tokens, factors, valid_rows=pairs.total)


def passes_activation(needs: Collection[str]) -> bool:
    """Whether any of the layer's gradients that are needed lies further back than its second projection."""
    return any(name not in ("down", "down_bias") for name in needs)


def reaches_rows(a: Any, needs: Collection[str]) -> bool:
    """Whether any needs the gradient of the first projection's input. `a` holds the layer's arguments."""
    return "x" in needs or ("weights" in needs and a.weight_input)


def output_weights_gradient(a: Any, dy: Tensor, d_weights: Tensor, pairs: SortedPairs) -> Tensor:
    """Of routing weights that multiply the experts' results. `d_weights` has sorted rows, and lacks the bias's part."""
    if a.down_bias is not None and a.down_bias.shape[0]:
        of_bias = gemm(dy, a.down_bias.to(dy.dtype), out_dtype=torch.float32)
        d_weights = d_weights + of_bias[pairs.tokens, pairs.experts]
    return unsorted(d_weights, pairs.positions, a.valid_tokens)


def input_gradients(a: Any, needs: Collection[str], d_rows: Tensor, pairs: SortedPairs) -> dict[str, Tensor]:
    """Of the tokens, and of routing weights that multiply them, from that of the first projection's input."""
    factors = a.weights if a.weight_input else None
    found = {"x": combine(d_rows, pairs.positions, factors, out_dtype=a.x.dtype, valid_tokens=a.valid_tokens)}
    if "weights" in needs and a.weight_input:
        found["weights"] = unsorted(row_dots(d_rows, sorted_rows(a.x, pairs)), pairs.positions, a.valid_tokens)
    return found


def gathered_weight_gradient(
    rows: Tensor, source: Tensor, pairs: SortedPairs, wanted: Wanted, *, source_is_dy: bool
) -> Tensor:
    """`weight_gradient` of sorted `rows` and of the tokens of `source`."""
    options = (source_is_dy != wanted.transposed, wanted.out_dtype)
    result: Tensor = GATHERED_WGRAD.run((rows, source, pairs.tokens, pairs.sizes, pairs.total), options)
    return result.mT if wanted.transposed else result


def weight_gradient(dy: Tensor, x: Tensor, sizes: Tensor, wanted: Wanted) -> Tensor:
    """The gradient in the weights' own memory order, which saves autograd a copy."""
    if wanted.transposed:
        return grouped_gemm_wgrad(x, dy, group_sizes=sizes, out_dtype=wanted.out_dtype).mT
    return grouped_gemm_wgrad(dy, x, group_sizes=sizes, out_dtype=wanted.out_dtype)
