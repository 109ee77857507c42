"""Finds and checks the stored tensors of layers with packed weights. Each reader returns a function that builds one."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch.nn import Module

from ..._core import checks
from ..._formats.packed_weight import PackedWeight
from ..._formats.stored import NAMES, read
from ..expert_modules import options_of, tensors_of
from ..layers import Linear, QuantizedExperts, linear_shape
from ..permuted import PermutedLinear, check_order
from ..tree import join
from .files import Stored
from .schemes import Scheme


class Build(NamedTuple):
    """A module whose stored tensors have been checked."""

    make: Callable[[torch.device], Any]
    nbytes: int  # that it will hold


def _is_saved(stored: Stored, scheme: Scheme, name: str) -> bool:
    """Any one tensor tells, so that another which is lost is named."""
    return scheme.own and stored.first(join(name, each) for each in NAMES) is not None


def weight(stored: Stored, name: str, shape: Sequence[int]) -> Build:
    state = {key: stored.take(key) for each in NAMES if stored.peek(key := join(name, each)) is not None}
    prefix = name and f"{name}."
    source = read(state, prefix)
    if (found := [*source.rows, source.scheme.k]) != list(shape):
        raise ValueError(f"{stored.spelled(name)} must be shaped {list(shape)}, not {found}")
    return Build(
        lambda device: PackedWeight.from_state_dict({key: each.to(device) for key, each in state.items()}, prefix),
        sum(each.nbytes for each in state.values()),
    )


def _bias(stored: Stored, name: str, held: Any) -> Build:
    if held is None:
        return Build(lambda _: None, 0)
    bias = stored.take(name, held.shape)
    checks.dtype_in(stored.spelled(name), bias.dtype, checks.FLOATS)
    return Build(lambda device: bias.to(device, copy=True), bias.nbytes)


def linear(stored: Stored, scheme: Scheme, name: str, layer: Any) -> Build | None:
    if not _is_saved(stored, scheme, join(name, "weight")):
        return None
    w, bias = weight(stored, join(name, "weight"), linear_shape(layer)), _bias(stored, join(name, "bias"), layer.bias)
    if stored.peek(key := join(name, "input_order")) is not None:
        order = stored.take(key)
        check_order(stored.spelled(key), order, linear_shape(layer)[1])
        return Build(lambda at: PermutedLinear(w.make(at), order.to(at, copy=True), bias.make(at)), w.nbytes)
    fast_accum = scheme.options.get(name, {}).get("fast_accum", True)
    return Build(lambda device: Linear(w.make(device), bias=bias.make(device), fast_accum=fast_accum), w.nbytes)


def experts(stored: Stored, scheme: Scheme, name: str, layer: Module) -> Build | None:
    if not _is_saved(stored, scheme, join(name, "down")):
        return None
    held, parts = tensors_of(layer), {}
    for key in ("gate_up", "down"):
        parts[key] = weight(stored, join(name, key), held[key].shape)
        parts[f"{key}_bias"] = _bias(stored, join(name, f"{key}_bias"), held.get(f"{key}_bias"))
    if "expert_map" in held:
        parts["expert_map"] = Build(held["expert_map"].to, 0)
    options = options_of(layer, name) | {"fast_accum": scheme.options.get(name, {}).get("fast_accum", True)}
    return Build(
        lambda device: QuantizedExperts(**{key: part.make(device) for key, part in parts.items()}, **options),
        sum(part.nbytes for part in parts.values()),
    )


def skip_repeats(stored: Stored, names: Iterable[str]) -> None:
    """A module's packed weights are saved anew under each of its further names."""
    for name in names:
        stored.skip(join(name, part, each) for part in ("", "weight", "gate_up", "down") for each in NAMES)
