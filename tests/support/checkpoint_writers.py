"""Checkpoints that the formats' own libraries quantize and write. Nothing here uses the package under test.

Each writer returns a plain transformers model that holds the library's dequantized weights.
"""

import copy
import json
import math
import re
import shutil
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from huggingface_hub import save_torch_state_dict
from model_support import transformers
from safetensors.torch import load_file, save_file
from support import BF16, E4M3

UNQUANTIZED = r"(embed_tokens|lm_head|\.gate|\.router)\.weight$|_bias$"
HALVES = {"gpt_oss": (slice(0, None, 2), slice(1, None, 2)), "llama4_text": (slice(0, 64), slice(64, None))}


def _expert_views(state, family):
    """transformers saves most families with a linear layer for each expert; quantizers split the other two so."""
    views = {}
    for name, tensor in state.items():
        match = re.fullmatch(r"(.*)\.(gate_up|down)_proj(_bias)?", name)
        if not match:
            views[name] = tensor
            continue
        parts = dict(zip(("gate", "up"), HALVES[family], strict=True)) if match[2] != "down" else {"down": slice(None)}
        for index, expert in enumerate(tensor):
            for part, rows in parts.items():
                key = f"{match[1]}.{index}.{part}_proj.{'bias' if match[3] else 'weight'}"
                views[key] = expert.t()[rows]
    return views


def _as_modules(state):
    root = torch.nn.Module()
    for name, tensor in sorted(state.items(), key=lambda item: not item[0].endswith(".weight")):
        *path, last = name.split(".")
        module = root
        for part in path[:-1]:
            if not hasattr(module, part):
                module.add_module(part, torch.nn.Module())
            module = getattr(module, part)
        if not hasattr(module, path[-1]):
            is_linear = last == "weight" and tensor.dim() == 2 and not re.search(UNQUANTIZED, name)
            child = torch.nn.Linear(*tensor.shape[::-1], bias=False) if is_linear else torch.nn.Module()
            module.add_module(path[-1], child)
        setattr(getattr(module, path[-1]), last, torch.nn.Parameter(tensor.clone().contiguous(), requires_grad=False))
    return root


def _reloaded(model, state, folder):
    model.config.save_pretrained(folder)
    save_torch_state_dict(state, folder)
    return type(model).from_pretrained(folder, experts_implementation="eager")


def config_group(weights, inputs=None, targets=("Linear",)):
    library = pytest.importorskip("compressed_tensors.quantization")
    return library.QuantizationScheme(targets=list(targets), weights=weights, input_activations=inputs)


def _calibrate(layer, arguments):
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    if arguments.strategy == "block":
        largest = torch.nn.functional.max_pool2d(layer.weight.abs()[None], 128, ceil_mode=True)[0]
        bounds = -largest, largest
    else:
        bounds = layer.weight.reshape(layer.weight_scale.numel(), -1).aminmax(dim=1)
    if (global_scale := getattr(layer, "weight_global_scale", None)) is not None:
        global_scale.copy_(generate_gparam(*layer.weight.float().aminmax()))
    scale, zero_point = calculate_qparams(*bounds, arguments, global_scale)
    layer.weight_scale.copy_(scale.view_as(layer.weight_scale))
    if not arguments.symmetric:
        layer.weight_zero_point.copy_(zero_point.view_as(layer.weight_zero_point))
    if hasattr(layer, "input_scale"):
        layer.input_scale.uniform_(0.03, 0.06)  # as if calibrated on inputs of up to about 20
    if hasattr(layer, "input_global_scale"):
        layer.input_global_scale.fill_(100)


@torch.no_grad()
def compressed_tensors(model, folder, preset="FP8_DYNAMIC", ignore=(), shard_size="1GB"):
    """`preset` is the name of one of the library's, or its config_groups."""
    library = pytest.importorskip("compressed_tensors")
    from compressed_tensors import quantization

    model.save_pretrained(folder)
    state = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    (folder / "model.safetensors").unlink()
    views = _expert_views(state, model.config.model_type)
    tree = _as_modules(views)
    groups = {preset: ["Linear"]} if isinstance(preset, str) else preset
    config = quantization.QuantizationConfig(config_groups=groups, ignore=list(ignore))
    quantization.apply_quantization_config(tree, config)
    for layer in tree.modules():
        if scheme := getattr(layer, "quantization_scheme", None):
            _calibrate(layer, scheme.weights)
    compressor = library.ModelCompressor.from_pretrained_model(tree)
    compressor.compress_model(tree)
    save_torch_state_dict(
        {name: each.clone() for name, each in tree.state_dict().items()}, folder, max_shard_size=shard_size
    )
    compressor.update_config(str(folder))

    compressor.decompress_model(tree)
    for name, view in views.items():
        view.copy_(tree.state_dict()[name])
    return _reloaded(model, state, folder / "dequantized")


def rowwise_of_compressed_tensors():
    """FBGEMM's quantizer needs a GPU. This stands in for it, with the same format and another library's numbers."""
    pytest.importorskip("compressed_tensors")
    from compressed_tensors import quantization
    from compressed_tensors.quantization.utils import calculate_qparams

    arguments = quantization.preset_name_to_scheme("FP8_DYNAMIC", []).weights

    def quantize(rows):
        scale, zero = calculate_qparams(*rows.float().aminmax(dim=1, keepdim=True), arguments)
        return quantization.quantize(rows.float(), scale, zero, arguments, dtype=E4M3), scale.flatten()

    return quantize, lambda q, scale: quantization.dequantize(q, scale[:, None], args=arguments).to(BF16)


def rowwise_of_mslk():
    """FBGEMM's own kernels, in the library that continues it."""
    library = pytest.importorskip("mslk.quantize.triton.fp8_quantize")
    return (
        lambda rows: [each.cpu() for each in library.quantize_fp8_row(rows.cuda().contiguous())],
        lambda q, scale: library.dequantize_fp8_row(q.cuda().contiguous(), scale.cuda()).cpu(),
    )


def _assign(model, tensors):
    for name, tensor in tensors.items():
        owner, _, last = name.rpartition(".")
        setattr(model.get_submodule(owner), last, torch.nn.Parameter(tensor.detach(), requires_grad=False))


@torch.no_grad()
def fbgemm(model, folder, rowwise):
    """The modules, layouts and files are those of transformers' FBGEMM quantizer."""
    pytest.importorskip("accelerate")
    from transformers.integrations import fbgemm_fp8

    quantize, dequantize = rowwise
    config, dequantized = transformers.FbgemmFp8Config(activation_scale_ub=900.0), copy.deepcopy(model)
    with mock.patch.object(fbgemm_fp8, "get_quantize_fp8_per_row", return_value=quantize):
        model = fbgemm_fp8.replace_with_fbgemm_fp8_linear(copy.deepcopy(model), ["lm_head", "router"], config, True)
    for name, weight in dequantized.named_parameters():
        if model.get_parameter(name).dtype != E4M3:
            _assign(model, {name: weight.to(model.get_parameter(name).dtype)})
            continue
        tensors = fbgemm_fp8.FbgemmFp8Quantize(None).convert({name: [weight]}, model=model)
        _assign(model, tensors)
        q, target = (each.mT if weight.dim() == 3 else each for each in (tensors[name], weight))
        target.copy_(dequantize(q.flatten(0, -2), tensors[f"{name}_scale"].flatten()).view(q.shape))
    model.config.quantization_config = config
    model.save_pretrained(folder)
    return dequantized


@torch.no_grad()
def finegrained(model, folder, block):
    """transformers' own FP8, with fused experts. Without a block there is a scale for each tensor."""
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    if block and not hasattr(Fp8Dequantize, "_dequantize_one"):
        pytest.skip(f"transformers {transformers.__version__} cannot dequantize a stack of experts")
    config, dequantized = transformers.FineGrainedFP8Config(weight_block_size=block), copy.deepcopy(model)
    operation, model = Fp8Quantize(SimpleNamespace(quantization_config=config)), copy.deepcopy(model)
    for name, weight in dequantized.named_parameters():
        if weight.dim() > 1 and not re.search(UNQUANTIZED, name):
            _assign(model, tensors := operation.convert({name: [weight]}))
            if block is None:
                weight.copy_(tensors[name].float() * tensors[f"{name}_scale_inv"])
            elif f"{name}_scale_inv" in tensors:  # it leaves partial blocks unquantized
                weight.copy_(Fp8Dequantize(None)._dequantize_one(tensors[name], tensors[f"{name}_scale_inv"]))
    model.config.quantization_config = config
    model.save_pretrained(folder, save_original_format=False)
    return dequantized


def change_tensors(folder, changes):
    """None removes a tensor, and a function changes one."""
    tensors = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}
    for name, change in changes.items():
        tensors[name] = change(tensors[name]) if callable(change) else change
    kept = {name: each.contiguous() for name, each in tensors.items() if each is not None}
    save_file(kept, folder / "model.safetensors", {"format": "pt"})


def change_config(folder, path, value):
    config = holder = json.loads((folder / "config.json").read_text())
    *parents, last = path.split(".")
    for key in parents:
        holder = next(iter(holder.values())) if key == "*" else holder[key]
    holder[last] = value
    (folder / "config.json").write_text(json.dumps(config))


def _random_mxfp4(*shape):
    """Codes and scales for weights of about the size that `randomize` gives."""
    middle = 127 + round(math.log2(shape[-1] ** -0.5 / 3))
    codes = torch.randint(256, (*shape[:-1], shape[-1] // 2), dtype=torch.uint8)
    return codes, torch.randint(middle - 1, middle + 2, (*shape[:-1], shape[-1] // 32), dtype=torch.uint8)


def gpt_oss(model, folder):
    """The layout of OpenAI's release. transformers' own Mxfp4 quantizer dequantizes it."""
    pytest.importorskip("accelerate")
    model.save_pretrained(folder)
    changes = {}
    for name, weight in model.named_parameters():
        if name.endswith(("gate_up_proj", "down_proj")):
            codes, scales = _random_mxfp4(*weight.mT.shape)
            changes |= {name: None, f"{name}_blocks": codes.unflatten(-1, (-1, 16)), f"{name}_scales": scales}
    change_tensors(folder, changes)
    skipped = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    change_config(folder, "quantization_config", {"quant_method": "mxfp4", "modules_to_not_convert": skipped})
    config = transformers.Mxfp4Config(dequantize=True)
    return type(model).from_pretrained(folder, quantization_config=config, experts_implementation="eager")


def e8m0_blocks(weight):
    """As DeepSeek's inference/kernel.py quantizes with scale_fmt="ue8m0": the scale rounds up to a power of two."""
    largest = torch.nn.functional.max_pool2d(weight.float().abs()[None], 128, ceil_mode=True)[0]
    scale = (largest / 448).log2().ceil().exp2()
    each = scale.repeat_interleave(128, 0).repeat_interleave(128, 1)[: weight.shape[0], : weight.shape[1]]
    return (weight.float() / each).to(E4M3), scale.to(torch.float8_e8m0fnu)


UE8M0 = {
    "quant_method": "fp8",
    "activation_scheme": "dynamic",
    "fmt": "e4m3",
    "scale_fmt": "ue8m0",
    "weight_block_size": [128, 128],
}


def deepseek(model, folder, quantized, scale_name="weight_scale_inv", fp4_experts=False):
    """DeepSeek's releases, with the layers that match `quantized` in block FP8. transformers dequantizes them."""
    pytest.importorskip("accelerate")
    model.save_pretrained(folder)
    changes = {}
    for name, weight in load_file(folder / "model.safetensors").items():
        if re.search(rf"({quantized})\.weight$", name):
            codes, scale = e8m0_blocks(weight)
            if fp4_experts and ".experts." in name:
                codes, scale = _random_mxfp4(*weight.shape)
                codes, scale = codes.view(torch.int8), scale.view(torch.float8_e8m0fnu)
            changes |= {name: codes, name.removesuffix("weight") + scale_name: scale}
    change_tensors(folder, changes)
    change_config(folder, "quantization_config", UE8M0)
    if fp4_experts:
        change_config(folder, "expert_dtype", "fp4")
    config = transformers.FineGrainedFP8Config(dequantize=True)
    return type(model).from_pretrained(folder, quantization_config=config, experts_implementation="eager")


def sample(name, folder):
    """Copies a checkpoint that write_foreign_samples.py wrote. Also returns the library's logits, if it has any."""
    shutil.copytree(Path(__file__).parent / "samples" / "foreign" / name, folder, dirs_exist_ok=True)
    dequantized, stored = (load_file(folder / f"{each}.safetensors") for each in ("dequantized", "model"))
    config = transformers.AutoConfig.from_pretrained(folder)
    del config.quantization_config
    model = transformers.AutoModelForCausalLM.from_config(config)
    model.save_pretrained(folder / "dequantized")
    plain = {key: dequantized.get(key, stored.get(key)) for key in load_file(folder / "dequantized/model.safetensors")}
    return _reloaded(model, plain, folder / "dequantized"), dequantized.get("logits")
