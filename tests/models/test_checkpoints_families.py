"""Releases and families whose tensors are named, laid out or typed in a way of their own."""

import copy
import json
import sys

import checkpoint_writers as write
import pytest
import torch
from checkpoint_support import WEIGHT_ONLY_LOGITS, assert_same_model
from checkpoint_writers import change_config, change_tensors
from family_support import output_of, tiny_family
from model_support import VOCABULARY, logits, prompt, tiny_config, tiny_model, token_errors, transformers
from promise_support import our_globals
from promise_support import saved as pickled
from safetensors.torch import load_file
from support import BF16, F16, assert_same_bits

import gemmsmith as gs
from gemmsmith.transformers import GemmsmithConfig, from_pretrained, save_compressed_tensors

pytestmark = pytest.mark.slow

TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


def built(name, **settings):
    if not hasattr(transformers, name):
        pytest.skip(f"transformers {transformers.__version__} has no {name}")
    kind = getattr(transformers, name)
    model = kind._from_config(kind.config_class(**settings), dtype=BF16, experts_implementation="eager")
    with torch.no_grad():
        for key, tensor in model.named_parameters():
            if tensor.dim() > 1 and tensor.is_floating_point():
                tensor.normal_(std=1 if "embed" in key else tensor.shape[-1] ** -0.5)
    return model.eval()


def deepseek_v4():
    sizes = {"hidden_size": 256, "moe_intermediate_size": 128, "q_lora_rank": 128, "o_lora_rank": 128, "head_dim": 128}
    counts = {"num_attention_heads": 2, "o_groups": 2, "index_n_heads": 2, "n_routed_experts": 2}
    layers = {"num_hidden_layers": 2, "compress_ratios": [0, 4], "num_hash_layers": 0, "num_experts_per_tok": 2}
    return built("DeepseekV4ForCausalLM", **TOKENS, **sizes, **counts, **layers)


def with_16_bit_norms(model):
    """In transformers 5.17 their float32 results stop its own DeepSeek-V4 from running."""
    for module in model.modules():
        if type(module).__name__ == "DeepseekV4RMSNorm":
            module.register_forward_hook(lambda _, __, result: result.to(BF16))
    return model


def test_deepseek_v4_in_bfloat16(tmp_path):
    deepseek_v4().save_pretrained(tmp_path)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, experts_implementation="eager")
    assert assert_same_model(from_pretrained(tmp_path), with_16_bit_norms(theirs), WEIGHT_ONLY_LOGITS) == 0


@pytest.mark.parametrize("fp4_experts", [True, False])
def test_deepseek_v4s_own_release(device, tmp_path, fp4_experts):
    """Its names lack "model.", its scales are e8m0 under `scale`, and its grouped output projection is FP8 too."""
    theirs = write.deepseek(deepseek_v4(), tmp_path, r"\.w[123]|attn\.(wq_[ab]|wo_[ab]|wkv)|wq_b", "scale", fp4_experts)
    stored = load_file(tmp_path / "model.safetensors")
    released = {
        name.removeprefix("model.")
        .replace("embed_tokens", "embed")
        .replace("lm_head", "head")
        .replace("hc_head.hc_", "hc_head_"): each
        for name, each in stored.items()
    }
    assert {
        "embed.weight",
        "norm.weight",
        "layers.1.attn.wo_a.scale",
        "layers.0.ffn.experts.1.w3.scale",
    } <= released.keys()
    change_tensors(tmp_path, dict.fromkeys(stored) | released | {"mtp.0.norm.weight": torch.ones(256)})
    if not fp4_experts:
        change_config(tmp_path, "model_type", "deepseek_ref")  # as in SGLang's FP8 release
    with pytest.warns(UserWarning) as caught:
        ours = from_pretrained(tmp_path, device=device)
    said = " ".join(str(each.message) for each in caught)
    assert "model.layers.0.self_attn.o_a_proj" in said and "mtp.0.norm.weight" in said
    assert assert_same_model(ours, with_16_bit_norms(theirs)) == 19
    assert isinstance(ours.model.layers[0].mlp.experts.down, gs.PackedWeight) == fp4_experts
    ours.save_pretrained(tmp_path / "again")
    assert_same_bits(logits(from_pretrained(tmp_path / "again", device=device)), logits(ours))


def qwen3_vl_moe(inner):
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 6, 6]}
    text = {"hidden_size": 256, "moe_intermediate_size": inner, "num_hidden_layers": 1, "rope_parameters": rope}
    text |= {
        "num_attention_heads": 4,
        "num_key_value_heads": 4,
        "head_dim": 32,
        "num_experts": 2,
        "num_experts_per_tok": 2,
    }
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 256}
    vision |= {"patch_size": 2, "num_position_embeddings": 4, "deepstack_visual_indexes": []}
    return built("Qwen3VLMoeForConditionalGeneration", text_config=text | TOKENS, vision_config=vision)


@pytest.mark.parametrize("inner", [128, 256], ids=["square_gate_up", "square_down"])
def test_qwen3_vl_moe_in_fp8_with_fused_transposed_experts(device, tmp_path, inner):
    model, changes = qwen3_vl_moe(inner), {}
    model.save_pretrained(tmp_path, save_original_format=False)
    for name, weight in model.named_parameters():
        if ".experts." in name:
            codes, scales = (torch.stack(each) for each in zip(*map(write.e8m0_blocks, weight.detach()), strict=True))
            scales = scales.float() * torch.rand(scales.shape).add(0.5)  # so that no two blocks have the same
            weight.data = (codes.float() * scales.repeat_interleave(128, 1).repeat_interleave(128, 2)).to(BF16)
            changes |= {name: codes.mT, f"{name}_scale_inv": scales.mT}
    change_tensors(tmp_path, changes)
    change_config(tmp_path, "quantization_config", {"quant_method": "fp8", "weight_block_size": [128, 128]})
    assert assert_same_model(from_pretrained(tmp_path, device=device), model) == 2


def test_qwen3_vl_moe_in_bfloat16(tmp_path):
    (model := qwen3_vl_moe(96)).save_pretrained(tmp_path, save_original_format=False)
    change_tensors(tmp_path, {name: each.detach().mT for name, each in model.named_parameters() if ".experts." in name})
    assert assert_same_model(from_pretrained(tmp_path), model, WEIGHT_ONLY_LOGITS) == 0
    loaded = from_pretrained(tmp_path, quantization_config=GemmsmithConfig())
    assert_same_bits(logits(loaded), logits(gs.convert(model, progress=False)))


def test_a_converted_kimi_linear(tmp_path):
    """transformers joins its convolutions as it loads."""
    pytest.importorskip("transformers.models.kimi_linear")
    model = gs.convert(tiny_family("kimi_linear"), progress=False)
    model.save_pretrained(tmp_path)
    assert any("q_conv1d" in name for name in load_file(tmp_path / "model.safetensors"))
    assert_same_bits(output_of(from_pretrained(tmp_path)), output_of(model))


@pytest.fixture
def joined_qkv(tmp_path):
    """A Llama whose checkpoint joins the three projections, as those of several families do."""
    from transformers.conversion_mapping import register_checkpoint_conversion_mapping as register
    from transformers.core_model_loading import Chunk, WeightConverter

    parts = [f"{each}_proj.weight" for each in "qkv"]
    register("llama", [WeightConverter("qkv_proj.weight", parts, [Chunk(dim=0)])], overwrite=True)
    (model := tiny_model("llama", num_key_value_heads=4)).save_pretrained(tmp_path)
    assert "model.layers.0.self_attn.qkv_proj.weight" in load_file(tmp_path / "model.safetensors")
    yield model
    register("llama", [], overwrite=True)


@pytest.mark.parametrize("scheme", ["fp8", "int4_weights"])
def test_layers_that_transformers_splits_are_quantized_and_saved_whole(tmp_path, joined_qkv, scheme):
    ignore = ["layers.0.*.q_proj", "layers.1"]
    expected = gs.convert(copy.deepcopy(joined_qkv), scheme=scheme, ignore=ignore, progress=False)
    loaded = from_pretrained(tmp_path, quantization_config=GemmsmithConfig(scheme, ignore=ignore))
    for index, model in enumerate((loaded, expected)):
        model.save_pretrained(tmp_path / str(index))
        assert_same_bits(logits(from_pretrained(tmp_path / str(index))), logits(expected))


def test_foreign_codes_that_transformers_would_split_are_refused(tmp_path, joined_qkv):
    name = "model.layers.1.self_attn.qkv_proj.weight"
    change_tensors(tmp_path, {name: lambda w: w.to(torch.float8_e4m3fn), f"{name}_scale": torch.ones(1)})
    with pytest.raises(ValueError, match=f"transformers rearranges {name}"):
        from_pretrained(tmp_path)


@pytest.mark.parametrize("dtype", [BF16, F16])
@pytest.mark.parametrize("config", [None, GemmsmithConfig()], ids=["as_it_is", "quantized"])
def test_float32_tensors_stay_float32(tmp_path, dtype, config):
    """transformers itself would round all of these."""
    model = tiny_model("gpt_oss", tie_word_embeddings=True)
    model.save_pretrained(tmp_path)
    parts = ("0.mlp.router.bias", "self_attn.sinks", "input_layernorm.weight", "model.norm.weight")
    wide = {
        name: torch.zeros(each.shape) + each.detach() + 1e-5
        for name, each in model.named_parameters()
        if name.endswith((*parts, "embed_tokens.weight"))
    }
    change_tensors(tmp_path, wide)
    loaded = from_pretrained(tmp_path, dtype=dtype, quantization_config=config)
    loaded.save_pretrained(tmp_path / "again")
    for each in (loaded, from_pretrained(tmp_path / "again", dtype=dtype)):
        for name, tensor in wide.items():
            assert_same_bits(each.get_parameter(name).detach(), tensor)
        assert each.lm_head.weight is each.model.embed_tokens.weight
        assert logits(each).dtype == dtype
        assert token_errors(logits(each), logits(model)).median() < (0.1 if config else WEIGHT_ONLY_LOGITS)


@pytest.mark.parametrize("family", ["gemma4", "jamba", "nemotron_h"])
def test_a_model_runs_with_all_its_vectors_in_float32(tmp_path, family):
    """Layer scales widen the hidden states, and state-space layers multiply by weights whose bias is float32."""
    pytest.importorskip(f"transformers.models.{family}")
    (model := tiny_family(family)).save_pretrained(tmp_path)
    vectors = [name for name, each in load_file(tmp_path / "model.safetensors").items() if each.dim() == 1]
    change_tensors(tmp_path, dict.fromkeys(vectors, torch.Tensor.float))
    assert token_errors(output_of(from_pretrained(tmp_path)), output_of(model)).median() < WEIGHT_ONLY_LOGITS


def llava():
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    vision = transformers.CLIPVisionConfig(image_size=8, patch_size=4, **sizes)
    settings = {"text_config": tiny_config("llama", 1), "vision_config": vision, "image_token_index": 0}
    return built("LlavaForConditionalGeneration", **settings)


@torch.no_grad()
def test_a_vision_tower_in_float32(tmp_path):
    (model := llava()).save_pretrained(tmp_path)
    tower = [name for name in load_file(tmp_path / "model.safetensors") if "vision_tower" in name]
    change_tensors(tmp_path, dict.fromkeys(tower, torch.Tensor.float))
    loaded, inputs = from_pretrained(tmp_path), (torch.tensor([[0, 0, 0, 0, 5, 6]]), torch.randn(1, 3, 8, 8))
    assert not [module for module, _ in our_globals(pickled(loaded)) if "._" in module]
    assert {each.dtype for each in loaded.model.vision_tower.parameters()} == {torch.float32}
    assert token_errors(loaded(*inputs).logits, model(*inputs).logits).median() < WEIGHT_ONLY_LOGITS


@torch.no_grad()
def test_the_parts_of_a_converted_model_save_and_load_alone(tmp_path):
    model = llava()
    text_config = model.config.text_config
    gs.convert(model, fast_accum=False, progress=False).save_pretrained(tmp_path)
    assert not hasattr(text_config, "quantization_config")
    for whole in (model, transformers.AutoModelForImageTextToText.from_pretrained(tmp_path)):
        assert whole.config.text_config is whole.model.language_model.config
        for part, x in (
            (whole.model.language_model, prompt("cpu")),
            (whole.model.vision_tower, torch.ones(1, 3, 8, 8)),
        ):
            part.save_pretrained(tmp_path / "part")
            assert_same_bits(type(part).from_pretrained(tmp_path / "part")(x)[0], part(x)[0])
    save_compressed_tensors(model, tmp_path / "foreign")
    assert "gemmsmith" not in (tmp_path / "foreign" / "config.json").read_text()


def test_linear_layers_that_are_tied_stay_so_while_loading(tmp_path):
    sizes = {"hidden_size": 64, "num_attention_heads": 4, "n_mamba_heads": 2, "mamba_d_state": 16, "adapter_rank": 8}
    layers = {"num_hidden_layers": 2, "layers_block_type": ["hybrid", "hybrid"], "chunk_size": 8}
    built("Zamba2ForCausalLM", **TOKENS, **sizes, **layers).save_pretrained(tmp_path)
    loaded = from_pretrained(tmp_path, quantization_config=GemmsmithConfig())
    first, second = (each.shared_transformer.self_attn.q_proj for each in loaded.model.layers)
    assert first.weight is second.weight and type(loaded.model.layers[0].linear) is gs.nn.Linear
    assert_same_bits(output_of(loaded), output_of(gs.convert(from_pretrained(tmp_path), progress=False)))


def test_a_routers_float32_selection_bias_chooses_the_experts(tmp_path):
    """In bfloat16 these biases would all be 256."""
    if not hasattr(transformers, "MiniMaxM2Config"):
        pytest.skip("this transformers has no MiniMax-M2")
    model = tiny_model("minimax_m2", layers=1, num_local_experts=4, head_dim=16)
    model.save_pretrained(tmp_path)
    bias = 256 + torch.tensor([0, 0.9, 0, 0.9])
    change_tensors(tmp_path, {"model.layers.0.block_sparse_moe.e_score_correction_bias": bias})
    assert token_errors(logits(from_pretrained(tmp_path)), logits(model)).median() > 0.1
    model.model.layers[0].mlp.e_score_correction_bias = bias
    assert token_errors(logits(from_pretrained(tmp_path)), logits(model)).median() < WEIGHT_ONLY_LOGITS


def test_a_float32_checkpoint_is_cast(tmp_path):
    tiny_model("llama", dtype=torch.float32, layers=1).save_pretrained(tmp_path)
    assert {each.dtype for each in from_pretrained(tmp_path).parameters()} == {BF16}


def test_kimi_k25s_release(tmp_path):
    """Its config names the class in an older spelling, and keeps the quantization_config in its text_config."""
    text = tiny_config("deepseek_v3", 1, moe_intermediate_size=64).to_dict()
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = built("Kimi_K25ForConditionalGeneration", text_config=text, vision_config=vision)
    int4 = write.config_group(
        {"num_bits": 4, "strategy": "group", "group_size": 32}, targets=[r"re:.*\.experts\..*_proj$"]
    )
    theirs = write.compressed_tensors(model, tmp_path, {"group_0": int4})
    stated = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    change_config(tmp_path, "quantization_config", None)
    change_config(tmp_path, "text_config.quantization_config", stated)
    change_config(tmp_path, "architectures", ["KimiK25ForConditionalGeneration"])
    assert assert_same_model(from_pretrained(tmp_path), theirs, WEIGHT_ONLY_LOGITS) == 2


def test_a_quantized_output_head(tmp_path):
    """ModelOpt's mixed precision has one."""
    (model := tiny_model("llama", layers=1)).save_pretrained(tmp_path)
    codes = (8 * model.lm_head.weight.detach()).to(torch.float8_e4m3fn)
    model.lm_head.weight.data = codes.to(BF16) / 8
    change_tensors(tmp_path, {"lm_head.weight": codes, "lm_head.weight_scale": torch.tensor(1 / 8)})
    assert assert_same_model(from_pretrained(tmp_path), model) == 1


def test_a_class_that_comes_with_the_checkpoint_needs_trust(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr("sys.path", [*sys.path])
    model = gs.convert(tiny_model("llama", layers=1), progress=False)
    model.save_pretrained(folder := tmp_path / "model")
    (folder / "own.py").write_text("import transformers\nclass Own(transformers.LlamaForCausalLM): pass\n")
    change_config(folder, "architectures", ["Own"])
    change_config(folder, "auto_map", {"AutoModelForCausalLM": "own.Own"})
    with pytest.raises(ValueError, match="must name a model class"):
        from_pretrained(folder)
    loaded = from_pretrained(folder, trust_remote_code=True)
    assert type(loaded).__name__ == "Own"
    assert_same_bits(logits(loaded), logits(model))
