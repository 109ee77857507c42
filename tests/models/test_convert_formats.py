"""Models in int8 and with packed weights: converted, cast, saved and loaded."""

import copy

import pytest
import torch
from model_support import logits, tiny_model, token_errors
from packed_support import packed
from support import BF16, F16, assert_same_bits, relative_error
from torch import nn

import gemmsmith as gs
from gemmsmith.transformers import from_pretrained

ERRORS = {"int8": 0.02, "int8_weights": 0.012, "fp8_weights": 0.05, "int4_weights": 0.16}  # of two layers
SCHEMES = list(ERRORS)


def network(dtype=BF16):
    shared = nn.Linear(136, 136)
    return nn.Sequential(shared, nn.ReLU(), shared, nn.Linear(136, 40, bias=False)).to(dtype)


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("dtype", [BF16, F16, torch.float32])
@torch.no_grad()
def test_a_network_converts_saves_and_loads(device, scheme, dtype, tmp_path):
    model, x = network(dtype).to(device), torch.randn(50, 136, device=device).to(dtype)
    expected = model(x)
    y = gs.convert(model, scheme=scheme, progress=False)(x)
    assert y.dtype == dtype and 0.004 < relative_error(y, expected) < ERRORS[scheme]
    assert_same_bits(gs.convert(model, scheme=scheme, progress=False)(x), y)
    gs.nn.save(model, tmp_path / "model")
    other = gs.convert(network(), scheme="int4_weights", progress=False)
    for target in (network().to("meta"), copy.deepcopy(other).to("meta"), other):
        loaded = gs.nn.load(target, tmp_path / "model", device=device)
        assert loaded[0] is loaded[2]
        assert_same_bits(loaded(x), y)
    halved = copy.deepcopy(model).half()
    assert relative_error(halved(x.half()), expected) < ERRORS[scheme]
    gs.nn.save(halved, tmp_path / "model")
    assert_same_bits(gs.nn.load(network(), tmp_path / "model", device=device)(x.half()), halved(x.half()))
    with torch.autocast(device, F16):
        assert relative_error(model(x.float()), expected) < ERRORS[scheme]
    assert relative_error(model.type(torch.float32)(x.float()), expected) < ERRORS[scheme]


@pytest.mark.parametrize("scheme", [SCHEMES[0], SCHEMES[3]])
@pytest.mark.parametrize("family", ["phimoe", "gpt_oss"])
def test_a_transformers_model_converts_saves_and_loads(device, family, scheme, tmp_path):
    model = tiny_model(family, device)
    expected = logits(model)
    found = logits(gs.convert(model, scheme=scheme, progress=False))
    assert isinstance(model.model.layers[0].mlp.experts, gs.Experts)
    assert token_errors(found, expected).median() < 2 * ERRORS[scheme]
    model.save_pretrained(tmp_path)
    assert_same_bits(logits(from_pretrained(tmp_path, device=device)), found)
    assert token_errors(logits(from_pretrained(tmp_path, device=device, dtype=F16)), found).median() < 0.04


def holder(n=8):
    experts = gs.Experts(packed((2, 16, 40), "int4", BF16, "cpu", 32), packed((2, 40, 8), "int8", BF16, "cpu"))
    return nn.ModuleDict({"w": packed((n, 40), "fp8", F16, "cpu"), "experts": experts})


def test_any_module_that_holds_packed_weights_saves_and_loads(tmp_path):
    model, other = holder(), holder(n=9)
    gs.nn.save(model, tmp_path / "model")
    state = gs.nn.load(holder(), tmp_path / "model").state_dict()
    for name, tensor in model.state_dict().items():
        assert_same_bits(state[name], tensor)
    with pytest.raises(ValueError, match=r"w must be shaped \[9, 40\]"):
        gs.nn.load(other, tmp_path / "model")
    assert torch.equal(other.experts.down.dequantize(), other.experts.down.expected)


def test_layers_of_another_scheme_are_named():
    model = gs.convert(network(), progress=False)
    with pytest.warns(UserWarning, match="layers in fp8_rowwise stay so"):
        gs.convert(model, scheme="int4_weights", progress=False)


def test_a_layer_without_memory_loads_later():
    source = gs.nn.Linear(packed((8, 40), "int8", BF16, "cpu"))
    layer = gs.nn.Linear(gs.PackedWeight.quantize(torch.empty(8, 40, device="meta"), "int8"))
    layer.load_state_dict(source.state_dict(), assign=True)
    assert torch.equal(layer.weight.dequantize(), source.weight.expected)


def test_refusals():
    w = packed((8, 40), "int4", BF16, "cpu")
    with pytest.raises(ValueError, match="weight_scale"):
        gs.nn.Linear(w, torch.ones(8))
    with pytest.raises(ValueError, match=r"weight must be shaped \[N, K\], not \[2, 8, 40\]"):
        gs.nn.Linear(packed((2, 8, 40), "int4", BF16, "cpu"))
    scaled = gs.Experts(torch.ones(2, 8, 4, dtype=BF16), torch.ones(2, 4, 4, dtype=BF16), None, torch.ones(2))
    with pytest.raises(ValueError, match="down_scale"):
        gs.convert(scaled, scheme="int4_weights")
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(131072, 1))
    with pytest.raises(ValueError, match="131071"):
        gs.convert(model, scheme="int8")
    assert type(model[0]) is nn.Linear


def rowwise(kind, dtype):
    (w, w_scale), (down, down_scale) = (gs.quantize_rowwise(torch.randn(2, 8, k), dtype=dtype) for k in (8, 4))
    return gs.nn.Linear(w[0], w_scale[0]) if kind == "linear" else gs.Experts(w, down, w_scale, down_scale)


@pytest.mark.parametrize("kind", ["linear", "experts"])
@pytest.mark.parametrize("step", [1, -1])
def test_int8_and_fp8_codes_are_never_cast_to_each_other(kind, step):
    layer, other = (rowwise(kind, dtype) for dtype in (torch.int8, torch.float8_e4m3fn)[::step])
    before = copy.deepcopy(layer.state_dict())
    with pytest.raises(RuntimeError, match=r"is torch\.\w+, but the layer holds torch"):
        layer.load_state_dict(other.state_dict())
    for name, tensor in layer.state_dict().items():
        assert_same_bits(tensor, before[name])
    layer.load_state_dict(other.state_dict(), assign=True)
    for name, tensor in layer.state_dict().items():
        assert_same_bits(tensor, other.state_dict()[name])


def test_packed_experts_and_bare_weights_load_from_the_meta_device(tmp_path):
    gate_up, down = (gs.PackedWeight.quantize(torch.randn(2, 8, k), "int4") for k in (8, 4))
    for module in (gs.Experts(gate_up, down), nn.Sequential(down)):
        gs.nn.save(module, tmp_path / "model")
        loaded = gs.nn.load(copy.deepcopy(module).to("meta"), tmp_path / "model")
        for name, tensor in module.state_dict().items():
            assert_same_bits(loaded.state_dict()[name], tensor)


def test_a_layer_of_no_experts_loads(tmp_path):
    gate_up, down = (torch.empty(0, n, 8, dtype=torch.float8_e4m3fn) for n in (16, 8))
    layer = gs.Experts(gate_up, down, torch.empty(0, 1, 1), torch.empty(0, 1, 1))
    gs.nn.save(layer, tmp_path / "model")
    assert gs.nn.load(layer, tmp_path / "model").down.shape == (0, 8, 8)


def test_wrong_arguments_beside_packed_weights_are_named():
    weight = gs.PackedWeight.quantize(torch.randn(8, 8), "int4")
    with pytest.raises(TypeError, match=r"state must be a dict .* not PackedWeight"):
        gs.PackedWeight.from_state_dict(weight)
    with pytest.raises(TypeError, match="prefix must be a string"):
        gs.PackedWeight.from_state_dict(weight.state_dict(), None)
    with pytest.raises(ValueError, match="header is on the meta device"):
        gs.PackedWeight.from_state_dict({name: each.to("meta") for name, each in weight.state_dict().items()})
    with pytest.raises(TypeError, match="x must have 16 bits"):
        gs.linear(torch.ones(1, 8), weight)
