"""The quantization configs that SGLang reads, and a tiny Qwen3-MoE whose weights every format holds exactly."""

import json
import math

import torch
from sglang_engine import VOCABULARY
from support import BF16, E4M3


def compressed_tensors(strategy, dynamic=True):
    number = {"num_bits": 8, "type": "float", "symmetric": True}
    weights = number | {"strategy": strategy, "dynamic": False}
    inputs = number | {"strategy": "token" if dynamic else "tensor", "dynamic": dynamic}
    if strategy == "block":
        weights["block_structure"] = [128, 128]
        inputs |= {"strategy": "group", "group_size": 128}
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights, "input_activations": inputs}},
        "ignore": ["lm_head", "re:.*mlp.gate$"],
    }


def fp8(activation_scheme="dynamic", **more):
    return {"quant_method": "fp8", "activation_scheme": activation_scheme, **more}


# The config, the name of the scales, and the rows and columns that share one.
FORMATS = {
    "bf16": (None, None, None),
    "fp8_channel": (compressed_tensors("channel"), "weight_scale", (1, None)),
    "fp8_block": (fp8(weight_block_size=[128, 128]), "weight_scale_inv", (128, 128)),
}
LAYERS, EXPERTS, HIDDEN, INNER, HEAD, HEADS, KV_HEADS = 4, 32, 512, 256, 128, 4, 2
CONFIG = {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "dtype": "bfloat16",
    "vocab_size": VOCABULARY,
    "num_hidden_layers": LAYERS,
    "hidden_size": HIDDEN,
    "head_dim": HEAD,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KV_HEADS,
    "num_experts": EXPERTS,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": INNER,
    "norm_topk_prob": True,
    "max_position_embeddings": 1024,
    "rope_theta": 10000.0,
    "tie_word_embeddings": False,
}


def _projections():
    for layer in range(LAYERS):
        for name, heads in (("q", HEADS), ("k", KV_HEADS), ("v", KV_HEADS)):
            yield f"model.layers.{layer}.self_attn.{name}_proj", (heads * HEAD, HIDDEN)
        yield f"model.layers.{layer}.self_attn.o_proj", (HIDDEN, HEADS * HEAD)
        for expert in range(EXPERTS):
            for name, shape in (("gate", (INNER, HIDDEN)), ("up", (INNER, HIDDEN)), ("down", (HIDDEN, INNER))):
                yield f"model.layers.{layer}.mlp.experts.{expert}.{name}_proj", shape


def write_model(folder, name):
    """Each format has its own codes and scales, but the scales are powers of two and the products are the same."""
    from safetensors.torch import save_file

    config, scale_name, shared = FORMATS[name]
    values, scales = torch.Generator().manual_seed(0), torch.Generator().manual_seed(1)

    def normal(*shape, deviation):
        return (torch.randn(shape, generator=values) * deviation).to(BF16)

    tensors = {
        "model.embed_tokens.weight": normal(VOCABULARY, HIDDEN, deviation=0.5),
        "model.norm.weight": torch.ones(HIDDEN, dtype=BF16),
        "lm_head.weight": normal(VOCABULARY, HIDDEN, deviation=1.5 / HIDDEN**0.5),
    }
    for layer in (f"model.layers.{i}" for i in range(LAYERS)):
        tensors[f"{layer}.mlp.gate.weight"] = normal(EXPERTS, HIDDEN, deviation=2 / HIDDEN**0.5)
        widths = {"input_layernorm": HIDDEN, "post_attention_layernorm": HIDDEN}
        for norm, width in (widths | {"self_attn.q_norm": HEAD, "self_attn.k_norm": HEAD}).items():
            tensors[f"{layer}.{norm}.weight"] = torch.ones(width, dtype=BF16)
    for projection, (n, k) in _projections():
        codes, unit = normal(n, k, deviation=4).to(E4M3).float(), 2.0 ** -round(math.log2(4 * k**0.5))
        if config is None:
            tensors[f"{projection}.weight"] = (codes * unit).to(BF16)
            continue
        rows, columns = shared[0], shared[1] or k
        factor = torch.randint(0, 5, (n // rows, k // columns), generator=scales).float().exp2()
        spread = factor.repeat_interleave(rows, 0).repeat_interleave(columns, 1)
        tensors |= {f"{projection}.weight": (codes * spread).to(E4M3), f"{projection}.{scale_name}": unit / factor}

    folder.mkdir(parents=True)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(CONFIG | ({"quantization_config": config} if config else {})))
    return folder
