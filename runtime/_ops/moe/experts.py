"""A mixture-of-experts layer, from tokens and their routing to the combined output."""

from typing import Any

import torch
from torch import Tensor

from ..._core import checks
from ..._core.public import public
from ..._dispatch.operator import Layout, Operator
from ..._formats import operands
from ..._formats.packed_weight import PackedWeight
from ..gemm.fp8_products import check_precision, check_weights_are_floats
from . import fp8_experts
from .experts_plan import OPTIONS_SCHEMA, default_dtype, plan, plan_packed
from .training import run_keeping


@public("gemmsmith.moe")
def experts(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    gate_up: Tensor | PackedWeight,
    down: Tensor | PackedWeight,
    gate_up_scale: Tensor | None = None,
    down_scale: Tensor | None = None,
    *,
    activation: str = "silu",
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    gate_up_input_scale: Tensor | None = None,
    down_input_scale: Tensor | None = None,
    interleaved: bool = False,
    weight_input: bool = False,
    alpha: float | None = None,
    limit: float | None = None,
    expert_map: Tensor | None = None,
    first_expert: int = 0,
    valid_tokens: Tensor | None = None,
    fast_accum: bool = True,
    out: Tensor | None = None,
    x_scale: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    recompute: bool = False,
    precision: str | None = None,
) -> Tensor:
    """Returns `sum_j weights[t, j] * down_e(activation(gate_e(x[t])) * up_e(x[t]))`, with `e = ids[t, j]`.

    A slot whose expert is not among these weights adds zero.

    Args:
        x: `[T, H]` in bfloat16 or float16, or already quantized to the weights' type.
        ids: `[T, k]` expert ids.
        weights: `[T, k]` routing weights.
        gate_up: `[E, 2I, H]` with the gate rows first, or `[E, I, H]` without gating; e4m3, int8 or of x's type.
        down: `[E, H, I]` of the same type. Or both are a `PackedWeight`, which holds its own scales.
        gate_up_scale, down_scale: one for each row, for each block of 128 x 128, for each expert, or one in all.
        activation: silu, gelu, gelu_tanh, relu, relu2, swiglu_clamped (gpt-oss) or silu_clamped (DeepSeek-V4).
        gate_up_bias, down_bias: one for each row of each expert.
        gate_up_input_scale, down_input_scale: static scales of one element, as `input_scale` is for `linear`.
        interleaved: the gate is in the even rows of `gate_up` and the up projection in the odd ones.
        weight_input: the routing weight scales the expert's input, as in Llama 4, and not its output.
        alpha, limit: the constants of the clamped activations, as for `activate`.
        expert_map: for each id, the index of its weights here, or -1.
        first_expert: without a map, the id of the first expert here.
        valid_tokens: how many tokens count, on the device. The rest are zero in a new result and untouched in `out`.
        fast_accum: as for `gemm`.
        x_scale: of a quantized `x`: one for each token or one in all, or one for each 1 x 128 block beside block
            scales. It takes the place of `gate_up_input_scale`.
        out_dtype: bfloat16, float16 or float32. The default is x's type, or bfloat16 if `x` is quantized.
        recompute: save only the inputs for the backward pass, which then repeats the first projection. Without it
            16-bit weights also save that projection's result.
        precision: "fp8" quantizes 16-bit or float32 tokens and weights in blocks, for all products of both passes.
    """
    checks.flag("recompute", recompute)
    options = (activation, interleaved, weight_input, alpha, limit, first_expert, fast_accum)
    scales, input_scales = (gate_up_scale, down_scale), (gate_up_input_scale, down_input_scale)
    if precision is not None:
        check_unquantized(precision, gate_up, down, *scales, *input_scales, x_scale)
        unscaled = (x, ids, weights, gate_up, down, gate_up_bias, down_bias, expert_map, valid_tokens, out)
        return fp8_experts.run(unscaled, options, out_dtype, recompute)
    if isinstance(gate_up, PackedWeight) or isinstance(down, PackedWeight):
        stored, packings = packed_arguments(x, gate_up, down, *scales, *input_scales)
        operands.refuse(x_scale=x_scale)
        y: Tensor = PACKED_EXPERTS.run(
            (x, ids, weights, *stored, gate_up_bias, down_bias, expert_map, valid_tokens, out),
            (*options, *packings, out_dtype),
        )
    else:
        stored = (gate_up, down, *scales, gate_up_bias, down_bias, *input_scales)
        tensors = (x, ids, weights, *stored, expert_map, valid_tokens, x_scale, out)
        y = EXPERTS.run(tensors, (*options, out_dtype), None if recompute else run_keeping)
    return y


def check_unquantized(precision: Any, gate_up: Any, down: Any, *scales: Any) -> None:
    names = ("gate_up_scale", "down_scale", "gate_up_input_scale", "down_input_scale", "x_scale")
    check_precision(precision, **dict(zip(names, scales, strict=False)))
    check_weights_are_floats("gate_up", gate_up)
    check_weights_are_floats("down", down)


def packed_arguments(x: Any, gate_up: Any, down: Any, *scales: Any) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """The tensors and the options that stand for two packed projections."""
    if not (isinstance(gate_up, PackedWeight) and isinstance(down, PackedWeight)):
        kinds = f"{type(gate_up).__name__} and {type(down).__name__}"
        raise TypeError(f"gate_up and down must both be tensors or both be PackedWeight, not {kinds}")
    operands.refuse(
        gate_up_scale=scales[0], down_scale=scales[1], gate_up_input_scale=scales[2], down_input_scale=scales[3]
    )
    return (*gate_up._operands(x), *down._operands(x)), gate_up._options + down._options


def _results(a: Any) -> list[Layout]:
    return [(a.x.shape, a.out_dtype or default_dtype(a.x.dtype))]


EXPERTS = Operator(
    "experts",
    plan,
    inputs="Tensor x, Tensor ids, Tensor weights, Tensor gate_up, Tensor down, Tensor? gate_up_scale=None, "
    "Tensor? down_scale=None, Tensor? gate_up_bias=None, Tensor? down_bias=None, Tensor? gate_up_input_scale=None, "
    "Tensor? down_input_scale=None, Tensor? expert_map=None, Tensor? valid_tokens=None, Tensor? x_scale=None",
    options=f"{OPTIONS_SCHEMA}, ScalarType? out_dtype=None",
    results=_results,
    operands=("x", "gate_up", "down"),
)
PACKED_EXPERTS = Operator(
    "packed_experts",
    plan_packed,
    inputs="Tensor x, Tensor ids, Tensor weights, Tensor gate_up, Tensor gate_up_pairs, Tensor? gate_up_row_scale, "
    "Tensor down, Tensor down_pairs, Tensor? down_row_scale, Tensor? gate_up_bias=None, Tensor? down_bias=None, "
    "Tensor? expert_map=None, Tensor? valid_tokens=None",
    options=f"{OPTIONS_SCHEMA}, {operands.schema('gate_up_')}, {operands.schema('down_')}, ScalarType? out_dtype=None",
    results=_results,
    operands=("x",),
)
