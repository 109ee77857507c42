"""Finds what a checkpoint holds in quantized form, and checks it before anything is loaded."""

import re
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from os import PathLike
from typing import Any

from torch import Tensor
from transformers.modeling_utils import load_state_dict

from .. import choice, transformers_experts, tree
from ..checkpoints import layers, packed, readers
from ..checkpoints.files import Stored, listed, read_tensors
from ..checkpoints.layers import Values
from ..checkpoints.packed import Build
from ..checkpoints.schemes import Scheme
from ..expert_modules import is_quantized
from ..layers import is_linear
from .names import Names, owners

CACHE_SCALES = re.compile(r"\.(k|v|q|kv|prob)_(scale|zero_point|bias|global_scale)$")
OLD_BUFFERS = r"rotary_emb\.inv_freq$"  # once saved, and now computed
JOINING = {"MergeModulelist", "Concatenate", "Transpose"}  # what our readers of experts do themselves
# Why a linear layer must keep a plain weight.
STAYING = (choice.ROUTER, choice.READ_DIRECTLY, choice.WRITTEN)


@dataclass
class Reading:
    layers: list[tuple[list[str], Build]] = field(default_factory=list)  # each with its names in the model
    parameters: dict[str, dict[str, Values]] = field(default_factory=dict)  # of modules that keep their class
    dequantized: list[str] = field(default_factory=list)


def read_files(files: Iterable[str | PathLike[str]]) -> dict[str, Tensor]:
    """In order of their names, which some of transformers' renamings depend on."""
    tensors: dict[str, Tensor] = {}
    for file in map(str, files):
        more = read_tensors(file)[0] if file.endswith(".safetensors") else load_state_dict(file)
        if twice := more.keys() & tensors.keys():
            raise ValueError(f"{file} repeats tensors of another file: {listed(twice)}")
        tensors |= more
    return dict(sorted(tensors.items()))


def find(model: Any, stored: Stored, scheme: Scheme, names: Names) -> Reading:
    options = {names.in_model(f"{name}.weight").removesuffix(".weight"): own for name, own in scheme.options.items()}
    scheme, found = replace(scheme, options=options), Reading()
    left = {} if scheme.own else choice.choose(model).left
    for places in tree.places(model):
        name, layer = places[0], model.get_submodule(places[0])
        stays = name in left and (left[name] in STAYING or not is_linear(layer))
        if stays and _has_scaled_weight(stored, name, layer):
            _check_not_rearranged(stored, names, name)
            found.parameters[name] = {"weight": layers.dequantized(stored, scheme, name, layer)}
            found.dequantized.append(name)
        elif build := layers.find(stored, scheme, name, layer):
            if not scheme.own:
                _check_not_rearranged(stored, names, name)
            found.layers.append((places, build))
            packed.skip_repeats(stored, places[1:])
        elif transformers_experts.is_experts(layer) and (stacks := layers.split_experts(stored, scheme, name, layer)):
            if any(names.converted(f"{name}.0.{down}.weight") for *_, down in layers.SPLIT_NAMES):
                stored.release(f"{name}.")  # they are checked, and transformers joins them
            else:
                found.parameters[name] = layers.unquantized_experts(layer, stacks)
    if scheme.cache_scales:
        state = model.state_dict()
        stored.skip([name for name in stored.unused if CACHE_SCALES.search(name) and name not in state])
    built = {name for places, _ in found.layers for name in places}
    if strays := [stored.spelled(name) for name in stored.unused if not built.isdisjoint(owners(name))]:
        raise ValueError(f"the model has no place for the checkpoint's {listed(strays)}")
    _check_the_rest(model, stored, names)
    return found


def _has_scaled_weight(stored: Stored, name: str, layer: Any) -> bool:
    weight, key = getattr(layer, "weight", None), f"{name}.weight"
    if not isinstance(weight, Tensor) or weight.dim() != 2 or not readers.holds_codes(stored, key):
        return False
    scales = (f"{key}_scale", f"{key}_scale_inv", f"{name}.scale", f"{name}.scales")
    return weight.is_floating_point() and stored.first(scales) is not None


def _rearranged(stored: Stored, name: str) -> ValueError:
    return ValueError(f"transformers rearranges {stored.spelled(name)} as it loads, which quantized weights cannot be")


def _check_not_rearranged(stored: Stored, names: Names, layer: str) -> None:
    if names.converted(f"{layer}.weight"):
        raise _rearranged(stored, f"{layer}.weight")
    for part in ("gate_up_proj", "up_proj", "down_proj"):
        if (converted := names.converted(f"{layer}.{part}")) and not JOINING.issuperset(converted[0]):
            raise _rearranged(stored, f"{layer}.{part}")


def _check_the_rest(model: Any, stored: Stored, names: Names) -> None:
    """transformers would cast codes as if they were values."""
    state = model.state_dict()
    for name in sorted(stored.unused):
        tensor: Any = stored.peek(name)
        if not is_quantized(tensor):
            continue
        if name in state and not is_quantized(state[name]):
            owner = type(tree.parent_of(model, name)).__name__
            raise ValueError(
                f"{stored.spelled(name)} is {tensor.dtype}, but the model's {owner} needs {state[name].dtype}"
            )
        if name not in state and (converted := names.converted(name)) and names.is_loaded(converted[1]):
            raise _rearranged(stored, name)


def tell(model: Any, stored: Stored, scheme: Scheme, reading: Reading) -> None:
    """Says, once for the whole model, where it differs from what the checkpoint asks for."""
    notes = []
    if scheme.widened:
        notes.append(f"the checkpoint asks for {' and '.join(scheme.widened)}, for which gemmsmith uses 16 bits")
    if reading.dequantized:
        notes.append(f"these are dequantized, as the model reads their weights itself: {listed(reading.dequantized)}")
    if notes:
        warnings.warn("; ".join(notes), stacklevel=1)
    spare = re.compile("|".join([*(model._keys_to_ignore_on_load_unexpected or ()), OLD_BUFFERS]))
    state = model.state_dict()
    if skipped := {name: stored.spelled(name) for name in stored.unused - state.keys() if spare.search(name)}:
        warnings.warn(f"not loaded, as the model does not use them: {listed(skipped.values())}", stacklevel=1)
        stored.skip(skipped)
