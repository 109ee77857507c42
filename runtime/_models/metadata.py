"""What a saved model states beside its tensors. docs/checkpoints.md describes the format."""

import copy
import sys
from typing import Any

from torch.nn import Module

from . import transformers_experts
from .layers import Linear, QuantizedExperts
from .permuted import PermutedLinear

METHOD = "gemmsmith"
VERSION = 2  # the newest. A model is saved in the oldest that holds it
CONFIG_KEYS = ("quantization_config", "compression_config")  # the second is compressed-tensors' older name
DEFAULTS = {"fast_accum": True, "scale_ub": None}


def describe(model: Module) -> dict[str, Any]:
    options = {
        name: {key: value for key, default in DEFAULTS.items() if (value := getattr(layer, key, default)) != default}
        for name, layer in model.named_modules()
        if isinstance(layer, Linear | QuantizedExperts)
    }
    version = 2 if any(isinstance(layer, PermutedLinear) for layer in model.modules()) else 1
    return {"quant_method": METHOD, "version": version, "options": {name: own for name, own in options.items() if own}}


def mark_config(root: Module) -> None:
    """Lets transformers' own `save_pretrained` write our format, for `root` and for each of its models.

    A part, such as the language model beside a vision tower, can be saved and loaded alone, so it has its own mark.
    """
    models: list[Any] = [each for each in root.modules() if transformers_experts.is_transformers(each)]
    marked: dict[int, Any] = {}
    for model in models:
        shared = model.config
        layers = [name for name, each in model.named_modules() if isinstance(each, Linear | QuantizedExperts)]
        if layers:
            _spare_when_saving(model, layers)
        if id(shared) in marked or not layers:
            continue
        own = copy.copy(shared)  # an unconverted model may have been built from the same one
        own.quantization_config = describe(model)
        # Of a quant_method that it does not know, transformers only warns, and then drops the scales. It does refuse
        # an unknown implementation of experts, in any model, and this is the key that it reads one from.
        vars(own)["experts_implementation"] = METHOD
        for whole in marked.values():
            vars(whole).update({key: own for key, part in vars(whole).items() if part is shared})
        marked[id(own)] = own
        for module in model.modules():
            if getattr(module, "config", None) is shared:
                module.config = own


def unmarked(config: Any) -> Any:
    """A copy in which no part calls for a quantizer, ours or another library's."""
    own = copy.copy(config)
    for key in (*CONFIG_KEYS, "experts_implementation"):
        vars(own).pop(key, None)
    vars(own).update({key: unmarked(part) for key, part in vars(own).items() if hasattr(part, "sub_configs")})
    return own


def _spare_when_saving(model: Any, layers: list[str]) -> None:
    """`save_pretrained` restores a family's original layout, which must not cut into the tensors of these layers."""
    if not hasattr(sys.modules["transformers"], "WeightConverter"):  # before version 5 it only renamed
        return
    from transformers.conversion_mapping import get_model_conversion_mapping

    from .quantizer.names import sparing

    if (transforms := getattr(model, "_weight_conversions", None)) is None:
        transforms = get_model_conversion_mapping(model, add_legacy=False)
        transforms = [each for each in transforms if type(each).__name__ != "PrefixChange"]  # as it does itself
    if len(kept := sparing(transforms, layers)) < len(transforms):
        model._weight_conversions = kept
