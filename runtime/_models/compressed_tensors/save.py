"""Lays a converted transformers model out as its family's checkpoints are, with compressed-tensors' names."""

import json
import re
import warnings
from collections import defaultdict
from collections.abc import Iterator
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..._core.public import public
from .. import metadata, transformers_experts
from ..layers import Linear, QuantizedExperts
from ..recipe import format_of_layer
from ..stored_names import stored_names, stored_tensors
from .matrix import Matrix, matrix_of, refuse

# Servers merge these layers of a block, and then keep one global scale for all of them.
MERGED = (("q_proj", "k_proj", "v_proj"), ("q_a_proj", "kv_a_proj_with_mqa"), ("gate_proj", "up_proj", "w1", "w3"))

Stored = tuple[str, Matrix, dict[str, Tensor]]  # a linear layer's stored name, its weights and its other tensors


@public("gemmsmith.transformers")
def save_compressed_tensors(model: Any, path: str | PathLike[str]) -> None:
    """Writes a converted transformers model to the folder `path` in the compressed-tensors format.

    vLLM and transformers read that without gemmsmith. The codes are copied, and the model is not changed. A
    layer that the format cannot hold is named in a ValueError before anything is written, and an earlier checkpoint
    in the folder stays whole until the new one is.
    """
    from ..checkpoints.files import write_checkpoint

    if not transformers_experts.is_transformers(model):
        raise TypeError(f"model must be a model of transformers, not {type(model).__name__}")
    modules = model.named_modules(remove_duplicate=False)
    layers = {name: each for name, each in modules if isinstance(each, Linear | QuantizedExperts)}
    if not layers:
        raise ValueError("model has no quantized layer: convert it first")
    tensors, names = stored_tensors(model, _plain_tensors(model, layers)), stored_names(model, layers)
    stored = {name: list(_stored(model, name, names.get(name), layer)) for name, layer in layers.items()}
    for name, matrix, others in _with_shared_global_scales([each for parts in stored.values() for each in parts]):
        tensors |= {f"{name}.{key}": each for key, each in (matrix.tensors(name) | others).items()}

    if any(len(parts) > 1 and "global_scale" in parts[0][1].rows for parts in stored.values()):
        warnings.warn(
            "transformers 5.27 drops the global scale of NVFP4 experts without a word when it reads this format, so "
            "load this folder with another reader, such as gemmsmith.transformers.from_pretrained",
            stacklevel=2,
        )

    config = metadata.unmarked(model.config)
    config.architectures, config.dtype = [type(model).__name__], model.dtype
    if isinstance(model.get_output_embeddings(), Linear):  # or readers would put the embeddings in its place
        config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
    config.quantization_config = _quantization_config(model, stored, names)
    for name, tensor in tensors.items():  # safetensors takes no views
        tensors[name] = tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
    write_checkpoint(Path(path), tensors, [config, model.generation_config] if model.can_generate() else [config])


def _plain_tensors(model: Any, layers: dict[str, Any]) -> dict[str, Tensor]:
    """Those outside the quantized layers. Of tied ones, transformers stores only the one that the others follow."""
    found: dict[str, Tensor] = {}
    inside = {each for layer in layers.values() for each in layer.modules()}
    for name, module in model.named_modules(remove_duplicate=False):
        if module not in inside:
            module._save_to_state_dict(found, name and f"{name}.", True)
    if absent := next((name for name, each in (*found.items(), *model.named_buffers()) if each.is_meta), None):
        raise ValueError(f"{absent} is on the meta device: load the model without offloading")
    ties = model.all_tied_weights_keys
    return {name: each.detach() for name, each in found.items() if found.get(ties.get(name)) is not each}


def _stored(model: Any, name: str, stored_name: str | None, layer: Any) -> Iterator[Stored]:
    format = format_of_layer(layer)
    assert format is not None
    if isinstance(layer, QuantizedExperts):
        for ours in ("gate_up", "down"):
            yield from _stored_experts(model, name, layer, ours, format.blockwise)
        return
    if stored_name is None or layer._replaced_transposed:
        refuse(name, "this family's checkpoints do not store it as one torch.nn.Linear; ignore it when you convert")
    if type(layer) is not Linear or layer.scale_ub is not None:
        refuse(name, "it reorders or bounds its inputs")
    matrix = matrix_of(name, layer.weight, layer.weight_scale, format.blockwise, layer.input_scale is not None)
    yield stored_name, matrix, _vectors(bias=layer.bias, input_scale=layer.input_scale)


def _vectors(**tensors: Tensor | None) -> dict[str, Tensor]:
    return {key: each.flatten() for key, each in tensors.items() if each is not None}


def _stored_experts(model: Any, name: str, layer: Any, ours: str, blockwise: bool) -> Iterator[Stored]:
    """transformers splits a stack that holds the numbers of the rows, which shows the name and rows of each part."""
    weight, static = getattr(layer, ours), getattr(layer, f"{ours}_input_scale")
    count, rows, _ = weight.shape
    theirs = "down" if ours == "down" else "gate_up" if rows == 2 * layer.down.shape[2] else "up"
    numbered = torch.arange(count * rows).view(count, rows, 1).repeat(1, 1, 2)  # one column would be squeezed away
    parts = stored_tensors(model, {f"{name}.{theirs}_proj": numbered})
    as_linear = all(key.endswith(".weight") and each.dim() == 2 and each.shape[1] == 2 for key, each in parts.items())
    if not as_linear or getattr(layer, f"{ours}_bias") is not None:
        refuse(name, "it has only linear layers, and this family's checkpoints stack the experts; use save_pretrained")
    matrix = matrix_of(name, weight, getattr(layer, f"{ours}_scale"), blockwise, static is not None)
    for key, numbers in parts.items():
        yield key.removesuffix(".weight"), matrix.pick(numbers[:, 0]), _vectors(input_scale=static)


def _with_shared_global_scales(layers: list[Stored]) -> Iterator[Stored]:
    groups: dict[tuple[str, Any], list[Stored]] = defaultdict(list)
    for each in layers:
        if "global_scale" in each[1].rows:
            block, _, leaf = each[0].rpartition(".")
            groups[block, next((names for names in MERGED if leaf in names), leaf)].append(each)
        else:
            yield each
    for group in groups.values():
        largest = max(matrix.rows["global_scale"].max() for _, matrix, _ in group)
        yield from ((name, matrix.with_global_scale(largest), others) for name, matrix, others in group)


def _quantization_config(model: Any, stored: dict[str, list[Stored]], names: dict[str, str]) -> dict[str, Any]:
    """Readers match a layer by the name that it has in their own model, which is the stored one or transformers'."""
    targets: dict[str, list[str]] = defaultdict(list)
    for name, parts in stored.items():
        if len(schemes := {json.dumps(matrix.scheme) for _, matrix, _ in parts}) > 1:
            refuse(name, "its two projections are in different formats")
        targets[schemes.pop()] += _patterns(model.get_submodule(name), name, names)
    groups = [json.loads(key) | {"targets": own if len(targets) > 1 else ["Linear"]} for key, own in targets.items()]
    left = {
        name: each
        for name, each in model.named_modules()
        if any(tensor.dim() > 1 for tensor in each.parameters(recurse=False))
        and not isinstance(each, torch.nn.Embedding)
    }
    left_names, formats = stored_names(model, left), {group["format"] for group in groups}
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
        "ignore": [pattern for name, each in left.items() for pattern in _patterns(each, name, left_names)],
    }


def _patterns(layer: torch.nn.Module, name: str, names: dict[str, str]) -> list[str]:
    spellings = list(dict.fromkeys((names.get(name, name), name)))
    if isinstance(layer, QuantizedExperts) or transformers_experts.is_experts(layer):
        return [f"re:{re.escape(each)}\\..*" for each in spellings]  # the linear layers that they are stored as
    return spellings
