"""What a model's own code gets when it reads the `weight` of a layer that was quantized under it.

Models cast their inputs to `layer.weight.dtype`, or multiply by `layer.weight` themselves, and need the real values.
Code that moves, saves or traces a model reaches the same attribute by its name in the `state_dict`, and needs the
stored codes, as do programs that inspect a layer. Nothing but the caller tells the two apart.
"""

import sys
from collections.abc import Sequence
from types import FrameType
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import Module
from torch.utils._pytree import tree_map_only

# They handle a layer's tensors as state, also during a forward pass, as when weights are offloaded.
STATE_HANDLERS = ("torch", "accelerate", __name__.partition(".")[0])


def read_by_a_model() -> bool:
    """Whether the caller's caller is a method of a module, or runs on behalf of one."""
    frame: FrameType | None = sys._getframe(2)
    assert frame is not None
    package = frame.f_globals.get("__name__", "").partition(".")[0]
    if package in STATE_HANDLERS and not (package == "torch" and frame.f_code.co_name == "forward"):
        return False
    if {"weight", "weight_scale"}.issubset(frame.f_code.co_names):
        return False  # it was written for a quantized layer
    while frame is not None:
        code = frame.f_code
        if code.co_varnames[:1] == ("self",) and isinstance(frame.f_locals.get("self"), Module):
            return True
        frame = frame.f_back
    return False


def read_by_peft() -> bool:
    """Whether the caller's caller is PEFT, which would take a layer's codes for its values."""
    return bool(sys._getframe(2).f_globals.get("__name__", "").partition(".")[0] == "peft")


class WeightView(Tensor):
    """A layer's dequantized weight, which is computed only when an operator needs more than its shape or type."""

    READ_ONLY = (
        "the model writes to the weight of a quantized layer, which cannot change: name that layer in `ignore` when "
        "you quantize the model, and merge adapters before you do"
    )
    _layer: Any
    _is_hf_initialized = True  # or transformers would fill it with random numbers after loading

    @staticmethod
    def __new__(cls: type[Self], layer: Module, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Self:
        view = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        view._layer = layer
        return view

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first, kwargs = args[0] if args else None, kwargs or {}
        if isinstance(first, cls) and operator is torch.ops.aten.detach.default:
            return cls(first._layer, first.shape, first.dtype, first.device)
        given = dict(zip((each.name for each in operator._schema.arguments), args, strict=False)) | kwargs
        if any(each.is_write and isinstance(given.get(each.name), cls) for each in operator._schema.arguments):
            raise RuntimeError(cls.READ_ONLY)
        args, kwargs = tree_map_only(cls, lambda view: view._layer._dequantized(), (args, kwargs))
        return operator(*args, **kwargs)

    @property
    def data(self) -> Tensor:
        return self

    @data.setter
    def data(self, value: Tensor) -> None:
        if value is not self:
            raise RuntimeError(self.READ_ONLY)

    def __getattr__(self, name: str) -> Any:
        """So that a module can still use what a `PackedWeight` has beyond a tensor, such as its `format`."""
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._layer._stored_weight(), name)
