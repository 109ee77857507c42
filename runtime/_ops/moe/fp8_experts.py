"""The forward pass of an expert layer with `precision="fp8"`."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..._core import checks
from ..._core.layer import Kept
from ..._core.plan import Plan, Request, call, listed
from ..._core.view import View
from ..._dispatch.operator import Layout, Operator
from ..gemm.fp8 import fingerprint_layout
from ..gemm.fp8_products import in_16_bits, in_steps, project
from ..quantize import row_blocks, weight_cache
from ..quantize.two_layouts import Quantized, quantize
from . import experts_plan, fp8_fused, sort_pairs
from .combine import combine
from .fp8_hidden import Formula, hidden_rows
from .training import kept_layouts

# The type of every product's result inside the layer. Its range matters more than the precision of float16.
INTERMEDIATE = torch.bfloat16
# The results that follow the layer's own.
KEPT = ("gate_up_fingerprints", "down_fingerprints", *Kept._fields)


def run(tensors: tuple[Any, ...], options: tuple[Any, ...], out_dtype: Any, recompute: bool) -> Tensor:
    """`tensors` are the operator's inputs and `out`."""
    x, default = in_16_bits(tensors[0])
    trains = torch.is_grad_enabled() and any([isinstance(each, Tensor) and each.requires_grad for each in tensors])  # noqa: C419 (for dynamo)
    out_dtype = default if out_dtype is None and tensors[-1] is None else out_dtype
    return listed(FP8_EXPERTS.run((x, *tensors[1:]), (*options, out_dtype, trains and not recompute)))[0]


def retyped(w: Any, dtype: torch.dtype) -> Any:
    """The checks of a 16-bit layer want weights of the tokens' type, which does not matter to a quantizer."""
    return replace(w, dtype=dtype) if w and w.dtype in checks.FLOATS else w


def first_projection(
    x: Tensor, w: Quantized, bias: Tensor | None, pairs: sort_pairs.SortedPairs, blocks: Any, weight_input: bool
) -> Tensor:
    rows = quantize(x, blocks, by_rows=True, tokens=pairs.tokens, weights=pairs.weights if weight_input else None).rows
    return project_rows(rows, w, pairs, bias)


def project_rows(rows: Quantized, w: Quantized, pairs: sort_pairs.SortedPairs, bias: Tensor | None = None) -> Tensor:
    return project(rows, w, INTERMEDIATE, bias=bias, sizes=pairs.sizes)


def _results(a: Any) -> list[Layout]:
    y = (a.x.shape, a.out_dtype or a.x.dtype)
    kept = [(shape if a.keep else (0,), dtype) for shape, dtype in kept_layouts(a.ids, a.gate_up, INTERMEDIATE)]
    return [y, fingerprint_layout(a.gate_up), fingerprint_layout(a.down), *kept]


def plan(
    request: Request,
    x: View,
    ids: View,
    weights: View,
    gate_up: View,
    down: View,
    gate_up_bias: View | None,
    down_bias: View | None,
    expert_map: View | None,
    valid_tokens: View | None,
    out: View | None,
    activation: Any,
    interleaved: Any,
    weight_input: Any,
    alpha: Any,
    limit: Any,
    first_expert: Any,
    fast_accum: Any,
    out_dtype: Any,
    keep: Any,
) -> Plan:
    """Without `keep`, the pre-activation and the sort are empty, and a backward pass computes them again."""
    checks.required("x", x, checks.HALVES, "[T, H]")
    checks.flag("keep", keep)
    options = experts_plan.Options(activation, interleaved, weight_input, alpha, limit, first_expert, fast_accum)
    fields = experts_plan.check_weights(
        options,
        gate_up=retyped(gate_up, x.dtype),
        down=retyped(down, x.dtype),
        gate_up_scale=None,
        down_scale=None,
        gate_up_bias=gate_up_bias,
        down_bias=down_bias,
        expert_map=expert_map,
    )
    layer, dtype = experts_plan.checked_layer(x, None, ids, weights, valid_tokens, out, out_dtype, fields)
    formula = Formula(activation, alpha, limit, layer.gated, interleaved)

    def unfused(x: Tensor, ids: Tensor, weights: Tensor, first: Quantized, second: Quantized, *others: Any) -> Any:
        gate_up_bias, down_bias, expert_map, valid_tokens, out = others
        local = {"expert_map": expert_map, "first_expert": first_expert, "valid_tokens": valid_tokens}
        pairs = sort_pairs.sort_pairs(ids, layer.experts, weights=weights, **local)
        blocks = row_blocks.cut(ids.numel(), pairs.sizes)
        both = first_projection(x, first, gate_up_bias, pairs, blocks, weight_input)
        rows = project_rows(hidden_rows(both, pairs, blocks, formula), second, pairs, down_bias)
        on_output = None if weight_input else weights
        return (
            combine(rows, pairs.positions, on_output, out_dtype=dtype, valid_tokens=valid_tokens, out=out),
            both,
            *pairs,
        )

    def compute(x: Tensor, ids: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor, *others: Any) -> Any:
        (first, first_fingerprints), (second, second_fingerprints) = map(weight_cache.for_forward, (gate_up, down))
        fused = call(fp8_fused.plan, (x, ids, weights, *first, *second, *others), (options, dtype))
        y, *kept = fused or unfused(x, ids, weights, first, second, *others)
        if out:
            return y
        return [y, first_fingerprints, second_fingerprints, *(each if keep else each.new_empty(0) for each in kept)]

    return in_steps(x, compute)


INPUTS = (
    "Tensor x, Tensor ids, Tensor weights, Tensor gate_up, Tensor down, Tensor? gate_up_bias, Tensor? down_bias, "
    "Tensor? expert_map, Tensor? valid_tokens"
)
FP8_EXPERTS = Operator(
    "fp8_experts",
    plan,
    inputs=INPUTS,
    options=f"{experts_plan.OPTIONS_SCHEMA}, ScalarType? out_dtype=None, bool keep=False",
    results=_results,
    returns="Tensor[]",
)
