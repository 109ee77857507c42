"""gemmsmith.nn.Linear, convert, save and load."""

import copy
import gc
import json
import random
import subprocess
import sys
import weakref

import pytest
import torch
from model_support import FAMILIES, FP8_LOGITS, logits, tiny_model, token_errors, transformers
from moe_support import FP8_ERROR, expert_weights, quantized, routed_tokens
from safetensors import safe_open
from safetensors.torch import save_file
from support import BF16, E4M3, F16, F32, assert_same_bits, capture, relative_error
from torch import nn

import gemmsmith as gs
from gemmsmith._models.recipe import Recipe


@pytest.fixture(autouse=True)
def _inference():
    with torch.no_grad():
        yield


def convert(model, **keywords):
    return gs.convert(model, progress=False, **keywords)


def mlp(device="cpu", dtype=BF16):
    return nn.Sequential(nn.Linear(48, 80), nn.ReLU(), nn.LayerNorm(80), nn.Linear(80, 33, False)).to(device, dtype)


def converted_names(model):
    return [name for name, each in model.named_modules() if isinstance(each, gs.nn.Linear | gs.Experts)]


@pytest.mark.parametrize("keywords", [{}, {"scale_ub": 0.5}, {"fast_accum": False}, {"input_scale": 0.002}], ids=str)
def test_linear_is_the_operator_on_aliased_tensors(device, keywords):
    (q, scale), bias = quantized(torch.randn(40, 64, device=device)), torch.randn(40, device=device)
    if "input_scale" in keywords:
        keywords = {"input_scale": torch.tensor(keywords["input_scale"], device=device)}
    layer, x = gs.nn.Linear(q, scale, bias, **keywords), torch.randn(2, 70, 64, device=device).to(BF16)
    scale *= 2
    assert_same_bits(layer(x), gs.linear(x, q, scale, bias=bias, **keywords))
    assert (layer.in_features, layer.out_features) == (64, 40)


@pytest.mark.parametrize(
    ("changes", "error", "name"),
    [
        ({"weight": torch.zeros(4, 8)}, TypeError, "weight"),
        ({"weight": 4}, TypeError, "weight"),
        ({"weight_scale": None}, TypeError, "weight_scale"),
        ({"weight_scale": torch.ones(3)}, ValueError, "weight_scale"),
        ({"bias": torch.ones(8)}, ValueError, "bias"),
        ({"input_scale": torch.ones(2)}, ValueError, "input_scale"),
        ({"input_scale": torch.ones(1), "scale_ub": 1.0}, ValueError, "scale_ub"),
        ({"scale_ub": 0}, ValueError, "scale_ub"),
        ({"fast_accum": 1}, TypeError, "fast_accum"),
    ],
)
def test_linear_refuses(changes, error, name):
    with pytest.raises(error, match=name):
        gs.nn.Linear(**({"weight": torch.zeros(4, 8).to(E4M3), "weight_scale": torch.ones(4)} | changes))


@pytest.mark.parametrize("seed", range(8))
def test_any_linear_layer_converts(device, seed):
    draw = random.Random(seed)
    k, n, dtype = draw.randint(16, 200), draw.randint(16, 200), draw.choice([BF16, F16, F32])
    layer = nn.Linear(k, n, draw.random() < 0.5, device, dtype)
    x = torch.randn(*[draw.randint(2, 9) for _ in range(draw.randint(0, 3))], k, device=device).to(dtype)
    expected, actual = layer(x), convert(layer)(x)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert relative_error(actual, expected) < FP8_ERROR


def test_autocast_decides_the_type_of_the_result(device):
    with torch.autocast(device, F16):
        assert convert(nn.Linear(16, 16, device=device))(torch.ones(2, 16, device=device)).dtype == F16


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_converts(device, family):
    model = tiny_model(family, device, layers=1)
    expected = logits(model)
    assert convert(model) is model
    left = {name.split(".")[-2] for name, each in model.named_parameters() if each.dim() > 1}
    assert left - {"gate", "router"} == {"embed_tokens", "lm_head"} != left
    actual = logits(model)
    assert token_errors(actual, expected).median() < 1.5 * FP8_LOGITS
    assert_same_bits(logits(convert(model)), actual)


def test_casts_leave_weights_and_scales_alone(device):
    model = convert(tiny_model("gpt_oss", dtype=F32, layers=1))
    before = {name: each.clone() for name, each in model.state_dict().items()}
    expected = logits(model)
    model.to(device, F16)
    for name, each in model.state_dict().items():
        if before[name].dtype == E4M3 or name.endswith("_scale"):
            assert_same_bits(each.cpu(), before[name])
        else:
            assert each.dtype == F16
    assert token_errors(logits(model), expected).median() < FP8_LOGITS


@pytest.mark.parametrize("scaled", [False, True])
def test_our_own_experts_convert_with_their_options(device, scaled):
    tensors = expert_weights(3, 64, 48, device, biases=True)
    if scaled:
        tensors |= {
            "gate_up_scale": torch.tensor([0.5, 1, 2], device=device),
            "down_scale": torch.ones(1).to(device) * 3,
        }
    layer = gs.Experts(
        **tensors, activation="gelu", interleaved=True, expert_map=torch.tensor([2, -1, 0, 1]).to(device)
    )
    inputs = routed_tokens(50, 64, 4, 2, device)
    new = convert(layer)
    assert new.down.dtype == E4M3
    assert relative_error(new(*inputs), layer(*inputs)) < 1.5 * FP8_ERROR  # the weights are rounded too


def test_each_original_is_freed_before_the_next_is_quantized(monkeypatch):
    model, alive, quantize = tiny_model("llama4_text"), [], Recipe.layer
    originals = [weakref.ref(each) for name, each in model.named_parameters() if "_proj" in name]

    def count(*args):
        alive.append(sum(each() is not None for each in originals))
        return quantize(*args)

    monkeypatch.setattr(Recipe, "layer", count)
    gc.disable()
    try:
        convert(model)
        assert not any(each() is not None for each in originals)
    finally:
        gc.enable()
    assert alive == sorted(set(alive), reverse=True)


@pytest.mark.gpu
def test_a_model_reaches_the_gpu_without_fitting_there_unquantized():
    model = nn.Sequential(*(nn.Linear(1024, 1024, dtype=BF16) for _ in range(16)), nn.LayerNorm(1024, dtype=BF16))
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    convert(model, device="cuda")
    assert torch.cuda.max_memory_allocated() - before < (16 + 3) * 2**20
    assert all(each.is_cuda for each in model.state_dict().values())


@pytest.mark.gpu
def test_a_converted_block_replays_in_a_graph():
    block = convert(tiny_model("deepseek_v3", layers=1), device="cuda").model.layers[0].mlp
    x = torch.randn(1, 8, 64, device="cuda").to(BF16)
    graph, y = capture(lambda: block(x))
    x.normal_()
    graph.replay()
    assert_same_bits(y, block(x))


@pytest.mark.parametrize(
    ("ignore", "left"),
    [
        ("layers.1", {"1.self_attn", "1.mlp"}),
        (["self_attn"], {"0.self_attn", "1.self_attn"}),
        (iter(["model.layers.0.mlp.experts", "layers.1.*_proj"]), {"0.mlp", "1.self_attn"}),
    ],
)
def test_ignore(ignore, left):
    names = converted_names(convert(tiny_model("olmoe"), ignore=ignore))
    blocks = {f"{layer}.{part}" for layer in (0, 1) for part in ("self_attn", "mlp")}
    assert {".".join(name.split(".")[2:4]) for name in names} == blocks - left


def test_ignore_matches_whole_parts():
    assert "10" in converted_names(convert(nn.Sequential(*(nn.Linear(4, 4) for _ in range(11))), ignore="1"))


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"ignore": ["0", "lm_haed"]}, ValueError, "'lm_haed', which matches no module"),
        ({"ignore": [nn.Linear]}, TypeError, "ignore"),
        ({"scheme": "int3"}, ValueError, "scheme"),
        ({"scheme": None}, ValueError, "has none"),
        ({"scheme": None, "ignore": "0"}, ValueError, "ignore"),
        ({"fast_accum": "no"}, TypeError, "fast_accum"),
    ],
)
def test_wrong_arguments_change_nothing(keywords, error, message):
    with pytest.raises(error, match=message):
        convert(model := mlp(), **keywords)
    assert not converted_names(model)


@pytest.mark.parametrize(("target", "error"), [("meta", ValueError), (torch.float64, TypeError)])
def test_an_unfit_last_layer_changes_nothing(target, error):
    model = mlp()
    model[3].to(target)
    with pytest.raises(error, match=rf"3 must be .*{target}"):
        convert(model)
    assert not converted_names(model)


def test_an_interrupted_conversion_runs_and_resumes(monkeypatch):
    model, calls, quantize = tiny_model("llama4_text"), iter([*[False] * 6, True]), Recipe.layer
    whole = convert(copy.deepcopy(model))

    def interrupt(*args):
        if next(calls, False):
            raise KeyboardInterrupt
        return quantize(*args)

    monkeypatch.setattr(Recipe, "layer", interrupt)
    with pytest.raises(KeyboardInterrupt):
        convert(model)
    assert logits(model).isfinite().all() and model.config.quantization_config["version"] == 1
    assert_same_bits(logits(convert(model)), logits(whole))


def test_what_cannot_be_replaced_stays():
    class Custom(nn.Linear):
        pass

    model = nn.ModuleDict(
        {
            "table": nn.Embedding(16, 16),
            "tied": nn.Linear(16, 16),
            "custom": Custom(16, 16),
            "normed": nn.utils.spectral_norm(nn.Linear(16, 16)),
            "encoder": nn.TransformerEncoderLayer(16, 2, 16),
            "gate": nn.Linear(16, 3),
            "experts": gs.Experts(**expert_weights(3, 16, 16, "cpu")),
            "plain": (twice := nn.Linear(16, 3)),
            "again": twice,
        }
    )
    model.tied.weight = model.table.weight
    assert converted_names(convert(model)) == ["experts", "plain"]
    assert model.again is model.plain


def test_a_cast_of_every_type_leaves_weights_and_scales_alone():
    layer = gs.convert(nn.Linear(32, 8), progress=False)
    before = {name: getattr(layer, name).clone() for name in ("weight", "weight_scale")}
    for name, tensor in before.items():
        assert_same_bits(getattr(layer.type(BF16), name), tensor)


def test_a_wrapped_model_is_marked_and_one_with_the_same_config_is_not():
    model = tiny_model("mixtral", layers=1)
    other = type(model)(model.config)
    gs.convert(nn.ModuleDict({"policy": model}), progress=False)
    assert model.config.quantization_config["quant_method"] == "gemmsmith"
    assert model.model.config is model.config
    assert not hasattr(other.config, "quantization_config")


def test_a_state_space_model_still_runs():
    config = transformers.MambaConfig(vocab_size=96, hidden_size=64, num_hidden_layers=1)
    model = transformers.MambaForCausalLM(config).to(BF16).eval()
    before = logits(model)
    assert 0 < relative_error(logits(gs.convert(model, progress=False)), before) < FP8_LOGITS


def test_converting_nothing_is_said():
    with pytest.warns(UserWarning, match="nothing was quantized"):
        gs.convert(nn.Sequential(nn.Conv1d(4, 4, 1)), progress=False)


def test_hooks_and_mode_carry_over():
    model, seen = mlp().eval(), []
    handle = model[0].register_forward_hook(lambda module, *_: seen.append(type(module)))
    convert(model)(x := torch.ones(1, 48, dtype=BF16))
    handle.remove()
    model(x)
    assert seen == [gs.nn.Linear] and not model[0].training


def test_a_model_that_accelerate_has_dispatched(device):
    accelerate = pytest.importorskip("accelerate")
    model = tiny_model("llama4_text", device, layers=1)
    expected = logits(convert(copy.deepcopy(model)))
    for module in model.modules():
        accelerate.hooks.add_hook_to_module(module, accelerate.hooks.AlignDevicesHook(device))
    assert_same_bits(logits(convert(model)), expected)
    assert all(hasattr(module, "_hf_hook") for module in model.modules())


def test_progress_counts_layers(capsys):
    gs.convert(mlp())
    assert "2/2" in capsys.readouterr().err
    convert(mlp())
    assert not capsys.readouterr().err


@pytest.mark.parametrize("skeleton", ["meta", "plain", "converted"])
def test_save_and_load(device, tmp_path, skeleton):
    model, x = convert(mlp(device), fast_accum=False), torch.randn(5, 48, device=device).to(BF16)
    model[0].scale_ub, model[3].input_scale = 0.5, torch.tensor([0.004], device=device)
    gs.nn.save(model, path := tmp_path / "new folder" / "model.safetensors")
    empty = mlp("meta" if skeleton == "meta" else "cpu", F32)
    again = gs.nn.load(convert(empty) if skeleton == "converted" else empty, path, device=device)
    path.write_bytes(bytes(path.stat().st_size))  # nothing may still map the file
    assert again is empty and not again[0].fast_accum
    assert_same_bits(again(x), model(x))


@pytest.mark.parametrize("family", ["deepseek_v3", "gpt_oss", "llama4_text"])
def test_save_and_load_experts_and_tied_weights(device, tmp_path, family):
    model, again = (tiny_model(family, device, layers=1, tie_word_embeddings=True) for _ in range(2))
    gs.nn.save(convert(model), tmp_path / "model.safetensors")
    gs.nn.load(again, tmp_path / "model.safetensors")
    assert again.lm_head.weight is again.model.embed_tokens.weight
    assert_same_bits(logits(again), logits(model))


@pytest.mark.parametrize("fp8", [False, True])
def test_save_and_load_our_own_experts(tmp_path, fp8):
    layer, again = (gs.Experts(**expert_weights(3, 32, 16, "cpu", fp8=fp8), first_expert=1) for _ in range(2))
    gs.nn.save(layer := convert(layer), tmp_path / "experts")
    inputs = routed_tokens(9, 32, 4, 2, "cpu")
    assert_same_bits(gs.nn.load(again, tmp_path / "experts")(*inputs), layer(*inputs))


VERSION_1 = {"quant_method": "gemmsmith", "version": 1, "options": {"linear": {"fast_accum": False, "scale_ub": 7.0}}}


def test_version_1_keeps_opening(tmp_path):
    """The format, spelled out. Change nothing here: add a version."""
    tensors = {
        "linear.weight": torch.tensor([[1, 2], [3, -4]]).to(E4M3),
        "linear.weight_scale": torch.tensor([0.5, 2]),
        "linear.bias": torch.tensor([1.0, 0]),
        "experts.gate_up": torch.tensor([[[1, 0], [0, 1]]]).to(E4M3),
        "experts.gate_up_scale": torch.tensor([[1.0, 2]]),
        "experts.down": torch.tensor([[[1], [2]]]).to(E4M3),
        "experts.down_scale": torch.tensor([[1, 0.25]]),
        "experts.gate_up_input_scale": torch.tensor([0.5]),
    }
    save_file(tensors, path := tmp_path / "old", {"gemmsmith": json.dumps(VERSION_1)})
    experts = gs.Experts(**expert_weights(1, 2, 1, "cpu"), activation="relu")
    model = gs.nn.load(nn.ModuleDict({"linear": nn.Linear(2, 2), "experts": experts}), path)
    assert model.linear(torch.tensor([100.0, 7])).tolist() == [11.5, -14]
    x = torch.tensor([[3.0, 1]])
    assert model.experts(x, torch.tensor([[0]]), torch.ones(1, 1)).tolist() == [[6, 3]]

    gs.nn.save(model, path)
    with safe_open(path, "pt") as file:
        assert json.loads(file.metadata()["gemmsmith"]) == VERSION_1
        assert set(file.keys()) == set(tensors)


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        (None, "not written by gemmsmith.nn.save"),
        (VERSION_1 | {"version": 3}, "version 3"),
        (VERSION_1 | {"options": {"0": {"block": 128}}}, "unknown options: block"),
    ],
)
def test_load_refuses_other_files(tmp_path, metadata, message):
    save_file(mlp().state_dict(), tmp_path / "file", metadata and {"gemmsmith": json.dumps(metadata)})
    with pytest.raises(ValueError, match=message):
        gs.nn.load(mlp(), tmp_path / "file")


def test_a_file_that_does_not_fit_changes_nothing(tmp_path):
    gs.nn.save(convert(mlp()), path := tmp_path / "file")
    computed = mlp("meta")
    computed.register_buffer("table", torch.ones(1, device="meta"), persistent=False)
    for model, message in [
        (mlp()[:3], "no place for the checkpoint's 3.weight, 3.weight_scale"),
        (mlp().append(nn.Linear(2, 2)), "lacks 4.bias, 4.weight"),
        (mlp()[:3].append(nn.Linear(80, 34, False)), r"3.weight must be shaped \[34, 80\]"),
        (computed, "meta device: table"),
    ]:
        before = list(model.parameters())
        with pytest.raises(ValueError, match=message):
            gs.nn.load(model, path)
        assert all(old is new for old, new in zip(before, model.parameters(), strict=True))


def test_a_failed_save_leaves_the_old_file(tmp_path):
    gs.nn.save(mlp(), path := tmp_path / "file")
    before = path.read_bytes()
    with pytest.raises(ValueError, match=r"0\.weight must be a tensor with data"):
        gs.nn.save(mlp("meta"), path)
    assert path.read_bytes() == before and list(tmp_path.iterdir()) == [path]


@pytest.mark.slow
def test_import_and_convert_need_no_optional_dependency():
    code = """
import sys
sys.modules.update(dict.fromkeys(["transformers", "safetensors", "accelerate", "tqdm"]))
import torch, gemmsmith
print(type(gemmsmith.convert(torch.nn.Linear(4, 4))) is gemmsmith.nn.Linear)
"""
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "True\n"


@pytest.mark.parametrize("scheme", ["fp8", "int8", "int4_weights"])
def test_resetting_every_module_leaves_a_quantized_layer_as_it_is(device, scheme):
    layer = gs.convert(torch.nn.Linear(128, 16, device=device, dtype=torch.bfloat16), scheme=scheme)
    x = torch.ones(2, 128, device=device, dtype=torch.bfloat16)
    expected = layer(x)
    layer.apply(lambda each: getattr(each, "reset_parameters", lambda: None)())
    assert torch.equal(layer(x), expected)
