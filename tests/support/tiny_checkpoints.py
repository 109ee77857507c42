"""Writes small checkpoints of five kinds of model, in the formats that serving engines read.

Every weight is a power of two times 0, 1, 2, 3, 4 or 6, which every format holds exactly. So all formats of a model
have the same weights, and one 16-bit or float32 run is the reference for them all.
"""

import functools
import json
import math
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file

E4M3 = torch.float8_e4m3fn
HIDDEN, INNER, EXPERTS, LAYERS, VOCABULARY = 512, 256, 16, 2, 512
COMMON = {
    "hidden_size": HIDDEN, "intermediate_size": INNER, "num_hidden_layers": LAYERS, "vocab_size": VOCABULARY,
    "num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 64, "max_position_embeddings": 4096,
    "hidden_act": "silu", "rms_norm_eps": 1e-5, "rope_theta": 1e4, "tie_word_embeddings": False,
    "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0,
}  # fmt: skip
MODELS = {
    "llama": {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "attention_bias": True},
    "qwen3_moe": {
        "architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe", "num_experts": EXPERTS,
        "moe_intermediate_size": INNER, "num_experts_per_tok": 4, "norm_topk_prob": True,
    },
    "deepseek_v3": {
        "architectures": ["DeepseekV3ForCausalLM"], "model_type": "deepseek_v3", "n_routed_experts": EXPERTS,
        "moe_intermediate_size": INNER, "num_experts_per_tok": 4, "norm_topk_prob": True, "n_shared_experts": 1,
        "n_group": 4, "topk_group": 2, "routed_scaling_factor": 2.5, "scoring_func": "sigmoid",
        "topk_method": "noaux_tc", "first_k_dense_replace": 1, "moe_layer_freq": 1, "num_key_value_heads": 8,
        "q_lora_rank": 256, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128,
        "num_nextn_predict_layers": 0,
    },
    "gpt_oss": {
        "architectures": ["GptOssForCausalLM"], "model_type": "gpt_oss", "num_local_experts": EXPERTS,
        "num_experts_per_tok": 4, "attention_bias": True, "sliding_window": 128, "swiglu_limit": 7.0,
        "layer_types": ["sliding_attention", "full_attention"], "max_position_embeddings": 131072,
        "rope_scaling": {
            "rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096, "beta_fast": 32.0,
            "beta_slow": 1.0, "truncate": False,
        },
    },
    "llama4": {
        "architectures": ["Llama4ForCausalLM"], "model_type": "llama4_text", "num_local_experts": EXPERTS,
        "num_experts_per_tok": 1, "intermediate_size_mlp": INNER, "interleave_moe_layer_step": 1,
        "use_qk_norm": False, "attn_temperature_tuning": False,
    },
}  # fmt: skip
UNQUANTIZED = ["lm_head", "re:.*mlp.gate$", "re:.*router$"]
UNQUANTIZED_NAMES = ["lm_head"] + [
    f"model.layers.{layer}.{gate}" for layer in range(LAYERS) for gate in ("mlp.gate", "feed_forward.router")
]


def exact_weights(n, k, generator):
    """Each 128 x 128 block and each row has a factor of its own, so that a misplaced scale shows."""
    values = torch.tensor([0.0, 1, 2, 3, 4, 6])[torch.randint(6, (n, k), generator=generator)]
    values[:, ::16] = 6  # then a group's largest value gives its scale
    signs = torch.randint(2, (n, k), generator=generator) * 2 - 1
    blocks = 2.0 ** torch.randint(2, (-(-n // 128), k // 128), generator=generator)
    rows = 2.0 ** torch.randint(2, (n, 1), generator=generator)
    return values * signs * _spread(blocks, n) * rows * 2.0 ** round(math.log2(k**-0.5 / 9))


def _spread(blocks, n):
    return blocks.repeat_interleave(128, 0)[:n].repeat_interleave(128, 1)


@functools.cache
def draw(model):
    """Returns the projections, `[N, K]` by their modules' names, and the tensors that no format quantizes."""
    generator = torch.Generator().manual_seed(0)
    projections, others = {}, {}

    def noise(name, *shape, scale=1.0, mean=0.0):
        others[name] = (mean + scale * torch.randn(shape, generator=generator)).bfloat16()

    def project(name, n, k, bias=False):
        projections[name] = exact_weights(n, k, generator)
        if bias:
            noise(f"{name}.bias", n, scale=0.2)

    def mlp(name, bias=False):
        project(f"{name}.gate_proj", INNER, HIDDEN, bias)
        project(f"{name}.up_proj", INNER, HIDDEN, bias)
        project(f"{name}.down_proj", HIDDEN, INNER, bias)

    def norm(name, size):
        noise(f"{name}.weight", size, scale=0.1, mean=1)

    noise("model.embed_tokens.weight", VOCABULARY, HIDDEN)
    noise("lm_head.weight", VOCABULARY, HIDDEN, scale=2 * HIDDEN**-0.5)
    norm("model.norm", HIDDEN)
    for index in range(LAYERS):
        layer = f"model.layers.{index}"
        attention, block = f"{layer}.self_attn", f"{layer}.{'feed_forward' if model == 'llama4' else 'mlp'}"
        norm(f"{layer}.input_layernorm", HIDDEN)
        norm(f"{layer}.post_attention_layernorm", HIDDEN)
        if model == "deepseek_v3":
            shapes = {"q_a_proj": (256, HIDDEN), "q_b_proj": (8 * 192, 256), "kv_a_proj_with_mqa": (576, HIDDEN)}
            shapes |= {"kv_b_proj": (8 * 256, 512), "o_proj": (HIDDEN, 8 * 128)}
            norm(f"{attention}.q_a_layernorm", 256)
            norm(f"{attention}.kv_a_layernorm", 512)
        else:
            shapes = {
                "q_proj": (512, HIDDEN),
                "k_proj": (128, HIDDEN),
                "v_proj": (128, HIDDEN),
                "o_proj": (HIDDEN, 512),
            }
        for name, shape in shapes.items():
            project(f"{attention}.{name}", *shape, bias=MODELS[model].get("attention_bias", False))
        if model == "qwen3_moe":
            norm(f"{attention}.q_norm", 64)
            norm(f"{attention}.k_norm", 64)
        if model == "llama" or (model == "deepseek_v3" and index == 0):
            mlp(block)
            continue
        gate = f"{block}.{'router' if model in ('gpt_oss', 'llama4') else 'gate'}"
        noise(f"{gate}.weight", EXPERTS, HIDDEN, scale=HIDDEN**-0.5)
        for expert in range(EXPERTS):
            mlp(f"{block}.experts.{expert}", bias=model == "gpt_oss")
        if model == "gpt_oss":
            noise(f"{gate}.bias", EXPERTS, scale=0.3)
            noise(f"{attention}.sinks", 8)
        elif model == "deepseek_v3":
            noise(f"{gate}.e_score_correction_bias", EXPERTS, scale=0.1)
            mlp(f"{block}.shared_experts")
        elif model == "llama4":
            mlp(f"{block}.shared_expert")
    return projections, others


# Formats: each turns one projection into its tensors, by their suffixes.


def _scale(amax, largest):
    return 2.0 ** (amax / largest).log2().ceil()


def _group_scale(w, size):
    return w.unflatten(1, (-1, size)).abs().amax(2) / 6


def _fp8_tensor(w, static=False):
    scale = _scale(w.abs().max(), 448)
    stored = {"weight": (w / scale).to(E4M3), "weight_scale": scale}
    return stored | ({"input_scale": torch.tensor(0.05)} if static else {})


def _channel(w, dtype):
    scale = _scale(w.abs().amax(1, keepdim=True), 448 if dtype == E4M3 else 127)
    return {"weight": (w / scale).to(dtype), "weight_scale": scale}


def _int8_static(w):
    scale = _scale(w.abs().max(), 127)
    return {"weight": (w / scale).to(torch.int8), "weight_scale": scale[None], "input_scale": torch.tensor([0.06])}


def _fp8_block(w, name):
    scale = _scale(torch.nn.functional.max_pool2d(w.abs()[None], 128, ceil_mode=True)[0], 448)
    return {"weight": (w / _spread(scale, len(w))).to(E4M3), name: scale}


def _fp4(w, size):
    scale = _group_scale(w, size)
    values = w / scale.repeat_interleave(size, 1)
    codes = torch.bucketize(values.abs(), torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])) + 8 * (values < 0)
    return (codes[:, 0::2] + 16 * codes[:, 1::2]).to(torch.uint8), scale


def _mxfp4(w):
    codes, scale = _fp4(w, 32)
    return {"weight_packed": codes, "weight_scale": (scale.log2().round() + 127).to(torch.uint8)}


def _nvfp4(w, modelopt=False):
    codes, scale = _fp4(w, 16)
    factor = torch.tensor(2.0**-12)
    if modelopt:
        stored = {"weight": codes, "weight_scale_2": factor, "input_scale": torch.tensor(0.004)}
    else:
        stored = {"weight_packed": codes, "weight_global_scale": 1 / factor[None]}
    return stored | {"weight_scale": (scale / factor).to(E4M3)}


def _words(codes, bits, order=None):
    """Packs the last dimension into int32, the first code in the lowest bits."""
    codes = codes.long().unflatten(-1, (-1, 32 // bits))
    return ((codes[..., order] if order else codes) << torch.arange(0, 32, bits)).sum(-1).to(torch.int32)


def _integers(w, bits, size, zero_points=False):
    scale = _group_scale(w, size)
    zero = torch.full(scale.shape, 2 ** (bits - 1))
    if zero_points:
        zero += torch.arange(zero.numel()).view(zero.shape) % 3 - 1
    return (w / scale.repeat_interleave(size, 1)).round() + zero.repeat_interleave(size, 1), scale, zero


def _compressed_integers(w, bits, size, zero_points=False):
    codes, scale, zero = _integers(w, bits, size, zero_points)
    stored = {"weight_packed": _words(codes, bits), "weight_scale": scale.half(), "weight_shape": torch.tensor(w.shape)}
    return stored | ({"weight_zero_point": _words(zero.T, bits).T} if zero_points else {})


def _gptq(w):
    codes, scale, zero = _integers(w, 4, 128)
    g_idx = torch.arange(w.shape[1], dtype=torch.int32) // 128
    return {"qweight": _words(codes, 4).T, "scales": scale.T.half(), "qzeros": _words(zero.T - 1, 4), "g_idx": g_idx}


def _awq(w):
    codes, scale, zero = _integers(w, 4, 128, zero_points=True)
    order = [0, 2, 4, 6, 1, 3, 5, 7]
    return {"qweight": _words(codes.T, 4, order), "scales": scale.T.half(), "qzeros": _words(zero.T, 4, order)}


def _arguments(kind, bits, strategy, **more):
    return {"type": kind, "num_bits": bits, "strategy": strategy, "symmetric": True, "dynamic": False} | more


def _compressed(layout, weights, activations=None):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": activations}
    return {
        "quant_method": "compressed-tensors", "format": f"{layout}-quantized", "quantization_status": "compressed",
        "ignore": UNQUANTIZED, "config_groups": {"group_0": group},
    }  # fmt: skip


def _native(method, **more):
    return {"quant_method": method, "modules_to_not_convert": UNQUANTIZED_NAMES} | more


def _modelopt(algorithm, **more):
    return {"quant_method": "modelopt", "quant_algo": algorithm, "ignore": UNQUANTIZED_NAMES} | more


def _w8a8(kind, weights, activations):
    dynamic = activations != "tensor"
    return _compressed(kind, _arguments(kind, 8, weights), _arguments(kind, 8, activations, dynamic=dynamic))


# For each format, its quantization_config and the function that stores a projection.
FORMATS = {
    "bf16": (None, lambda w: {"weight": w.bfloat16()}),
    "f16": (None, lambda w: {"weight": w.half()}),
    "fp8_tensor": (_native("fp8", activation_scheme="dynamic"), _fp8_tensor),
    "fp8_static": (_native("fp8", activation_scheme="static"), lambda w: _fp8_tensor(w, static=True)),
    "fp8_modelopt": (_modelopt("FP8"), lambda w: _fp8_tensor(w, static=True)),
    "fp8_channel": (_w8a8("float", "channel", "token"), lambda w: _channel(w, E4M3)),
    "fp8_block": (
        _native("fp8", activation_scheme="dynamic", weight_block_size=[128, 128]),
        lambda w: _fp8_block(w, "weight_scale_inv"),
    ),
    "int8": (_w8a8("int", "channel", "token"), lambda w: _channel(w, torch.int8)),
    "int8_static": (_w8a8("int", "tensor", "tensor"), _int8_static),
    "mxfp4": (_compressed("mxfp4-pack", _arguments("float", 4, "group", group_size=32)), _mxfp4),
    "nvfp4": (_compressed("nvfp4-pack", _arguments("float", 4, "tensor_group", group_size=16)), _nvfp4),
    "nvfp4_modelopt": (_modelopt("NVFP4", group_size=16), lambda w: _nvfp4(w, modelopt=True)),
    "int4_weights": (
        _compressed("pack", _arguments("int", 4, "group", group_size=32)),
        lambda w: _compressed_integers(w, 4, 32),
    ),
    "int4_zero_points": (
        _compressed("pack", _arguments("int", 4, "group", group_size=128, symmetric=False)),
        lambda w: _compressed_integers(w, 4, 128, zero_points=True),
    ),
    "int8_weights": (
        _compressed("pack", _arguments("int", 8, "group", group_size=128)),
        lambda w: _compressed_integers(w, 8, 128),
    ),
    "gptq": ({"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "desc_act": False}, _gptq),
    "awq": (_native("awq", bits=4, group_size=128, zero_point=True, version="gemm"), _awq),
}


def _stack_experts(model, tensors):
    """gpt-oss holds a layer's experts in one tensor, with gate and up interleaved. So does Llama 4 in 16 bits."""
    blocks = {name.partition(".0.gate_proj")[0] for name in tensors if ".experts.0.gate_proj" in name}
    names = {"weight": "", "bias": "_bias", "weight_packed": "_blocks", "weight_scale": "_scales"}
    for block in blocks:
        for suffix, ending in names.items():
            if f"{block}.0.gate_proj.{suffix}" not in tensors:
                continue
            gate, up, down = (
                torch.stack([tensors.pop(f"{block}.{expert}.{part}_proj.{suffix}") for expert in range(EXPERTS)])
                for part in ("gate", "up", "down")
            )
            gate_up = torch.stack([gate, up], 2).flatten(1, 2) if model == "gpt_oss" else torch.cat([gate, up], 1)
            for name, each in (("gate_up_proj", gate_up), ("down_proj", down)):
                each = each.unflatten(2, (-1, 16)) if suffix == "weight_packed" else each
                tensors[f"{block}.{name}{ending}"] = each.mT if suffix == "weight" else each


def write(folder, model, format):
    """Writes config.json and model.safetensors, and returns the folder."""
    quantization, store = FORMATS[format]
    projections, tensors = map(dict, draw(model))
    only_experts = (model, format) == ("gpt_oss", "mxfp4")
    if only_experts:
        quantization = _native("mxfp4")
    for name, w in projections.items():
        stored = {"weight": w.bfloat16()} if only_experts and ".experts." not in name else store(w)
        tensors |= {f"{name}.{suffix}": each for suffix, each in stored.items()}
    if model == "gpt_oss" or (model == "llama4" and quantization is None):
        _stack_experts(model, tensors)
    config = COMMON | MODELS[model] | {"dtype": "float16" if format in ("f16", "gptq", "awq") else "bfloat16"}
    folder.mkdir(parents=True, exist_ok=True)
    for key, names in dict(quantization or {}).items():
        if names is UNQUANTIZED_NAMES:  # AWQ and ModelOpt would take mlp.gate to mean a dense layer's mlp.gate_proj too
            quantization = quantization | {key: [name for name in names if f"{name}.weight" in tensors]}
    config |= {"quantization_config": quantization} if quantization else {}
    (folder / "config.json").write_text(json.dumps(config))
    save_file({name: each.contiguous() for name, each in tensors.items()}, folder / "model.safetensors")
    return folder


@functools.cache
def _reference(model):
    from transformers import AutoModelForCausalLM

    with tempfile.TemporaryDirectory() as folder:
        return AutoModelForCausalLM.from_pretrained(write(Path(folder), model, "bf16"), dtype=torch.float32)


@torch.no_grad()
def reference_logits(model, tokens):
    """From transformers in float32, for `[batch, length]` tokens."""
    return _reference(model)(tokens).logits
