"""The shapes that `tune` takes from a model's config.json."""

import json
import sys

import pytest
import torch
from family_support import moe_families, output_of, output_or_skip, tiny_family
from model_support import prompt, tiny_model, transformers
from tune_support import arguments, decisions, shape

import gemmsmith as gs
from gemmsmith._tools.tune.command import read_shapes
from gemmsmith._tools.tune.workload import workload

pytestmark = pytest.mark.slow  # each builds whole models


def read(*words):
    return read_shapes(arguments(*words))


LLAMA_70B = {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64, "num_key_value_heads": 8}
QWEN3_30B = {
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "moe_intermediate_size": 768,
    "head_dim": 128,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "num_experts": 128,
    "num_experts_per_tok": 8,
}


def layers(folder, config, *words):
    (folder / "config.json").write_text(json.dumps(config), encoding="utf-8-sig")
    return read(folder, "--m", "1", *words)


def test_a_dense_model_is_cut_for_its_ranks(tmp_path):
    found = layers(tmp_path, {"text_config": LLAMA_70B, "torch_dtype": "float16", "hidden_size": 1}, "--tp", 8)
    apart, merged = {(1024, 8192), (128, 8192), (8192, 1024), (3584, 8192), (8192, 3584)}, {(1280, 8192), (7168, 8192)}
    assert {(each.n, each.k) for each in found} == apart | merged
    assert {(each.operator, each.dtype, each.weights) for each in found} == {("linear", "f16", "e4m3")}


def test_experts_are_cut_as_tensor_parallel_cuts_them(tmp_path):
    block = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
    found = layers(tmp_path, QWEN3_30B | block, "--tp", 4)
    assert found[-2:] == [shape(m=1, n=n, k=2048, groups=128, top_k=8, weights="block") for n in (256, 128)]
    assert {(each.n, each.k) for each in found[:-2]} == {(1024, 2048), (128, 2048), (1280, 2048), (2048, 1024)}
    assert {each.n for each in layers(tmp_path, QWEN3_30B, "--tp", 8)} == {512, 128, 768, 2048, 96}
    assert [each.n for each in layers(tmp_path, QWEN3_30B | block, "--tp", 8) if each.groups] == [128]  # on six ranks


@pytest.mark.parametrize(
    ("group", "expected"),
    [
        ({"weights": {"type": "int", "num_bits": 4}}, "packed-int4"),
        ({"weights": {"type": "float", "num_bits": 8}}, "packed-fp8"),
        ({"weights": {"type": "int", "num_bits": 8}, "input_activations": {}}, "int8"),
        ({"weights": {"type": "float", "strategy": "block"}, "input_activations": {}}, "block"),
    ],
)
@pytest.mark.parametrize("key", ["quantization_config", "compression_config"])
def test_the_format_follows_the_checkpoint(tmp_path, key, group, expected):
    config = LLAMA_70B | {key: {"config_groups": {"group_0": group}}}
    assert {each.weights for each in layers(tmp_path, config)} == {expected}
    assert {each.weights for each in layers(tmp_path, config, "--weights", "bf16")} == {"bf16"}


@pytest.mark.parametrize(
    ("config", "words", "message"),
    [
        (LLAMA_70B, ["--tp", 3], "64 attention heads cannot be shared among 3"),
        (LLAMA_70B | {"hidden_size": "8192"}, [], "hidden_size must be a whole number"),
        (LLAMA_70B | {"quantization_config": {"quant_method": "bitnet"}}, [], "give --weights"),
        (
            LLAMA_70B | {"quantization_config": {"quant_method": "gptq", "bits": 3}},
            [],
            "int3 weights .*--weights",
        ),
        (LLAMA_70B | {"quantization_config": {"quant_method": "fp8", "weight_block_size": [32, 32]}}, [], "blocks of"),
        ({"text_config": {}}, [], "has no hidden_size"),
        ([], [], "JSON object"),
    ],
)
def test_a_bad_model_names_the_cause(tmp_path, config, words, message):
    with pytest.raises(ValueError, match=f"config.json: .*{message}"):
        layers(tmp_path, config, *words)


@torch.no_grad()
@pytest.mark.parametrize("family", ["llama", "mixtral", "qwen3_moe", "deepseek_v3", "gpt_oss", "llama4_text"])
def test_a_config_gives_the_calls_that_its_model_makes(tmp_path, family):
    for scheme in ("fp8", None)[: 1 + (family != "llama")]:
        model, path = tiny_model(family, layers=1), tmp_path / f"{scheme}.csv"
        model.config.save_pretrained(tmp_path)
        gs.convert(model, scheme=scheme, progress=False)
        with gs.configure(record=path):
            model(prompt("cpu", 1, 5))
        listed = read(tmp_path, "--m", 5, *([] if scheme else ["--weights", "bf16"]))
        assert set(read(path)) <= set(listed) and any(each.top_k for each in read(path)) == (family != "llama")


def test_transposed_and_interleaved_experts_are_tuned_unfused_as_they_run(pretended, tmp_path):
    config = {"model_type": "gpt_oss", "hidden_size": 256, "intermediate_size": 128, "num_local_experts": 8}
    *_, listed = layers(tmp_path, config, "--weights", "bf16", "--m", 500)
    first, _ = (each.query for each in decisions(workload(listed, torch.device("cpu"), 0).calls[0]) if each.query)
    assert (first.layout, first.n, first.activation) == ("nn", 256, "none")


def sizes(found):
    return {(each.n, each.k) for each in found if not each.top_k}


def experts(found):
    return [(e.groups, e.top_k, e.n, e.k, e.activation or "silu", e.gated is None) for e in found if e.top_k]


def of_family(folder, kind, *words, **settings):
    if kind not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {kind}")
    return layers(folder, {"model_type": kind, **settings}, *words)


def test_ernie_has_its_experts_and_shared_experts(tmp_path):
    found = of_family(tmp_path, "ernie4_5_moe", num_hidden_layers=2)
    assert experts(found) == [(64, 6, 1536, 2560, "silu", True)]
    assert {(3072, 2560), (6144, 2560), (2560, 3072)} < sizes(found)


def test_nemotron_h_has_no_gates(tmp_path, capsys):
    settings = {"hidden_size": 2688, "moe_intermediate_size": 1856, "moe_shared_expert_intermediate_size": 3712}
    found = of_family(tmp_path, "nemotron_h", "--tp", 2, **settings, n_routed_experts=128, num_experts_per_tok=6)
    assert experts(found) == [(128, 6, 928, 2688, "relu2", False)]
    assert (1856, 2688) in sizes(found) and (3712, 2688) not in sizes(found)
    assert "mixer.out_proj are listed whole" in capsys.readouterr().err


def test_deepseek_v4_has_its_own_attention(tmp_path):
    found = of_family(tmp_path, "deepseek_v4", num_hidden_layers=2)
    assert experts(found) == [(256, 6, 2048, 4096, "silu_clamped", True)]
    assert {(1024, 4096), (32768, 1024), (512, 4096), (4096, 8192)} < sizes(found)
    assert not {(32768, 4096), (4096, 32768)} & sizes(found)


def test_latent_attention_is_cut_by_heads(tmp_path):
    """The sizes of DeepSeek-V3, as they were listed before `tune` built the model."""
    attention = {(1536, 7168), (2112, 7168), (576, 7168), (3072, 1536), (4096, 512), (7168, 2048)}
    feed_forward = {(2304, 7168), (4608, 7168), (7168, 2304), (256, 7168), (512, 7168), (7168, 256)}
    config = transformers.DeepseekV3Config(num_hidden_layers=4).to_dict()
    own_code = config | {"model_type": "kimi_k2", "architectures": ["DeepseekV3ForCausalLM"], "auto_map": {"a": "b"}}
    for each in (config, own_code, config | {"model_type": None}, {"model_type": "new", "llm_config": config}):
        found = layers(tmp_path, each, "--tp", 8)
        assert sizes(found) == attention | feed_forward and experts(found) == [(256, 8, 256, 7168, "silu", True)]


@pytest.mark.parametrize("ranks", [1, 4, 16])
def test_merged_layers_give_the_shapes_of_separate_ones(tmp_path, ranks):
    merged, apart = (of_family(tmp_path, kind, "--tp", ranks, **LLAMA_70B) for kind in ("phi3", "llama"))
    assert set(merged) == set(apart)


def test_a_multimodal_model_gives_its_language_model(tmp_path):
    text = LLAMA_70B | {"model_type": "llama", "num_hidden_layers": 1}
    assert of_family(tmp_path, "llava", text_config=text) == layers(tmp_path, text)


def test_each_layer_has_the_format_that_the_checkpoint_gives_it(tmp_path):
    def formats(found):
        return {(each.operator, each.weights) for each in found}

    gpt_oss = of_family(tmp_path, "gpt_oss", num_hidden_layers=1, quantization_config={"quant_method": "mxfp4"})
    assert formats(gpt_oss) == {("experts", "mxfp4_weights")}
    attention_only = {"quant_method": "fp8", "ignored_layers": ["block_sparse_moe"]}  # as the checkpoint spells it
    mixtral = of_family(tmp_path, "mixtral", num_hidden_layers=1, quantization_config=attention_only)
    assert formats(mixtral) == {("linear", "e4m3"), ("experts", "bf16")}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "NVFP4"}}))
    assert formats(layers(tmp_path, LLAMA_70B)) == {("gemm", "nvfp4_weights")}


def test_layers_that_nvidias_kimi_k25_leaves_in_16_bits(tmp_path):
    """It spells the class and the layers in its own way."""
    pytest.importorskip("transformers.models.kimi_k25")
    text = {"model_type": "deepseek_v3", "num_hidden_layers": 1, "intermediate_size": 1000}
    stated = {"quant_algo": "NVFP4", "ignore": ["language_model.model.layers.0.self_attn*"]}
    config = {"model_type": "kimi_k25", "architectures": ["KimiK25ForConditionalGeneration"], "text_config": text}
    found = layers(tmp_path, config | {"vision_config": {"num_hidden_layers": 1}, "quantization_config": stated})
    assert {(each.n, each.k) for each in found} == {(1000, 7168), (2000, 7168), (7168, 1000)}


def test_an_architecture_that_transformers_lacks(tmp_path, capsys):
    assert layers(tmp_path, LLAMA_70B | {"model_type": "new"}) == layers(tmp_path, LLAMA_70B)
    assert capsys.readouterr().err.count("lacks the architecture 'new', so its layers are taken to be Llama's") == 1
    with pytest.raises(ValueError, match="lacks the architecture 'new'; upgrade it, or tune from a recording"):
        layers(tmp_path, QWEN3_30B | {"model_type": "new"})
    with pytest.raises(ValueError, match=r"cannot build its llama model: .*hidden_size"):
        layers(tmp_path, {"model_type": "llama", "hidden_size": "wide"})


def test_without_transformers_only_models_are_refused(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ValueError, match=r"pip install \"gemmsmith\[transformers\]\""):
        layers(tmp_path, LLAMA_70B)
    assert read("1x16x16")


@pytest.mark.filterwarnings("ignore:.*stay unquantized")
@pytest.mark.parametrize("family", moe_families())
def test_every_moe_family_gives_the_calls_that_it_makes(tmp_path, family, capsys):
    output_or_skip(model := tiny_family(family))
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(tmp_path)
    listed = read(tmp_path, "--m", 1)
    gs.convert(model, progress=False)
    with gs.configure(record=tmp_path / "calls.csv"):
        output_of(model)
    called = read(tmp_path / "calls.csv")
    assert sizes(called) <= sizes(listed) and set(experts(called)) <= set(experts(listed))
    assert experts(listed) or "are not listed" in capsys.readouterr().err or len(sizes(listed)) > 2
