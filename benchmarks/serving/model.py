"""A model with the layers of Qwen3-30B-A3B and seeded weights, so that nothing has to be downloaded."""

import json
import zlib
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

LAYERS = 48
GEOMETRY = {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "dtype": "bfloat16",
    "hidden_act": "silu",
    "hidden_size": 2048,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "max_position_embeddings": 40960,
    "rope_theta": 1e6,
    "tie_word_embeddings": False,
}
UNQUANTIZED = ["lm_head", *(f"model.layers.{layer}.mlp.gate" for layer in range(LAYERS))]
QUANTIZATIONS: dict[str, dict[str, Any] | None] = {
    "bf16": None,
    "fp8_rowwise": {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "quantization_status": "compressed",
        "ignore": UNQUANTIZED,
        "config_groups": {
            "linear": {
                "targets": ["Linear"],
                "weights": {"type": "float", "num_bits": 8, "strategy": "channel", "dynamic": False},
                "input_activations": {"type": "float", "num_bits": 8, "strategy": "token", "dynamic": True},
            }
        },
    },
    "fp8_block": {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
        "modules_to_not_convert": UNQUANTIZED,
    },
}


def vocabulary(layers: int) -> int:
    """It shrinks with the layers, so that the output head keeps its share of a step."""
    return 151936 * layers // LAYERS // 128 * 128


def write_config(folder: Path, format: str, layers: int) -> None:
    config = GEOMETRY | {"num_hidden_layers": layers, "vocab_size": vocabulary(layers)}
    if quantization := QUANTIZATIONS[format]:
        config["quantization_config"] = quantization
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))


def fill(model: nn.Module) -> None:
    """Gives every format the same normal weights. vLLM's dummy weights are nearly all zero in FP8."""
    tensors = {name: parameter.data for name, parameter in model.named_parameters()}
    for name, w in tensors.items():
        if name.endswith("norm.weight"):
            w.fill_(1)
        elif name.endswith("weight"):
            generator = torch.Generator(w.device).manual_seed(zlib.crc32(name.encode()))
            deviation = 1.0 if "embed" in name else w.shape[-1] ** -0.5
            scale = tensors.get(f"{name}_scale", tensors.get(f"{name}_scale_inv"))
            parts = w.split(8) if w.ndim == 3 else [w]  # a few experts at a time bound the temporaries
            for index, part in enumerate(parts):
                values = torch.randn(part.shape, generator=generator, dtype=torch.float32, device=w.device) * deviation
                if scale is not None:
                    values = _quantize(values, scale.split(8)[index] if w.ndim == 3 else scale)
                part.copy_(values)


def _quantize(values: Tensor, scale: Tensor) -> Tensor:
    """Writes the scales, whose shape gives the blocks, and returns the values in their units."""
    blocks = values.unflatten(-1, (scale.shape[-1], -1)).unflatten(-3, (scale.shape[-2], -1))
    largest = torch.finfo(torch.float8_e4m3fn).max
    scale.copy_(blocks.abs().amax((-3, -1)) / largest)
    return torch.clamp(blocks / scale[..., :, None, :, None], -largest, largest).view(values.shape)
