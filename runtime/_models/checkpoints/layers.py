"""Finds and checks the stored tensors of a layer. What is returned then does the reading."""

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from ..._core.vocabulary import BLOCK
from ..._formats.packed_weight import PackedWeight
from ..._ops.moe.module import Experts
from .. import transformers_experts
from ..expert_modules import options_of, quantizable_experts, tensors_of
from ..layers import Linear, QuantizedExperts, is_conv1d, is_linear, linear_shape
from ..permuted import PermutedLinear
from ..tree import join
from . import packed, readers
from .files import Stored
from .matrix import Matrix, Place, shared_input_scale
from .packed import Build
from .schemes import Scheme, refuse

Stack = list[list[Matrix]]  # each expert's matrices, or one list of one whole stack
Values = Callable[[torch.device], Tensor]  # reads a parameter

SPLIT_NAMES = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"))


def copy(tensor: Tensor | None, device: torch.device) -> Any:
    return None if tensor is None else tensor.to(device, copy=True, memory_format=torch.contiguous_format)


def _joined(
    stack: Stack, tensors: Callable[[Matrix], tuple[Tensor, ...]], device: torch.device, interleaved: bool
) -> list[Tensor]:
    """Each of the experts' tensors as one, without a second copy of the whole."""
    results: list[Tensor] = []
    for expert, matrices in enumerate(stack):
        parts = len(matrices)
        for index, matrix in enumerate(matrices):
            own = tensors(matrix)
            results = results or [
                torch.empty((len(stack), parts * len(each), *each.shape[1:]), dtype=each.dtype, device=device)
                for each in own
            ]
            for result, each in zip(results, own, strict=True):
                rows = slice(index, None, parts) if interleaved else slice(index * len(each), (index + 1) * len(each))
                result[expert, rows].copy_(each)
    return results


def _whole(found: Matrix, device: torch.device, dtype: torch.dtype | None) -> tuple[Any, Any, Any]:
    """The weight, its scale and the bias of a matrix or a stack that is stored in one piece."""
    return *found.finish([copy(each, device) for each in found.rows(device)], dtype), copy(found.bias, device)


def _joined_biases(stack: Stack, device: torch.device, interleaved: bool) -> Any:
    return next(iter(_joined(stack, lambda each: () if each.bias is None else (each.bias,), device, interleaved)), None)


def _split_up(stack: Stack, device: torch.device, dtype: torch.dtype | None, interleaved: bool) -> tuple[Any, Any, Any]:
    """As `_whole`, for experts that are stored one by one."""
    rows = _joined(stack, lambda each: each.rows(device), device, interleaved)
    return *stack[0][0].finish(rows, dtype), _joined_biases(stack, device, interleaved)


def _activation_type(layer: Module) -> torch.dtype | None:
    weight: Any = getattr(layer, "weight", None)
    weight = tensors_of(layer)["down"] if weight is None else weight
    return weight.dtype if weight.dtype in (torch.bfloat16, torch.float16) else None


def _linear(found: Matrix, scheme: Scheme, name: str, dtype: torch.dtype | None) -> Callable[[torch.device], Linear]:
    static = shared_input_scale([found])
    options: dict[str, Any] = {"scale_ub": scheme.scale_ub} | scheme.options.get(name, {})
    if static is not None and options["scale_ub"] is not None:
        raise ValueError(f"{found.name} has an input_scale, which fixes the scale, and also a bound on that scale")

    def make(device: torch.device) -> Linear:
        weight, scale, bias = _whole(found, device, dtype)
        if found.input_order is not None:
            return PermutedLinear(weight, found.input_order.to(device), bias)
        # Moving it gives it the device's FP8 format.
        return Linear(weight, scale, bias, input_scale=copy(static, device), **options).to(device)

    return make


def linear(stored: Stored, scheme: Scheme, name: str, layer: Any) -> Build | None:
    if not readers.holds_codes(stored, weight := join(name, "weight")):
        return None
    transposed = is_conv1d(layer) and not scheme.own
    found = readers.read(stored, scheme, Place(weight, linear_shape(layer), layer.bias is not None, transposed))
    return Build(_linear(found, scheme, name, _activation_type(layer)), found.nbytes)


def dequantized(stored: Stored, scheme: Scheme, name: str, layer: Any) -> Values:
    """The weight of a module that must stay as it is, although the checkpoint has it quantized."""
    shape = linear_shape(layer) if is_linear(layer) else tuple(layer.weight.shape)
    found = readers.read(stored, scheme, Place(join(name, "weight"), shape, transposed=is_conv1d(layer)))
    make = _linear(found, scheme, name, _activation_type(layer))

    def values(device: torch.device) -> Tensor:
        (quantized := make(device))._stand_in_for(layer)
        return quantized._dequantized()

    return values


def split_experts(stored: Stored, scheme: Scheme, name: str, layer: Module) -> dict[str, Stack] | None:
    """For gate_up and down, experts that are stored as a linear layer each."""
    held = tensors_of(layer)
    count, hidden, inner = held["down"].shape
    for gate, up, down in () if isinstance(layer, Experts) else SPLIT_NAMES:
        if not stored.first(readers.weight_key(stored, join(name, f"{each}.{down}.weight")) for each in range(count)):
            continue
        first = (gate, up) if held["gate_up"].shape[1] == 2 * inner else (up,)
        return {
            key: [
                [
                    readers.read(
                        stored, scheme, Place(join(name, f"{each}.{part}.weight"), shape, f"{key}_bias" in held)
                    )
                    for part in parts
                ]
                for each in range(count)
            ]
            for key, parts, shape in (("gate_up", first, (inner, hidden)), ("down", (down,), (hidden, inner)))
        }
    return None


def _is_transposed(stored: Stored, places: list[Place], usual: bool) -> bool:
    """A release may hold the stacks the other way round than the model does, as Qwen3-VL's does."""
    shapes = [None if (weight := stored.peek(place.name)) is None else weight.shape for place in places]
    turned = [(*place.shape[:-2], place.shape[-1], place.shape[-2]) for place in places]
    fits = {False: shapes == [place.shape for place in places], True: shapes == turned}
    return not usual if fits[not usual] and not fits[usual] else usual


def _fused(stored: Stored, scheme: Scheme, name: str, layer: Module) -> dict[str, Stack] | None:
    """Quantized experts stored as two stacks: under our names and in our layout, or under the model's and in its."""
    held = tensors_of(layer)
    ours = isinstance(layer, Experts) or stored.first(join(name, key) for key in ("gate_up", "down")) is not None
    names = {"gate_up": "gate_up", "down": "down"} if ours else transformers_experts.projections(layer)
    if not any(readers.holds_codes(stored, join(name, key)) for key in names.values()):
        return None
    gate_up, down = (Place(join(name, names[key]), tuple(held[key].shape), f"{key}_bias" in held) for key in names)
    interleaved = not ours and options_of(layer, name).get("interleaved", False)
    gate_up = gate_up._replace(halves=1 + (gate_up.shape[1] == 2 * down.shape[2]), interleaved=interleaved)
    transposed = not ours and _is_transposed(stored, [gate_up, down], transformers_experts.is_transposed(layer))
    return {
        key: [[readers.read(stored, scheme, place._replace(transposed=transposed))]]
        for key, place in (("gate_up", gate_up), ("down", down))
    }


def _check_stack(stack: Stack, shape: Sequence[int], interleaved: bool) -> None:
    matrices = [each for expert in stack for each in expert]
    if ordered := next((each for each in matrices if each.input_order is not None), None):
        refuse(f"activation order in experts ({ordered.name})")
    kinds = {each.blockwise: each.name for each in matrices}
    if len(kinds) > 1:
        raise ValueError(f"{kinds[True]} has block scales and {kinds[False]} has not, but they form one stack")
    # Joining gate and up must leave every block whole, or it would mean requantizing.
    if True in kinds and len(stack[0]) > 1 and (interleaved or shape[1] // 2 % BLOCK):
        half = [shape[1] // 2, shape[2]]
        refuse(f"block FP8 whose blocks do not survive joining gate and up ({kinds[True]} is {half})")


def _check_one_kind(matrices: list[Matrix], kind_of: Callable[[Matrix], str]) -> None:
    if len(kinds := {kind_of(each): each for each in matrices}) > 1:
        found = " and ".join(f"{each.name} is {each.kind}" for each in kinds.values())
        raise ValueError(f"a layer's experts must be of one type, but {found}")


def unquantized_experts(layer: Any, stacks: dict[str, Stack]) -> dict[str, Values]:
    """Joins split 16-bit experts into each parameter of transformers' own module."""
    interleaved, dtype = not getattr(layer, "is_concatenated", True), layer.down_proj.dtype

    def weights(stack: Stack, device: torch.device) -> Tensor:
        (whole,) = _joined(stack, lambda each: each.rows(device), device, interleaved)
        return (whole.mT if transformers_experts.is_transposed(layer) else whole).to(dtype).contiguous()

    def biases(stack: Stack, device: torch.device) -> Any:
        return _joined_biases(stack, device, interleaved).to(dtype)

    found: dict[str, Values] = {}
    for ours, theirs in transformers_experts.projections(layer).items():
        found[theirs] = partial(weights, stacks[ours])
        if stacks[ours][0][0].bias is not None:
            found[f"{theirs}_bias"] = partial(biases, stacks[ours])
    return found


def experts(stored: Stored, scheme: Scheme, name: str, layer: Module) -> Build | None:
    split = split_experts(stored, scheme, name, layer)
    if (stacks := split or _fused(stored, scheme, name, layer)) is None:
        return None
    flat = {key: [each for matrices in stack for each in matrices] for key, stack in stacks.items()}
    for matrices in flat.values():
        _check_one_kind(matrices, lambda each: each.kind)
    # Packed weights may differ between the two projections, but nothing else may.
    _check_one_kind([flat["gate_up"][0], flat["down"][0]], lambda each: "packed" if each.packed else each.kind)
    if flat["down"][0].kind == readers.UNQUANTIZED:
        return None

    held, dtype = tensors_of(layer), _activation_type(layer)
    options = options_of(layer, name) | {"fast_accum": scheme.options.get(name, {}).get("fast_accum", True)}
    interleaved = options.get("interleaved", False)
    for key, stack in stacks.items():
        _check_stack(stack, held[key].shape, interleaved)
    static = {key: shared_input_scale(matrices) for key, matrices in flat.items()}
    if scheme.scale_ub is not None:
        warnings.warn("activation_scale_ub bounds linear layers only: experts scale each row in full", stacklevel=1)

    def make(device: torch.device) -> Module:
        tensors = {"expert_map": copy(held.get("expert_map"), device)}
        for key, stack in stacks.items():
            parts = _split_up(stack, device, dtype, interleaved) if split else _whole(stack[0][0], device, dtype)
            tensors |= dict(zip((key, f"{key}_scale", f"{key}_bias"), parts, strict=True))
            tensors[f"{key}_input_scale"] = copy(static[key], device)
        return QuantizedExperts(**tensors, **options).to(device)

    return Build(make, sum(each.nbytes for matrices in flat.values() for each in matrices))


def find(stored: Stored, scheme: Scheme, name: str, layer: Module) -> Build | None:
    """None for a module that the checkpoint has not quantized."""
    if isinstance(layer, PackedWeight):
        return packed.weight(stored, name, layer.shape)
    if is_linear(layer) or type(layer) in (Linear, PermutedLinear):
        return packed.linear(stored, scheme, name, layer) or linear(stored, scheme, name, layer)
    if isinstance(layer, QuantizedExperts) or quantizable_experts(layer):
        return packed.experts(stored, scheme, name, layer) or experts(stored, scheme, name, layer)
    return None
