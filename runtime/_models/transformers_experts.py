"""Recognises transformers' expert modules, and restates them in the terms of `gemmsmith.moe.experts`."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.nn import Module

from .gates import gate_of

PRECISION = "gemmsmith_precision"  # the attribute of a module that trains in FP8


def is_transformers(module: Module) -> bool:
    return any(each.__name__ == "PreTrainedModel" for each in type(module).__mro__)


def is_llama4(module: Module) -> bool:
    return type(module).__name__ in ("Llama4TextExperts", "RoutedLlama4Experts")


def is_experts(module: Module) -> bool:
    """Llama 4's, or any that `experts_implementation` applies to."""
    return is_llama4(module) or all(hasattr(module, name) for name in ("has_gate", "is_transposed", "down_proj"))


def overrides_forward(module: Module) -> bool:
    """Whether a subclass has replaced the forward of transformers' decorator, which wraps `__init__` with it."""
    owner = next(each for each in type(module).__mro__ if "forward" in vars(each))
    return not is_llama4(module) and not hasattr(vars(owner).get("__init__"), "__wrapped__")


def is_transposed(module: Any) -> bool:
    return is_llama4(module) or bool(module.is_transposed)


def projections(module: Any) -> dict[str, str]:
    """The module's name for each of our two projections."""
    return {"gate_up": "gate_up_proj" if is_llama4(module) or module.has_gate else "up_proj", "down": "down_proj"}


def tensors(module: Any, given: Mapping[str, Tensor] | None = None) -> dict[str, Tensor]:
    """Views of the live weights and biases, or of those that are `given` under the module's names."""
    found, transposed = {}, is_transposed(module)
    for ours, theirs in projections(module).items():
        weight = given[theirs] if given and theirs in given else getattr(module, theirs)
        found[ours] = weight.mT if transposed else weight
        if getattr(module, "has_bias", False):
            bias = f"{theirs}_bias"
            found[f"{ours}_bias"] = given[bias] if given and bias in given else getattr(module, bias)
    return found


def options(module: Any) -> dict[str, Any] | None:
    """None if the module computes something between or after its projections that our layer does not."""
    if getattr(module, "has_post_expert_norm", False):
        return None
    llama4 = is_llama4(module)
    inner = module.down_proj.shape[-2 if llama4 or module.is_transposed else -1]
    if llama4:  # its forward multiplies the activation by the up projection
        gate = gate_of(module, "act_fn", False, inner)
        gate = gate if gate is not None and gate.limit is None else None
    else:
        gate = gate_of(module, "_apply_gate" if module.has_gate else "act_fn", module.has_gate, inner)
    if gate is None:
        return None
    return {
        "activation": gate.activation,
        "interleaved": gate.interleaved,
        "alpha": gate.alpha,
        "limit": gate.limit,
        "weight_input": llama4,
    }
