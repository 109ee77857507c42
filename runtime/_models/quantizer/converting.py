"""Quantizes each layer of a 16-bit checkpoint as soon as transformers has read its tensors."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from transformers.core_model_loading import ConversionOps

from .. import choice, tree
from ..checkpoints.files import listed
from ..convert import warn_of_gaps
from ..recipe import Recipe
from . import placement
from .placement import Placement

META = torch.device("meta")


class Converting(ConversionOps):
    """The operation that transformers applies to the tensors that it is about to put into the model."""

    def __init__(self, model: Any, recipe: Recipe, ignore: list[str], staying: Collection[str]) -> None:
        """`staying` names layers to pass over, such as those that the checkpoint has quantized already."""
        chosen, left = choice.choose(model, ignore)
        warn_of_gaps(model, recipe, ignore, bool(chosen), left)
        self._recipe, self._places = recipe, {names[0]: names for names in chosen if names[0] not in staying}
        self._arrived: dict[str, dict[str, Tensor]] = {}
        self.done: list[tuple[list[str], Module]] = []
        self.placement = Placement(None)
        self.element_sizes: dict[str, float] = {}  # for each parameter that it takes, once quantized
        for name in self._places:
            recipe.check(layer := model.get_submodule(name), name)
            for key, each in layer.named_parameters(recurse=False):
                is_bias = key.endswith("bias")
                self.element_sizes[tree.join(name, key)] = each.element_size() if is_bias else self._element_size(each)

    def _element_size(self, weight: Tensor) -> float:
        rows, scale = self._recipe.quantize(torch.empty(weight.shape[-2:], dtype=weight.dtype, device=META), META)
        tensors = list(rows.buffers()) if scale is None else [rows, scale]
        return float(sum(each.nbytes for each in tensors) / max(weight.shape[-2:].numel(), 1))

    def __deepcopy__(self, memo: Any) -> "Converting":
        return self  # transformers copies a converter for each tensor

    def convert(self, input_dict: dict[str, Any], *_: Any, **context: Any) -> dict[str, Any]:
        """Returns the tensors that transformers must still put in their places."""
        rest = {}
        for full_name, value in input_dict.items():
            tensor, (name, _dot, key) = value[0] if isinstance(value, list) else value, full_name.rpartition(".")
            layer = context["model"].get_submodule(name)
            if full_name not in self.element_sizes or tensor.shape != getattr(layer, key).shape:
                rest[full_name] = value
                continue
            context["missing_keys"].discard(full_name)
            (arrived := self._arrived.setdefault(name, {}))[key] = tensor.clone() if key.endswith("bias") else tensor
            if len(arrived) == len(list(layer.parameters(recurse=False))):
                rest |= self._quantize(name, layer, self._arrived.pop(name))
        return rest

    def _quantize(self, name: str, old: Module, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Returns the buffers that transformers must write to its offload folder."""
        new = self._recipe.layer(old, self.placement.worker(name), tensors)
        placement.hold(old, tensors, "cpu")
        self.done.append((self._places[name], new))
        buffers = {key: each.to(self.placement.home(name)) for key, each in new.named_buffers()}
        if not self.placement.on_disk(name):
            placement.set_buffers(new, buffers)
            return {}
        placement.set_buffers(new, {key: each.to(META) for key, each in buffers.items()})
        return {placement.buffer_key(name, key): each.contiguous() for key, each in buffers.items()}

    def check_complete(self) -> None:
        """A layer that the checkpoint lacks altogether, such as a new head, stays unquantized."""
        if self._arrived:
            raise ValueError(f"the checkpoint has only some tensors of the right shape for {listed(self._arrived)}")
