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
SCHEMES = [pytest.param(name, marks=[pytest.mark.packed] * (name != "int8")) for name in ERRORS]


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
    for target in (network().to("meta"), gs.convert(network(), scheme="int4_weights", progress=False)):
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
    with pytest.warns(UserWarning, match="layers in fp8 stay so"):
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
