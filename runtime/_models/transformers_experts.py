"""Recognises transformers' expert modules, and restates them in the terms of `gemmsmith.moe.experts`."""

from typing import Any

from torch import Tensor
from torch.nn import Module

ACTIVATIONS = {
    "SiLU": "silu",
    "SiLUActivation": "silu",
    "GELUActivation": "gelu",
    "GELUTanh": "gelu_tanh",
    "NewGELUActivation": "gelu_tanh",
    "FastGELUActivation": "gelu_tanh",
    "AccurateGELUActivation": "gelu_tanh",
    "ReLU": "relu",
    "ReLUSquaredActivation": "relu2",
}


def is_transformers(module: Module) -> bool:
    return any(each.__name__ == "PreTrainedModel" for each in type(module).__mro__)


def is_llama4(module: Module) -> bool:
    return type(module).__name__ in ("Llama4TextExperts", "RoutedLlama4Experts")


def is_experts(module: Module) -> bool:
    """Llama 4's, or any that `experts_implementation` applies to."""
    return is_llama4(module) or all(hasattr(module, name) for name in ("has_gate", "is_transposed", "down_proj"))


def is_transposed(module: Any) -> bool:
    return is_llama4(module) or bool(module.is_transposed)


def projections(module: Any) -> dict[str, str]:
    """The module's name for each of our two projections."""
    return {"gate_up": "gate_up_proj" if is_llama4(module) or module.has_gate else "up_proj", "down": "down_proj"}


def tensors(module: Any) -> dict[str, Tensor]:
    """Views of the live weights and biases."""
    found, transposed = {}, is_transposed(module)
    for ours, theirs in projections(module).items():
        weight = getattr(module, theirs)
        found[ours] = weight.mT if transposed else weight
        if getattr(module, "has_bias", False):
            found[f"{ours}_bias"] = getattr(module, f"{theirs}_bias")
    return found


def options(module: Any) -> dict[str, Any] | None:
    """None if the module computes something between or after its projections that our layer does not."""
    if getattr(module, "has_post_expert_norm", False):
        return None
    llama4 = is_llama4(module)
    if not llama4 and module.has_gate:
        gate = type(module)._apply_gate  # known by names that torch.compile can read, which __qualname__ is not
        if gate.__module__ == "transformers.models.gpt_oss.modeling_gpt_oss":
            return {"activation": "swiglu_clamped", "interleaved": True, "alpha": module.alpha, "limit": module.limit}
        if gate.__name__ != "_default_apply_gate":
            return None
    activation = ACTIVATIONS.get(type(module.act_fn).__name__)
    return None if activation is None else {"activation": activation, "weight_input": llama4}
