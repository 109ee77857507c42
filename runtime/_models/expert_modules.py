"""Reads experts alike, whether they are ours or transformers'."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from .._core.checks import FLOATS
from .._formats.packed_weight import PackedWeight
from .._ops.moe.experts_plan import OPTIONS
from .._ops.moe.module import TENSORS, Experts
from . import transformers_experts


def is_experts(layer: Module) -> bool:
    return isinstance(layer, Experts) or transformers_experts.is_experts(layer)


def quantizable_experts(layer: Module) -> bool:
    return (type(layer) is Experts and not is_quantized(layer.down)) or transformers_experts.is_experts(layer)


def is_quantized(weight: Any) -> bool:
    return isinstance(weight, PackedWeight) or (weight is not None and weight.dtype not in (*FLOATS, torch.float64))


def tensors_of(layer: Module) -> dict[str, Tensor]:
    """By the names of the arguments of `Experts`."""
    if isinstance(layer, Experts):
        return {name: tensor for name in TENSORS if (tensor := getattr(layer, name)) is not None}
    return transformers_experts.tensors(layer)


def options_of(layer: Module, name: str = "") -> dict[str, Any]:
    """The keywords of an `Experts` that replaces the layer, and so cannot borrow its code."""
    if isinstance(layer, Experts):
        return {option: getattr(layer, option) for option in OPTIONS}
    found = transformers_experts.options(layer)
    if found is None:
        raise ValueError(
            f"{name or 'model'} ({type(layer).__name__}) has a gate, activation or norm that gemmsmith's quantized "
            "experts lack, so it must stay unquantized"
        )
    return found
