"""Keeps a layer's place while transformers loads and dispatches the rest of the model, and fills it afterwards.

A placeholder is the model's own module with its weights hidden. One tiny parameter, which counts for the bytes of the
quantized layer, makes a device map plan for them and accelerate give the module its hook.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from transformers.integrations.accelerate import get_device, offload_weight

from .. import tree
from ..checkpoints.files import read_tensors

MARKER = "gemmsmith_placeholder"
CPU = torch.device("cpu")


def hold(module: Module, names: Iterable[str], device: torch.device | str = "meta") -> None:
    """The parameters become plain attributes, so code that reads their shapes or initializes them still runs."""
    for name in list(names):
        hidden: Any = module._parameters.pop(name)
        vars(module)[name] = hidden = hidden.detach().to("meta")
        hidden._is_hf_initialized = True
    module.register_parameter(MARKER, torch.nn.Parameter(torch.zeros(1, dtype=torch.uint8, device=device), False))


def buffer_key(layer: str, buffer: str) -> str:
    """The name in the offload folder, where a weight's own name may stand for its 16-bit source."""
    return tree.join(layer, MARKER, buffer)


def set_buffers(layer: Module, buffers: dict[str, Tensor]) -> None:
    for name, tensor in buffers.items():
        tree.parent_of(layer, name)._buffers[name.rpartition(".")[2]] = tensor


class Placement:
    def __init__(self, device_map: dict[str, Any] | None, default: torch.device = CPU) -> None:
        self._map = device_map or {"": default}
        self._main = next((torch.device(each) for each in self._map.values() if str(each) not in ("cpu", "disk")), CPU)

    def on_disk(self, layer: str) -> bool:
        return str(get_device(self._map, tree.join(layer, MARKER))) == "disk"

    def home(self, layer: str) -> torch.device:
        return torch.device(get_device(self._map, tree.join(layer, MARKER), valid_torch_device=True))

    def worker(self, layer: str) -> torch.device:
        """Where the layer runs, and so where it is packed."""
        return self._main if self.home(layer) == CPU else self.home(layer)

    def put_layer(self, model: Module, names: list[str], new: Module) -> None:
        """`new` may be on the meta device, if its buffers are in the offload folder already."""
        name, old = names[0], model.get_submodule(names[0])
        if (hook := _offloading_hook(old)) is None:
            tree.replace(model, names, new)
            return
        from .offload import attach

        if self.on_disk(name):
            buffers = {key: self._to_disk(hook, buffer_key(name, key), each) for key, each in new.named_buffers()}
        else:
            buffers = {key: each.to(CPU) for key, each in new.named_buffers()}
        set_buffers(new, buffers)
        delattr(old, "_hf_hook")
        tree.replace(model, names, new)
        attach(new, self.worker(name))

    def put_parameters(self, model: Module, name: str, values: dict[str, Tensor]) -> None:
        module = model.get_submodule(name)
        hook = _offloading_hook(module)
        delattr(module, MARKER)
        for key, tensor in values.items():
            del vars(module)[key]
            module.register_parameter(key, torch.nn.Parameter(tensor if hook is None else tensor.to("meta")))
            if hook is not None:
                hook.original_devices.pop(MARKER, None)
                kept = self._to_disk(hook, buffer_key(name, key), tensor) if self.on_disk(name) else tensor.to(CPU)
                hook.weights_map.dataset.state_dict[tree.join(name, key)] = kept

    @staticmethod
    def _to_disk(hook: Any, key: str, tensor: Tensor) -> Tensor:
        """Returns a tensor that maps the file, and so takes no memory that the system cannot reclaim."""
        folder = hook.weights_map.dataset
        if not tensor.is_meta:
            if folder.save_folder is None:
                raise ValueError("the device_map offloads quantized layers to the disk, so give an offload_folder")
            offload_weight(tensor.to(CPU).contiguous(), key, folder.save_folder, folder.index)
        return read_tensors(folder.index[key]["safetensors_file"])[0][key]  # accelerate would copy it to the GPU


def _offloading_hook(module: Module) -> Any:
    hook = getattr(module, "_hf_hook", None)
    return hook if getattr(hook, "offload", False) else None
