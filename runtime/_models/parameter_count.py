"""Counts the weights of quantized layers, which are buffers, among a model's parameters."""

import math
import sys
from functools import wraps
from typing import Any

from torch.nn import Module

from .layers import Linear, QuantizedExperts

NAMES = ("weight", "bias", "gate_up", "down", "gate_up_bias", "down_bias")


def quantized_elements(layer: Module) -> int:
    """The weights and biases of one layer that `parameters()` misses. Scales are not the model's parameters."""
    if not isinstance(layer, Linear | QuantizedExperts):
        return 0
    held: dict[str, Any] = layer._buffers | layer._modules
    return sum(math.prod(held[name].shape) for name in NAMES if held.get(name) is not None)


def install() -> None:
    """Extends transformers' `num_parameters`, which has no hook. Other models' counts stay as they are.

    A method on the model itself would tie it into a reference cycle, and put a private name into its pickles.
    """
    if (module := sys.modules.get("transformers.modeling_utils")) is None:
        return
    original = module.PreTrainedModel.num_parameters
    if getattr(original, "counts_quantized_layers", False):
        return

    @wraps(original)
    def num_parameters(self: Module, only_trainable: bool = False, *args: Any, **keywords: Any) -> int:
        count: int = original(self, only_trainable, *args, **keywords)
        return count if only_trainable else count + sum(map(quantized_elements, self.modules()))

    vars(num_parameters)["counts_quantized_layers"] = True
    module.PreTrainedModel.num_parameters = num_parameters
