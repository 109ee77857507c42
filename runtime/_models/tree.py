"""Swaps layers within a model."""

from collections.abc import Iterable

from torch.nn import Module

from . import transformers_experts
from .layers import Linear

HOOKS = (
    "_forward_pre_hooks",
    "_forward_pre_hooks_with_kwargs",
    "_forward_hooks",
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
)


def join(*parts: str) -> str:
    return ".".join(filter(None, parts))


def parent_of(model: Module, name: str) -> Module:
    return model.get_submodule(name.rpartition(".")[0])


def places(model: Module) -> list[list[str]]:
    """The names of each module; one that is used twice has two. Names, unlike modules, keep no weights alive."""
    found: dict[int, list[str]] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        found.setdefault(id(module), []).append(name)
    return list(found.values())


def route_llama4(model: Module, name: str) -> None:
    """Makes the block of these experts hand them ids and weights, as other models' blocks do."""
    if transformers_experts.is_llama4(model.get_submodule(name)):
        from .llama4 import route

        route(parent_of(model, name))


def replace(model: Module, names: Iterable[str], new: Module) -> Module:
    """Returns the model, or `new` if the layer was the whole of it."""
    for name in names:
        old = model.get_submodule(name)
        new.train(old.training)
        if isinstance(new, Linear):
            new._stand_in_for(old)
        for hooks in HOOKS:
            setattr(new, hooks, getattr(old, hooks))  # the same dicts, so that handles can still remove them
        if hasattr(old, "_hf_hook"):
            from accelerate.hooks import add_hook_to_module  # type: ignore[import-untyped]

            add_hook_to_module(new, old._hf_hook)
        if not name:
            return new
        route_llama4(model, name)
        parent_of(model, name).register_module(name.rpartition(".")[2], new)
    return model
