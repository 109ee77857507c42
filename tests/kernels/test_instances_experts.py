"""Runs every instance that only the expert layer uses against float64, between guard bands."""

import itertools

import pytest
import torch
from instance_support import (
    DTYPES,
    LONG_K,
    PACKED,
    gemms,
    group_sizes,
    instances,
    is_quantized,
    laid_out,
    operands,
    size_patterns,
    weights_for,
)
from moe_support import ACTIVATIONS, FP8_ERROR, HALF_ERROR, expected_activation, expected_layer, options_for
from packed_support import plain
from support import (
    ACCURATE,
    BF16,
    F16,
    F32,
    FAST,
    assert_exact,
    assert_same_bits,
    counts,
    dequantize,
    expected_grouped,
    guarded,
    integer_bias,
    operand,
    poison_freed_memory,
    relative_error,
    untouched,
)

import gemmsmith as gs
from gemmsmith._core import plan
from gemmsmith._core.layer import Layer, Projection
from gemmsmith._core.plan import Builder, call
from gemmsmith._core.product import Product
from gemmsmith._families.gemm import GemmInstance
from gemmsmith._formats.activations import checked_activation
from gemmsmith._formats.operands import check as check_packing
from gemmsmith._ops.gemm import launch
from gemmsmith._ops.moe import experts_plan, sorted_path
from gemmsmith._ops.moe.experts import packed_arguments
from gemmsmith._select.choose import choose

pytestmark = pytest.mark.gpu


def run_layer(path, x, ids, weights, stored, activation, weight_input, out, valid=None, limit=None):
    options = (activation, False, weight_input, None, limit, 0, True)
    if isinstance(stored[0], gs.PackedWeight):
        tensors, packings = packed_arguments(x, *stored[:4], None, None)
        tensors = (x, ids, weights, *tensors, *stored[4:], None, valid, out)
        return call(experts_plan.plan_packed, tensors, (*options, *packings, None, path))
    return call(
        experts_plan.plan, (x, ids, weights, *stored, None, None, None, valid, None, out), (*options, None, path)
    )


def layer_case(instance, tokens, hidden, inner, group_size, gated, top_k, count):
    """A layer with biases and with ids out of range, whose first expert is in most tokens' choice."""
    dtype = DTYPES[instance.dtype]
    x = laid_out(operand((tokens, hidden), dtype if dtype.itemsize == 2 else BF16, "cuda")[0], True)
    gate_up, gate_up_scale = weights_for(
        instance, (count, (1 + gated) * inner, hidden), group_size, gain=3 / hidden**0.5
    )
    down, down_scale = weights_for(instance, (count, hidden, inner), group_size, gain=inner**-0.5)
    biases = [torch.randn(each.shape[:2], device="cuda").to(x.dtype) for each in (gate_up, down)]
    ids = torch.randint(-1, count + 1, (tokens, top_k), device="cuda")
    ids[tokens // 8 :, 0] = 0
    return x, ids, torch.rand(tokens, top_k, device="cuda"), (gate_up, down, gate_up_scale, down_scale, *biases)


def expected(x, ids, weights, stored, weight_input, activation="gelu", **constants):
    names = ("gate_up", "down", "gate_up_scale", "down_scale", "gate_up_bias", "down_bias")
    named = dict(zip(names, map(plain, stored), strict=True))
    return expected_layer(
        x, ids, weights, **named, activation=activation, **constants, weight_input=weight_input, biting=True
    )


def check_decode(instance, *sizes, gated=True, weight_input=False, top_k=3, count=5, activation="gelu"):
    x, ids, weights, stored = layer_case(instance, *sizes, gated, top_k, count)
    out, check_guards = guarded(x.shape, F32, "cuda", pad=3)
    options = options_for(activation, limit=2.0)  # the first product's values are about 3
    run_layer("decode", x, ids, weights, stored, weight_input=weight_input, out=out, **options)
    assert relative_error(out, expected(x, ids, weights, stored, weight_input, **options)) < ACCURATE, activation
    check_guards()


@instances(lambda each: each.family == "decode" and each.stage == "up")
@pytest.mark.parametrize(("gated", "weight_input", "top_k"), [(True, False, 3), (False, True, 1), (True, True, 19)])
def test_decode_layer(instance, gated, weight_input, top_k):
    step = 8 if instance.w_dtype in PACKED else 16
    cases = [(1, 2048 + step, 48), (5, 80, 4096 + step), (2, 384, 640), (3, 1152, 192 + step)]
    turn = (gated + weight_input * 2) % len(group_sizes(instance))  # so that each size meets several shapes
    for sizes, group_size in zip(cases, (group_sizes(instance) * 5)[turn:], strict=False):
        check_decode(instance, *sizes, group_size, gated=gated, weight_input=weight_input, top_k=top_k)


@instances(lambda each: each.family == "decode" and each.stage == "up")
def test_decode_layer_with_every_activation(instance):
    for activation, gated in itertools.product(ACTIVATIONS, (True, False)):
        check_decode(instance, 6, 384, 256, group_sizes(instance)[0], gated=gated, activation=activation)


@instances(lambda each: each.family == "decode" and each.stage == "up" and is_quantized(each))
def test_decode_layer_with_the_longest_sums(instance):
    check_decode(instance, 3, LONG_K, 64, 128, count=2)
    check_decode(instance, 3, 64, LONG_K, 32, count=2)


def plan_first_gemm(
    request, x, x_scale, w, pairs, w_scale, bias, sizes, index, weights, out, name, activation, gated, packing
):
    builder = Builder(request)
    packing = check_packing("w", "[G, N, K]", w, pairs, w_scale, *packing, x) if pairs else None
    down = Projection(w.reshaped((w.shape[0], x.shape[1], out.shape[1]), w.strides), None, None)
    settings = {"activation": activation, "gated": gated}
    layer = Layer(x, index, weights, Projection(w, w_scale, bias, packing=packing), down, out, **settings)
    sorted_path.first_gemm(builder, layer, (x, x_scale), sizes, index, weights, out, name)
    return builder.finish(out)


@instances(lambda each: isinstance(each, GemmInstance) and each.activation != "none")
def test_first_gemm_of_experts(instance):
    """Alone, so that the rounding of later stages hides nothing."""
    dtype, tokens, k = DTYPES[instance.dtype], 300, 8 * instance.tile_k + 16
    rows, inner = 5 * instance.tile[0] + 37, 2 * instance.result_cols + (64 if instance.blockwise else 24)
    patterns, names = size_patterns(7, rows), ACTIVATIONS if instance.activation == "any" else [instance.activation]
    patterns = patterns[2:] + patterns[:1]
    patterns = itertools.islice(itertools.cycle(patterns), max(len(patterns), len(names)))  # one for each activation
    cases = [(inner, k + i % 2 * instance.tile_k, False, each) for i, each in enumerate(patterns)]
    cases += [(inner, 16384, True, [9, 0, 0, 0, 0, 0, 70])] * instance.is_accurate
    cases += [(64, LONG_K, False, [79])] * is_quantized(instance)
    turns = zip(cases, itertools.cycle(names), itertools.cycle(group_sizes(instance)), strict=False)
    for (inner, k, positive, pattern), activation, group_size in turns:
        shape, gain = (len(pattern), (1 + instance.gated) * inner, k), 4 / (k if positive else k**0.5)
        x, w, x_scale, w_scale = operands(instance, (tokens, k), shape, group_size, False, positive, gain)
        index = torch.randint(tokens, (rows,), dtype=torch.int32, device="cuda")
        sizes, weights = counts(pattern, "cuda"), torch.rand(rows, device="cuda") + 0.5
        bias = torch.randn(shape[:2], device="cuda")
        out, check_guards = guarded((rows, inner), BF16 if dtype.itemsize == 1 else dtype, "cuda", pad=8)
        stored, packing = (w._operands(x), w._options) if instance.w_dtype in PACKED else ((w, None, w_scale), ())
        constants = options_for(activation, limit=5.0)  # the product's values are about 4
        options = (instance.name, checked_activation(activation, limit=constants.get("limit")), instance.gated, packing)
        call(plan_first_gemm, (x, x_scale, *stored, bias, sizes, index, weights, out), options)
        gathered = dequantize(x, x_scale)[index] * weights[:, None]
        both, used = expected_grouped(gathered, plain(w), None, w_scale, group_sizes=sizes, bias=bias)
        answer = expected_activation(*both[used].chunk(1 + instance.gated, -1), biting=not positive, **constants)
        assert relative_error(out[used], answer) < (ACCURATE if instance.is_accurate else FAST)
        assert untouched(out[~used])
        check_guards()


def plan_weighted(request, x, weights, w, pairs, w_scale, bias, sizes, out, name, packing):
    builder = Builder(request)
    packing = check_packing("w", "[G, N, K]", w, pairs, w_scale, *packing, x) if pairs else None
    x, rows, weights = (each.with_leading() for each in (x, out, weights))
    product = Product("stacked", w.shape[0], x, w, rows, weights, w_scale, bias, sizes, weighted=True, packing=packing)
    launch.add_product(builder, product, product.query(True), name)
    return builder.finish(out)


@gemms("stacked", only=lambda each: each.dtype == "f16")
def test_second_gemm_of_float16_experts_weighs_its_bias_too(instance):
    rows, k, sizes = instance.tile[0] + 21, 256, counts([3, 0, instance.tile[0] + 18], "cuda")
    for n, dtype in ((instance.tile[1] + 8, F16), (instance.tile[1] + 5, F32)):
        x, w, _, w_scale = operands(instance, (rows, k), (3, n, k), group_sizes(instance)[0])
        weights, bias = torch.randint(-3, 2, (rows,), device="cuda").exp2(), integer_bias((3, n), "cuda")
        stored, packing = (w._operands(x), w._options) if instance.w_dtype in PACKED else ((w, None, w_scale), ())
        out, check_guards = guarded((rows, n), dtype, "cuda", pad=8)
        call(plan_weighted, (x, weights, *stored, bias, sizes, out), (instance.name, packing))
        answer, _ = expected_grouped(x, plain(w), None, w_scale, group_sizes=sizes, bias=bias)
        assert_exact(out, answer * weights[:, None])
        check_guards()


@instances(lambda each: isinstance(each, GemmInstance) and each.scatters and each.dtype != "e5m2")
@pytest.mark.parametrize(("tokens", "used", "weight_input"), [(9000, 8950, False), (700, 650, True), (21, 21, False)])
def test_second_gemm_scatters_the_bits_that_combine_gives(monkeypatch, instance, tokens, used, weight_input):
    hidden, inner = 2 * instance.result_cols + 40, 2 * instance.tile_k + 16
    x, ids, weights, stored = layer_case(instance, tokens, hidden, inner, group_sizes(instance)[0], True, 1, 5)
    ids[tokens // 2 :] = ids[: tokens // 8].repeat(8, 1)[: tokens - tokens // 2]
    ids[1], weights[2] = -1, -0.0
    valid, scatters, taken = counts([used], "cuda"), sorted_path._scatters, []

    def named(query, gpu, _=None):
        return choose(query, gpu, instance.name if query.n == hidden else None)

    monkeypatch.setattr(launch, "choose", named)
    monkeypatch.setattr(sorted_path, "decide", lambda *each: (named(*each), ""))

    def run(allowed, out):
        monkeypatch.setattr(plan, "_plans", {})
        monkeypatch.setattr(
            sorted_path, "_scatters", lambda *each: taken.append(allowed and scatters(*each)) or taken[-1]
        )
        poison_freed_memory("cuda")
        result = run_layer("sorted", x, ids, weights, stored, "gelu", weight_input, out, valid)
        assert taken[-1] == allowed
        return result

    combined, (out, check_guards) = run(False, None), guarded(x.shape, x.dtype, "cuda", pad=8)
    assert_same_bits(run(True, None), combined)
    assert_same_bits(run(True, out)[:used], combined[:used])
    assert untouched(out[used:])
    check_guards()
    answer = expected(x, ids, weights, stored, weight_input)[:used]
    assert relative_error(out[:used], answer) < (FP8_ERROR if DTYPES[instance.dtype].itemsize == 1 else HALF_ERROR)
