"""What `save_compressed_tensors` writes is read by transformers and the compressed-tensors library alone."""

import copy
import json
import subprocess
import sys
from unittest import mock

import pytest
import torch
from model_support import FP8_LOGITS, logits, prompt, tiny_model, token_errors, transformers
from safetensors.torch import load_file, save_file
from support import BF16, assert_same_bits, relative_error

import gemmsmith as gs
from gemmsmith.transformers import from_pretrained, save_compressed_tensors

pytest.importorskip("compressed_tensors", minversion="0.20")
compressors = pytest.importorskip("compressed_tensors.compressors")
quantization = pytest.importorskip("compressed_tensors.quantization")

SIZES = {"hidden_size": 256, "intermediate_size": 128}
# Each scheme and group size, and how far logits may differ: by rounding to bfloat16, and by what the comment says.
CASES = {
    ("fp8_rowwise", None): FP8_LOGITS / 2,  # quantized activations
    ("fp8_block", None): FP8_LOGITS / 2,
    ("int8", None): 0.04,
    ("fp8_weights", None): 0.012,
    ("fp8_weights", 64): 0.012,
    ("int8_weights", None): 0.012,
    ("int8_weights", 32): 0.012,
    ("int4_weights", None): 0.012,
    ("mxfp4_weights", None): 0.012,
    ("nvfp4_weights", None): 0.07,  # scales rounded again, under a shared global scale
}
every_case = pytest.mark.parametrize(("scheme", "group_size"), CASES)


def converted(family, scheme, group_size=None, ignore=(), **settings):
    sizes = SIZES | ({"moe_intermediate_size": 128, "head_dim": 64} if family == "qwen3_moe" else {})
    model = tiny_model(family, layers=1, **sizes | settings)
    return gs.convert(model, scheme=scheme, group_size=group_size, ignore=ignore, progress=False)


def by_transformers(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    assert not any(type(each).__module__.startswith("gemmsmith") for each in model.modules())
    return model


def decompressed(folder):
    """Each layer by the library itself, which unlike transformers reads experts in every scheme."""
    config, tensors = json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")
    (scheme,) = quantization.QuantizationConfig.model_validate(config.pop("quantization_config")).config_groups.values()
    compressor = compressors.BaseCompressor.get_value_from_registry(scheme.format)
    for layer in [name.removesuffix("weight_scale") for name in tensors if name.endswith(".weight_scale")]:
        own = {
            name.removeprefix(layer): tensors.pop(name) for name in list(tensors) if name.startswith(f"{layer}weight")
        }
        tensors[f"{layer}weight"] = compressor.decompress(own, scheme)["weight"].to(BF16).contiguous()
    (plain := folder / "plain").mkdir()
    (plain / "config.json").write_text(json.dumps(config))
    save_file(tensors, plain / "model.safetensors", {"format": "pt"})
    return by_transformers(plain)


@pytest.mark.slow
@every_case
def test_transformers_reads_a_dense_model(tmp_path, scheme, group_size):
    model = converted("qwen2", scheme, group_size, ignore="o_proj", tie_word_embeddings=True)
    expected, config = logits(model), model.config.to_dict()
    save_compressed_tensors(model, tmp_path)
    assert token_errors(logits(by_transformers(tmp_path)), expected).median() < CASES[scheme, group_size]
    assert_same_bits(logits(model), expected)
    assert model.config.to_dict() == config


@pytest.mark.slow
@every_case
@pytest.mark.filterwarnings("ignore:.*global scale")
def test_the_library_and_our_loader_read_experts(tmp_path, scheme, group_size):
    model = converted("mixtral", scheme, group_size)
    save_compressed_tensors(model, tmp_path)
    assert "model.layers.0.block_sparse_moe.experts.3.w3.weight_scale" in load_file(tmp_path / "model.safetensors")
    assert token_errors(logits(from_pretrained(tmp_path)), logits(model)).median() < CASES[scheme, group_size]
    theirs = decompressed(tmp_path)
    assert token_errors(logits(theirs), logits(model)).median() < CASES[scheme, group_size]
    if isinstance(ours := model.model.layers[0].mlp.experts.gate_up, gs.PackedWeight):
        assert relative_error(theirs.model.layers[0].mlp.experts.gate_up_proj.detach(), ours.dequantize()) < 0.005


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["fp8_rowwise", "fp8_weights", "int8_weights", "mxfp4_weights"])
@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe"])
def test_transformers_reads_experts(tmp_path, family, scheme):
    save_compressed_tensors(model := converted(family, scheme), tmp_path)
    assert token_errors(logits(by_transformers(tmp_path)), logits(model)).median() < CASES[scheme, None]


@pytest.mark.slow
@pytest.mark.parametrize("experts", [None, "mxfp4_weights"])
def test_experts_in_16_bits_or_in_another_scheme(tmp_path, experts):
    model = converted("mixtral", "fp8_weights", ignore="experts")
    if experts:
        gs.convert(model, scheme=experts, ignore="self_attn", progress=False)
    save_compressed_tensors(model, tmp_path)
    assert token_errors(logits(by_transformers(tmp_path)), logits(model)).median() < 0.012


@pytest.mark.slow
def test_a_quantized_head_is_no_longer_tied(tmp_path):
    model = converted("llama", "int8_weights", 32, tie_word_embeddings=True)
    model.lm_head = gs.convert(model.lm_head, scheme="int8_weights", group_size=32, progress=False)
    save_compressed_tensors(model, tmp_path)
    assert token_errors(logits(by_transformers(tmp_path)), logits(model)).median() < 0.012


@pytest.mark.slow
def test_a_process_without_gemmsmith_reads_it(tmp_path):
    save_compressed_tensors(model := converted("llama", "int4_weights"), tmp_path)
    torch.save(prompt("cpu"), tmp_path / "ids")
    code = """
import sys
sys.modules["gemmsmith"] = None
import torch, transformers
model = transformers.AutoModelForCausalLM.from_pretrained(".")
torch.save(model(torch.load("ids")).logits.detach(), "logits")
"""
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    assert token_errors(torch.load(tmp_path / "logits"), logits(model)).median() < 0.012


@pytest.mark.slow
def test_layers_that_servers_merge_share_a_global_scale(tmp_path):
    model = tiny_model("llama", layers=1, **SIZES)
    model.model.layers[0].self_attn.k_proj.weight.data *= 0.1
    save_compressed_tensors(gs.convert(model, scheme="nvfp4_weights", progress=False), tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    for names in (("self_attn.q", "self_attn.k", "self_attn.v"), ("mlp.gate", "mlp.up")):
        assert len({tensors[f"model.layers.0.{name}_proj.weight_global_scale"].item() for name in names}) == 1
    ours, theirs = (each.model.layers[0].self_attn.k_proj.weight for each in (model, decompressed(tmp_path)))
    torch.testing.assert_close(theirs.float(), ours.dequantize(), rtol=2**-4 + 2**-7, atol=0)  # half a step of e4m3


def test_nvfp4_experts_come_with_a_warning(tmp_path):
    with pytest.warns(UserWarning, match="transformers .* global scale"):
        save_compressed_tensors(converted("mixtral", "nvfp4_weights"), tmp_path)


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", ["fp8_block", "int4_weights"])
def test_a_model_on_the_gpu_gives_the_same_file(tmp_path, scheme):
    save_compressed_tensors(model := converted("mixtral", scheme), tmp_path / "cpu")
    save_compressed_tensors(copy.deepcopy(model).cuda(), tmp_path / "cuda")
    assert len({(tmp_path / each / "model.safetensors").read_bytes() for each in ("cpu", "cuda")}) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "scheme", "settings", "message"),
    [
        ("gpt_oss", "fp8", {}, "mlp.experts: .* stack the experts"),
        ("llama4_text", "fp8", {}, "experts: .* stack the experts"),
        ("llama", "int4_weights", {"intermediate_size": 96}, "down_proj: its K of 96 is no multiple"),
        ("mixtral", "fp8_block", {"intermediate_size": 96}, "w3: its rows do not begin at a block"),
        ("gpt2", "fp8", {}, "c_attn: .* one torch.nn.Linear"),
    ],
)
def test_what_the_format_cannot_hold_is_named_before_anything_is_written(tmp_path, family, scheme, settings, message):
    model = tiny_model(family, layers=1, **SIZES | settings) if family != "gpt2" else gpt2()
    with pytest.raises(ValueError, match=message):
        save_compressed_tensors(gs.convert(model, scheme=scheme, progress=False), tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_an_earlier_checkpoint_is_replaced_only_by_a_whole_one(tmp_path, monkeypatch):
    (model := converted("llama", "int8_weights")).save_pretrained(tmp_path, max_shard_size="200KB")
    before = {file.name: file.read_bytes() for file in tmp_path.iterdir()}
    with monkeypatch.context() as patch, pytest.raises(OSError, match="disk is full"):
        patch.setattr("safetensors.torch.save_file", mock.Mock(side_effect=OSError("the disk is full")))
        save_compressed_tensors(model, tmp_path)
    assert {file.name: file.read_bytes() for file in tmp_path.iterdir()} == before
    (tmp_path / "tokenizer.json").touch()
    save_compressed_tensors(model, tmp_path)
    names = {file.name for file in tmp_path.iterdir()}
    assert names == {"config.json", "generation_config.json", "model.safetensors", "tokenizer.json"}


def gpt2():
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=96, n_embd=32, n_layer=1, n_head=2))


def test_wrong_models_are_refused(tmp_path):
    with pytest.raises(TypeError, match="a model of transformers"):
        save_compressed_tensors(torch.nn.Linear(4, 4), tmp_path)
    with pytest.raises(ValueError, match="convert it first"):
        save_compressed_tensors(tiny_model("llama", layers=1), tmp_path)
