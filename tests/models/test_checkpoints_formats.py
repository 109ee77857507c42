"""Each reader gives the dequantized weights and the logits of the format's own library."""

import warnings

import checkpoint_writers as write
import pytest
import torch
from checkpoint_support import WEIGHT_ONLY_LOGITS, assert_same_model
from checkpoint_writers import change_config, change_tensors
from model_support import FP8_LOGITS, logits, tiny_model, token_errors, transformers
from safetensors.torch import load_file
from support import BF16, F16, assert_same_bits

import gemmsmith as gs
from gemmsmith._models.checkpoints import configs
from gemmsmith.transformers import from_pretrained

pytestmark = pytest.mark.filterwarnings("ignore:the checkpoint asks for")

QUERY, EXPERTS = "model.layers.0.self_attn.q_proj", "model.layers.0.mlp.experts"
# Every token takes both experts, so no rounding changes its choice.
WIDE = {"layers": 1, "hidden_size": 256, "head_dim": 64, "moe_intermediate_size": 128, "num_experts": 2}


def formats(model):
    """Of the query projection and of the experts."""
    weights = model.get_submodule(QUERY).weight, model.get_submodule(EXPERTS).gate_up
    return [each.format if isinstance(each, gs.PackedWeight) else each.dtype for each in weights]


def assert_saves_and_reloads(model, folder):
    model.save_pretrained(folder / "again")
    assert_same_bits(logits(from_pretrained(folder / "again", device=model.device)), logits(model))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("preset", "format", "exact"),
    [
        ("W4A16", "int4", True),
        ("W4A16_ASYM", "int4", False),  # zero point times scale is rounded
        ("W8A16", "int8", True),
        ("W4A8", "int4", True),
        ("W8A8", torch.int8, True),
        ("MXFP4A16", "mxfp4", True),
        ("MXFP4", "mxfp4", True),
        ("NVFP4A16", "nvfp4", False),  # the library divides by the global scale first
        ("NVFP4", "nvfp4", False),
        ("MXFP8A16", "fp8", True),
    ],
)
def test_compressed_tensors(device, tmp_path, preset, format, exact):
    theirs = write.compressed_tensors(tiny_model("qwen3_moe", **WIDE), tmp_path, preset, shard_size="100KB")
    ours = from_pretrained(tmp_path, device=device)
    limit = FP8_LOGITS / 2 if format is torch.int8 else WEIGHT_ONLY_LOGITS
    assert assert_same_model(ours, theirs, limit, exact) == 6
    assert formats(ours) == [format, format]
    assert_saves_and_reloads(ours, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    "weights",
    [
        {"num_bits": 4, "strategy": "group", "group_size": 32},
        {"num_bits": 4, "strategy": "channel", "symmetric": False},
        {"num_bits": 8, "strategy": "group", "group_size": 64, "symmetric": False},
        {"num_bits": 8, "type": "float", "strategy": "channel"},
        {"num_bits": 8, "type": "float", "strategy": "block", "block_structure": [128, 128]},
    ],
    ids=lambda weights: "-".join(map(str, weights.values())),
)
def test_other_weight_only_schemes_of_compressed_tensors(device, tmp_path, weights):
    theirs = write.compressed_tensors(
        tiny_model("qwen3_moe", **WIDE), tmp_path, {"group_0": write.config_group(weights)}
    )
    ours = from_pretrained(tmp_path, device=device)
    assert assert_same_model(ours, theirs, WEIGHT_ONLY_LOGITS, weights.get("symmetric", True)) == 6


@pytest.mark.slow
def test_each_layer_follows_its_own_config_group(device, tmp_path):
    fp8 = {"num_bits": 8, "type": "float", "strategy": "channel"}
    groups = {
        "group_0": write.config_group(fp8, fp8 | {"strategy": "token", "dynamic": True}, ["re:.*[qk]_proj$"]),
        "group_1": write.config_group(fp8, targets=["re:.*[vo]_proj$"]),
        "group_2": write.config_group(
            {"num_bits": 4, "strategy": "group", "group_size": 64}, targets=["re:.*experts.*_proj$"]
        ),
    }
    theirs = write.compressed_tensors(tiny_model("qwen3_moe", **WIDE), tmp_path, groups)
    ours = from_pretrained(tmp_path, device=device)
    assert assert_same_model(ours, theirs) == 6
    assert formats(ours) == [torch.float8_e4m3fn, "int4"]
    assert ours.model.layers[0].self_attn.v_proj.weight.format == "fp8"


@pytest.mark.slow
@pytest.mark.parametrize(("family", "preset"), [("gpt_oss", "MXFP4A16"), ("llama4_text", "NVFP4A16")])
def test_split_experts_of_a_model_that_transposes_them(device, tmp_path, family, preset):
    """gpt-oss also interleaves gate and up, and has biases."""
    theirs = write.compressed_tensors(tiny_model(family, layers=1), tmp_path, preset)
    ours = from_pretrained(tmp_path, device=device)
    assert assert_same_model(ours, theirs, WEIGHT_ONLY_LOGITS, exact=family == "gpt_oss") >= 6
    assert_saves_and_reloads(ours, tmp_path)


@pytest.mark.slow
def test_modelopts_fused_and_transposed_experts(tmp_path):
    """It stores those of Llama 4 and gpt-oss as `[E, K / 2, N]`, and their scales as `[E, K / 16, N]`."""
    write.compressed_tensors(tiny_model("llama4_text", layers=1), tmp_path, "NVFP4A16", ignore=["re:(?!.*\\.experts)"])
    before, stored = logits(from_pretrained(tmp_path)), load_file(tmp_path / "model.safetensors")
    prefix, changes = (
        "model.layers.0.feed_forward.experts",
        dict.fromkeys(each for each in stored if ".experts." in each),
    )
    for name, parts in (("gate_up", ("gate", "up")), ("down", ("down",))):
        codes, scales, divisors = (
            torch.stack([torch.cat([stored[f"{prefix}.{e}.{part}_proj.{key}"] for part in parts]) for e in range(4)])
            for key in ("weight_packed", "weight_scale", "weight_global_scale")
        )
        fused = {"": codes.mT, "_weight_scale": scales.mT, "_weight_scale_2": 1 / divisors}
        changes |= {f"{prefix}.{name}_proj{suffix}": each for suffix, each in fused.items()}
    change_tensors(tmp_path, changes)
    change_config(tmp_path, "quantization_config", {"quant_method": "modelopt", "quant_algo": "W4A16_NVFP4"})
    assert_same_bits(logits(from_pretrained(tmp_path)), before)


@pytest.mark.slow
def test_gpt_oss(device, tmp_path):
    theirs = write.gpt_oss(tiny_model("gpt_oss", layers=1), tmp_path)
    ours = from_pretrained(tmp_path, device=device)
    assert assert_same_model(ours, theirs, WEIGHT_ONLY_LOGITS) == 2
    assert formats(ours) == [BF16, "mxfp4"]
    assert ours.num_parameters() == theirs.num_parameters()
    assert_saves_and_reloads(ours, tmp_path)


SAMPLES = {
    "awq": (["int4", "int4"], False, F16),
    "gptq-int4-activation-order": (["int4", "int4"], False, F16),
    "gptq-int8-channels": (["int8", "int8"], True, F16),
    "modelopt-fp8": ([torch.float8_e4m3fn] * 2, True, BF16),
    "modelopt-nvfp4": (["nvfp4", "nvfp4"], False, BF16),
    "modelopt-mixed": ([torch.float8_e4m3fn, "nvfp4"], False, BF16),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SAMPLES)
def test_what_autoawq_autogptq_and_modelopt_wrote(device, tmp_path, name):
    (theirs, own_logits), (expected, exact, dtype) = write.sample(name, tmp_path), SAMPLES[name]
    ours = from_pretrained(tmp_path, device=device)
    limit = FP8_LOGITS if torch.float8_e4m3fn in expected else WEIGHT_ONLY_LOGITS
    assert assert_same_model(ours, theirs, limit, exact) == 6
    assert (formats(ours), ours.dtype) == (expected, dtype)
    assert own_logits is None or token_errors(logits(ours), own_logits).median() < limit
    assert isinstance(ours.get_submodule(QUERY), gs.nn.PermutedLinear) == ("order" in name)
    assert_saves_and_reloads(ours, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["modelopt-fp8", "modelopt-nvfp4", "modelopt-mixed"])
def test_modelopt_from_hf_quant_config_alone(tmp_path, name):
    write.sample(name, tmp_path)
    before = logits(from_pretrained(tmp_path))
    change_config(tmp_path, "quantization_config", None)
    assert_same_bits(logits(from_pretrained(tmp_path)), before)
    (tmp_path / "hf_quant_config.json").unlink()
    if name != "modelopt-fp8":
        with pytest.raises(ValueError, match=r"uint8 weights that its quantization_config does not explain"):
            from_pretrained(tmp_path)


def test_what_runs_in_16_bits_is_said_once(tmp_path):
    write.sample("modelopt-nvfp4", tmp_path)
    assert "model.layers.0.self_attn.k_proj.k_scale" in load_file(tmp_path / "model.safetensors")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        from_pretrained(tmp_path)
    assert [str(each.message) for each in caught if each.category is UserWarning] == [
        "the checkpoint asks for 4-bit activations and a quantized KV cache, for which gemmsmith uses 16 bits"
    ]


@pytest.mark.slow
def test_the_kv_cache_scheme_of_compressed_tensors(tmp_path):
    theirs = write.compressed_tensors(tiny_model("llama", layers=1), tmp_path)
    change_tensors(tmp_path, {f"model.layers.0.self_attn.{each}_scale": torch.ones(1) for each in "kv"})
    change_config(tmp_path, "quantization_config.kv_cache_scheme", {"num_bits": 8, "type": "float"})
    with pytest.warns(UserWarning, match="a quantized KV cache, for which gemmsmith uses 16 bits"):
        assert assert_same_model(from_pretrained(tmp_path), theirs) == 7


@pytest.mark.slow
def test_gptq_v2_stores_zero_points_as_they_are(tmp_path):
    """GPTQModel's convert_gptq_v1_to_v2_format adds 0x01010101 to each word of 8-bit zero points."""
    theirs, _ = write.sample("gptq-int8-channels", tmp_path)
    zeros = [name for name in load_file(tmp_path / "model.safetensors") if name.endswith("qzeros")]
    change_tensors(tmp_path, dict.fromkeys(zeros, lambda words: (words.view(torch.uint8) + 1).view(torch.int32)))
    change_config(tmp_path, "quantization_config.checkpoint_format", "gptq_v2")
    assert assert_same_model(from_pretrained(tmp_path), theirs, WEIGHT_ONLY_LOGITS) == 6


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sample", "name", "change", "message"),
    [
        (
            "gptq-int4-activation-order",
            f"{EXPERTS}.1.up_proj.g_idx",
            lambda g: g.flip(0),
            "activation order in experts",
        ),
        ("gptq-int4-activation-order", f"{QUERY}.g_idx", torch.zeros_like, "32 inputs to each group"),
        ("gptq-int4-activation-order", f"{QUERY}.qweight", lambda w: w[1:], r"must be shaped \[8, 64\]"),
        ("gptq-int8-channels", f"{EXPERTS}.0.up_proj.bias", torch.ones_like, "no place"),
        ("awq", f"{EXPERTS}.1.down_proj.qzeros", None, "lacks"),
        ("awq", f"{QUERY}.scales", lambda s: s[:1], r"must be shaped \[2, 64\]"),
        ("modelopt-nvfp4", f"{EXPERTS}.1.gate_proj.weight_scale_2", None, "lacks"),
        ("modelopt-nvfp4", f"{QUERY}.weight_scale", lambda s: s.to(BF16), "must be torch.uint8 or"),
        ("modelopt-nvfp4", f"{QUERY}.pre_quant_scale", torch.ones(64), "no place"),
    ],
)
def test_a_wrong_tensor_is_named(tmp_path, sample, name, change, message):
    write.sample(sample, tmp_path)
    change_tensors(tmp_path, {name: change})
    with pytest.raises(ValueError, match=message) as caught:
        from_pretrained(tmp_path)
    assert name.rpartition(".")[0] in str(caught.value)


@pytest.mark.slow
@pytest.mark.parametrize("container", [torch.float8_e8m0fnu, torch.uint8])
def test_e8m0_block_scales_are_exact(device, tmp_path, container):
    if not hasattr(transformers.FineGrainedFP8Config(), "scale_fmt"):
        pytest.skip("this transformers cannot dequantize e8m0 scales")
    theirs = write.deepseek(tiny_model("qwen3_moe", **WIDE), tmp_path, "_proj")
    scales = [name for name in load_file(tmp_path / "model.safetensors") if name.endswith("_scale_inv")]
    change_tensors(tmp_path, dict.fromkeys(scales, lambda scale: scale.view(container)))
    assert assert_same_model(from_pretrained(tmp_path, device=device), theirs) == 6


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]}, [None, "mxfp4_weights"]),
        ({"quant_method": "gptq", "bits": 4, "dynamic": {"+:.*attn.*": {"bits": 8}}}, ["int8_weights", "int4_weights"]),
        ({"quant_method": "gptq", "bits": 4, "dynamic": {"-:.*attn.*": {}}}, [None, "int4_weights"]),
        ({"quantization": {"quant_algo": "NVFP4", "exclude_modules": ["*.self_attn*"]}}, [None, "nvfp4_weights"]),
        (write.UE8M0, ["fp8_block", "fp8_block"]),
    ],
)
def test_the_format_that_a_config_states_for_a_layer(config, expected):
    found = configs.of_model({"text_config": {"quantization_config": config}})
    assert [found.format_of(name) for name in (QUERY, EXPERTS)] == expected
