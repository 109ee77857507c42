"""Fills any module from a file of `save`. All is checked before anything changes, and every tensor is accounted for."""

from collections.abc import Collection
from itertools import chain

import torch
from torch import Tensor
from torch.nn import Module

from ..._formats.packed_weight import PackedWeight
from .. import metadata, tree
from ..expert_modules import is_quantized
from . import layers, packed
from .files import Stored, listed
from .schemes import Scheme


def _home(tensor: Tensor) -> torch.device:
    return torch.device("cpu") if tensor.is_meta else tensor.device


def _plain(model: Module, stored: Stored, built: Collection[str]) -> list[list[str]]:
    """The model's other tensors. Each list holds the names that share one, with the name it is stored under first."""
    shared: dict[int, list[str]] = {}
    state = model.state_dict(keep_vars=True)
    for name, tensor in state.items():
        if name.rpartition(".")[0] not in built:
            shared.setdefault(id(tensor), []).append(name)
    if absent := [stored.spelled(names[0]) for names in shared.values() if not stored.first(names)]:
        raise ValueError(f"the checkpoint lacks {listed(absent)}")

    groups = []
    for names in shared.values():
        own = state[names[0]]
        values = {name: stored.take(name, own.shape) for name in names if stored.peek(name) is not None}
        for name, value in values.items():
            if value.dtype != own.dtype and (is_quantized(value) or is_quantized(own)):
                owner = type(tree.parent_of(model, name)).__name__
                raise ValueError(f"{stored.spelled(name)} is {value.dtype}, but the model's {owner} needs {own.dtype}")
        # Weights that the model ties and the checkpoint has apart stay apart.
        first, *others = values
        apart = [name for name in others if not torch.equal(values[name], values[first])]
        groups += [[first, *(name for name in names if name not in (first, *apart))], *([name] for name in apart)]

    replaced = {name for name in built if isinstance(model.get_submodule(name), PackedWeight)}
    on_meta = (name for name, buffer in model.named_buffers(remove_duplicate=False) if buffer.is_meta)
    if empty := [name for name in on_meta if name not in state and name.rpartition(".")[0] not in replaced]:
        raise ValueError(f"no checkpoint holds these buffers, so they cannot be on the meta device: {listed(empty)}")
    return groups


def fill(model: Module, stored: Stored, scheme: Scheme, device: torch.device | str | None) -> Module:
    target = None if device is None else torch.device(device)
    builds, built = [], set[str]()
    for names in tree.places(model):
        layer = model.get_submodule(names[0])
        if isinstance(layer, PackedWeight):  # a layer that is built brings its own
            owned = {name for name in names if name.rpartition(".")[0] in built}
            built, names = built | owned, [name for name in names if name not in owned]
        if names and (build := layers.find(stored, scheme, names[0], layer)):
            builds.append((names, build))
            built.update(names)
            packed.skip_repeats(stored, names[1:])
    groups = _plain(model, stored, built)
    if stored.unused:
        raise ValueError(f"the model has no place for the checkpoint's {listed(stored.unused)}")

    for names, build in builds:
        old = model.get_submodule(names[0])
        model = tree.replace(model, names, build.make(target or _home(next(chain(old.parameters(), old.buffers())))))
    for names in groups:
        own, value = getattr(tree.parent_of(model, names[0]), names[0].rpartition(".")[2]), stored.take(names[0])
        value = layers.copy(value, target or _home(own))
        if isinstance(own, torch.nn.Parameter):
            value = torch.nn.Parameter(value, own.requires_grad)
        for name in names:
            setattr(tree.parent_of(model, name), name.rpartition(".")[2], value)
    for dtype in {each.dtype for each in model.parameters()}:  # or every call would convert the scales
        for each in model.modules():
            if isinstance(each, PackedWeight):
                each.to(dtype)
    metadata.mark_config(model)
    return model if target is None else model.to(target)
