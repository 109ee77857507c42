"""The mixture-of-experts layer against float64, and the rules that it keeps."""

import math

import pytest
import torch
from moe_support import (
    ACTIVATIONS,
    CLAMPED,
    FP8_ERROR,
    HALF_ERROR,
    expected_layer,
    expert_weights,
    options_for,
    overflowing_layer,
    routed_tokens,
)
from support import (
    BF16,
    E4M3,
    F16,
    F32,
    VIEWS,
    assert_close,
    assert_refused,
    assert_same_bits,
    bits,
    capture,
    counts,
    guarded,
    label,
    poison,
    poison_freed_memory,
    relative_error,
    untouched,
)

import gemmsmith as gs
from gemmsmith import moe

EXPERTS, HIDDEN, INNER = 6, 256, 192
formats = pytest.mark.parametrize("fp8", [False, True], ids=["16-bit", "fp8"])
batches = pytest.mark.parametrize("tokens", [8, 300])  # for decoding, and for the sorted path


def limit(fp8):
    return FP8_ERROR if fp8 else HALF_ERROR


def problem(tokens, device, fp8, **options):
    """The weights, and the call's x, ids and weights."""
    return expert_weights(EXPERTS, HIDDEN, INNER, device, fp8=fp8, **options), routed_tokens(
        tokens, HIDDEN, EXPERTS, 2, device
    )


def check_batch_sizes(inputs, w, biting=False, **options):
    """Small batches run many times, because the error of one token is too noisy to hold to a limit."""
    answer = expected_layer(*inputs, **w, biting=biting, **options)
    for size, tokens in ((1, 24), (3, 24), (40, 80), (len(answer), len(answer))):
        parts = zip(*(tensor[:tokens].split(size) for tensor in inputs), strict=True)
        result = torch.cat([moe.experts(*part, **w, **options) for part in parts])
        assert result.dtype == inputs[0].dtype
        assert relative_error(result, answer[:tokens]) < limit("down_scale" in w), f"batches of {size}"
    assert_close(result, answer, limit("down_scale" in w))


@pytest.mark.parametrize("tokens", [1, 600])
@pytest.mark.parametrize("top_k", [1, 2])
@pytest.mark.parametrize("bias", [0, 49152])
def test_a_float16_expert_may_exceed_its_type_until_it_is_weighted(device, tokens, top_k, bias):
    w, *inputs = overflowing_layer(tokens, top_k, bias, device)
    assert (moe.experts(*inputs, **w, activation="relu") == 12288 * top_k).all()


@pytest.mark.slow
@formats
@pytest.mark.parametrize("dtype", [BF16, F16], ids=label)
@pytest.mark.parametrize("gated", [True, False], ids=["gated", "plain"])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_every_activation(device, activation, gated, dtype, fp8):
    inputs = routed_tokens(700, HIDDEN, EXPERTS, 2, device, dtype)
    for biases in (False, True):
        w = expert_weights(EXPERTS, HIDDEN, INNER, device, dtype, fp8, gated, biases)
        check_batch_sizes(inputs, w, activation=activation)


@formats
@pytest.mark.parametrize("sizes", [(5, 3, 131, 77), (3, 1, 200, 72), (1, 1, 144, 333), (300, 11, 64, 48)], ids=label)
def test_odd_sizes(device, sizes, fp8):
    experts, top_k, hidden, inner = sizes
    w = expert_weights(experts, hidden, inner, device, fp8=fp8, biases=True)
    check_batch_sizes(routed_tokens(700, hidden, experts, top_k, device), w)


@formats
@pytest.mark.parametrize("option", ["interleaved", "weight_input"])
def test_options(device, option, fp8):
    w, inputs = problem(300, device, fp8, biases=True)
    check_batch_sizes(inputs, w, **{option: True})


@pytest.mark.parametrize("tokens", [1, 300])
def test_fp8_hidden_values_may_pass_the_range_of_float16(device, tokens):
    x, ids = torch.full((tokens, 128), 3.0, dtype=F16, device=device), counts([[0]] * tokens, device)
    gate_up, down = (torch.ones(1, rows, 128, device=device).to(E4M3) for rows in (256, 128))
    y = moe.experts(
        x, ids, torch.ones(tokens, 1, device=device), gate_up, down, None, torch.tensor(2.0**-14, device=device)
    )
    assert (y == 384 * 384 * 128 / 2**14).all()


def test_promoted_accumulation(device):
    w, inputs = problem(300, device, True)
    assert_close(moe.experts(*inputs, **w, fast_accum=False), expected_layer(*inputs, **w), FP8_ERROR)


@pytest.mark.parametrize("tokens", [2, 300])
@pytest.mark.parametrize("weight_input", [False, True])
def test_static_input_scales(device, weight_input, tokens):
    """The scales are small enough to clip, so that a path which ignored one would be far off."""
    w, (x, ids, weights) = problem(tokens, device, True)
    ids, weights = ids[:, :1].fill_(2), weights[:, :1].double()
    first, second = (torch.tensor(scale, device=device) for scale in (2.0**-10, 2.0**-14))

    def project(rows, scale, name):
        q = (rows / scale).clamp(-448, 448).to(E4M3).double() * scale
        return q @ (w[name][2].double() * w[f"{name}_scale"][2, :, None]).T

    gate, up = project(x * (weights if weight_input else 1), first, "gate_up").chunk(2, 1)
    answer = project(torch.nn.functional.silu(gate) * up, second, "down") * (1 if weight_input else weights)
    scales = {"gate_up_input_scale": first, "down_input_scale": second}
    layer = gs.Experts(**w, **scales, weight_input=weight_input)
    assert relative_error(layer(x, ids, weights.float()), answer) < FP8_ERROR / 2
    for name in scales:
        without = moe.experts(x, ids, weights.float(), **w, **scales | {name: None}, weight_input=weight_input)
        assert relative_error(without, answer) > FP8_ERROR


@pytest.mark.parametrize("constants", [{}, {"alpha": 0.7, "limit": 3.0}], ids=["default", "own"])
@pytest.mark.parametrize("activation", CLAMPED)
def test_the_clamp_acts(device, activation, constants):
    w, (x, ids, weights) = problem(100, device, False)
    check_batch_sizes((x * 8, ids, weights), w, biting=True, **options_for(activation, **constants))


@formats
@pytest.mark.parametrize("gated", [True, False], ids=["gated", "plain"])
@pytest.mark.parametrize("activation", CLAMPED)
def test_a_low_clamp_acts_after_the_bias(device, activation, gated, fp8):
    w, inputs = problem(300, device, fp8, gated=gated, biases=True)
    check_batch_sizes(inputs, w, biting=True, activation=activation, limit=1.5)


@pytest.mark.parametrize("shape", ["rows", "column", "experts", "one"])
def test_scale_shapes(device, shape):
    w, inputs = problem(100, device, True)
    for name in ("gate_up_scale", "down_scale"):
        scale = w[name].to(BF16)
        w[name] = {"rows": scale, "column": scale[..., None], "experts": scale[:, 0], "one": scale[0, 0]}[shape]
    check_batch_sizes(inputs, w)


@formats
@batches
@pytest.mark.parametrize("view", VIEWS)
def test_views(device, view, tokens, fp8):
    w, (x, ids, weights) = problem(tokens, device, fp8, biases=True)
    inputs, out = (x, ids.long(), weights.to(BF16)), VIEWS[view](poison(x.clone()))
    moved = {name: VIEWS[view](tensor) for name, tensor in w.items()}
    assert moe.experts(*map(VIEWS[view], inputs), **moved, out=out) is out
    assert_close(out, expected_layer(*inputs, **w), limit(fp8))


@formats
@pytest.mark.parametrize(
    "sizes", [(0, 2, 64, 32), (0, 2, 0, 32), (5, 2, 0, 32), (5, 0, 64, 32), (5, 2, 64, 0)], ids=label
)
def test_zero_sizes(device, sizes, fp8):
    tokens, top_k, hidden, inner = sizes
    w = [
        torch.zeros(4, *shape, device=device).to(E4M3 if fp8 else BF16)
        for shape in ((2 * inner, hidden), (hidden, inner))
    ]
    scales = [torch.ones(4, device=device)] * 2 if fp8 else []
    result = moe.experts(*routed_tokens(tokens, hidden, 4, top_k, device), *w, *scales)
    assert (result.shape, result.dtype) == ((tokens, hidden), BF16)
    assert not result.any()


@formats
@pytest.mark.parametrize("tokens", [1, 8, 300, 5000])
def test_same_bits_twice(device, tokens, fp8):
    w, inputs = problem(tokens, device, fp8)
    first = moe.experts(*inputs, **w)
    poison_freed_memory(device)
    assert first.isfinite().all()
    assert_same_bits(moe.experts(*inputs, **w), first)


@formats
@batches
@pytest.mark.parametrize("weight_input", [False, True])
def test_bad_ids_add_zero(device, weight_input, tokens, fp8):
    w, (x, ids, weights) = problem(tokens, device, fp8, biases=True)
    ids = ids.long()
    ids[0], ids[1::4, 0], ids[2::4, 1], ids[3, 0] = -1, EXPERTS, -1, 2**32 + 1
    weights[(ids < 0) | (ids >= EXPERTS)] = math.nan
    result = moe.experts(x, ids, weights, **w, weight_input=weight_input)
    assert not result[0].any()
    assert_close(result, expected_layer(x, ids, weights, **w, weight_input=weight_input), limit(fp8))
    for bad in (-1, EXPERTS):
        assert not moe.experts(x, torch.full_like(ids, bad), weights, **w, weight_input=weight_input).any()


@formats
@pytest.mark.parametrize("dtype", [BF16, F16], ids=label)
@pytest.mark.parametrize("view", VIEWS)
def test_one_slot_a_token_with_dropped_ids_and_padding(device, view, dtype, fp8):
    w = expert_weights(EXPERTS, HIDDEN, INNER, device, dtype, fp8, biases=True)
    x, ids, weights = routed_tokens(900, HIDDEN, EXPERTS, 1, device, dtype)
    weights, valid, out = torch.rand_like(weights) + 0.5, counts([870], device), VIEWS[view](poison(x.clone()))
    weights[ids < 2] = math.nan
    own = {name: tensor[2:] for name, tensor in w.items()}
    moe.experts(x, ids, weights, **own, first_expert=2, valid_tokens=valid, out=out)
    assert_close(out[:870], expected_layer(x, ids - 2, weights, **own)[:870], limit(fp8))
    assert not bits(out[:870][ids[:870, 0] < 2]).any()
    assert untouched(out[870:])


@formats
@batches
def test_one_expert_takes_every_slot(device, tokens, fp8):
    w, (x, ids, weights) = problem(tokens, device, fp8)
    ids.fill_(4)
    assert_close(moe.experts(x, ids, weights, **w), expected_layer(x, ids, weights, **w), limit(fp8))


@formats
@batches
def test_nan_and_zeros_stay_in_their_token(device, tokens, fp8):
    w, (x, ids, weights) = problem(tokens, device, fp8)
    clean = moe.experts(x, ids, weights, **w)
    x[0, 5], x[1] = math.nan, 0
    result = moe.experts(x, ids, weights, **w)
    assert result[0].isnan().all()
    assert not result[1].any()
    assert_same_bits(result[2:], clean[2:])


@formats
@batches
def test_expert_parallel_halves_sum_to_the_whole(device, tokens, fp8):
    w, inputs = problem(tokens, device, fp8, biases=True)

    def part(own, **options):
        return moe.experts(*inputs, **{name: tensor[own] for name, tensor in w.items()}, **options).float()

    answer = expected_layer(*inputs, **w)
    assert_close(part(slice(3)) + part(slice(3, 6), first_expert=3), answer, limit(fp8))
    even = part(slice(0, 6, 2), expert_map=counts([0, -1, 1, -1, 2], device))
    odd = part(slice(1, 6, 2), expert_map=counts([3, 0, 3, 1, 99, 2], device, torch.int64))
    assert_close(even + odd, answer, limit(fp8))


@formats
@batches
def test_padding_is_zero_or_untouched(device, tokens, fp8):
    w, (x, ids, weights) = problem(tokens, device, fp8, biases=True)
    answer = expected_layer(x, ids, weights, **w)
    for count in (2**32 + 1, tokens - 3, 0, -5):
        used, valid = max(count, 0), counts([count], device, torch.int64)
        x[used:], weights[used:] = math.nan, math.nan
        out, check_guards = guarded(x.shape, x.dtype, device)
        moe.experts(x, ids, weights, **w, valid_tokens=valid, out=out)
        poison_freed_memory(device)
        fresh = moe.experts(x, ids, weights, **w, valid_tokens=valid)
        assert relative_error(fresh[:used], answer[:used]) < limit(fp8)
        assert_same_bits(out[:used], fresh[:used])
        assert not bits(fresh[used:]).any()
        assert untouched(out[used:])
        check_guards()


@pytest.mark.gpu
@formats
@pytest.mark.parametrize("tokens", [8, 140])
def test_one_graph_serves_every_count(tokens, fp8):
    w, (x, ids, weights) = problem(tokens, "cuda", fp8)
    layer, valid = gs.Experts(**w), counts([tokens], "cuda")
    whole = layer(x, ids, weights, valid_tokens=valid)
    assert_close(whole, expected_layer(x, ids, weights, **w), limit(fp8))
    graph, result = capture(lambda: layer(x, ids, weights, valid_tokens=valid))
    layer(*routed_tokens(2000, HIDDEN, EXPERTS, 2, "cuda"))  # a larger eager call must not disturb it
    for count in range(tokens, -1, -1):
        x[count:], weights[count:] = math.nan, math.nan
        valid.fill_(count)
        poison(result)
        graph.replay()
        assert relative_error(result[:count], whole[:count]) < HALF_ERROR, f"{count} valid"
        assert not bits(result[count:]).any()


@formats
def test_the_module_aliases_its_tensors(device, fp8):
    w, inputs = problem(20, device, fp8, biases=True)
    layer = gs.Experts(**w, activation="gelu")
    before = {name: tensor.clone() for name, tensor in w.items()}
    assert_same_bits(layer(*inputs), moe.experts(*inputs, **w, activation="gelu"))
    assert {name: each.data_ptr() for name, each in layer.state_dict().items()} == {
        name: each.data_ptr() for name, each in w.items()
    }
    for name, tensor in w.items():
        assert_same_bits(tensor, before[name])


@pytest.mark.gpu
@formats
@batches
def test_a_held_graph_sees_loaded_weights_and_new_routes(tokens, fp8):
    (w, inputs), (new_w, new_inputs) = (problem(tokens, "cuda", fp8, biases=True) for _ in range(2))
    layer = gs.Experts(**w)
    layer(*inputs)
    graph, result = capture(lambda: layer(*inputs))
    layer.load_state_dict(new_w)
    for tensor, new in zip(inputs, new_inputs, strict=True):
        tensor.copy_(new)
    graph.replay()
    assert_close(result, expected_layer(*new_inputs, **new_w), limit(fp8))


@pytest.mark.gpu
@pytest.mark.large
@formats
def test_more_than_two_billion_elements(fp8):
    w, inputs = expert_weights(16, 7168, 128, "cuda", fp8=fp8), routed_tokens(56000, 7168, 16, 8, "cuda")
    result = moe.experts(*inputs, **w)
    assert result.isfinite().all()
    for part in (slice(0, None, 211), slice(-100, None)):
        assert_close(result[part], expected_layer(*(tensor[part] for tensor in inputs), **w), limit(fp8))


REFUSALS = {
    "x-float32": ({"x": lambda a: a["x"].to(F32)}, TypeError, "x"),
    "x-width": ({"x": lambda a: a["x"][:, :64]}, ValueError, "x|gate_up|down"),
    "ids-float": ({"ids": lambda a: a["ids"].float()}, TypeError, "ids"),
    "ids-tokens": ({"ids": lambda a: a["ids"][:2]}, ValueError, "ids"),
    "weights-shape": ({"weights": lambda a: a["weights"][:, :1]}, ValueError, "weights"),
    "gate_up-rows": ({"gate_up": lambda a: a["gate_up"][:, :100]}, ValueError, "gate_up|down"),
    "down-experts": ({"down": lambda a: a["down"][:2]}, ValueError, "gate_up|down"),
    "down-dtype": ({"down": lambda a: a["down"].to(F32)}, TypeError, "down"),
    "scale-shape": ({"down_scale": lambda a: a["down_scale"][:, :5]}, ValueError, "down_scale"),
    "bias-shape": ({"down_bias": lambda a: a["x"][0]}, ValueError, "down_bias"),
    "input_scale-shape": ({"down_input_scale": lambda a: a["down_scale"]}, ValueError, "down_input_scale"),
    "activation": ({"activation": "tanh"}, ValueError, "activation"),
    "alpha-unused": ({"alpha": 1.0}, ValueError, "alpha"),
    "limit-unused": ({"limit": 7.0}, ValueError, "limit"),
    "expert_map": ({"expert_map": lambda a: a["weights"][0]}, TypeError, "expert_map"),
    "valid_tokens": ({"valid_tokens": 3}, TypeError, "valid_tokens"),
    "out-shape": ({"out": lambda a: a["x"][:2].clone()}, ValueError, "out"),
}


@pytest.mark.parametrize("case", REFUSALS)
def test_wrong_arguments(device, case):
    w, (x, ids, weights) = problem(4, device, True)
    assert_refused(moe.experts, {"x": x, "ids": ids, "weights": weights, **w}, *REFUSALS[case])
