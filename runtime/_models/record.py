"""What a saved model states beside its tensors. docs/models.md describes the format."""

from typing import Any

from torch.nn import Module

from . import stock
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


def mark_config(model: Any) -> None:
    """Lets transformers' own `save_pretrained` write our format."""
    if stock.is_transformers(model) and any(isinstance(each, Linear | QuantizedExperts) for each in model.modules()):
        model.config.quantization_config = describe(model)
