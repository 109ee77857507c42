"""Checkpoints that the formats' own libraries quantize and write. Nothing here uses the package under test.

Each writer returns a plain transformers model that holds the library's dequantized weights.
"""

import copy
import re
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from huggingface_hub import save_torch_state_dict
from model_support import transformers
from safetensors.torch import load_file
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


@torch.no_grad()
def compressed_tensors(model, folder, preset="FP8_DYNAMIC", ignore=(), shard_size="1GB"):
    library = pytest.importorskip("compressed_tensors")
    from compressed_tensors import quantization
    from compressed_tensors.quantization.utils import calculate_qparams

    model.save_pretrained(folder)
    state = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    (folder / "model.safetensors").unlink()
    views = _expert_views(state, model.config.model_type)
    tree = _as_modules(views)
    config = quantization.QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=list(ignore))
    quantization.apply_quantization_config(tree, config)
    for layer in tree.modules():
        if scheme := getattr(layer, "quantization_scheme", None):
            if scheme.weights.strategy == "block":
                largest = torch.nn.functional.max_pool2d(layer.weight.abs()[None], 128, ceil_mode=True)[0]
                bounds = -largest, largest
            else:
                bounds = layer.weight.reshape(len(layer.weight_scale), -1).aminmax(dim=1)
            layer.weight_scale.copy_(calculate_qparams(*bounds, scheme.weights)[0].view_as(layer.weight_scale))
            if hasattr(layer, "input_scale"):
                layer.input_scale.uniform_(0.03, 0.06)  # as if calibrated on inputs of up to about 20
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
