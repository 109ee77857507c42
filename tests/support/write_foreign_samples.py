"""Writes samples/foreign with the formats' own libraries, which are too heavy or too old for the test extra.

The samples are of nvidia-modelopt 0.49.0, autoawq 0.2.9 and auto-gptq 0.7.1. Put those on the path, without their
dependencies on torch and transformers, and run this file. Each folder is a checkpoint of a tiny Qwen3-MoE. Its
dequantized.safetensors holds the library's own values of the quantized weights, and the logits of the library's layers.
"""

import copy
import importlib.util
import json
import re
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
from model_support import logits, tiny_model
from safetensors.torch import load_file, save_file

SAMPLES = Path(__file__).parent / "samples" / "foreign"
SIZES = {"layers": 1, "num_experts": 2, "moe_intermediate_size": 32}


def library_module(name):
    """Skips the __init__ of its packages, which import models that transformers no longer has."""
    parts = name.split(".")
    for end in range(1, len(parts)):
        if (package := ".".join(parts[:end])) not in sys.modules:
            sys.modules[package] = importlib.util.module_from_spec(importlib.util.find_spec(package))
    return importlib.import_module(name)


def finish(folder, dequantized, own_logits):
    tensors = dequantized if own_logits is None else dequantized | {"logits": own_logits}
    save_file({name: each.contiguous() for name, each in tensors.items()}, folder / "dequantized.safetensors")
    (folder / "generation_config.json").unlink(missing_ok=True)


def by_layer(folder, config, quantize):
    """`quantize` turns a torch.nn.Linear into the library's layer."""
    model = tiny_model("qwen3_moe", dtype=torch.float16, attention_bias=True, **SIZES)
    model.save_pretrained(folder)
    state, dequantized = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}, {}
    experts = model.model.layers[0].mlp.experts
    for name in [each.removesuffix(".weight") for each in state if each.endswith("_proj.weight")]:
        linear = torch.nn.Linear(*state[f"{name}.weight"].shape[::-1], f"{name}.bias" in state, dtype=torch.float16)
        linear.load_state_dict({key: state.pop(f"{name}.{key}") for key in linear.state_dict()})
        layer = quantize(name, linear)
        state |= {f"{name}.{key}": each.contiguous() for key, each in layer.state_dict().items()}
        unbiased = copy.deepcopy(layer)
        unbiased.bias = None
        dequantized[f"{name}.weight"] = weight = unbiased(torch.eye(linear.in_features).half()[None])[0].T
        if expert := re.search(r"experts\.(\d+)\.(\w+)_proj", name):
            gate, up = experts.gate_up_proj[int(expert[1])].chunk(2)
            {"gate": gate, "up": up, "down": experts.down_proj[int(expert[1])]}[expert[2]].copy_(weight)
        else:
            model.set_submodule(name, layer)
    save_file(state, folder / "model.safetensors", {"format": "pt"})
    settings = json.loads((folder / "config.json").read_text()) | {"quantization_config": config}
    (folder / "config.json").write_text(json.dumps(settings, indent=2) + "\n")
    finish(folder, dequantized, logits(model))


def awq(folder):
    sys.modules["awq.utils.calib_data"] = sys.modules["awq.quantize.scale"] = mock.Mock()  # only for calibration
    quantizer = library_module("awq.quantize.quantizer")
    settings = SimpleNamespace(group_size=32, zero_point=True, w_bit=4)

    def quantize(name, linear):
        linear.weight.data, scales, zeros = quantizer.AwqQuantizer.pseudo_quantize_tensor(settings, linear.weight.data)
        return quantizer.WQLinear_GEMM.from_linear(
            linear, 4, 32, scales=scales.T.contiguous(), zeros=zeros.T.contiguous()
        )

    by_layer(
        folder, {"quant_method": "awq", "bits": 4, "group_size": 32, "zero_point": True, "version": "gemm"}, quantize
    )


def gptq(folder, bits, group_size, sym, desc_act):
    """With `desc_act`, the experts have static groups, which keep their inputs in order."""
    solver = library_module("auto_gptq.quantization.gptq")
    layers = library_module("auto_gptq.nn_modules.qlinear.qlinear_cuda")
    layers.autogptq_cuda_256 = layers.autogptq_cuda_64 = None

    def quantize(name, linear):
        own = solver.GPTQ(linear)
        own.quantizer.configure(bits, perchannel=True, sym=sym, mse=False)
        own.add_batch(torch.randn(1, 512, linear.in_features) * torch.rand(linear.in_features).add(0.5), None)
        with mock.patch("torch.cuda.synchronize"):
            scale, zero, g_idx = own.fasterquant(
                group_size=group_size, actorder=desc_act, static_groups=desc_act and "experts" in name
            )
        if "experts" in name:
            assert g_idx.diff().min() >= 0
        layer = layers.QuantLinear(bits, group_size, linear.in_features, linear.out_features, True)
        layer.pack(linear, scale, zero, g_idx)
        return layer

    config = {"quant_method": "gptq", "bits": bits, "group_size": group_size, "sym": sym, "desc_act": desc_act}
    by_layer(folder, config, quantize)


def modelopt(folder, preset, attention=None, cache=None):
    """`attention` is the preset of the attention's projections, and `cache` that of the KV cache."""
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor

    config = copy.deepcopy(getattr(mtq, preset))
    for entry in getattr(mtq, attention)["quant_cfg"] if attention else ():
        if entry["quantizer_name"] in ("*weight_quantizer", "*input_quantizer"):
            config["quant_cfg"].append(entry | {"quantizer_name": f"*self_attn{entry['quantizer_name']}"})
    config["quant_cfg"] += getattr(mtq, cache)["quant_cfg"] if cache else []
    model = tiny_model("qwen3_moe", **SIZES)
    model.config.architectures = [type(model).__name__]
    mtq.quantize(model, config, logits)
    simulated = None if "NVFP4" in preset else logits(model)  # it simulates NVFP4 only on a GPU
    export_hf_checkpoint(model, export_dir=folder)

    state, dequantized = load_file(folder / "model.safetensors"), {}
    for name, codes in state.items():
        scale = state.get(f"{name}_scale")
        if codes.dtype == torch.uint8:
            packed = NVFP4QTensor(torch.Size((len(codes), 2 * codes.shape[1])), torch.bfloat16, codes)
            dequantized[name] = packed.dequantize(
                scale=scale, double_scale=state[f"{name}_scale_2"], block_sizes={-1: 16}
            )
        elif scale is not None:
            dequantized[name] = FP8QTensor(codes.shape, torch.float32, codes).dequantize(scale=scale).bfloat16()
    finish(folder, dequantized, simulated)


WRITERS = {
    "awq": awq,
    "gptq-int4-activation-order": lambda folder: gptq(folder, 4, 32, sym=False, desc_act=True),
    "gptq-int8-channels": lambda folder: gptq(folder, 8, -1, sym=True, desc_act=False),
    "modelopt-fp8": lambda folder: modelopt(folder, "FP8_DEFAULT_CFG"),
    "modelopt-nvfp4": lambda folder: modelopt(folder, "NVFP4_DEFAULT_CFG", cache="FP8_KV_CFG"),
    "modelopt-mixed": lambda folder: modelopt(folder, "W4A16_NVFP4_CFG", attention="FP8_DEFAULT_CFG"),
}

if __name__ == "__main__":
    for name in sys.argv[1:] or WRITERS:
        shutil.rmtree(SAMPLES / name, ignore_errors=True)
        torch.manual_seed(0)
        with torch.no_grad():
            WRITERS[name](SAMPLES / name)
