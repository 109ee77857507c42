"""What a saved model states beside its tensors. docs/checkpoints.md describes the format."""

import copy
from typing import Any

from torch.nn import Module

from . import transformers_experts
from .layers import Linear, QuantizedExperts

METHOD = "gemmsmith"
VERSION = 1
DEFAULTS = {"fast_accum": True, "scale_ub": None}


def describe(model: Module) -> dict[str, Any]:
    options = {
        name: {key: value for key, default in DEFAULTS.items() if (value := getattr(layer, key, default)) != default}
        for name, layer in model.named_modules()
        if isinstance(layer, Linear | QuantizedExperts)
    }
    return {"quant_method": METHOD, "version": VERSION, "options": {name: own for name, own in options.items() if own}}


def mark_config(root: Module) -> None:
    """Lets transformers' own `save_pretrained` write our format, for `root` and for each of its models."""
    models: list[Any] = [each for each in root.modules() if transformers_experts.is_transformers(each)]
    marked: set[int] = set()
    for model in models:
        shared = model.config
        if id(shared) in marked or not any(isinstance(each, Linear | QuantizedExperts) for each in model.modules()):
            continue
        own = copy.copy(shared)  # an unconverted model may have been built from the same one
        own.quantization_config = describe(model)
        marked.update(map(id, (own, *vars(own).values())))  # its parts are saved within it
        for module in model.modules():
            if getattr(module, "config", None) is shared:
                module.config = own
