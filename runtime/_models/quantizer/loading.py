"""What the quantizer does to one model, before and after transformers loads its unquantized tensors."""

from itertools import chain
from typing import Any

import torch
from transformers.core_model_loading import WeightConverter

from ..._formats.packed_weight import PackedWeight
from .. import tree
from ..checkpoints import configs
from ..checkpoints.files import Stored
from . import float32, placement, reading
from .config import GemmsmithConfig, Request
from .converting import Converting
from .names import WITHHELD, Names, Withholding, sparing
from .placement import MARKER, Placement

IGNORED_KEYS = {"_keys_to_ignore_on_load_unexpected": WITHHELD, "_keys_to_ignore_on_load_missing": MARKER}


class Loading:
    """One model on its way in. Its quantized layers are built last, one at a time, on their own devices."""

    def __init__(self, model: Any, config: GemmsmithConfig, files: list[str], dtype: torch.dtype) -> None:
        self.model, self.config, self.files, self.dtype = model, config, files, dtype
        self.converting: Converting | None = None
        self.sizes: dict[str, float] = {}  # bytes for each element of a parameter, where its type does not tell
        self.placement = Placement(None, config.device) if isinstance(config, Request) else Placement(None)

    def plan(self, transforms: list[Any]) -> list[Any]:
        """Checks the checkpoint and sets the placeholders. Returns the transforms for the other tensors."""
        model, config = self.model, self.config
        scheme = config.checkpoint if isinstance(config, Request) else configs.parse(config._record)
        names = Names(model, transforms)
        self.stored = stored = Stored(reading.read_files(self.files), names.in_model)
        if isinstance(config, Request):
            config.stored = stored
        self.reading = found = reading.find(model, stored, scheme, names)
        reading.tell(model, stored, scheme, found)
        quantized = [name for places, _ in found.layers for name in places]
        if scheme.own:
            transforms = sparing(transforms, quantized)
        if recipe := config._recipe():
            # transformers ties weights only after it has loaded them.
            tied = {name.rpartition(".")[0] for pair in model.all_tied_weights_keys.items() for name in pair}
            self.converting = Converting(model, recipe, config.ignore, {*quantized, *found.parameters, *tied})
            self.converting.placement = self.placement
            self.sizes |= self.converting.element_sizes
            for each in transforms:  # transformers asks only whether a converter's first result is to be quantized
                if isinstance(each, WeightConverter) and len(each.target_patterns) > 1:
                    each.quantization_operation = self.converting
        self._hold_places(stored)
        self.in_float32 = float32.keep(model, stored, self.dtype, self.sizes)
        self.shapes = {name: each.shape for name, each in model.state_dict().items()}
        self.ignored = {key: getattr(model, key) for key in IGNORED_KEYS}
        for key, patterns in self.ignored.items():  # a set or a list, by transformers' version
            setattr(model, key, (set if isinstance(patterns, set) else list)([*(patterns or ()), IGNORED_KEYS[key]]))
        return [Withholding(stored.used()), *transforms]

    def _hold_places(self, stored: Stored) -> None:
        model, held = self.model, {}
        for places, build in self.reading.layers:
            held[places[0]] = [name for name, _ in model.get_submodule(places[0]).named_parameters(recurse=False)]
            self.sizes[tree.join(places[0], MARKER)] = build.nbytes
        for name, values in self.reading.parameters.items():
            held[name] = list(values)
            self.sizes[tree.join(name, MARKER)] = sum(model.get_parameter(f"{name}.{key}").nbytes for key in values)
        hidden = {tree.join(name, key) for name, keys in held.items() for key in keys}
        for tied, source in list(model.all_tied_weights_keys.items()):
            if tied in hidden:
                del model.all_tied_weights_keys[tied]
            elif source in hidden:
                raise ValueError(f"{stored.spelled(source)} is quantized, but the model's {tied} is tied to it")
        for name, keys in held.items():
            placement.hold(model.get_submodule(name), keys)

    def place_by(self, device_map: Any) -> None:
        if isinstance(device_map, dict):
            self.placement = Placement(device_map)
            if self.converting:
                self.converting.placement = self.placement

    @torch.no_grad()
    def finish(self) -> None:
        model, where = self.model, self.placement
        for name, tensor in model.state_dict().items():  # some releases of transformers leave this to the quantizer
            if tensor.shape != (shape := self.shapes.get(name, tensor.shape)):
                raise ValueError(f"{self.stored.spelled(name)} must be shaped {list(shape)}, not {list(tensor.shape)}")
        if (self.reading.layers or self.converting) and getattr(model, "_device_mesh", None) is not None:
            raise ValueError("transformers' tensor parallelism cannot split gemmsmith's layers; use a device_map")
        if isinstance(self.config, Request) and self.config.device.type == "cpu":
            for tensor in chain(model.parameters(), model.buffers()):
                if tensor.is_cpu:  # transformers leaves it mapped to the file, which the caller may overwrite
                    tensor.data = tensor.data.clone()
        if self.converting:
            self.converting.check_complete()
            for places, layer in self.converting.done:
                where.put_layer(model, places, layer)
        for name, values in self.reading.parameters.items():
            where.put_parameters(model, name, {key: make(where.worker(name)) for key, make in values.items()})
        for places, build in self.reading.layers:
            layer = build.make(where.worker(places[0]))
            for each in layer.modules():
                if isinstance(each, PackedWeight):
                    each.to(self.dtype)  # or every call would convert the scales
            where.put_layer(model, places, layer)
            del layer  # before the next is built
        float32.adapt(model, self.in_float32, self.dtype)
        for key, patterns in self.ignored.items():
            setattr(model, key, patterns)
        for each in model._weight_conversions:
            each.quantization_operation = None
