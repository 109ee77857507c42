"""The expert layer in FP8, against the float64 results of the unquantized layer."""

import copy
from functools import partial

import pytest
import torch
from autograd_support import check_gradients, gradients
from fp8_support import LAYER_ERROR, experts, layer_problem, only_with_kernels  # noqa: F401
from moe_support import expected_layer
from support import BF16, E4M3, F16, F32, assert_same_bits, counts, guarded, relative_error, untouched

import gemmsmith as gs
from gemmsmith._tools.check import fp8_training

SMOOTH = ["silu", "gelu", "gelu_tanh", "relu2", "swiglu_clamped", "silu_clamped"]
LAYERS = {
    **{name: ({}, {"activation": name}) for name in SMOOTH},
    "odd sizes": ({"hidden": 203, "inner": 75}, {}),
    "no whole blocks": ({"hidden": 264, "inner": 200}, {}),
    "one block": ({"hidden": 128, "inner": 64}, {}),
    "one expert each": ({"top_k": 1, "tokens": 600}, {}),
    "biases": ({"biases": True}, {}),
    "ungated": ({"gated": False}, {"activation": "gelu"}),
    "gpt-oss": ({"biases": True}, {"activation": "swiglu_clamped", "interleaved": True}),
    "llama 4": ({}, {"weight_input": True}),
    "float16": ({"dtype": F16, "biases": True}, {}),
    "float32": ({"dtype": F32}, {}),
}


@pytest.mark.parametrize("name", LAYERS)
def test_the_result_and_every_gradient(device, name):
    (ids, tensors), options = layer_problem(device, **LAYERS[name][0]), LAYERS[name][1]
    layer, formula = partial(experts, ids=ids, **options), partial(expected_layer, ids=ids, **options)
    y = layer(**tensors)
    assert y.dtype == tensors["x"].dtype and 0.02 < relative_error(y, formula(**tensors)) < LAYER_ERROR
    found = check_gradients(layer, formula, tensors, LAYER_ERROR)
    assert not any(found[each][3].any() for each in found if each not in ("x", "weights"))
    assert not found["weights"][ids < 0].any()


def test_relu_passes_the_gradient_where_the_quantized_gate_is_positive(device):
    """Rounding moves a gate near zero across the kink, so these are far from it."""
    ids, tensors = layer_problem(device, biases=True)
    tensors["gate_up_bias"][:, :128] = tensors["gate_up_bias"][:, :128].sign() * 6
    layer, formula = (partial(each, ids=ids, activation="relu") for each in (experts, expected_layer))
    check_gradients(layer, formula, tensors, LAYER_ERROR)


def with_outliers(values, kind):
    factors = torch.ones_like(values)
    if kind == "elements":
        factors[torch.rand_like(values) < 0.002] = 1000
    elif kind == "tokens":
        factors[::37] = 1e4
    elif kind == "channels":
        factors[:, ::37] = 1000
    return values * factors


@pytest.mark.parametrize("size", [1, 1e-9, 1e-25])
@pytest.mark.parametrize("outliers", [None, "elements", "tokens", "channels"])
def test_tiny_gradients_and_outliers(device, outliers, size):
    ids, tensors = layer_problem(device, tokens=1200)
    upstream = with_outliers(torch.randn_like(tensors["x"]) * size, outliers)
    found = gradients(partial(experts, ids=ids), tensors, upstream)
    exact = {name: each.double() for name, each in tensors.items()}
    for name, expected in gradients(partial(expected_layer, ids=ids), exact, upstream).items():
        assert relative_error(found[name], expected) < LAYER_ERROR, name


@pytest.mark.gpu
def test_the_step_of_the_check_command():
    fp8_training.check_step()


def test_tiny_tokens_have_no_floor_either(device):
    ids, tensors = layer_problem(device)
    tensors["x"] *= 1e-9
    assert relative_error(experts(ids=ids, **tensors), expected_layer(ids=ids, **tensors)) < LAYER_ERROR


def test_two_runs_have_the_same_bits_and_so_has_one_without_gradients(device):
    ids, tensors = layer_problem(device, tokens=1200)
    first, second = (gradients(partial(experts, ids=ids), copy.deepcopy(tensors), tensors["x"]) for _ in range(2))
    for name in tensors:
        assert_same_bits(first[name], second[name])
    y = experts(ids=ids, **tensors)
    assert_same_bits(experts(ids=ids, **tensors | {"x": tensors["x"].detach().requires_grad_()}).detach(), y)


@pytest.mark.parametrize("weight_input", [False, True])
@pytest.mark.parametrize("recompute", [False, True])
def test_each_gradient_alone_is_as_among_all(device, recompute, weight_input):
    ids, tensors = layer_problem(device, tokens=100, biases=True)
    layer = partial(experts, ids=ids, weight_input=weight_input)
    for name, expected in gradients(layer, tensors, tensors["x"]).items():
        alone = partial(layer, **tensors, recompute=recompute)
        assert relative_error(gradients(alone, {name: tensors[name]}, tensors["x"])[name], expected) < 0.01, name


def test_transposed_weights_get_transposed_gradients(device):
    ids, tensors = layer_problem(device)
    flipped = tensors | {name: tensors[name].mT.contiguous().mT for name in ("gate_up", "down")}
    found, expected = (gradients(partial(experts, ids=ids), each, tensors["x"]) for each in (flipped, tensors))
    for name, tensor in flipped.items():
        assert found[name].stride() == tensor.stride() and relative_error(found[name], expected[name]) < 0.001


def test_padding_tokens_and_foreign_experts_add_nothing(device):
    ids, tensors = layer_problem(device)
    expert_map, valid, upstream = (
        counts([4, -1, 0, 3, 1], device),
        counts([250], device),
        torch.randn_like(tensors["x"]),
    )
    local = expert_map[ids].where(ids >= 0, -1)[:250]
    short = {name: (each[:250] if name in ("x", "weights") else each).double() for name, each in tensors.items()}
    expected = gradients(partial(expected_layer, ids=local), short, upstream[:250])
    tensors["x"][250:] = tensors["weights"][250:] = upstream[250:] = torch.nan
    layer = partial(experts, ids=ids, expert_map=expert_map, valid_tokens=valid)
    for name, found in gradients(layer, tensors, upstream).items():
        used = len(expected[name])
        assert relative_error(found[:used], expected[name]) < LAYER_ERROR and not found[used:].any(), name
    out, check_guards = guarded(upstream.shape, BF16, device)
    assert layer(**tensors, out=out) is out and untouched(out[250:])
    assert_same_bits(out[:250], layer(**tensors)[:250])
    check_guards()


@pytest.mark.parametrize(("tokens", "inner"), [(0, 128), (4, 0), (1, 128)])
def test_a_layer_with_nothing_to_do(device, tokens, inner):
    ids, tensors = layer_problem(device, tokens=tokens, inner=inner)
    layer = partial(experts, ids=ids - 9 * (tokens == 1))
    assert not layer(**tensors).any()
    for name, found in gradients(layer, tensors, tensors["x"]).items():
        assert found.shape == tensors[name].shape and not found.any()


def test_the_module_has_the_state_of_a_16_bit_one(device):
    ids, tensors = layer_problem(device)
    parameters = [torch.nn.Parameter(tensors[name].float()) for name in ("gate_up", "down")]
    module = gs.Experts(*parameters, precision="fp8")
    with torch.autocast(device, BF16):
        y = module(tensors["x"].float(), ids, tensors["weights"])
    y.sum().backward()
    assert_same_bits(y.detach(), experts(ids=ids, **tensors))
    assert all(each.grad.dtype == F32 for each in parameters) and "precision=fp8" in repr(module)
    assert module.state_dict().keys() == gs.Experts(*parameters).state_dict().keys()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda t: {"precision": "int8"}, ValueError, "precision must be one of fp8"),
        (lambda t: {"down_scale": torch.ones(())}, ValueError, "down_scale must be None"),
        (lambda t: {"down": t["down"].to(E4M3)}, TypeError, "quantizes down itself"),
        (lambda t: {"down": gs.PackedWeight.quantize(t["down"], "int4")}, TypeError, "PackedWeight"),
        (lambda t: {"down": t["down"][:2]}, ValueError, "gate_up must be"),
    ],
)
def test_a_wrong_layer_is_refused(change, error, message):
    ids, tensors = layer_problem("cpu", tokens=4)
    x, weights = tensors.pop("x"), tensors.pop("weights")
    for make in (gs.Experts, partial(gs.moe.experts, x, ids, weights)):
        with pytest.raises(error, match=message):
            make(**tensors | {"precision": "fp8"} | change(tensors))
