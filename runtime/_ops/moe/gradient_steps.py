"""Small steps that the gradients of the layer and of its stages share. None reads the device from the host."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..._dispatch.gradient import Wanted
from ..._formats.activations import Gradients, checked_activation, formula_of
from ..gemm import grouped_gemm_wgrad
from .gathered_wgrad import GATHERED_WGRAD
from .row_stages import activate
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
