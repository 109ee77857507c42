"""The backward pass of an expert layer with `precision="fp8"`. It has the steps of the 16-bit one.

It is a single operator, so that a compiler never takes the kept codes of the weights for memory of its own.
"""

from collections.abc import Collection
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from ..._core.plan import Plan, Request, listed
from ..._core.view import View
from ..._dispatch.operator import Layout, Operator
from ..gemm.fp8_gradient import for_quantizer, no_second_derivative
from ..gemm.fp8_products import in_steps, weight_gradient
from ..gemm.gradient import group_sums
from ..quantize import row_blocks, weight_cache
from ..quantize.two_layouts import Quantized, quantize
from . import experts_plan
from .fp8_experts import FP8_EXPERTS, INPUTS, KEPT, first_projection, project_rows
from .fp8_hidden import Formula, hidden_gradients
from .gradient_steps import input_gradients, output_weights_gradient, passes_activation, reaches_rows, sorted_rows
from .sort_pairs import SortedPairs, sort_pairs

PROJECTIONS = ("gate_up", "down")


def _sort_and_preactivation(a: Any) -> tuple[SortedPairs, row_blocks.RowBlocks, Tensor]:
    if a.keep:
        pairs = SortedPairs(a.sizes, a.total, a.tokens, a.experts, a.positions, a.row_weights)
        return pairs, row_blocks.cut(a.ids.numel(), pairs.sizes), a.preactivation
    local = {"expert_map": a.expert_map, "first_expert": a.first_expert, "valid_tokens": a.valid_tokens}
    pairs = sort_pairs(a.ids, len(a.down), weights=a.weights, **local)
    blocks, (gate_up, _) = row_blocks.cut(a.ids.numel(), pairs.sizes), weight_cache.for_forward(a.gate_up)
    return pairs, blocks, first_projection(a.x, gate_up, a.gate_up_bias, pairs, blocks, a.weight_input)


def _gradients(a: Any, needs: Collection[str]) -> dict[str, Tensor]:
    """Rows are dropped as early as possible, for the peak of memory."""
    pairs, blocks, both = _sort_and_preactivation(a)
    on_input, on_output = (pairs.weights, None) if a.weight_input else (None, pairs.weights)
    goes_further = passes_activation(needs)
    found: dict[str, Tensor] = {}

    def back_through(name: str, rows: Quantized) -> Tensor:
        return project_rows(
            rows, weight_cache.for_backward(getattr(a, name), getattr(a, f"{name}_fingerprints")), pairs
        )

    def add_weight_gradient(name: str, dy: Any, x: Any) -> None:
        dtype, transposed = getattr(a, f"{name}_dtype"), getattr(a, f"{name}_transposed")
        found[name] = weight_gradient(dy, x, blocks, getattr(a, name).shape, dtype, transposed=transposed)

    if "down_bias" in needs:
        found["down_bias"] = group_sums(sorted_rows(a.dy, pairs), pairs.sizes, factors=on_output).contiguous()
    if not goes_further and "down" not in needs:
        return found

    dy_rows, dy_columns = quantize(a.dy, blocks, by_rows=goes_further, by_columns="down" in needs, tokens=pairs.tokens)
    d_hidden = back_through("down", dy_rows) if goes_further else None
    del dy_rows
    formula = Formula(a.activation, a.alpha, a.limit, a.gate_up.shape[1] == 2 * a.down.shape[2], a.interleaved)
    flags = {"by_rows": reaches_rows(a, needs), "by_columns": "gate_up" in needs, "hidden": "down" in needs}
    (d_both_rows, d_both_columns), hidden, d_weights, d_both = hidden_gradients(
        both, d_hidden, on_output, pairs, blocks, formula, **flags, values="gate_up_bias" in needs
    )
    del both, d_hidden
    if d_both is not None:
        found["gate_up_bias"] = group_sums(d_both, pairs.sizes).contiguous()
    del d_both
    if "down" in needs:
        add_weight_gradient("down", dy_columns, hidden)
    del dy_columns, hidden

    if "weights" in needs and d_weights is not None and not a.weight_input:
        found["weights"] = output_weights_gradient(a, a.dy, d_weights, pairs)
    if "gate_up" in needs:
        x_columns = quantize(
            a.x, blocks, by_columns=True, is_activation=True, tokens=pairs.tokens, weights=on_input
        ).columns
        add_weight_gradient("gate_up", d_both_columns, x_columns)
        del x_columns
    del d_both_columns
    if reaches_rows(a, needs):
        d_rows = back_through("gate_up", d_both_rows)
        del d_both_rows
        found |= input_gradients(a, needs, d_rows, pairs)
    return found


def _layout(a: Any, name: str) -> Layout:
    shape = tuple(getattr(a, name).shape)
    if name in PROJECTIONS:
        stored = (shape[0], shape[2], shape[1]) if getattr(a, f"{name}_transposed") else shape
        return stored, getattr(a, f"{name}_dtype")
    return shape, a.x.dtype if name == "x" else torch.float32


def plan(
    request: Request,
    dy: View,
    x: View,
    ids: View,
    weights: View,
    gate_up: View,
    down: View,
    gate_up_bias: View | None,
    down_bias: View | None,
    expert_map: View | None,
    valid_tokens: View | None,
    gate_up_fingerprints: View,
    down_fingerprints: View,
    preactivation: View,
    sizes: View,
    total: View,
    tokens: View,
    experts: View,
    positions: View,
    row_weights: View,
    activation: Any,
    interleaved: Any,
    weight_input: Any,
    alpha: Any,
    limit: Any,
    first_expert: Any,
    fast_accum: Any,
    keep: Any,
    needs: Any,
    gate_up_dtype: Any,
    gate_up_transposed: Any,
    down_dtype: Any,
    down_transposed: Any,
) -> Plan:
    """Gives the gradients of the inputs that `needs` names, with spaces between.

    That of a projection has its `dtype`, and its last two dimensions swapped if it is `transposed`.
    """
    arguments, names = request.arguments, needs.split()

    def compute(*tensors: Any) -> list[Tensor]:
        found = _gradients(SimpleNamespace(**arguments | dict(zip(arguments, tensors, strict=False))), names)
        return [found[name] for name in names]

    return in_steps(dy, compute)


FP8_EXPERTS_BACKWARD = Operator(
    "fp8_experts_backward",
    plan,
    inputs=f"Tensor dy, {INPUTS}, {', '.join(f'Tensor {name}' for name in KEPT)}",
    options=f'{experts_plan.OPTIONS_SCHEMA}, bool keep=False, str needs="", '
    + ", ".join(f"ScalarType? {name}_dtype=None, bool {name}_transposed=False" for name in PROJECTIONS),
    outputs=(),
    results=lambda a: [_layout(a, name) for name in a.needs.split()],
    returns="Tensor[]",
)


def _backward(a: Any, needs: Collection[str], dy: Tensor | None, *of_kept: Tensor | None) -> dict[str, Any]:
    if any(each is not None for each in of_kept):
        no_second_derivative()
    if dy is None:
        return dict.fromkeys(needs)
    inputs = (a.x, a.ids, a.weights, a.gate_up, a.down, a.gate_up_bias, a.down_bias, a.expert_map, a.valid_tokens)
    options = [*(getattr(a, name) for name in experts_plan.OPTIONS), a.keep, " ".join(needs)]
    for wanted in map(a.wanted.get, PROJECTIONS):
        options += (wanted.out_dtype or wanted.dtype, wanted.transposed) if wanted else (None, False)
    tensors = (for_quantizer(dy), *inputs, *(getattr(a, name) for name in KEPT))
    found = zip(needs, listed(FP8_EXPERTS_BACKWARD.run(tensors, tuple(options))), strict=True)
    return {name: each.mT if name in PROJECTIONS and a.wanted[name].transposed else each for name, each in found}


FP8_EXPERTS.differentiate(_backward, results={name: place for place, name in enumerate(KEPT, 1)}, absent_as_zeros=False)
FP8_EXPERTS_BACKWARD.differentiate(no_second_derivative)
