"""Finds and checks the stored tensors of a layer. Each reader returns a function that then does the copying."""

import warnings
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from ..._core.vocabulary import BLOCK
from ..._formats.packed_weight import PackedWeight
from ..._ops.moe.module import Experts
from .. import transformers_experts
from ..expert_modules import is_quantized, options_of, quantizable_experts, tensors_of
from ..layers import Linear, QuantizedExperts
from ..tree import join
from . import matrix, packed
from .files import Stored
from .matrix import Matrix
from .packed import Build
from .schemes import Scheme, refuse

Stacks = dict[str, list[list[Matrix]]]  # for gate_up and down: each expert's matrices, or one list of whole stacks

SPLIT_NAMES = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"))


def copy(tensor: Tensor | None, device: torch.device) -> Any:
    return None if tensor is None else tensor.to(device, copy=True, memory_format=torch.contiguous_format)


def linear(stored: Stored, scheme: Scheme, name: str, layer: Any) -> Build | None:
    if not is_quantized(stored.peek(join(name, "weight"))):
        return None
    found = matrix.read(stored, scheme, join(name, "weight"), tuple(layer.weight.shape), layer.bias is not None)
    static = matrix.shared_input_scale([found])
    options: dict[str, Any] = {"scale_ub": scheme.scale_ub} | scheme.options.get(name, {})
    if static is not None and options["scale_ub"] is not None:
        raise ValueError(f"{found.name} has an input_scale, which fixes the scale, and also a bound on that scale")
    return lambda device: Linear(
        *(copy(each, device) for each in (found.weight, found.scale, found.bias)),
        input_scale=copy(static, device),
        **options,
    ).to(device)  # which gives it the device's FP8 format


def _split(stored: Stored, scheme: Scheme, name: str, held: dict[str, Tensor]) -> Stacks | None:
    """Experts stored as a linear layer each."""
    count, hidden, inner = held["down"].shape
    for gate, up, down in SPLIT_NAMES:
        if not stored.first(join(name, f"{index}.{down}.weight") for index in range(count)):
            continue
        first = (gate, up) if held["gate_up"].shape[1] == 2 * inner else (up,)
        return {
            key: [
                [
                    matrix.read(stored, scheme, join(name, f"{index}.{part}.weight"), shape, f"{key}_bias" in held)
                    for part in parts
                ]
                for index in range(count)
            ]
            for key, parts, shape in (("gate_up", first, (inner, hidden)), ("down", (down,), (hidden, inner)))
        }
    return None


def _fused(stored: Stored, scheme: Scheme, name: str, layer: Module, held: dict[str, Tensor]) -> Stacks | None:
    """FP8 experts stored as two stacks: under our names and in our layout, or under the model's and in its."""
    ours = isinstance(layer, Experts) or stored.first(join(name, key) for key in ("gate_up", "down")) is not None
    names = {"gate_up": "gate_up", "down": "down"} if ours else transformers_experts.projections(layer)
    if not any(is_quantized(stored.peek(join(name, key))) for key in names.values()):
        return None
    interleaved = not ours and options_of(layer, name).get("interleaved", False)
    gated = held["gate_up"].shape[1] == 2 * held["down"].shape[2]
    layouts: dict[str, Any] = {"gate_up": {"halves": 1 + gated, "interleaved": interleaved}, "down": {}}
    transposed, stacks = not ours and transformers_experts.is_transposed(layer), {}
    for key, layout in layouts.items():
        place, shape, has_bias = join(name, names[key]), tuple(held[key].shape), f"{key}_bias" in held
        stacks[key] = [[matrix.read(stored, scheme, place, shape, has_bias, transposed=transposed, **layout)]]
    return stacks


def _stack(experts: list[list[Matrix]], field: str, device: torch.device, interleaved: bool) -> Any:
    """Joins one field of the matrices, without a second copy of the whole."""
    sample, parts = getattr(experts[0][0], field), len(experts[0])
    if sample is None or experts[0][0].weight.dim() == 3:
        return copy(sample, device)
    rows = len(sample)
    result = torch.empty((len(experts), parts * rows, *sample.shape[1:]), dtype=sample.dtype, device=device)
    for target, matrices in zip(result, experts, strict=True):
        for index, each in enumerate(matrices):
            place = target[index::parts] if interleaved else target[index * rows : (index + 1) * rows]
            place.copy_(getattr(each, field))
    return result


def _check_blocks(experts: list[list[Matrix]], interleaved: bool) -> None:
    """Joining gate and up must leave every block whole, or it would mean requantizing."""
    kinds = {each.blockwise: each for matrices in experts for each in matrices}
    if len(kinds) > 1:
        raise ValueError(
            f"{kinds[True].name} has block scales and {kinds[False].name} has not, but they form one stack"
        )
    if True in kinds and len(experts[0]) > 1 and (interleaved or len(kinds[True].weight) % BLOCK):
        name, shape = kinds[True].name, list(kinds[True].weight.shape)
        refuse(f"block FP8 whose blocks do not survive joining gate and up ({name} is {shape})")


def _unquantized(layer: Any, stacks: Stacks) -> Build:
    """Split 16-bit experts go back into transformers' own module."""
    interleaved = not getattr(layer, "is_concatenated", True)

    def build(device: torch.device) -> Any:
        for ours, theirs in transformers_experts.projections(layer).items():
            weight, bias = (_stack(stacks[ours], field, device, interleaved) for field in ("weight", "bias"))
            for key, tensor in (
                (theirs, weight.mT if transformers_experts.is_transposed(layer) else weight),
                (f"{theirs}_bias", bias),
            ):
                if tensor is not None:
                    setattr(layer, key, torch.nn.Parameter(tensor.to(getattr(layer, key).dtype).contiguous()))
        return layer

    return build


def experts(stored: Stored, scheme: Scheme, name: str, layer: Module) -> Build | None:
    held = tensors_of(layer)
    split = None if isinstance(layer, Experts) else _split(stored, scheme, name, held)
    stacks = split or _fused(stored, scheme, name, layer, held)
    if stacks is None:
        return None
    flat = {key: [each for matrices in stack for each in matrices] for key, stack in stacks.items()}
    kinds = {each.weight.dtype: each.name for matrices in flat.values() for each in matrices}
    if len(kinds) > 1:
        found = " and ".join(f"{example} is {dtype}" for dtype, example in kinds.items())
        raise ValueError(f"a layer's experts must be of one type, but {found}")
    if flat["down"][0].scale is None:
        return _unquantized(layer, stacks)

    options = options_of(layer, name) | {"fast_accum": scheme.options.get(name, {}).get("fast_accum", True)}
    for stack in stacks.values():
        _check_blocks(stack, options.get("interleaved", False))
    static = {key: matrix.shared_input_scale(matrices) for key, matrices in flat.items()}
    if scheme.scale_ub is not None:
        warnings.warn("activation_scale_ub bounds linear layers only: experts scale each row in full", stacklevel=1)

    def build(device: torch.device) -> Module:
        tensors = {"expert_map": copy(held.get("expert_map"), device)}
        for key, stack in stacks.items():
            for suffix, field in (("", "weight"), ("_scale", "scale"), ("_bias", "bias")):
                tensors[key + suffix] = _stack(stack, field, device, options.get("interleaved", False))
            tensors[f"{key}_input_scale"] = copy(static[key], device)
        return QuantizedExperts(**tensors, **options).to(device)

    return build


def find(stored: Stored, scheme: Scheme, name: str, layer: Module) -> Build | None:
    """None for a module whose tensors are stored just as it holds them."""
    if isinstance(layer, PackedWeight):
        return packed.weight(stored, name, layer.shape)
    if type(layer) in (torch.nn.Linear, Linear):
        return packed.linear(stored, scheme, name, layer) or linear(stored, scheme, name, layer)
    if isinstance(layer, QuantizedExperts) or quantizable_experts(layer):
        return packed.experts(stored, scheme, name, layer) or experts(stored, scheme, name, layer)
    return None
