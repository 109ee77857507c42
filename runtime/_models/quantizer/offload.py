"""Offloads a quantized layer. accelerate's own hook moves only parameters, and its weights are buffers."""

from typing import Any

import torch
from accelerate.hooks import ModelHook, add_hook_to_module  # type: ignore[import-untyped]
from accelerate.utils import send_to_device  # type: ignore[import-untyped]
from torch import Tensor
from torch.nn import Module

from .placement import set_buffers


class Offload(ModelHook):  # type: ignore[misc]
    """Between calls the layer holds host tensors rather than meta ones, so it saves like any other."""

    def __init__(self, execution_device: torch.device) -> None:
        self.execution_device = execution_device
        self._resting: dict[str, Tensor] = {}

    def pre_forward(self, module: Module, *args: Any, **kwargs: Any) -> Any:
        if not self._resting:  # or the last call raised, and left the copies in place
            self._resting = dict(module.named_buffers())
        set_buffers(module, {name: each.to(self.execution_device) for name, each in self._resting.items()})
        return send_to_device(args, self.execution_device), send_to_device(kwargs, self.execution_device)

    def post_forward(self, module: Module, output: Any) -> Any:
        set_buffers(module, self._resting)
        self._resting = {}
        return output


def attach(layer: Module, execution_device: torch.device) -> None:
    add_hook_to_module(layer, Offload(execution_device))
