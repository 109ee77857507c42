"""Finds every MoE family of the installed transformers, and builds a tiny model of each."""

import importlib
import inspect
import re
from pathlib import Path

import pytest
import torch
from model_support import VOCABULARY, prompt, transformers
from support import BF16

MODELS = Path(transformers.__file__).parent / "models"
MOE_NAME = r"\w*(Experts|Moe|MoE|MOE)\w*"
MOE_CLASS = re.compile(rf"^@use_experts_implementation|^class {MOE_NAME}\((torch\.)?nn\.Module", re.MULTILINE)
HIDDEN, INNER, EXPERTS = 128, 32, 4

# The first pattern that matches the whole name of a setting gives its value. Most heads keep their widths.
SMALL = {
    "(unpadded_)?vocab_size(_per_layer_input)?": VOCABULARY,
    "hidden_size|d_model": HIDDEN,
    ".*intermediate_size.*|.*ffn_(hidden_size|dim)|(moe|router)_hidden_size|share_expert_dim|d_ff": INNER,
    ".*lora_rank|hc_lowrank|hidden_size_per_layer_input|ssm_state_size|mamba_d_state|linear_head_dim": 32,
    "num_(hidden_|decoder_)?layers|n_layers|(en|de)coder_layers": 2,
    "(moe_)?num_(local_)?experts|n_routed_experts": EXPERTS,
    "num_experts_per_tok(en)?|moe_(k|top_?k)|top_k_experts|zero_expert_num": 2,
    "n_groups?|topk_group|num_expert_group|o_groups|first_k_dense_replace|num_dense_layers|.*coder_sparse_step": 1,
    ".*num_.*heads|.*n_heads|.*coder_attention_heads": 2,
    "n_shared_experts": 1,
    "mlp_layer_types": ["sparse", "sparse"],
    "(mamba_)?chunk_size": 16,
    "pad_token_id|decoder_start_token_id": 0,
    "(bos|eos)_token_id": 1,
    "enable_moe_block|is_moe": True,
    "use_mamba_kernels|tie_word_embeddings": False,
}
ROPE = {"rope_type": "default", "rope_theta": 1e4}
# What the patterns cannot know.
SPECIAL = {
    "bailing_hybrid": {"expert_swiglu_limit_list": [0, 4], "linear_head_dim": 32},
    "dbrx": {
        "attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": HIDDEN, "ffn_hidden_size": INNER},
    },
    "deepseek_v4": {"mlp_layer_types": ["hash_moe", "moe"]},
    "ernie4_5_vl_moe": {
        "moe_intermediate_size": [INNER, INNER],
        "rope_parameters": ROPE | {"mrope_section": [12, 12, 8]},
    },
    "flint": {"mlp_only_layers": [0]},
    "glm4v_moe": {"rope_parameters": ROPE | {"mrope_section": [4, 6, 6]}},
    "hunyuan_v1_moe": {"head_dim": 64},
    "kolibri1_1": {"index_num_heads": 1, "mlp_only_layers": [0]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "mimo_v2_flash": {"num_key_value_heads": 1},
    "qwen4_exp": {"indexer_kv_heads": 1, "indexer_head_dim": 256, "indexer_budget": 8, "indexer_compress_ratio": 2},
    "step3p7": {"sliding_window": 8, "swiglu_limits": [0, 7]},
    "switch_transformers": {"num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1},
    "vitpose_backbone": {"image_size": [32, 32], "part_features": INNER},
    "zaya": {"num_experts_per_tok": 1},
}


def moe_families():
    return sorted({path.parent.name for path in MODELS.glob("*/modeling_*.py") if MOE_CLASS.search(path.read_text())})


def model_class(family):
    """The family's language model, or else its first whole model."""
    module = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    kinds = [
        kind
        for kind in vars(module).values()
        if isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)
        if kind.__module__ == module.__name__
    ]
    endings = ("ForCausalLM", "TextModel", "ForConditionalGeneration", "(?<!PreTrained)Model", "Backbone")
    return next(kind for ending in endings for kind in kinds if re.search(f"{ending}$", kind.__name__))


def small_config(kind, **settings):
    names = inspect.signature(kind.__init__).parameters
    small = {name: next((SMALL[each] for each in SMALL if re.fullmatch(each, name)), None) for name in names}
    return kind(**{name: value for name, value in small.items() if value is not None} | settings)


def tiny_family(family, device="cpu", **settings):
    kind = model_class(family)
    config_kind = kind.config_class
    if "text_config" in config_kind.sub_configs:
        config_kind = type(config_kind().text_config)
    config = small_config(config_kind, **SPECIAL.get(family, {}) | settings)
    return _filled(kind._from_config(config, dtype=BF16, experts_implementation="eager")).to(device)


@torch.no_grad()
def _filled(model):
    """Matrices large enough for every layer to matter. Vectors keep the values that transformers gave them."""
    for name, tensor in model.named_parameters():
        if tensor.dim() > 1:
            tensor.normal_(std=1 if "embed" in name else 0.2 if "bias" in name else tensor.shape[-1] ** -0.5)
    return model.eval()


@torch.no_grad()
def output_of(model):
    """The logits, or else the last hidden states."""
    ids = prompt(model.device, 8, 3)
    if model.main_input_name == "pixel_values":
        images = torch.randn(2, 3, *model.config.image_size, generator=torch.Generator().manual_seed(1))
        return model(images.to(model.device, BF16), torch.arange(2, device=model.device)).feature_maps[-1]
    decoder = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
    return model(input_ids=ids, use_cache=False, **decoder)[0]


def output_or_skip(model):
    """For a model that gemmsmith has not touched. Doge's experts, for one, do not run in transformers 5.17."""
    try:
        return output_of(model)
    except (RuntimeError, TypeError) as error:
        pytest.skip(f"transformers' own model fails: {error}")
