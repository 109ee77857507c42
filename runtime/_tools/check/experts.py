"""Runs the instances that only the expert layer uses against float64, between guard bands."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..._core.layer import Layer, Projection
from ..._core.plan import Builder, Plan, Request, call
from ..._core.product import Product
from ..._core.view import View
from ..._core.vocabulary import ACTIVATIONS, Activation
from ..._families.decode import Decode
from ..._families.gemm import GemmInstance
from ..._formats.activations import checked_activation
from ..._formats.operands import check as check_packing
from ..._formats.packed_weight import PackedWeight
from ..._ops.gemm.launch import add_product
from ..._ops.moe import experts_plan, sorted_path
from ..._ops.moe.experts import packed_arguments
from .answers import dequantize, expected_grouped
from .compare import ACCURATE, FAST, assert_error_below, assert_exact, assert_untouched
from .kinds import PACKED, Types, group_sizes, half_for, operands, size_patterns, weights_for
from .memory import guarded, laid_out
from .moe_answers import expected_activation, expected_layer, options_for
from .operands import F32, counts, integer_bias, operand, plain

STORED = ("gate_up", "down", "gate_up_scale", "down_scale", "gate_up_bias", "down_bias")


def layer_case(
    kind: Types, tokens: int, hidden: int, inner: int, group_size: int | None, gated: bool, top_k: int, count: int
) -> tuple[Tensor, Tensor, Tensor, tuple[Any, ...]]:
    """x, ids, weights and the `STORED` tensors. Some ids are out of range, and most tokens choose the first expert."""
    x = laid_out(operand((tokens, hidden), half_for(kind), "cuda")[0])
    gate_up, gate_up_scale = weights_for(kind, (count, (1 + gated) * inner, hidden), group_size, gain=3 / hidden**0.5)
    down, down_scale = weights_for(kind, (count, hidden, inner), group_size, gain=inner**-0.5)
    biases = [torch.randn(each.shape[:2], device="cuda").to(x.dtype) for each in (gate_up, down)]
    ids = torch.randint(-1, count + 1, (tokens, top_k), device="cuda")
    ids[tokens // 8 :, 0] = 0
    return x, ids, torch.rand(tokens, top_k, device="cuda"), (gate_up, down, gate_up_scale, down_scale, *biases)


def layer_answer(
    x: Tensor, ids: Tensor, weights: Tensor, stored: Sequence[Any], weight_input: bool, **options: Any
) -> Tensor:
    named: dict[str, Any] = {**dict(zip(STORED, map(plain, stored), strict=True)), "activation": "gelu", **options}
    return expected_layer(x, ids, weights, **named, weight_input=weight_input, biting=True)


def run_layer(
    path: str,
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    stored: Sequence[Any],
    activation: str,
    weight_input: bool,
    out: Tensor | None,
    valid: Tensor | None = None,
    limit: float | None = None,
) -> Any:
    options = (activation, False, weight_input, None, limit, 0, True)
    if isinstance(stored[0], PackedWeight):
        tensors, packings = packed_arguments(x, *stored[:4], None, None)
        tensors = (x, ids, weights, *tensors, *stored[4:], None, valid, out)
        return call(experts_plan.plan_packed, tensors, (*options, *packings, None, path))
    return call(
        experts_plan.plan, (x, ids, weights, *stored, None, None, None, valid, None, out), (*options, None, path)
    )


def check_decode(
    instance: Decode,
    tokens: int,
    hidden: int,
    inner: int,
    group_size: int | None,
    gated: bool = True,
    weight_input: bool = False,
    top_k: int = 3,
    count: int = 5,
    activation: str = "gelu",
) -> None:
    x, ids, weights, stored = layer_case(instance, tokens, hidden, inner, group_size, gated, top_k, count)
    out, check_guards = guarded(x.shape, F32, "cuda", pad=3)
    options = options_for(activation, limit=2.0)  # the first product's values are about 3
    run_layer("decode", x, ids, weights, stored, weight_input=weight_input, out=out, **options)
    assert_error_below(out, layer_answer(x, ids, weights, stored, weight_input, **options), ACCURATE)
    check_guards()


def check_decode_layers(instance: Decode) -> None:
    """Each activation and each size of groups has a turn."""
    sizes = itertools.cycle(group_sizes(instance))
    for turn, (activation, group_size) in enumerate(zip(ACTIVATIONS, sizes, strict=False)):
        check_decode(instance, 6, 400, 272, group_size, turn % 3 != 1, turn % 2 == 1, activation=activation)


def _plan_first_gemm(
    request: Request,
    x: View,
    x_scale: View | None,
    w: View,
    pairs: View | None,
    w_scale: View | None,
    bias: View,
    sizes: View,
    index: View,
    weights: View,
    out: View,
    name: str,
    activation: Activation,
    gated: bool,
    packing: tuple[str, int, int],
) -> Plan:
    builder, gate_up = Builder(request), Projection(w, w_scale, bias)
    if pairs:
        gate_up = replace(gate_up, packing=check_packing("w", "[G, N, K]", w, pairs, w_scale, *packing, x))
    down = Projection(w.reshaped((w.shape[0], x.shape[1], out.shape[1]), w.strides), None, None)
    layer = Layer(x, index, weights, gate_up, down, out, activation=activation, gated=gated)
    sorted_path.first_gemm(builder, layer, (x, x_scale), sizes, index, weights, out, name)
    return builder.finish(out)


def check_first_gemm(instance: GemmInstance, further: Sequence[tuple[int, bool, list[int]]] = ()) -> None:
    """Alone, so that the rounding of later stages hides nothing.

    Each of the `further` cases has a K, whether all terms are positive, and the sizes of its groups.
    """
    tokens, rows = 300, 5 * instance.tile[0] + 37
    wide = 2 * instance.result_cols + (64 if instance.blockwise else 24)
    patterns, names = size_patterns(7, rows), ACTIVATIONS if instance.activation == "any" else [instance.activation]
    del patterns[1]  # without rows there is no error to measure
    turns = range(max(len(patterns), len(names)))
    cases = [(wide, (8 + turn % 2) * instance.tile_k + 16, False, patterns[turn % len(patterns)]) for turn in turns]
    cases += [(64, *each) for each in further]
    for (inner, k, positive, pattern), activation, group_size in zip(
        cases, itertools.cycle(names), itertools.cycle(group_sizes(instance)), strict=False
    ):
        shape, gain = (len(pattern), (1 + instance.gated) * inner, k), 4 / (k if positive else k**0.5)
        x, w, x_scale, w_scale = operands(instance, (tokens, k), shape, group_size, False, positive, gain)
        index = torch.randint(tokens, (rows,), dtype=torch.int32, device="cuda")
        sizes, weights = counts(pattern, "cuda"), torch.rand(rows, device="cuda") + 0.5
        bias = torch.randn(shape[:2], device="cuda")
        out, check_guards = guarded((rows, inner), half_for(instance), "cuda", pad=8)
        stored, packing = (w._operands(x), w._options) if instance.w_dtype in PACKED else ((w, None, w_scale), ())
        constants = options_for(activation, limit=5.0)  # the product's values are about 4
        options = (instance.name, checked_activation(activation, limit=constants.get("limit")), instance.gated, packing)
        call(_plan_first_gemm, (x, x_scale, *stored, bias, sizes, index, weights, out), options)
        gathered = dequantize(x, x_scale)[index] * weights[:, None]
        both, used = expected_grouped(gathered, plain(w), None, w_scale, group_sizes=sizes, bias=bias)
        gate, up = both[used].chunk(2, -1) if instance.gated else (both[used], None)
        answer = expected_activation(gate, up, biting=not positive, **constants)
        assert_error_below(out[used], answer, ACCURATE if instance.is_accurate else FAST)
        assert_untouched(out[~used])
        check_guards()


def _plan_weighted(
    request: Request,
    x: View,
    weights: View,
    w: View,
    pairs: View | None,
    w_scale: View | None,
    bias: View,
    sizes: View,
    out: View,
    name: str,
    packing: tuple[str, int, int],
) -> Plan:
    builder, (x, rows, weights) = Builder(request), (each.with_leading() for each in (x, out, weights))
    product = Product("stacked", w.shape[0], x, w, rows, weights, w_scale, bias, sizes, weighted=True)
    if pairs:
        product = replace(product, packing=check_packing("w", "[G, N, K]", w, pairs, w_scale, *packing, x))
    add_product(builder, product, product.query(True), name)
    return builder.finish(out)


def check_weighted_rows(instance: GemmInstance) -> None:
    """As the second GEMM of float16 experts, which multiplies each row and its bias by the routing weight."""
    rows, k, sizes = instance.tile[0] + 21, 256, counts([3, 0, instance.tile[0] + 18], "cuda")
    for n, dtype in ((instance.tile[1] + 8, torch.float16), (instance.tile[1] + 5, F32)):
        x, w, _, w_scale = operands(instance, (rows, k), (3, n, k), group_sizes(instance)[0])
        weights, bias = torch.randint(-3, 2, (rows,), device="cuda").exp2(), integer_bias((3, n), "cuda")
        stored, packing = (w._operands(x), w._options) if instance.w_dtype in PACKED else ((w, None, w_scale), ())
        out, check_guards = guarded((rows, n), dtype, "cuda", pad=8)
        call(_plan_weighted, (x, weights, *stored, bias, sizes, out), (instance.name, packing))
        answer, _ = expected_grouped(x, plain(w), None, w_scale, group_sizes=sizes, bias=bias)
        assert_exact(out, answer * weights[:, None])
        check_guards()
