"""Models whose own code reads, or writes, the `weight` of a layer instead of calling it."""

import copy
import io
import pickle

import pytest
import torch
from family_support import output_of, small_config, tiny_family
from model_support import FP8_LOGITS, logits, randomize, token_errors, transformers
from support import BF16, E4M3, F16, F32, assert_same_bits, relative_error
from torch import nn
from torch.nn import functional

import gemmsmith as gs
from gemmsmith._models.recipe import SCHEMES

ERROR = 0.16  # of 4 bits, and far below that of a weight without its scales


@pytest.fixture(autouse=True)
def _inference():
    with torch.no_grad():
        yield


def convert(model, **keywords):
    return gs.convert(model, progress=False, **keywords)


def helper(x, layer):
    return x @ layer.weight.T


READS = {
    "in float32": lambda x, layer: functional.linear(x.float(), layer.weight.type(F32)),
    "as it is": lambda x, layer: functional.linear(x, layer.weight),
    "its type": lambda x, layer: layer(x.float().to(layer.weight.device, layer.weight.dtype)),
    "its data": lambda x, layer: x @ layer.weight.data.t(),
    "some rows": lambda x, layer: x @ layer.weight[3:9].T,
    "in a list": lambda x, layer: x @ torch.cat([layer.weight, layer.weight]).T,
    "by heads": lambda x, layer: torch.einsum("tk,hdk->thd", x, layer.weight.view(2, -1, layer.weight.size(1))),
    "in a function": helper,
    "by its name": lambda x, layer: x @ getattr(layer, "weight").T,  # noqa: B009
}


class Reader(nn.Module):
    def __init__(self, read="in float32"):
        super().__init__()
        self.read, self.layer = read, nn.Linear(160, 136, bias=False, dtype=BF16)

    def forward(self, x):
        return READS[self.read](x, self.layer)

    def another_method(self, x):
        return helper(x, self.layer)


def tokens(device):
    return torch.randn(9, 160, device=device).to(BF16)


@pytest.mark.parametrize("scheme", [each.name for each in SCHEMES])
def test_every_way_of_reading_gives_the_real_weights(device, scheme):
    original, x = Reader().to(device), tokens(device)
    model = convert(copy.deepcopy(original), scheme=scheme)
    assert type(model.layer) is gs.nn.Linear
    for read in READS:
        model.read = original.read = read
        actual, expected = model(x), original(x)
        assert actual.dtype == expected.dtype and 0 < relative_error(actual, expected) < ERROR, read
    with torch.inference_mode():
        assert 0 < relative_error(model.another_method(x), original.another_method(x)) < ERROR


@pytest.mark.parametrize("scheme", ["fp8", "int4_weights"])
def test_copies_casts_and_saves_still_read_rightly(device, scheme, tmp_path):
    model, x = convert(Reader("as it is").to(device), scheme=scheme), tokens(device)
    expected = model(x)
    torch.save(model, file := io.BytesIO())
    gs.nn.save(model, tmp_path / "model")
    for twin in (
        copy.deepcopy(model),
        torch.load(io.BytesIO(file.getvalue()), weights_only=False),
        gs.nn.load(Reader("as it is").to("meta"), tmp_path / "model", device=device),
    ):
        assert_same_bits(twin(x), expected)
    assert b"weight_view" not in pickle.dumps(model)
    assert relative_error(model.to(F16)(x.to(F16)), expected) < 0.01


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scheme", "read"),
    [
        ("int8", "its type"),
        ("fp8_block", "in float32"),
        ("int4_weights", "in float32"),
        ("nvfp4_weights", "in float32"),
    ],
)
def test_a_reader_compiles_and_exports(device, scheme, read):
    if scheme.endswith("_weights") and torch.__version__ < "2.9":
        pytest.skip("this torch cannot trace the unpacking of weights, which reads properties of a named tuple")
    model, x = convert(Reader(read).to(device), scheme=scheme), tokens(device)
    expected = model(x)
    torch.compiler.reset()
    assert_same_bits(torch.compile(model, fullgraph=True, backend="aot_eager")(x), expected)
    assert_same_bits(torch.export.export(model, (x,)).module()(x), expected)
    assert_same_bits(model(x), expected)


def test_programs_and_state_handlers_get_the_stored_weight():
    model = convert(Reader())
    assert model.layer.weight is model.get_buffer("layer.weight") and model.layer.weight.dtype == E4M3
    assert list(model.state_dict()) == ["layer.weight", "layer.weight_scale"]
    assert isinstance(convert(Reader(), scheme="int4_weights").layer.weight, gs.PackedWeight)


@pytest.mark.slow
def test_a_module_that_was_written_for_quantized_layers_stays_right(monkeypatch):
    model, x = convert(Reader("own")), tokens("cpu")
    expected = model.layer(x)
    monkeypatch.setitem(READS, "own", lambda x, layer: gs.linear(x, layer.weight, layer.weight_scale))
    assert_same_bits(model(x), expected)
    torch.compiler.reset()
    for read in (
        lambda x, layer: x.float() @ (layer.weight.float() * layer.weight_scale[:, None]).T,
        lambda x, layer: helper(x, layer) * layer.weight_scale,
    ):
        monkeypatch.setitem(READS, "own", read)
        for call in (model, torch.compile(model, fullgraph=True, backend="eager")):
            assert relative_error(call(x), expected) < 0.04


def test_a_layer_built_by_hand_always_gives_what_it_was_given():
    model, (q, scale) = Reader("in float32"), gs.quantize_rowwise(torch.randn(8, 160))
    model.layer, x = gs.nn.Linear(q, scale), tokens("cpu")
    assert_same_bits(model(x), x.float() @ q.float().T)


def test_hooks_that_move_tensors_during_a_call_move_the_codes(device):
    hooks = pytest.importorskip("accelerate.hooks")
    model, x = convert(Reader("its type").to(device)), tokens(device)
    expected = model(x)
    hook = hooks.AlignDevicesHook(device, offload=True, offload_buffers=True, place_submodules=True)
    assert_same_bits(hooks.add_hook_to_module(model, hook)(x), expected)


@pytest.mark.parametrize(
    "write",
    [
        lambda weight: weight.mul_(2),
        lambda weight: weight.data.copy_(1),
        lambda weight: setattr(weight, "data", weight * 2),
        lambda weight: torch.add(weight, 1, out=weight),
    ],
)
def test_a_write_that_convert_could_not_foresee_raises(write, monkeypatch):
    monkeypatch.setitem(READS, "write", lambda _, layer: write(layer.weight))
    with pytest.raises(RuntimeError, match="name that layer in `ignore`"):
        convert(Reader("write"))(None)


@pytest.mark.slow
def test_rwkv_which_divides_its_weights_before_inference(capsys):
    config = transformers.RwkvConfig(vocab_size=96, hidden_size=64, num_hidden_layers=2, rescale_every=1)
    original = randomize(transformers.RwkvForCausalLM(config).to(BF16))
    model = gs.convert(copy.deepcopy(original), scheme="int8_weights")
    assert "the model writes to the weight" in capsys.readouterr().err
    assert 0 < token_errors(logits(model), logits(original)).median() < FP8_LOGITS


@pytest.mark.slow
def test_longcat_even_with_its_router_quantized(device):
    original = tiny_family("longcat_flash", device)
    model = convert(copy.deepcopy(original), scheme="int8")
    for layer in model.model.layers:
        assert type(layer.mlp.router.classifier) is nn.Linear
        layer.mlp.router.classifier = convert(layer.mlp.router.classifier, scheme="int8")
    assert token_errors(output_of(model), output_of(original)).median() < FP8_LOGITS / 2


@pytest.mark.slow
def test_glm5_next_which_casts_to_the_type_of_a_weight(device):
    if not hasattr(transformers, "Glm5NextTextModel"):
        pytest.skip("this transformers has no GLM-5-Next")
    original = tiny_family("glm5_next", device, num_hidden_layers=4, mlp_layer_types=["sparse"] * 4)
    model = convert(copy.deepcopy(original), ignore=["experts"])
    assert any(name.endswith("weights_proj.weight_scale") for name in model.state_dict())
    assert token_errors(output_of(model), output_of(original)).median() < 2 * FP8_LOGITS


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["fp8", "int8"])
def test_gemma4s_vision_tower(device, scheme):
    config = small_config(transformers.Gemma4VisionConfig, position_embedding_size=8, patch_size=4)
    original = transformers.Gemma4VisionModel._from_config(config, dtype=BF16).to(device).eval()
    pixels, places = torch.rand(1, 36, 48, device=device), torch.cartesian_prod(*[torch.arange(6, device=device)] * 2)
    model = convert(copy.deepcopy(original), scheme=scheme)
    assert isinstance(model.patch_embedder.input_proj, gs.nn.Linear)
    assert 0 < relative_error(model(pixels, places[None])[0], original(pixels, places[None])[0]) < FP8_LOGITS
