"""route and Experts together agree with the float32 blocks of transformers' own models."""

import importlib
from typing import NamedTuple

import pytest
import torch
from moe_support import FP8_ERROR, HALF_ERROR, quantized
from support import BF16, relative_error

import gemmsmith as gs

transformers = pytest.importorskip("transformers")


class Model(NamedTuple):
    config: str
    block: str
    experts: int
    top_k: int
    hidden: int
    inner: int
    few_experts: int  # that keep a float32 block of the real widths within a few GB
    routing: dict


DEEPSEEK = {"method": "grouped_sigmoid", "groups": 8, "top_groups": 4, "scale": 2.5}
MODELS = {
    "mixtral": Model("MixtralConfig", "MixtralSparseMoeBlock", 8, 2, 4096, 14336, 3, {}),
    "phimoe": Model("PhimoeConfig", "PhimoeSparseMoeBlock", 16, 2, 4096, 6400, 4, {"method": "sparse_mixer"}),
    "qwen3_moe": Model("Qwen3MoeConfig", "Qwen3MoeSparseMoeBlock", 128, 8, 2048, 768, 32, {}),
    "deepseek_v3": Model("DeepseekV3Config", "DeepseekV3MoE", 256, 8, 7168, 2048, 16, DEEPSEEK),
    "llama4": Model("Llama4TextConfig", "Llama4TextMoe", 16, 1, 5120, 8192, 3, {"method": "sigmoid"}),
    "gpt_oss": Model("GptOssConfig", "GptOssMLP", 32, 4, 2880, 2880, 8, {"method": "topk_softmax"}),
}


def make_block(name, experts, hidden, inner, device):
    """With random weights that bfloat16 holds exactly, and no contribution from shared experts."""
    model = MODELS[name]
    config = getattr(transformers, model.config)()
    settings = {"hidden_size": hidden, "num_experts_per_tok": model.top_k, "norm_topk_prob": True}
    settings |= dict.fromkeys(["intermediate_size", "moe_intermediate_size"], inner)
    settings |= dict.fromkeys(["num_local_experts", "num_experts", "n_routed_experts"], experts)
    for key, value in settings.items():
        if hasattr(config, key):
            setattr(config, key, value)
    config._experts_implementation = "eager"
    with torch.device(device):
        block = getattr(importlib.import_module(f"transformers.models.{name}.modeling_{name}"), model.block)(config)
    for key, tensor in block.state_dict().items():
        std = 0 if "shared" in key else 0.2 if "bias" in key else (inner if "down" in key else hidden) ** -0.5
        tensor.copy_(tensor.normal_().mul_(std).to(BF16))
    return block.eval()


def make_layer(name, experts, fp8):
    """Our layer for transformers' `experts`, which take on the dequantized weights if ours are FP8."""
    tensors = {}
    for key in ("gate_up", "down"):
        weights = getattr(experts, f"{key}_proj")
        weights = weights.mT if name in ("llama4", "gpt_oss") else weights
        if fp8:
            tensors[key], tensors[f"{key}_scale"] = q, scale = quantized(weights)
            weights.copy_(q).mul_(scale[..., None])
        else:
            tensors[key] = weights.to(BF16)
    if name == "gpt_oss":
        biases = {"gate_up_bias": experts.gate_up_proj_bias.to(BF16), "down_bias": experts.down_proj_bias.to(BF16)}
        return gs.Experts(**tensors, **biases, activation="swiglu_clamped", interleaved=True)
    return gs.Experts(**tensors, weight_input=name == "llama4")


@torch.no_grad()
def check(name, experts, hidden, inner, device):
    block, model = make_block(name, experts, hidden, inner, device), MODELS[name]
    router = block.router if hasattr(block, "router") else block.gate
    x = torch.randn(200, hidden, device=device).to(BF16)
    logits = torch.nn.functional.linear(x.float(), router.weight, getattr(router, "bias", None))
    bias = getattr(router, "e_score_correction_bias", None)
    ids, weights = gs.route(logits, model.top_k, bias=bias, **model.routing)
    for fp8, limit in ((False, HALF_ERROR), (True, FP8_ERROR)):
        layer = make_layer(name, block.experts, fp8)
        answer = block(x.float()[None])
        answer = (answer[0] if isinstance(answer, tuple) else answer).view(x.shape)
        assert relative_error(layer(x, ids, weights), answer) < limit
        decoded = torch.cat([layer(x[at : at + 2], ids[at : at + 2], weights[at : at + 2]) for at in range(0, 16, 2)])
        assert relative_error(decoded, answer[:16]) < limit


@pytest.mark.parametrize("name", MODELS)
def test_all_experts_at_small_widths(device, name):
    check(name, MODELS[name].experts, 128, 96, device)


@pytest.mark.gpu
@pytest.mark.large
@pytest.mark.parametrize("name", MODELS)
def test_few_experts_at_the_real_widths(name):
    model = MODELS[name]
    check(name, model.few_experts, model.hidden, model.inner, "cuda")
