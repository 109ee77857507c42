"""The steps between an expert's products in FP8 training, each fused with the quantizer of its results.

A layer that the fused kernels do not take runs the 16-bit step and then the quantizer, with the same numbers.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._core.plan import Builder, Plan, Request, call, listed
from ..._core.view import View, ceil_div
from ..._core.vocabulary import BLOCK, Activation
from ..._families import block_operands
from ..._families.rows import PACK
from ..._formats.activations import checked_activation
from ..quantize import two_layouts
from ..quantize.row_blocks import RowBlocks
from ..quantize.two_layouts import Quantized, TwoLayouts, quantize
from .hidden_gradient import HIDDEN_GRADIENT
from .row_stages import activate
from .sort_pairs import SortedPairs


class Formula(NamedTuple):
    """How hidden rows come from a pre-activation. The arguments have been checked."""

    activation: str
    alpha: float | None
    limit: float | None
    gated: bool
    interleaved: bool

    def fuses(self, both: Tensor, step: int) -> bool:
        """Whether a kernel takes it, which needs halves of a multiple of `step` columns."""
        on_gpu = View.of(both, 0).device.type == "cuda"
        return on_gpu and self.gated and not self.interleaved and both.numel() > 0 and both.shape[1] % (2 * step) == 0

    @property
    def checked(self) -> Activation:
        return checked_activation(self.activation, self.alpha, self.limit)


class HiddenGradients(NamedTuple):
    d_both: TwoLayouts
    weighted_hidden: Quantized | None  # with scales along the rows
    d_weights: Tensor | None  # of the sorted rows
    d_both_values: Tensor | None  # in 16 bits


def _plan_hidden(request: Request, both: View, table: View, formula: Formula) -> Plan:
    builder = Builder(request)
    out = two_layouts.allocate(builder, both.shape[0], both.shape[1] // 2, table, True, False)
    builder.launches.append(
        block_operands.rows(builder.device, "activate", both, out, table, activation=formula.checked)
    )
    return builder.finish(*filter(None, out))


def hidden_rows(both: Tensor, pairs: SortedPairs, blocks: RowBlocks, formula: Formula) -> Any:
    """The input of the second projection."""
    if formula.fuses(both, PACK):
        results = call(_plan_hidden, (both, blocks.table), (formula,))
        return two_layouts.collect(results, both.shape[1] // 2, True, False).rows
    halves = (both[:, ::2], both[:, 1::2]) if formula.interleaved else both.tensor_split(2 if formula.gated else 1, 1)
    constants: Any = {"activation": formula.activation, "alpha": formula.alpha, "limit": formula.limit}
    return quantize(activate(*halves, **constants, valid_rows=pairs.total), blocks, by_rows=True).rows


def _plan_gradients(
    request: Request,
    both: View,
    d_hidden: View,
    weights: View | None,
    table: View,
    formula: Formula,
    by_rows: bool,
    by_columns: bool,
    hidden: bool,
) -> Plan:
    builder, (count, inner) = Builder(request), d_hidden.shape
    out = two_layouts.allocate(builder, count, 2 * inner, table, by_rows, by_columns)
    weighted = two_layouts.allocate(builder, count, inner, table, False, hidden)
    d_weights = builder.allocate((ceil_div(inner, BLOCK), count), torch.float32)
    others: Any = {"weights": weights, "d_hidden": d_hidden, "weighted_hidden": weighted, "d_weights": d_weights}
    builder.launches.append(
        block_operands.rows(builder.device, "hidden_gradient", both, out, table, activation=formula.checked, **others)
    )
    return builder.finish(*filter(None, (*out, *weighted, d_weights)))


def hidden_gradients(
    both: Tensor,
    d_hidden: Tensor | None,
    weights: Tensor | None,
    pairs: SortedPairs,
    blocks: RowBlocks,
    formula: Formula,
    *,
    by_rows: bool,
    by_columns: bool,
    hidden: bool,
    values: bool,
) -> HiddenGradients:
    """The flags ask for the two layouts of the pre-activation's gradient, the hidden rows, and the 16-bit gradient."""
    if d_hidden is not None and not values and formula.fuses(both, BLOCK):
        results = call(_plan_gradients, (both, d_hidden, weights, blocks.table), (formula, by_rows, by_columns, hidden))
        results = listed(results)
        d_both = two_layouts.collect(results, both.shape[1], by_rows, by_columns)
        return HiddenGradients(d_both, Quantized(*results[-3:-1]) if hidden else None, results[-1].sum(0), None)

    results = listed(HIDDEN_GRADIENT.run((both, d_hidden, weights, pairs.total), (*formula, hidden)))
    weighted = quantize(results[-1], blocks, by_columns=True, is_activation=True).columns if hidden else None
    if d_hidden is None:
        return HiddenGradients(TwoLayouts(None, None), weighted, None, None)
    d_both = quantize(results[0], blocks, by_rows=by_rows, by_columns=by_columns)
    return HiddenGradients(d_both, weighted, results[1], results[0] if values else None)
