"""The `gemmsmith` namespace of torch.library."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch._C import (
    _are_functorch_transforms_active,
    _is_tracing,
    _len_torch_dispatch_stack,
    _len_torch_function_stack,
    is_grad_enabled,
)
from torch.autograd import forward_ad, profiler

_LIBRARY = torch.library.Library("gemmsmith", "DEF")

PLAIN = frozenset({torch.Tensor, torch.nn.Parameter})  # a subclass may have no memory of its own

Direct = Callable[[tuple[Any, ...], tuple[Any, ...]], Any]  # takes all tensors, and all options


def _skip_dispatcher(op: Any, direct: Direct) -> None:
    """Compiled and exported code calls `op` from Python, and the dispatcher would only call back into Python.

    Converting every argument there and back, twice with autograd, takes longer than the launch. So a call that nothing
    watches or differentiates goes straight to `direct`. Any other takes the dispatcher, as does one that fails.
    """
    dispatch, tensor_count = op._op, sum(not each.kwarg_only for each in op._schema.arguments)
    defaults = [(each.name, each.default_value) for each in op._schema.arguments]
    remaining = [dict(defaults[count:]) for count in range(tensor_count + 1)]  # by how many came by position

    def enter(*given: Any, **named: Any) -> Any:
        watched = (
            _len_torch_dispatch_stack()
            or _len_torch_function_stack()
            or _is_tracing()
            or _are_functorch_transforms_active()  # a functionalized tensor looks plain, but its address is null
            or profiler._is_profiler_enabled
            or forward_ad._current_level >= 0
        )
        if watched or len(given) > tensor_count:
            return dispatch(*given, **named)
        arguments = given + tuple((remaining[len(given)] | named).values())
        if len(arguments) != len(defaults):
            return dispatch(*given, **named)
        tensors, recording = arguments[:tensor_count], is_grad_enabled()
        for tensor in tensors:
            if tensor is not None and (type(tensor) not in PLAIN or (recording and tensor.requires_grad)):
                return dispatch(*given, **named)
        try:
            return direct(tensors, arguments[tensor_count:])
        except (TypeError, ValueError, RuntimeError):  # meta tensors, for one, which only the dispatcher can serve
            pass
        return dispatch(*given, **named)

    op._op = enter


def by_name(op: Any, function: Callable[[Any], Any]) -> Callable[..., Any]:
    """Takes a call of `op` as the dispatcher has it, and hands `function` all arguments as attributes."""
    defaults = {each.name: each.default_value for each in op._schema.arguments}
    return lambda *given, **named: function(
        SimpleNamespace(**defaults | dict(zip(defaults, given, strict=False)) | named)
    )


def define(schema: str, real: Callable[..., Any], fake: Callable[..., Any], direct: Direct | None = None) -> Any:
    """Registers an operator and returns it. `real` and `fake` get every argument, by position."""
    name = _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    op = getattr(torch.ops.gemmsmith, name).default
    defaults = tuple(each.default_value for each in op._schema.arguments if not each.kwarg_only)
    keywords = {each.name: each.default_value for each in op._schema.arguments if each.kwarg_only}
    if direct:  # first, because it changes the operator's hash
        _skip_dispatcher(op, direct)

    # The dispatcher leaves out arguments that have their default values.
    def complete(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *given, **named: function(*given, *defaults[len(given) :], *(keywords | named).values())

    _LIBRARY.impl(name, complete(real), "CompositeExplicitAutograd")
    torch.library.register_fake(op, complete(fake), lib=_LIBRARY)
    return op
