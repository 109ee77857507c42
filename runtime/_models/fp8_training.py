"""Switches a model's linear layers and experts to training in FP8. Parameters, their names and hooks all stay."""

import copy
from collections import Counter
from types import MethodType
from typing import Any

from torch.nn import Module

from .._ops.moe.module import Experts
from . import choice, transformers_experts, tree
from .expert_modules import options_of
from .fp8_linear import FP8Linear
from .layers import is_conv1d
from .metadata import METHOD

TRANSPOSED = "GPT-2's Conv1D"


def _switch_layer(model: Module, name: str, precision: str) -> None:
    layer: Any = model.get_submodule(name)
    if isinstance(layer, Experts):
        layer.precision = precision
    elif transformers_experts.is_experts(layer):
        from .plugin import register

        register()
        setattr(layer, transformers_experts.PRECISION, precision)
        if transformers_experts.is_llama4(layer):
            tree.route_llama4(model, name)
        else:
            layer.config = copy.deepcopy(layer.config)  # the model shares it with the experts that stay
            layer.config._experts_implementation = METHOD
    else:
        layer.__class__ = FP8Linear
        if hasattr(layer, "_old_forward"):  # where accelerate's device hook keeps the method
            layer._old_forward = MethodType(FP8Linear.forward, layer)


def switch(model: Module, precision: str, ignore: list[str]) -> str:
    """Returns a summary of what was switched, what was left, and why."""
    chosen, left = choice.choose(model, ignore)
    # Unlike quantized experts, these can still run a gate of their own between our two products.
    names = [each[0] for each in chosen] + [name for name, reason in left.items() if reason == choice.OWN_GATE]
    left |= {name: TRANSPOSED for name in names if is_conv1d(model.get_submodule(name))}
    names = [name for name in names if left.get(name) != TRANSPOSED]
    reasons = Counter(reason for name, reason in left.items() if name not in names)
    stay = "".join(f"\n  {count} left as they were: {reason}" for reason, count in reasons.items())
    if not names:
        raise ValueError(f"model has no torch.nn.Linear and no unquantized experts that could train in FP8{stay}")
    for name in names:
        if transformers_experts.is_llama4(layer := model.get_submodule(name)):
            options_of(layer, name)  # refuses an activation that we lack, before anything has changed
    for name in names:
        _switch_layer(model, name, precision)
    return f"{len(names)} layers now train in FP8{stay}"
