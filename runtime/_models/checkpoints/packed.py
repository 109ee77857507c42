"""Finds and checks the stored tensors of layers with packed weights. Each reader returns a function that builds one."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.nn import Module

from ..._core import checks
from ..._formats.packed_weight import PackedWeight
from ..._formats.stored import NAMES, read
from ..expert_modules import options_of, tensors_of
from ..layers import Linear, QuantizedExperts
from ..tree import join
from .files import Stored
from .schemes import Scheme

Build = Callable[[torch.device], Any]


def weight(stored: Stored, name: str, shape: Sequence[int]) -> Build:
    state = {key: stored.take(key) for each in NAMES if stored.peek(key := join(name, each)) is not None}
    prefix = name and f"{name}."
    source = read(state, prefix)
    if (found := [*source.rows, source.scheme.k]) != list(shape):
        raise ValueError(f"{stored.spelled(name)} must be shaped {list(shape)}, not {found}")
    return lambda device: PackedWeight.from_state_dict({key: each.to(device) for key, each in state.items()}, prefix)


def _bias(stored: Stored, name: str, held: Any) -> Build:
    if held is None:
        return lambda _: None
    bias = stored.take(name, held.shape)
    checks.dtype_in(stored.spelled(name), bias.dtype, checks.FLOATS)
    return lambda device: bias.to(device, copy=True)


def linear(stored: Stored, scheme: Scheme, name: str, layer: Any) -> Build | None:
    if not scheme.own or stored.peek(join(name, "weight.header")) is None:
        return None
    w, bias = weight(stored, join(name, "weight"), layer.weight.shape), _bias(stored, join(name, "bias"), layer.bias)
    fast_accum = scheme.options.get(name, {}).get("fast_accum", True)
    return lambda device: Linear(w(device), bias=bias(device), fast_accum=fast_accum)


def experts(stored: Stored, scheme: Scheme, name: str, layer: Module) -> Build | None:
    if not scheme.own or stored.peek(join(name, "down.header")) is None:
        return None
    held, parts = tensors_of(layer), {}
    for key in ("gate_up", "down"):
        parts[key] = weight(stored, join(name, key), held[key].shape)
        parts[f"{key}_bias"] = _bias(stored, join(name, f"{key}_bias"), held.get(f"{key}_bias"))
    if "expert_map" in held:
        parts["expert_map"] = held["expert_map"].to
    options = options_of(layer, name) | {"fast_accum": scheme.options.get(name, {}).get("fast_accum", True)}
    return lambda device: QuantizedExperts(**{key: part(device) for key, part in parts.items()}, **options)


def skip_repeats(stored: Stored, names: Iterable[str]) -> None:
    """A module's packed weights are saved anew under each of its further names."""
    for name in names:
        stored.unused -= {join(name, part, each) for part in ("", "weight", "gate_up", "down") for each in NAMES}
