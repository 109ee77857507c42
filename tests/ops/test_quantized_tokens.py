"""The expert layer takes tokens that are already quantized, and gives the bits that it gives when it quantizes them."""

from unittest import mock

import pytest
import torch
from moe_support import FP8_ERROR, expected_layer, expert_weights, routed_tokens
from support import BF16, E4M3, F16, F32, VIEWS, assert_refused, assert_same_bits, counts

import gemmsmith as gs
from gemmsmith import moe
from gemmsmith._core import plan
from gemmsmith._ops.moe import experts_plan

EXPERTS, INNER, TOKENS = 3, 128, 37
FORMATS = ["e4m3", "int8", "block", "static"]


@pytest.fixture(autouse=True)
def sorted_path():
    with mock.patch.object(experts_plan, "_path", lambda *_: "sorted"), mock.patch.object(plan, "_plans", {}):
        yield


def quantize(values, kind, block_rows=1):
    if kind == "block":
        return gs.quantize_blockwise(values, block=(block_rows, 128))
    return gs.quantize_rowwise(values, dtype=torch.int8 if kind == "int8" else E4M3)


def problem(device, kind, hidden=256, top_k=2):
    """The layer's tensors, the 16-bit inputs, and the quantized tokens with their scales."""
    w = expert_weights(EXPERTS, hidden, INNER, device, biases=True)
    for name in ("gate_up", "down"):
        w[name], w[f"{name}_scale"] = quantize(w[name], kind, 128)
    x, ids, weights = routed_tokens(TOKENS, hidden, EXPERTS, top_k, device)
    if kind != "static":
        return w, (x, ids, weights), quantize(x, kind)
    scale = torch.tensor([2.0**-6], device=device)
    return w | {"gate_up_input_scale": scale}, (x, ids, weights), ((x.float() / scale).to(E4M3), scale)


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize(("hidden", "activation", "top_k"), [(256, "silu", 2), (2320, "gelu", 1), (139, "silu", 2)])
def test_the_same_bits_fused_and_unfused(device, kind, hidden, activation, top_k):
    w, (x, ids, weights), (q, scale) = problem(device, kind, hidden, top_k)
    layer = gs.Experts(**w, activation=activation, first_expert=1)
    for valid in (None, counts([20], device)):
        expected = layer(x, ids, weights, valid_tokens=valid)
        assert_same_bits(layer(q, ids, weights, valid_tokens=valid, x_scale=scale), expected)


@pytest.mark.parametrize("kind", ["e4m3", "block"])
@pytest.mark.parametrize("hidden", [256, 139])
def test_any_strides_and_types_of_scales(device, kind, hidden):
    w, (_, *routing), (q, scale) = problem(device, kind, hidden)
    scale = scale.bfloat16().float().reshape(TOKENS, -1)
    expected = moe.experts(q, *routing, **w, x_scale=scale)
    for view in VIEWS.values():
        assert_same_bits(moe.experts(view(q), *routing, **w, x_scale=view(scale)), expected)
    assert_same_bits(moe.experts(q, *routing, **w, x_scale=scale.bfloat16()), expected)


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("hidden", [256, 139])
def test_the_routing_weight_scales_the_input(device, kind, hidden):
    w, (x, ids, weights), (q, scale) = problem(device, kind, hidden)
    y = moe.experts(q, ids, weights, **w, x_scale=scale, weight_input=True)
    w.pop("gate_up_input_scale", None)
    if kind == "block":
        for name in ("gate_up", "down"):
            spread = w.pop(f"{name}_scale").repeat_interleave(128, 1).repeat_interleave(128, 2)
            w[name] = w[name].float() * spread[:, : w[name].shape[1], : w[name].shape[2]]
    answer = expected_layer(x, ids, weights, **w, weight_input=True)
    assert (y - answer).norm() < FP8_ERROR * answer.norm()


def test_the_type_of_the_result(device):
    w, (x, *routing), (q, scale) = problem(device, "e4m3")
    exact = moe.experts(x, *routing, **w, out=torch.empty_like(x, dtype=F32))
    for dtype in (BF16, F16, F32):
        assert_same_bits(moe.experts(x, *routing, **w, out_dtype=dtype), exact.to(dtype))
        assert_same_bits(moe.experts(q, *routing, **w, x_scale=scale, out_dtype=dtype), exact.to(dtype))


REFUSALS = {
    "no-scale": ({"x_scale": None}, TypeError, "x_scale"),
    "not-quantized": ({"x": lambda a: a["x"].bfloat16()}, ValueError, "x_scale"),
    "other-codes": ({"x": lambda a: a["x"].view(torch.int8)}, TypeError, "x"),
    "blocks": ({"x_scale": lambda a: a["x_scale"][:, None].expand(-1, 2)}, ValueError, "x_scale"),
    "out_dtype": ({"out_dtype": E4M3}, TypeError, "out_dtype"),
}


@pytest.mark.parametrize("case", REFUSALS)
def test_wrong_arguments(device, case):
    w, (_, ids, weights), (q, scale) = problem(device, "e4m3")
    assert_refused(moe.experts, {"x": q, "ids": ids, "weights": weights, "x_scale": scale, **w}, *REFUSALS[case])
