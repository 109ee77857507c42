"""Experts are known by what their gate computes."""

import copy
import random

import pytest
import torch
from model_support import tiny_model
from moe_support import HALF_ERROR, routed_tokens
from support import BF16, F16, F32, assert_same_bits, relative_error
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.nn import functional

import gemmsmith as gs
import gemmsmith.transformers
from gemmsmith._models import gates


class Gate(nn.Module):
    def __init__(self, function, interleaved=False):
        super().__init__()
        self.function, self.interleaved = function, interleaved

    def _apply_gate(self, both):
        return self.function(*((both[:, ::2], both[:, 1::2]) if self.interleaved else both.chunk(2, -1)))


def probe(function, interleaved=False):
    return gates.gate_of(Gate(function, interleaved), "_apply_gate", True, 24)


@pytest.mark.parametrize("seed", range(8))
def test_the_constants_of_clamped_gates_are_found(seed):
    draw = random.Random(seed)
    alpha, limit, interleaved = round(draw.uniform(0.5, 3), 3), round(2 ** draw.uniform(-1, 9), 2), seed % 2 == 1

    def swiglu(gate, up):
        return (gate := gate.clamp(max=limit)) * (alpha * gate).sigmoid() * (up.clamp(-limit, limit) + 1)

    def silu(gate, up):
        return functional.silu(gate.float().clamp(max=limit)) * up.float().clamp(-limit, limit)

    assert probe(swiglu, interleaved) == ("swiglu_clamped", interleaved, alpha, limit)
    assert probe(silu, interleaved) == ("silu_clamped", interleaved, None, pytest.approx(limit, rel=1e-5))


NEAR_MISSES = {
    "the halves swapped": lambda gate, up: functional.silu(up) * gate,
    "the clamp after the activation": lambda gate, up: functional.silu(gate).clamp(max=7) * up.clamp(-7, 7),
    "only the gate clamped": lambda gate, up: functional.silu(gate.clamp(max=1000)) * up,
    "the gate clamped below too": lambda gate, up: functional.silu(gate.clamp(-7, 7)) * up.clamp(-7, 7),
    "two limits": lambda gate, up: functional.silu(gate.clamp(max=7)) * up.clamp(-8, 8),
    "a clamped product": lambda gate, up: (functional.silu(gate) * up).clamp(-30000, 30000),
    "a factor": lambda gate, up: 1.001 * functional.silu(gate) * up,
    "quick GELU": lambda gate, up: gate * (1.702 * gate).sigmoid() * up,
    "a norm": lambda gate, up: functional.silu(gate) * functional.rms_norm(up, up.shape[-1:]),
    "another order of columns": lambda gate, up: functional.silu(gate) * up.flip(-1),
    "an error": lambda gate, up: gate @ up,
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_gate_that_is_nearly_ours_is_not_ours(name):
    assert probe(NEAR_MISSES[name]) is None


def test_the_two_gelus_are_told_apart():
    assert probe(lambda gate, up: functional.gelu(gate) * up).activation == "gelu"
    assert probe(lambda gate, up: functional.gelu(gate, approximate="tanh") * up).activation == "gelu_tanh"


def test_a_gate_with_parameters_is_not_ours_whatever_their_values():
    module = nn.Module()
    module.act_fn = nn.PReLU(init=0)
    assert gates.gate_of(module, "act_fn", False, 8) is None


def test_the_probe_runs_once_in_any_mode_and_draws_no_random_numbers():
    calls, state = [], torch.get_rng_state()
    module = Gate(lambda gate, up: calls.append(1) or functional.silu(gate) * up)
    with torch.device("meta"), FakeTensorMode(), torch.autocast("cpu"):
        assert gates.gate_of(module, "_apply_gate", True, 8).activation == "silu"
    count = len(calls)
    assert gates.gate_of(copy.deepcopy(module), "_apply_gate", True, 8).activation == "silu"
    assert len(calls) == count and torch.equal(torch.get_rng_state(), state)


def plugged(family, device, dtype=BF16, **settings):
    """A model's experts on our kernels, and their twin in float32 on transformers' code."""
    module = tiny_model(family, device, dtype, layers=1, **settings).model.layers[0].mlp.experts
    exact = copy.deepcopy(module).float()
    module.config._experts_implementation = "gemmsmith"
    return module, exact


@torch.no_grad()
def test_a_setting_that_changes_after_the_first_call_is_followed(device):
    (module, exact), (x, ids, weights) = plugged("gpt_oss", device), routed_tokens(20, 64, 4, 2, device)
    for limit in (7.0, 0.5):
        module.limit = exact.limit = limit
        assert relative_error(module(x, ids, weights), exact(x.float(), ids.long(), weights)) < HALF_ERROR
    module, exact = plugged("olmoe", device)
    for activation in (nn.GELU(), nn.ReLU(), functional.silu, nn.Mish()):
        for each in (module, exact):
            del each.act_fn
            each.act_fn = activation
        assert relative_error(module(x, ids, weights), exact(x.float(), ids.long(), weights)) < 2 * HALF_ERROR


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [None, True])
@torch.no_grad()
def test_layers_share_compiled_code_only_if_their_gates_agree(device, dynamic):
    (first, _), inputs, graphs = plugged("gpt_oss", device), routed_tokens(20, 64, 4, 2, device), []
    layers = [first, *(copy.deepcopy(first) for _ in range(3))]
    layers[2].limit, layers[3].limit = 0.5, 0.75
    torch.compiler.reset()
    gates._cached_gate.cache_clear()
    call = torch.compile(
        lambda layer: layer(*inputs), fullgraph=True, dynamic=dynamic, backend=lambda g, _: graphs.append(g) or g
    )
    for layer in layers:
        assert_same_bits(call(layer), layer(*inputs))
    assert len(graphs) == 3
    together = torch.compile(lambda: [layer(*inputs) for layer in layers], fullgraph=True, backend="eager")()
    for layer, result in zip(layers, together, strict=True):
        assert_same_bits(result, layer(*inputs))


@pytest.mark.slow
@pytest.mark.parametrize("activation", ["gelu", "gelu_pytorch_tanh", "gelu_python", "relu2", "mish"])
@torch.no_grad()
def test_activations_that_hold_functions_compile(device, activation):
    (module, _), inputs = plugged("olmoe", device, hidden_act=activation), routed_tokens(20, 64, 4, 2, device)
    torch.compiler.reset()
    assert_same_bits(torch.compile(module, fullgraph=True, backend="aot_eager")(*inputs), module(*inputs))


@pytest.mark.parametrize("activation", ["silu", "mish"])
@pytest.mark.parametrize(("own", "autocast"), [(F16, BF16), (BF16, F16), (F32, F16)], ids=str)
@torch.no_grad()
def test_experts_of_one_type_under_autocast_to_another(device, own, autocast, activation):
    module, exact = plugged("olmoe", device, own, hidden_act=activation)
    x, ids, weights = routed_tokens(20, 64, 4, 2, device)
    expected = exact(x.float(), ids.long(), weights)
    converted = gs.convert(copy.deepcopy(module), scheme="int8", progress=False) if activation == "silu" else None
    for dtype in (BF16, F16, F32):
        with torch.autocast(device, autocast):
            y = module(x.to(dtype), ids, weights)
            assert y.dtype == dtype and relative_error(y, expected) < 2 * HALF_ERROR
            assert converted is None or relative_error(converted(x.to(dtype), ids, weights), expected) < 0.04
