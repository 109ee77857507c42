"""gemmsmith.transformers.from_pretrained on checkpoints that other libraries wrote."""

import json
import shutil

import checkpoint_writers as write
import pytest
import torch
from checkpoint_support import assert_same_model
from checkpoint_writers import change_config, change_tensors
from model_support import (
    FAMILIES,
    FP8_LOGITS,
    logits,
    prompt,
    randomize,
    tiny_config,
    tiny_model,
    token_errors,
    transformers,
)
from safetensors.torch import load_file
from support import BF16, E4M3, E5M2, F16, assert_exact, assert_same_bits

import gemmsmith as gs
from gemmsmith.transformers import from_pretrained

EXPERT = "model.layers.0.block_sparse_moe.experts.1"
QUERY = "model.layers.0.self_attn.q_proj"


def quantized_in(folder, marker=""):
    tensors = {name: each for file in folder.glob("*.safetensors") for name, each in load_file(file).items()}
    return [name for name, each in tensors.items() if each.dtype == E4M3 and marker in name]


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["FP8_DYNAMIC", "FP8"], ids=["by_row", "by_tensor_static"])
@pytest.mark.parametrize("family", FAMILIES)
def test_compressed_tensors_with_split_experts_in_shards(device, tmp_path, family, preset):
    theirs = write.compressed_tensors(tiny_model(family, layers=1), tmp_path, preset, shard_size="20KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 3
    linears = len(quantized_in(tmp_path)) - len(quantized_in(tmp_path, ".experts."))
    assert assert_same_model(from_pretrained(tmp_path, device=device), theirs) == linears + 2


@pytest.mark.filterwarnings("ignore:activation_scale_ub")
@pytest.mark.parametrize("family", ["llama", "llama4_text", "mixtral"])
def test_fbgemm(device, tmp_path, family):
    rowwise = write.rowwise_of_mslk() if device == "cuda" else write.rowwise_of_compressed_tensors()
    theirs = write.fbgemm(tiny_model(family, layers=1, attention_bias=True), tmp_path, rowwise)
    ours = from_pretrained(tmp_path, device=device)
    assert assert_same_model(ours, theirs) == len(quantized_in(tmp_path)) >= 4
    assert ours.get_submodule(QUERY).scale_ub == 900


def test_fbgemm_says_that_its_bound_skips_fused_experts(tmp_path):
    write.fbgemm(tiny_model("llama4_text", layers=1), tmp_path, write.rowwise_of_compressed_tensors())
    with pytest.warns(UserWarning, match="activation_scale_ub"):
        from_pretrained(tmp_path)


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_fused_experts_with_a_scale_for_each_tensor(device, tmp_path, family):
    theirs = write.finegrained(tiny_model(family, layers=1), tmp_path, block=None)
    assert assert_same_model(from_pretrained(tmp_path, device=device), theirs) == 6


@pytest.mark.parametrize("family", ["phimoe", "gpt_oss", "llama4_text"])
def test_experts_that_the_checkpoint_leaves_unquantized(device, tmp_path, family):
    theirs = write.compressed_tensors(tiny_model(family, layers=1), tmp_path, ignore=[r"re:.*\.experts\..*"])
    assert assert_same_model(from_pretrained(tmp_path, device=device), theirs) == len(quantized_in(tmp_path))


def test_tied_embeddings_generation_settings_and_dtype(tmp_path):
    model = tiny_model("deepseek_v3", layers=1, tie_word_embeddings=True)
    model.generation_config.max_new_tokens = 3
    theirs = write.compressed_tensors(model, tmp_path)
    ours = from_pretrained(tmp_path, dtype=F16, attn_implementation="eager")
    assert ours.lm_head.weight is ours.model.embed_tokens.weight
    assert (ours.dtype, ours.config._attn_implementation, ours.training) == (F16, "eager", False)
    assert ours.model.layers[0].mlp.gate.e_score_correction_bias.dtype == torch.float32
    assert token_errors(logits(ours), logits(theirs)).median() < FP8_LOGITS
    assert ours.generate(prompt("cpu"), min_new_tokens=3).shape == (3, 27)


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("static")
    torch.manual_seed(0)
    write.compressed_tensors(tiny_model("mixtral", layers=1), folder, "FP8")
    return folder


@pytest.fixture
def folder(written, tmp_path):
    """A Mixtral with static scales, to be changed."""
    return shutil.copytree(written, tmp_path / "a folder é")


@pytest.mark.parametrize(("family", "preset"), [("olmoe", "FP8_DYNAMIC"), ("olmoe", "FP8"), ("gpt_oss", "FP8")])
def test_fusing_a_checkpoints_experts_changes_nothing(tmp_path, family, preset):
    """Gate and up bring a scale for each row, or one each."""
    write.compressed_tensors(tiny_model(family, layers=1), tmp_path, preset)
    before, stored = logits(from_pretrained(tmp_path)), load_file(tmp_path / "model.safetensors")
    prefix, changes = "model.layers.0.mlp.experts", dict.fromkeys(name for name in stored if ".experts." in name)
    for field in {name.rpartition(".")[2] for name in changes}:
        gate, up, down = (
            torch.stack([stored[f"{prefix}.{index}.{part}_proj.{field}"] for index in range(4)])
            for part in ("gate", "up", "down")
        )
        both = torch.stack([gate, up], 2 if family == "gpt_oss" else 1).flatten(1, 2)
        for name, tensor in (("gate_up", both), ("down", down)):
            tensor = tensor.mT.contiguous() if (family, field) == ("gpt_oss", "weight") else tensor
            changes[f"{prefix}.{name}_proj_{field}".replace("_weight", "")] = tensor
    change_tensors(tmp_path, changes)
    assert_same_bits(logits(from_pretrained(tmp_path)), before)


def test_static_scales_act(device, folder):
    change_tensors(folder, {f"{QUERY}.input_scale": torch.tensor([2**-10]), f"{EXPERT}.w3.input_scale": torch.ones(1)})
    model, stored = from_pretrained(folder, device=device), load_file(folder / "model.safetensors")
    layer, x = model.get_submodule(QUERY), torch.full((5, 64), 3.0, dtype=BF16, device=device)
    with torch.no_grad():
        assert_exact(layer(x), layer(torch.full_like(x, 448 / 1024)))
    experts = model.model.layers[0].mlp.experts
    assert experts.gate_up_input_scale.item() == 1
    assert experts.down_input_scale.item() == max(v.item() for k, v in stored.items() if "w2.input_scale" in k)


@pytest.mark.parametrize("when", ["loaded", "moved"])
def test_layers_take_the_format_of_an_mi300(folder, monkeypatch, when):
    """The CPU stands in for it. Weights and static scales keep their meaning, so the logits keep their bits."""
    model = from_pretrained(folder)
    before = logits(model)
    monkeypatch.setattr("gemmsmith._models.layers.own_e4m3", lambda _: torch.float8_e4m3fnuz)
    model = from_pretrained(folder) if when == "loaded" else model.to("cpu")
    assert {each.dtype for each in model.buffers() if each.itemsize == 1} == {torch.float8_e4m3fnuz}
    assert_same_bits(logits(model), before)
    gs.convert(model, progress=False).save_pretrained(folder)
    assert_same_bits(logits(from_pretrained(folder)), before)


@pytest.mark.filterwarnings("ignore:activation_scale_ub")
@pytest.mark.parametrize("source", ["static", "fbgemm"])
def test_a_loaded_model_saves_over_its_source_and_reloads(folder, source):
    if source == "fbgemm":
        write.fbgemm(tiny_model("llama4_text", layers=1), folder, write.rowwise_of_compressed_tensors())
    model = from_pretrained(folder)
    before = logits(model)
    model.save_pretrained(folder)
    again = from_pretrained(folder)
    assert again.get_submodule(QUERY).scale_ub == model.get_submodule(QUERY).scale_ub
    assert_same_bits(logits(again), before)
    assert_same_bits(logits(model), before)


WIDE = {"layers": 1, "hidden_size": 256, "moe_intermediate_size": 128, "intermediate_size": 128}
WHOLE_BLOCKS = {
    "q_lora_rank": 128,
    "kv_lora_rank": 96,
    "qk_rope_head_dim": 32,
    "qk_nope_head_dim": 32,
    "v_head_dim": 32,
}


@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v3"])
@pytest.mark.parametrize("writer", ["compressed_tensors", "finegrained"])
def test_block_fp8(device, tmp_path, writer, family):
    """The first writer splits the experts, and the second fuses them."""
    model = (
        tiny_model(family, **WIDE, head_dim=64) if family == "qwen3_moe" else tiny_model(family, **WIDE, **WHOLE_BLOCKS)
    )
    theirs = getattr(write, writer)(model, tmp_path, "FP8_BLOCK" if writer == "compressed_tensors" else (128, 128))
    ours = from_pretrained(tmp_path, device=device)
    assert assert_same_model(ours, theirs) >= 6
    assert ours.model.layers[0].mlp.experts.gate_up_scale.shape[1:] == (2, 2)
    ours.save_pretrained(tmp_path / "again")
    assert_same_bits(logits(from_pretrained(tmp_path / "again", device=device)), logits(ours))


def test_a_static_scale_beside_blocks_is_refused_before_any_change(tmp_path):
    def model():
        return torch.nn.Sequential(*(torch.nn.Linear(256, 256, bias=False) for _ in range(2)))

    saved, fresh = model(), model()
    for index, layer in enumerate(saved):
        saved[index] = gs.nn.Linear(*gs.quantize_blockwise(layer.weight.detach(), block=(128, 128)))
    saved[1].input_scale = torch.ones(1)
    gs.nn.save(saved, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=r"beside block scales \(1.input_scale"):
        gs.nn.load(fresh, tmp_path / "model.safetensors")
    assert type(fresh[0]) is torch.nn.Linear


def test_blocks_that_joining_would_cut_are_refused(tmp_path):
    write.compressed_tensors(tiny_model("qwen3_moe", **WIDE | {"moe_intermediate_size": 64}), tmp_path, "FP8_BLOCK")
    with pytest.raises(ValueError, match=r"joining gate and up \(.*_proj.weight is \[64, 256\]"):
        from_pretrained(tmp_path)


def test_other_blocks_are_refused_by_name(tmp_path):
    write.finegrained(tiny_model("qwen3_moe", layers=1), tmp_path, block=(16, 16))
    with pytest.raises(ValueError, match=r"block FP8 \(weight_scale_inv"):
        from_pretrained(tmp_path)
    change_config(tmp_path, "quantization_config.weight_block_size", None)
    with pytest.raises(ValueError, match=r"block FP8 .*weight_scale_inv is \[4, 4\]"):
        from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("weights", "message"),
    [({"type": "int", "num_bits": 3}, "int3 weights"), ({"type": "float", "num_bits": 6}, "float6 weights")],
)
def test_other_widths_are_refused_by_name(folder, weights, message):
    change_config(folder, "quantization_config.config_groups.extra", {"weights": weights})
    with pytest.raises(ValueError, match=message):
        from_pretrained(folder)


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        ("quantization_config.quant_method", "hqq", "quant_method 'hqq'"),
        ("quantization_config.format", "dense", "format 'dense'"),
        ("quantization_config.transform_config", {"config_groups": {}}, "transform_config"),
        ("quantization_config.sparsity_config", {"format": "sparse-24-bitmask"}, "sparse-24-bitmask"),
        ("quantization_config.config_groups", [], "config_groups must be a JSON object"),
        ("quantization_config.config_groups.*.weights", None, "activation-only"),
        ("quantization_config.config_groups.*.output_activations", {"num_bits": 8}, "output_activations"),
        ("quantization_config.config_groups.*.weights.symmetric", False, "asymmetric weights"),
        ("quantization_config.config_groups.*.weights.strategy", "group", "strategy 'group'"),
        ("quantization_config", {"quant_method": "fbgemm_fp8", "activation_scale_ub": "1"}, "activation_scale_ub"),
        ("quantization_config", {"quant_method": "gemmsmith", "version": 3}, "version 3"),
        ("quantization_config", {"quant_method": "awq", "version": "GEMV"}, "AWQ's layout 'gemv'"),
        ("quantization_config", {"quant_method": "awq", "group_size": 48}, "groups of 48"),
        ("quantization_config", {"quant_method": "gptq", "bits": 3}, "int3 weights"),
        ("quantization_config", {"quant_method": "awq", "bits": "4"}, "bits must be a number, not '4'"),
        ("quantization_config", {"quant_method": "gptq", "checkpoint_format": "marlin"}, "'marlin'"),
        ("quantization_config", {"quant_method": "gptq"}, "holds fp8 codes, which the quantization_config does not"),
        ("quantization_config", {"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, "quant_algo NVFP4_AWQ"),
        ("quantization_config.ignore", ["re:("], "no regular expression"),
        ("architectures", ["pipeline"], "must name a model class"),
        ("hidden_act", "SILU", "config.json: it knows no 'SILU'"),
        ("vocab_size", "96", "config.json: .*vocab_size"),
        ("num_local_experts", 5, "lacks model.layers.0.*experts.4.w1.weight"),
    ],
)
def test_a_config_that_cannot_be_honoured(folder, path, value, message):
    change_config(folder, path, value)
    with pytest.raises(ValueError, match=message):
        from_pretrained(folder)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        (f"{EXPERT}.w3.weight", None, "lacks"),
        (f"{EXPERT}.w2.weight_scale", None, "lacks"),
        (f"{EXPERT}.w1.input_scale", None, "lacks"),
        (f"{QUERY}.weight", None, "lacks"),
        ("model.norm.weight", None, "lacks"),
        (f"{QUERY}.k_scale", torch.ones(1), "no place"),
        (f"{QUERY}.bias", torch.ones(64), "no place"),
        (f"{EXPERT}0.w1.weight", torch.ones(1), "no place"),
        (f"{QUERY}.weight", lambda w: w[1:], "must be shaped"),
        (f"{QUERY}.weight", lambda w: w.view(E5M2), "float8_e5m2"),
        (f"{QUERY}.weight_scale", torch.ones(63), "a scale for each row"),
        (f"{QUERY}.weight_scale", torch.tensor([torch.nan]), "finite"),
        (f"{QUERY}.weight_zero_point", torch.ones(1), "asymmetric"),
        (f"{QUERY}.input_scale", torch.ones(2), "one scale"),
        (f"{EXPERT}.w1.weight", lambda w: w.to(BF16), "of one type"),
        ("model.layers.0.block_sparse_moe.gate.weight", lambda w: w.to(E4M3), "Router needs"),
    ],
)
def test_a_wrong_tensor_is_named_as_the_file_spells_it(folder, name, change, message):
    change_tensors(folder, {name: change})
    with pytest.raises(ValueError, match=message) as caught:
        from_pretrained(folder)
    assert name in str(caught.value)


def test_a_scheme_spelled_as_compressed_tensors_also_reads_it(folder):
    before = logits(from_pretrained(folder))
    for key, value in (("num_bits", 8.0), ("type", "FLOAT"), ("strategy", "Tensor")):
        change_config(folder, f"quantization_config.config_groups.*.weights.{key}", value)
    assert_same_bits(logits(from_pretrained(folder)), before)


def test_an_input_scale_of_zero_is_refused_unless_another_expert_has_a_real_one(folder):
    change_tensors(folder, {f"{EXPERT}.w2.input_scale": torch.zeros(1)})
    assert logits(from_pretrained(folder)).isfinite().all()
    change_tensors(folder, {f"{QUERY}.input_scale": torch.zeros(1)})
    with pytest.raises(ValueError, match=f"input_scale of {QUERY}.weight must be above zero"):
        from_pretrained(folder)


def test_tensors_that_transformers_also_skips_are_reported(folder):
    change_tensors(folder, {"model.rotary_emb.inv_freq": torch.ones(8), f"{QUERY}.weight_zero_point": torch.zeros(1)})
    with pytest.warns(UserWarning, match=r"not loaded.*: model.rotary_emb.inv_freq$"):
        from_pretrained(folder)


def test_row_scales_of_interleaved_fused_experts_are_ambiguous(tmp_path):
    model = tiny_model("gpt_oss", layers=1)
    model.save_pretrained(tmp_path)
    name = "model.layers.0.mlp.experts.gate_up_proj"
    change_tensors(tmp_path, {name: lambda w: w.to(E4M3), f"{name}_scale": torch.ones(4, 128, 1)})
    with pytest.raises(ValueError, match="gate_up_proj_scale has a scale for each row of interleaved"):
        from_pretrained(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_as_windows_editors_save_it(tmp_path, encoding):
    write.compressed_tensors(tiny_model("olmoe", layers=1), tmp_path, shard_size="30KB")
    before = logits(from_pretrained(tmp_path))
    for file in tmp_path.glob("*.json"):
        file.write_text(file.read_text(), encoding, newline="\r\n")
    assert_same_bits(logits(from_pretrained(tmp_path)), before)


def test_damaged_files_are_named(tmp_path):
    tiny_model("olmoe", layers=1).save_pretrained(tmp_path, max_shard_size="60KB")
    index = tmp_path / "model.safetensors.index.json"
    shards = json.loads(index.read_text())["weight_map"]
    shard = tmp_path / shards["lm_head.weight"]
    shutil.copy(shard, tmp_path / "twin.safetensors")
    for entry, error, message in [
        ({"ghost": shard.name}, ValueError, "no file holds: ghost"),
        ({"ghost": "absent.safetensors"}, FileNotFoundError, "has no absent.safetensors"),
        ({"ghost": "twin.safetensors"}, ValueError, "twin.safetensors repeats.*lm_head.weight"),
        ({"ghost": "../other.safetensors"}, ValueError, "outside the checkpoint"),
        ({"ghost": 1}, ValueError, "must have a weight_map"),
    ]:
        index.write_text(json.dumps({"weight_map": shards | entry}))
        with pytest.raises(error, match=message):
            from_pretrained(tmp_path)
    index.write_text(json.dumps({"weight_map": shards}))
    shard.write_bytes(shard.read_bytes()[:-1])
    with pytest.raises(ValueError, match=f"{shard.name} is not a whole safetensors file"):
        from_pretrained(tmp_path)
    index.write_text("{")
    with pytest.raises(ValueError, match=r"index\.json is not valid JSON"):
        from_pretrained(tmp_path)
    with pytest.raises(NotADirectoryError, match="give the checkpoint's folder"):
        from_pretrained(shard)
    with pytest.raises(FileNotFoundError, match="there is no folder"):
        from_pretrained(tmp_path / "absent")
    for pattern, absent in (("model*", "model.safetensors"), ("config.json", "config.json")):
        for file in [*tmp_path.glob(pattern), *tmp_path.glob("twin*")]:
            file.unlink()
        with pytest.raises(FileNotFoundError, match=f"has no {absent}"):
            from_pretrained(tmp_path)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_converted_model_saves_and_reloads(device, tmp_path, family):
    model = tiny_model(family, device)
    gs.convert(model, ignore=["layers.1.*.experts", "o_proj"], fast_accum=False, progress=False)
    gs.convert(model, scheme=None)
    model.save_pretrained(tmp_path, max_shard_size="50KB")
    again = from_pretrained(tmp_path, device=device)
    assert [type(each) for each in again.modules()] == [type(each) for each in model.modules()]
    assert not any(getattr(each, "fast_accum", False) for each in again.modules())
    assert_same_bits(logits(again), logits(model))


def test_a_model_with_a_vision_tower(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes |= dict.fromkeys(["vision_output_dim", "projector_input_dim", "projector_output_dim"], 32)
    vision = transformers.Llama4VisionConfig(image_size=28, **sizes)
    config = transformers.Llama4Config(text_config=tiny_config("llama4_text", 1), vision_config=vision)
    model = randomize(transformers.AutoModelForImageTextToText.from_config(config, dtype=BF16))
    gs.convert(model, ignore="vision_model", progress=False).save_pretrained(tmp_path)
    again = from_pretrained(tmp_path)
    assert_same_bits(logits(again), logits(model))
    pixels = torch.randn(1, 3, 28, 28, dtype=BF16)
    with torch.no_grad():
        assert_same_bits(*(each.vision_model(pixels).last_hidden_state for each in (again, model)))
