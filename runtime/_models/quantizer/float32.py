"""Keeps the float32 tensors of a 16-bit checkpoint in float32. Rounding a router's bias would change its choices."""

import inspect
from collections.abc import Collection
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import Module
from torch.utils._pytree import tree_leaves, tree_map

from ..._core import checks
from ..._core.public import public
from .. import choice, transformers_experts, tree
from ..checkpoints.files import Stored

# They refuse an input of another type than their weight's.
STRICT_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.LayerNorm, nn.GroupNorm)


def _is_half(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype in checks.HALVES


def _has_float32_weight(module: Module) -> bool:
    return getattr(module._parameters.get("weight"), "dtype", None) == torch.float32


@public("gemmsmith.transformers")
def _narrow_inputs(module: Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """A float32 tensor elsewhere, such as a layer scale, may have widened what a 16-bit layer is given."""
    weight: Any = module._parameters.get("weight")
    if _is_half(weight) and args and isinstance(args[0], Tensor) and args[0].dtype == torch.float32:
        return args[0].to(weight.dtype), *args[1:]
    return None


@public("gemmsmith.transformers")
def _forward_in_float32(module: Module, dtype: torch.dtype, *args: Any, **kwargs: Any) -> Any:
    """The module computes in float32, and hands on the type that it was given, or else the model's."""
    given = (
        each.dtype for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor) and each.is_floating_point()
    )
    dtype = next(given, dtype)
    if _has_float32_weight(module):  # the model may have been cast since
        args, kwargs = tree_map(lambda each: each.float() if _is_half(each) else each, (args, kwargs))
    result = type(module).forward(module, *args, **kwargs)
    is_router = choice.ROUTER_CLASS.search(type(module).__name__)  # whose float32 logits are meant
    return result.to(dtype) if isinstance(result, Tensor) and result.is_floating_point() and not is_router else result


def keep(model: Any, stored: Stored, dtype: torch.dtype, quantized: Collection[str]) -> set[Module]:
    """Changes types in the empty model, which transformers' loader then follows. Returns the modules to `adapt`."""
    state = model.state_dict(keep_vars=True)
    found: dict[str, Any] = {name: stored.peek(name) for name in stored.unused & state.keys()}
    if dtype not in checks.HALVES or not any(map(_is_half, found.values())):
        return set()  # a float32 checkpoint, which is meant to be cast
    planned = model._get_dtype_plan(dtype)  # transformers keeps these itself, and its models expect that
    names = [name for name, each in found.items() if each.dtype == torch.float32 and _is_half(state[name])]
    names += [tied for tied, source in model.all_tied_weights_keys.items() if source in names and tied in state]
    owners = set()
    for name in names:
        module = tree.parent_of(model, name)
        if name in quantized or transformers_experts.is_experts(module) or any(each in name for each in planned):
            continue
        if any(choice.matches(name, each) for each in choice.READ_ON_EVERY_CALL):  # beside 16-bit tensors
            continue
        state[name].data = state[name].data.float()
        if name.endswith((".weight", ".bias")) and isinstance(module._parameters.get("weight"), Tensor):
            for each in filter(_is_half, module.parameters(recurse=False)):
                each.data = each.data.float()
        owners.add(module)
    return owners


def _widens_its_result(module: Any, dtype: torch.dtype) -> bool:
    """transformers 5.17 keeps DeepSeek-V4's norms in float32, and the next linear layer then refuses their result."""
    if not type(module).__name__.endswith("RMSNorm") or not _has_float32_weight(module):
        return False
    weight = module.weight
    if weight.dim() != 1 or len(inspect.signature(type(module).forward).parameters) != 2:
        return False
    return bool(type(module).forward(module, weight.new_ones(1, 1, len(weight), dtype=dtype)).dtype != dtype)


def adapt(model: Module, owners: Collection[Module], dtype: torch.dtype) -> None:
    """Fits the modules with float32 tensors into a model of this type."""
    may_widen = not all(map(_has_float32_weight, owners))  # the others confine float32 to themselves
    for module in model.modules():
        if may_widen and isinstance(module, STRICT_LAYERS) and not _has_float32_weight(module):
            module.register_forward_pre_hook(_narrow_inputs)
        if (module in owners and _has_float32_weight(module)) or _widens_its_result(module, dtype):
            attribute = "_old_forward" if hasattr(module, "_old_forward") else "forward"  # where accelerate keeps it
            setattr(module, attribute, partial(_forward_in_float32, module, dtype))
