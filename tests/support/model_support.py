"""Tiny random transformers models, in which the experts weigh as much as the rest."""

import pytest
import torch
from support import BF16

transformers = pytest.importorskip("transformers")

VOCABULARY = 96
FP8_LOGITS = 0.1  # relative error of a typical token's logits; each FP8 product adds about 0.035
COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 48,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "max_position_embeddings": 256,
    "pad_token_id": None,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
FAMILIES = {
    "mixtral": {"num_local_experts": 4},
    "phimoe": {"num_local_experts": 4, "attention_bias": True, "lm_head_bias": True},
    "qwen3_moe": {"num_experts": 6, "moe_intermediate_size": 48, "norm_topk_prob": True, "head_dim": 16},
    "olmoe": {"num_experts": 4},
    "deepseek_v3": {
        "n_routed_experts": 8,
        "n_group": 2,
        "topk_group": 1,
        "moe_intermediate_size": 48,
        "first_k_dense_replace": 0,
        "num_key_value_heads": 4,
        "q_lora_rank": 32,
        "kv_lora_rank": 32,
        "qk_rope_head_dim": 8,
        "qk_nope_head_dim": 16,
        "v_head_dim": 16,
    },
    # Square weights, whose shapes do not show that they are transposed.
    "gpt_oss": {"num_local_experts": 4, "head_dim": 16, "intermediate_size": 64, "max_position_embeddings": 131072},
    "llama4_text": {"num_local_experts": 4, "head_dim": 16, "intermediate_size": 64, "intermediate_size_mlp": 64},
}
PLUGGABLE = [family for family in FAMILIES if family != "llama4_text"]


def tiny_config(family, layers=2, **settings):
    settings = COMMON | FAMILIES.get(family, {}) | {"num_hidden_layers": layers} | settings
    return transformers.AutoConfig.for_model(family, **settings)


@torch.no_grad()
def randomize(model):
    for name, tensor in model.state_dict().items():
        if tensor.dim() > 1 and "bias" not in name:
            tensor.normal_(std=1 if "embed" in name else tensor.shape[-1] ** -0.5)
        elif "bias" in name:
            tensor.normal_(std=0.2)
        else:
            tensor.uniform_(0.5, 1.5)
    return model.eval()


def tiny_model(family, device="cpu", dtype=BF16, layers=2, **settings):
    config = tiny_config(family, layers, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype, experts_implementation="eager")
    return randomize(model).to(device)


def prompt(device, batch=3, length=24):
    return torch.randint(3, VOCABULARY, (batch, length), generator=torch.Generator().manual_seed(1)).to(device)


@torch.no_grad()
def logits(model, ids=None):
    return model(prompt(model.device) if ids is None else ids).logits


def token_errors(actual, expected):
    """The relative error of each token's logits."""
    actual, expected = (each.double().cpu().flatten(0, -2) for each in (actual, expected))
    return (actual - expected).norm(dim=-1) / expected.norm(dim=-1)
