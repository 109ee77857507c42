"""What autograd refuses, notices and keeps."""

from functools import partial

import pytest
import torch
from autograd_support import normal
from moe_support import expert_weights, routed_tokens
from support import (
    BF16,
    E4M3,
    assert_same_bits,
    bits,
    counts,
    operand,
)
from torch.autograd import forward_ad

import gemmsmith as gs
from gemmsmith import moe


def without_gradient(device):
    """For each case: a tensor, the name that it has in the call, and the call."""
    (x, x_scale), (q, scale) = operand((8, 32), BF16, device), operand((8, 32), E4M3, device)
    index, sizes = torch.arange(8, device=device), counts([8], device)
    w, (_, ids, weights) = expert_weights(3, 32, 16, device, fp8=True), routed_tokens(8, 32, 3, 2, device)
    return {
        "quantize": (x, "x", lambda t: gs.quantize_rowwise(t)[1]),
        "fp8 operand": (q, "w", lambda t: gs.gemm(q.detach(), t)),
        "fp8 group": (q, "x", lambda t: gs.grouped_gemm(t, q.detach()[None], group_sizes=sizes)),
        "scale": (x_scale, "x_scale", lambda t: gs.gemm(x, x, t)),
        "linear": (q, "w", lambda t: gs.linear(x, t, scale)),
        "linear's scale": (scale, "w_scale", lambda t: gs.linear(x, q, t)),
        "fp8 layer": (w["down"], "down", lambda t: moe.experts(x, ids, weights, **w | {"down": t})),
        "routing of codes": (weights, "weights", lambda t: moe.experts(q, ids, t, **w, x_scale=scale)),
        "gather": (x, "x", lambda t: moe.gather(t, index, out_dtype=E4M3)[0].float()),
        "activate": (x, "gate", lambda t: moe.activate(t, out_dtype=E4M3)[1]),
    }


@pytest.mark.parametrize("case", without_gradient("cpu"))
def test_a_missing_gradient_raises_when_it_is_asked_for(device, case):
    tensor, name, function = without_gradient(device)[case]
    expected = function(tensor)
    result = function(tensor.requires_grad_())
    assert_same_bits(result.detach(), expected)
    with pytest.raises(RuntimeError, match=f"has no gradient for {name}:"):
        result.sum().backward()


@pytest.mark.parametrize("case", ["fp8", "int4", "experts"])
def test_weights_from_inference_mode_run_and_only_the_backward_pass_raises(device, case):
    x, ids, weights = routed_tokens(8, 128, 3, 2, device)
    with torch.inference_mode():
        if case == "experts":
            layer = partial(moe.experts, ids=ids, weights=weights, **expert_weights(3, 128, 16, device, fp8=True))
        else:
            linear = torch.nn.Linear(128, 16, device=device, dtype=BF16)
            layer = gs.convert(linear, scheme="fp8" if case == "fp8" else "int4_weights")
        expected = layer(x)
    y = layer(x.requires_grad_())
    assert_same_bits(y.detach(), expected)
    with pytest.raises(RuntimeError, match=r"no gradient for \w+: (w|gate_up) was made in inference mode"):
        y.sum().backward()


@pytest.mark.parametrize("recompute", [False, True])
def test_the_expert_layer_says_that_it_has_no_second_derivative(device, recompute):
    x, ids, weights = routed_tokens(8, 32, 3, 2, device)
    y = moe.experts(x.requires_grad_(), ids, weights, **expert_weights(3, 32, 16, device), recompute=recompute)
    (dx,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="experts has no second derivative"):
        dx.sum().backward()


def test_a_bias_beside_fp8_has_a_gradient(device):
    x, (q, scale) = normal(8, 32, device=device), operand((16, 32), E4M3, device)
    bias = torch.zeros(16, device=device, requires_grad=True)
    (gs.linear(x, q, scale, bias=bias).sum() + gs.gemm(q, q, bias=bias).sum()).backward()
    assert bias.grad.tolist() == [24] * 16


def test_out_is_refused_before_it_is_written(device):
    x, out = normal(8, 8, device=device).requires_grad_(), torch.zeros(8, 8, dtype=BF16, device=device)
    for call in (lambda: gs.gemm(x, x, out=out), lambda: moe.scatter_add(x, torch.arange(8, device=device), out=out)):
        with pytest.raises(RuntimeError, match="no gradient when it writes to out"):
            call()
        assert not bits(out).any()
        with torch.no_grad():
            assert call().any()
        out.zero_()


def test_overwriting_a_saved_tensor_is_noticed(device):
    x, w = normal(8, 8, device=device), normal(8, 8, device=device)
    y = gs.gemm(x, w.clone().requires_grad_())
    gs.gemm(w, w, out=x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()
    with torch.inference_mode():
        assert gs.gemm(w, w, out=torch.zeros_like(w)).any()


def test_an_input_is_not_kept_for_a_frozen_weight(device):
    leaf, w = normal(8, 8, device=device).requires_grad_(), normal(8, 8, device=device)
    x = leaf * 1
    y = gs.gemm(x, w)
    x.zero_()
    y.backward(w)
    assert_same_bits(leaf.grad, gs.gemm(w, w.T))


def test_forward_mode_raises(device):
    x = normal(8, 8, device=device)
    with forward_ad.dual_level():
        assert gs.gemm(x, x).any()
        with pytest.raises(RuntimeError, match="forward-mode"):
            gs.gemm(forward_ad.make_dual(x, x), x)


def test_wrong_arguments_are_named_in_training_too(device):
    x = normal(8, 8, device=device).requires_grad_()
    with pytest.raises(TypeError, match="fast_accum"):
        gs.gemm(x, x, fast_accum=1)
    with pytest.raises(TypeError, match="bias must be a tensor"):
        gs.gemm(x, x, bias=1.0)
