"""Describes a module by its class and settings, and builds from that a twin which has no tensors."""

import inspect
from collections.abc import Callable
from types import MethodType
from typing import Any, TypeVar

import torch
from torch.nn import Module

Description = tuple[type, tuple[tuple[str, Any], ...], tuple[tuple[str, Any], ...]]  # class, settings, children
Function = TypeVar("Function", bound=Callable[..., Any])

SCALARS = (bool, int, float, str, type(None))  # the dynamo of torch 2.8 cannot search a frozenset of types


def constant_when_compiled(function: Function) -> Function:
    """As `torch.compiler.assume_constant_result`, which would import all of dynamo with gemmsmith."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def describe(module: Module) -> Description:
    """Under `torch.compile` this is a constant, with a guard on each setting."""
    compiling = torch.compiler.is_dynamo_compiling()
    settings: list[tuple[str, Any]] = []
    # The dynamo of torch 2.11 cannot walk a module's __dict__.
    for name in _names_in_code(type(module)) if compiling else vars(module):
        if name not in module.__dict__:
            continue
        value = getattr(module, name)
        if compiling and type(value) in (int, float):  # or it becomes a symbol once it differs between layers
            settings.append((name, torch.fx.experimental.symbolic_shapes.guard_scalar(value)))
        elif type(value) in SCALARS:
            settings.append((name, value))
        elif name[0] != "_" and name != "forward" and callable(value):  # accelerate's hooks replace `forward`
            own_method = isinstance(value, MethodType) and value.__self__ is module
            settings.append((name, (value.__func__,) if own_method else value))
    children = [(name, describe(child)) for name, child in module._modules.items() if child is not None]
    return type(module), tuple(settings), tuple(children)


@constant_when_compiled
def _names_in_code(kind: type) -> tuple[str, ...]:
    """Every name that the methods of the class mention, and so every attribute that they set or read."""
    names = {"training"}
    for owner in kind.__mro__[: kind.__mro__.index(Module)]:
        for member in vars(owner).values():
            method = member.fget if isinstance(member, property) else member
            while inspect.isfunction(method):
                code = method.__code__
                names.update(code.co_names, (c for c in code.co_consts if isinstance(c, str) and c.isidentifier()))
                method = getattr(method, "__wrapped__", None)
    return tuple(sorted(names))


def twin_of(description: Description) -> Module:
    kind, settings, children = description
    twin: Module = object.__new__(kind)
    Module.__init__(twin)
    for name, value in settings:  # a function in a tuple is a method, which the twin must bind to itself
        vars(twin)[name] = MethodType(value[0], twin) if isinstance(value, tuple) else value
    twin._modules.update({name: twin_of(child) for name, child in children})
    return twin


class Snapshot:
    """Tells whether a module still has its description, several times faster than describing it again."""

    def __init__(self, module: Module, description: Description) -> None:
        kind, settings, children = description
        self.kind: Any = kind
        self.settings, self.sizes = dict(settings).items(), (len(module.__dict__), len(module._modules))
        self.children = [(name, Snapshot(getattr(module, name), child)) for name, child in children]

    def fits(self, module: Any) -> bool:
        if type(module) is not self.kind:
            return False
        own, children = module.__dict__, module._modules
        if self.sizes != (len(own), len(children)) or not self.settings <= own.items():
            return False
        return all(child.fits(children.get(name)) for name, child in self.children)
