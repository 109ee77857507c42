"""Keeps the float32 tensors of a 16-bit checkpoint in float32. Rounding a router's bias would change its choices."""

import inspect
from collections.abc import Collection
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.utils._pytree import tree_leaves, tree_map

from ..._core import checks
from ..._core.public import public
from .. import choice, transformers_experts, tree
from ..checkpoints.files import Stored


def _is_half(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype in checks.HALVES


@public("gemmsmith.transformers")
def _forward_in_float32(module: Module, dtype: torch.dtype, *args: Any, **kwargs: Any) -> Any:
    """The module computes in float32, and hands on the type that it was given, or else the model's."""
    given = (
        each.dtype for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor) and each.is_floating_point()
    )
    dtype = next(given, dtype)
    if all(each.dtype == torch.float32 for each in module.parameters(recurse=False)):  # unless it was cast since
        args, kwargs = tree_map(lambda each: each.float() if _is_half(each) else each, (args, kwargs))
    result = type(module).forward(module, *args, **kwargs)
    is_router = choice.ROUTER_CLASS.search(type(module).__name__)  # whose float32 logits are meant
    return result.to(dtype) if isinstance(result, Tensor) and result.is_floating_point() and not is_router else result


def keep(model: Any, stored: Stored, dtype: torch.dtype, quantized: Collection[str]) -> list[Module]:
    """Changes types in the empty model, which transformers' loader then follows. Returns the modules to `adapt`."""
    state = model.state_dict(keep_vars=True)
    found: dict[str, Any] = {name: stored.peek(name) for name in stored.unused & state.keys()}
    if dtype not in checks.HALVES or not any(map(_is_half, found.values())):
        return []  # a float32 checkpoint, which is meant to be cast
    planned = model._get_dtype_plan(dtype)  # transformers keeps these itself, and its models expect that
    names = [name for name, each in found.items() if each.dtype == torch.float32 and _is_half(state[name])]
    names += [tied for tied, source in model.all_tied_weights_keys.items() if source in names and tied in state]
    widened = []
    for name in names:
        module = tree.parent_of(model, name)
        if name in quantized or transformers_experts.is_experts(module) or any(each in name for each in planned):
            continue
        state[name].data = state[name].data.float()
        if name.endswith((".weight", ".bias")) and isinstance(module._parameters.get("weight"), Tensor):
            for each in filter(_is_half, module.parameters(recurse=False)):
                each.data = each.data.float()
            widened.append(module)
    return widened


def _widens_its_result(module: Any, dtype: torch.dtype) -> bool:
    """transformers 5.17 keeps DeepSeek-V4's norms in float32, and the next linear layer then refuses their result."""
    weight = module._parameters.get("weight")
    if not type(module).__name__.endswith("RMSNorm") or weight is None or weight.dtype != torch.float32:
        return False
    if weight.dim() != 1 or len(inspect.signature(type(module).forward).parameters) != 2:
        return False
    return bool(type(module).forward(module, weight.new_ones(1, 1, len(weight), dtype=dtype)).dtype != dtype)


def adapt(model: Module, widened: Collection[Module], dtype: torch.dtype) -> None:
    """Fits the modules with a float32 weight into a model of this type."""
    for module in model.modules():
        if module in widened or _widens_its_result(module, dtype):
            attribute = "_old_forward" if hasattr(module, "_old_forward") else "forward"  # where accelerate keeps it
            setattr(module, attribute, partial(_forward_in_float32, module, dtype))
