"""Runs every instance that only the expert layer uses against float64, between guard bands."""

import itertools

import pytest
from instance_support import DTYPES, LONG_K, gemms, instances, is_first_gemm, is_quantized
from moe_support import ACTIVATIONS, FP8_ERROR, HALF_ERROR
from support import (
    assert_same_bits,
    counts,
    guarded,
    poison_freed_memory,
    relative_error,
    untouched,
)

from gemmsmith._core import plan
from gemmsmith._families.gemm import GemmInstance
from gemmsmith._ops.gemm import launch
from gemmsmith._ops.moe import sorted_path
from gemmsmith._select.choose import choose
from gemmsmith._tools.check.experts import (
    check_decode,
    check_first_gemm,
    check_weighted_rows,
    layer_answer,
    layer_case,
    run_layer,
)
from gemmsmith._tools.check.kinds import PACKED, group_sizes

pytestmark = pytest.mark.gpu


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


@instances(is_first_gemm)
def test_first_gemm_of_experts(instance):
    long_cases = [(16384, True, [9, 0, 0, 0, 0, 0, 70])] * instance.is_accurate
    check_first_gemm(instance, long_cases + [(LONG_K, False, [79])] * is_quantized(instance))


@gemms("stacked", only=lambda each: each.dtype == "f16")
def test_second_gemm_of_float16_experts_weighs_its_bias_too(instance):
    check_weighted_rows(instance)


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
    answer = layer_answer(x, ids, weights, stored, weight_input)[:used]
    assert relative_error(out[:used], answer) < (FP8_ERROR if DTYPES[instance.dtype].itemsize == 1 else HALF_ERROR)
