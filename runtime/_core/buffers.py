"""Buffers that move with a module but are not in its state_dict."""

from torch import Tensor
from torch.nn import Module


def register_unsaved(module: Module, name: str, tensor: Tensor | None) -> None:
    """None is never saved anyway, and accelerate's offloading takes every non-persistent buffer for a tensor."""
    module.register_buffer(name, tensor, persistent=tensor is None)
