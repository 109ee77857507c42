"""Quantizes a model in place."""

import warnings
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.utils.model_zoo import tqdm  # type: ignore[attr-defined]  # a plain counter where tqdm is absent

from .._core import checks
from .._core.device import own_e4m3
from .._core.public import public
from .._core.view import View
from .._core.vocabulary import TYPE_NAMES
from .._formats.packed_weight import PackedWeight
from .._formats.weights import FORMATS, WEIGHT_ONLY, WeightFormat, WeightOnly, format_named, format_of
from .._ops.quantize import quantize_rowwise
from . import metadata, transformers_experts, tree
from .expert_modules import is_experts, options_of, quantizable_experts, tensors_of
from .layers import Linear, QuantizedExperts

SCHEMES = (FORMATS["fp8_rowwise"], FORMATS["int8"], *WEIGHT_ONLY.values())
# Its fast path reads the weights of its children instead of calling them.
OPAQUE = torch.nn.TransformerEncoderLayer
# transformers' state-space layers multiply by these weights themselves.
READ_DIRECTLY = ("dt_proj", "x_proj", "mamba.out_proj", "mixer.out_proj")


@public("gemmsmith")
def convert(
    model: Module,
    *,
    scheme: str | None = "fp8",
    ignore: str | Iterable[str] = (),
    device: torch.device | str | None = None,
    fast_accum: bool = True,
    progress: bool = True,
) -> Any:
    """Quantizes the linear layers and experts of `model` in place, one at a time, and frees the originals.

    The output head, routers, tied weights and subclasses of `torch.nn.Linear` stay as they are.

    Args:
        scheme: "fp8_rowwise" (or "fp8") and "int8" quantize weights and activations, with a scale for each row.
            "fp8_weights" and "int8_weights" leave the activations in 16 bits, and so does "int4_weights", which has
            groups of 128 with zero points. None quantizes nothing, and only moves the experts of a transformers model,
            Llama 4's too, to gemmsmith's kernels.
        ignore: layers to leave, with all below them. Each is a name or its last parts, with shell wildcards.
        device: where to quantize and leave the model, which then never has to fit there unquantized.
        fast_accum: as for `gemm`.
        progress: show a progress bar.

    Returns:
        `model`, or the new layer if `model` is itself one layer.
    """
    if not isinstance(model, Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    if transformers_experts.is_llama4(model):
        raise ValueError("Llama 4's experts change together with their block, so convert that or the whole model")
    format = None if scheme is None else format_named("scheme", scheme, SCHEMES)
    checks.flag("fast_accum", fast_accum)
    checks.flag("progress", progress)
    target = None if device is None else torch.empty(0, device=device).device  # "cuda" gets its index
    places = tree.places(model)
    patterns = _patterns(ignore, [name for names in places for name in names])
    if format is None:
        if patterns or not fast_accum:
            raise ValueError("ignore and fast_accum apply to quantized layers, and scheme=None makes none")
        if not any(map(transformers_experts.is_experts, model.modules())):
            raise ValueError("scheme=None acts on the unquantized experts of a transformers model, and model has none")
        from .plugin import switch_experts

        switch_experts(model)
    else:
        chosen = _choose(model, places, patterns)
        if not chosen and not any(each.dtype in (*checks.QUANTIZED, torch.uint8) for each in model.buffers()):
            warnings.warn("nothing was quantized: model has no torch.nn.Linear or experts to convert", stacklevel=2)
        if others := {
            _format_name(model.get_submodule(names[0])) for names in places if not _ignored(names, patterns)
        } - {None, format.name}:
            warnings.warn(
                f"layers in {', '.join(sorted(map(str, others)))} stay so, and do not become {scheme}", stacklevel=2
            )
        for names in chosen:
            _check(model, names[0], format)
        try:
            with tqdm(total=len(chosen), desc="Quantizing", unit="layer", disable=not progress) as bar:
                for names in chosen:
                    new = _quantized(model.get_submodule(names[0]), format, target, fast_accum)
                    model = tree.replace(model, names, new)
                    bar.update(1)
        finally:
            metadata.mark_config(model)  # an interrupted conversion leaves a model that runs, saves and resumes
    return model if target is None else model.to(target)


def _matches(name: str, pattern: str) -> bool:
    return fnmatchcase(f".{name}.", f"*.{pattern}.*")


def _ignored(names: list[str], patterns: list[str]) -> bool:
    return any(_matches(name, pattern) for name in names for pattern in patterns)


def _format_name(layer: Module) -> str | None:
    """The format of a layer that is quantized already."""
    if not isinstance(layer, Linear | QuantizedExperts):
        return None
    weight: Any = layer.weight if isinstance(layer, Linear) else layer.down
    return (weight._scheme.format if isinstance(weight, PackedWeight) else format_of(TYPE_NAMES[weight.dtype])).name


def _patterns(ignore: str | Iterable[str], names: list[str]) -> list[str]:
    patterns = list(ignore) if isinstance(ignore, Iterable) and not isinstance(ignore, str) else [ignore]
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise TypeError(f"ignore must hold the names of modules, not {type(pattern).__name__}")
        if not any(_matches(name, pattern) for name in names if name):
            raise ValueError(f"ignore has {pattern!r}, which matches no module of model.named_modules()")
    return patterns


def _routers(model: Module) -> set[Module]:
    """Linear layers with an output for each expert beside them. A rounded logit can change the choice of expert."""
    found: set[Module] = set()
    for block in model.modules():
        counts = {tensors_of(child)["down"].shape[0] for child in block.children() if is_experts(child)}
        for name, child in block.named_children():
            if name not in ("gate", "router") or not counts:
                continue
            found.update(each for each in child.modules() if getattr(each, "out_features", None) in counts)
    return found


def _choose(model: Any, places: list[list[str]], patterns: list[str]) -> list[list[str]]:
    kept = _routers(model)
    for module in model.modules():
        if isinstance(module, OPAQUE):
            kept.update(module.children())
        if transformers_experts.is_transformers(module):
            kept.add(module.get_output_embeddings())
            patterns = [
                *patterns,
                *READ_DIRECTLY,
                *(module._keep_in_fp32_modules or ()),
                *(module._keep_in_fp32_modules_strict or ()),
            ]
    owners = Counter(id(each) for module in model.modules() for each in module.parameters(recurse=False))

    def wanted(names: list[str]) -> bool:
        layer = model.get_submodule(names[0])
        if layer in kept or _ignored(names, patterns):
            return False
        if type(layer) is torch.nn.Linear:
            # A weight that a hook computes, as in pruning, is no parameter and has no owner.
            return owners[id(layer.weight)] == 1
        return quantizable_experts(layer)

    return list(filter(wanted, places))


def _check(model: Module, name: str, format: WeightFormat) -> None:
    """Raises before any layer has changed."""
    layer, label = model.get_submodule(name), name or "model"
    if is_experts(layer):
        options_of(layer, name)
    for key, tensor in (tensors_of(layer) if is_experts(layer) else dict(layer.named_parameters())).items():
        if type(tensor) not in (Tensor, torch.nn.Parameter):
            raise TypeError(f"{label} must hold plain tensors, but its {key} is a {type(tensor).__name__}")
        if tensor.device.type not in ("cpu", "cuda"):
            raise ValueError(f"{label} must be on a CPU or CUDA device, not {tensor.device}")
        if key != "expert_map":
            checks.dtype_in(f"{key} of {label}", tensor.dtype, checks.FLOATS)
        if format.w_dtype == "i8" and key in ("weight", "gate_up", "down"):
            checks.summable(f"{key} of {label}", replace(View.of(tensor, 1), dtype=torch.int8))
        if isinstance(format, WeightOnly) and key.endswith("scale"):
            raise ValueError(f"{label} has a {key}, which {format.name} cannot keep; multiply its weights by it first")


def _quantize(weights: Tensor, format: WeightFormat, device: torch.device) -> tuple[Any, Any]:
    """The weights and their scale, which packed ones hold themselves."""
    if isinstance(format, WeightOnly):
        return PackedWeight.quantize(weights.to(device), format.name, **format.usual), None
    dtype = {"i8": torch.int8, "e4m3": own_e4m3(device)}[format.w_dtype]
    if weights.dim() == 2:
        return quantize_rowwise(weights.to(device), dtype=dtype)
    # An expert at a time, which bounds the copies made of transposed weights and on the CPU.
    q = torch.empty(weights.shape, dtype=dtype, device=device)
    scale = torch.empty(weights.shape[:2], dtype=torch.float32, device=device)
    for index, matrix in enumerate(weights):
        quantize_rowwise(matrix.to(device), out=(q[index], scale[index]))
    return q, scale


@torch.no_grad()
def _quantized(layer: Any, format: WeightFormat, device: torch.device | None, fast_accum: bool) -> Module:
    if isinstance(layer, torch.nn.Linear):
        q, scale = _quantize(layer.weight.detach(), format, device or layer.weight.device)
        bias = layer.bias if layer.bias is None or layer.bias.device == q.device else layer.bias.to(q.device)
        return Linear(q, scale, bias, fast_accum=fast_accum)
    source = {name: tensor.detach() for name, tensor in tensors_of(layer).items()}
    device = device or source["down"].device
    tensors = {name: tensor.to(device) for name, tensor in source.items() if name not in ("gate_up", "down")}
    for name in ("gate_up", "down"):
        tensors[name], scale = _quantize(source[name], format, device)
        if (earlier := tensors.get(f"{name}_scale")) is not None:
            scale *= earlier.reshape(len(scale) if earlier.numel() > 1 else 1, -1)
        tensors[f"{name}_scale"] = scale
    arguments: dict[str, Any] = {**tensors, **options_of(layer), "fast_accum": fast_accum}
    return QuantizedExperts(**arguments)
