"""A reader for each way of storing a matrix. The names and types of its tensors choose among them."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..._core import checks
from ..._core.view import ceil_div
from ..._core.vocabulary import BLOCK
from ..._formats import layout, packed_integers
from ..._formats.packed_integers import Integers
from ..._formats.packed_weight import PackedWeight
from ..expert_modules import is_quantized
from .files import Stored
from .matrix import Matrix, Place, factors, for_each_row, rules_for, scale_key
from .schemes import Rule, Scheme, refuse

UNQUANTIZED = "unquantized"
FP4_BYTES = (torch.uint8, torch.int8, torch.float4_e2m1fn_x2)
FP4_GROUPS = {"mxfp4": 32, "nvfp4": 16}
PAIR_BYTES = 4  # a PackedWeight's scale and offset for one group


def weight_key(stored: Stored, name: str) -> str:
    """Its names in compressed-tensors, gpt-oss, AWQ and GPTQ, and all others."""
    return stored.first([f"{name}_packed", f"{name}_blocks", f"{name.removesuffix('weight')}qweight"]) or name


def holds_codes(stored: Stored, name: str) -> bool:
    return is_quantized(stored.peek(weight_key(stored, name)))


def read(stored: Stored, scheme: Scheme, place: Place) -> Matrix:
    key = weight_key(stored, place.name)
    found = _reader(stored, scheme, place, key)(stored, scheme, place, key)
    if found.input_scale is None and any(rule.inputs == "16-bit" for rule in scheme.rules):
        stored.skip(f"{place.stem}input_{part}" for part in ("scale", "global_scale", "zero_point"))
    return replace(found, bias=_bias(stored, place, key))


def _reader(stored: Stored, scheme: Scheme, place: Place, key: str) -> Callable[[Stored, Scheme, Place, str], Matrix]:
    weight = stored.take(key)
    if not is_quantized(weight):
        return _unquantized
    if key.endswith("qweight"):
        return _awq if weight.shape[:1] == place.shape[-1:] else _gptq
    if weight.dtype == torch.int32:
        return _packed_integers
    has_integers = any(rule.codes.startswith("int") for rule in scheme.rules)
    has_fp4 = any(rule.codes in FP4_GROUPS for rule in scheme.rules)
    if weight.dtype in checks.E4M3S or (weight.dtype == torch.int8 and has_integers):
        return _bytes
    if weight.dtype in FP4_BYTES and has_fp4:
        return _fp4
    refuse(f"{weight.dtype} weights that its quantization_config does not explain ({stored.spelled(key)})")


def _bias(stored: Stored, place: Place, key: str) -> Tensor | None:
    name = f"{place.stem}bias"
    if not place.has_bias:
        if key.endswith("qweight") and (bias := stored.peek(name)) is not None and not bias.any():
            stored.skip([name])  # AutoGPTQ gives every layer one
        return None
    return stored.take(name, place.shape[:-1], checks.FLOATS)


def _unquantized(stored: Stored, scheme: Scheme, place: Place, key: str) -> Matrix:
    weight = place.take(stored, key, place.shape[-1])
    return Matrix(stored.spelled(key), UNQUANTIZED, weight.nbytes, lambda _: (weight,), lambda got, _: (got[0], None))


def _bytes(stored: Stored, scheme: Scheme, place: Place, key: str) -> Matrix:
    """FP8 or integer codes, one to an element."""
    weight = place.take(stored, key, place.shape[-1])
    rules = rules_for(stored, scheme, key, ("int8", "int4") if weight.dtype == torch.int8 else ("fp8",))
    weight_only = rules[0].inputs == "16-bit"
    if weight_only and weight.dtype == torch.int8:
        return _unpacked_integers(stored, place, key, weight, rules)
    for zero_point in (f"{place.name}_zero_point", *([] if weight_only else [f"{place.stem}input_zero_point"])):
        if stored.peek(zero_point) is not None and stored.take(zero_point).float().any():
            refuse(f"asymmetric quantization ({stored.spelled(zero_point)} is not zero)")
    if rules[0].group_size:
        return _fp8_weights(stored, place, key, weight, *_group_scales(stored, place, scale_key(stored, place), rules))

    scale = factors(stored, name := scale_key(stored, place))
    blocks = scale.flatten(0, 1).flatten(1) if scale.dim() == 4 and weight.dim() == 2 else scale  # as ModelOpt has them
    blocks = blocks.mT if place.transposed and blocks.dim() == weight.dim() else blocks
    blockwise = any(rule.blocks for rule in rules) and checks.is_blockwise(blocks, weight)
    as_saved = scheme.own and blocks.shape == checks.block_shape(weight.shape, BLOCK)  # even a single block
    scale = blocks if blockwise or as_saved else for_each_row(stored.spelled(name), scale, place)
    if weight_only:
        by_row = scale.repeat_interleave(BLOCK, -2)[..., : place.shape[-2], :] if blockwise else scale[..., None]
        return _fp8_weights(stored, place, key, weight, by_row, BLOCK if blockwise else None)
    static = _input_scale(stored, place, all(rule.inputs == "static" for rule in rules), blockwise)
    nbytes, kind = weight.nbytes + scale.nbytes, str(weight.dtype)
    return Matrix(stored.spelled(key), kind, nbytes, lambda _: (weight, scale), blockwise=blockwise, input_scale=static)


def _input_scale(stored: Stored, place: Place, needed: bool, blockwise: bool) -> Tensor | None:
    names = [f"{place.stem}input_scale", f"{place.stem}activation_scale"]
    if not (found := stored.first(names)) and not needed:
        return None
    key, stack = found or names[0], place.shape[:-2]
    if blockwise:
        refuse(f"a static input scale beside block scales ({stored.spelled(key)})")
    scale = factors(stored, key).flatten()
    if scale.numel() not in (1, *stack, *(place.halves * each for each in stack)):
        raise ValueError(f"{stored.spelled(key)} must hold one scale for each matrix, not {scale.numel()}")
    return scale


def _group_scales(stored: Stored, place: Place, key: str, rules: list[Rule]) -> tuple[Tensor, int | None]:
    """Scales shaped `[..., N, groups]`, and the size of a group."""
    found, k = stored.take(key), place.shape[-1]
    groups = found.shape[-2 if place.transposed else -1] if found.dim() == len(place.shape) else 1
    sizes = [rule.group_size if rule.group_size and rule.group_size < k else None for rule in rules]
    size = next((each for each in sizes if ceil_div(k, each or k) == groups), sizes[0])
    if size is None and found.dim() != len(place.shape):
        return for_each_row(stored.spelled(key), factors(stored, key), place)[..., None], None
    scale = place.take(stored, key, ceil_div(k, size or k))
    if scale.dtype not in checks.FLOATS:
        scale = factors(stored, key).mT if place.transposed else factors(stored, key)
    return scale, size


def _packed_bytes(place: Place, bits: int, scale: Tensor) -> int:
    return math.prod(place.shape) * bits // 8 + PAIR_BYTES * scale.numel()


def _fp8_weights(stored: Stored, place: Place, key: str, codes: Tensor, scale: Tensor, size: int | None) -> Matrix:
    def finish(rows: Any, dtype: torch.dtype | None) -> tuple[PackedWeight, None]:
        return PackedWeight(*rows, format="fp8_weights", group_size=size, dtype=dtype), None

    kind, nbytes = _kind("fp8", size), _packed_bytes(place, 8, scale)
    return Matrix(stored.spelled(key), kind, nbytes, lambda _: (codes, scale), finish, packed=True)


def _kind(codes: str, group_size: int | None) -> str:
    return f"{codes} in groups of {group_size}" if group_size else f"{codes} with a scale for each row"


def _integers(
    stored: Stored,
    place: Place,
    key: str,
    bits: int,
    size: int | None,
    scale: Tensor,
    unpack: Callable[[torch.device], Integers],
    g_idx: str | None = None,
) -> Matrix:
    k, order = place.shape[-1], None
    if g_idx is not None and stored.peek(g_idx) is not None:
        groups = stored.take(g_idx, (k,), checks.INTEGERS)
        try:
            order = packed_integers.activation_order(groups, k, size)
        except ValueError as error:
            raise ValueError(f"{stored.spelled(g_idx)} does not fit its weights: {error}") from None

    def rows(device: torch.device) -> tuple[Tensor, ...]:
        found = unpack(device) if order is None else packed_integers.reordered(unpack(device), order.to(device))
        return found.codes, found.scale, found.zero_point

    def finish(rows: Any, dtype: torch.dtype | None) -> tuple[PackedWeight, None]:
        return Integers(rows[0], rows[1], rows[2], bits, k, size).pack(dtype), None

    kind, nbytes = _kind(f"int{bits}", size), _packed_bytes(place, bits, scale)
    return Matrix(stored.spelled(key), kind, nbytes, rows, finish, packed=True, input_order=order)


def _rules_by_words(stored: Stored, scheme: Scheme, key: str, words: int, k: int) -> tuple[int, list[Rule]]:
    """The width of the codes, of which `words` int32 hold K, and the rules for it."""
    bits = next((each for each in (4, 8) if ceil_div(k * each, 32) == words), None)
    rules = rules_for(stored, scheme, key, [f"int{bits}"] if bits else ["int4", "int8"])
    return int(rules[0].codes.removeprefix("int")), rules


def _packed_integers(stored: Stored, scheme: Scheme, place: Place, key: str) -> Matrix:
    """compressed-tensors' pack-quantized."""
    (*stack, n, k), zero_key = place.shape, f"{place.name}_zero_point"
    bits, rules = _rules_by_words(stored, scheme, key, math.prod(stored.take(key).shape[-1:]), k)
    words = stored.take(key, (*stack, n, ceil_div(k * bits, 32)))
    scale, size = _group_scales(stored, place, scale_key(stored, place), rules)
    stored.skip([f"{place.name}_shape"])
    if (zero_point := stored.peek(zero_key)) is not None and zero_point.dtype == torch.int32:
        stored.take(zero_key, (*stack, ceil_div(n * bits, 32), scale.shape[-1]))
    else:
        zero_point = _signed_zero_points(stored, zero_key, scale)

    def unpack(device: torch.device) -> Integers:
        zeros = None if zero_point is None else zero_point.to(device)
        return packed_integers.from_compressed_tensors(words.to(device), scale.to(device), zeros, bits, k, size)

    return _integers(stored, place, key, bits, size, scale, unpack, f"{place.name}_g_idx")


def _signed_zero_points(stored: Stored, key: str, scale: Tensor) -> Tensor | None:
    if (found := stored.peek(key)) is None:
        return None
    return stored.take(key, None if found.numel() == 1 else scale.shape, (torch.int8,)).expand(scale.shape)


def _unpacked_integers(stored: Stored, place: Place, key: str, codes: Tensor, rules: list[Rule]) -> Matrix:
    """compressed-tensors' int-quantized, where the activations stay in 16 bits."""
    bits = int(rules[0].codes.removeprefix("int"))
    scale, size = _group_scales(stored, place, scale_key(stored, place), rules)
    zero_point, middle = _signed_zero_points(stored, f"{place.name}_zero_point", scale), 1 << bits - 1

    def unpack(device: torch.device) -> Integers:
        unsigned = codes.to(device).view(torch.uint8) + middle
        if bits == 4 and unsigned.numel() and unsigned.max() > 15:
            raise ValueError(f"{stored.spelled(key)} is declared as int4, but has codes outside -8 to 7")
        zeros = torch.full_like(scale, middle, dtype=torch.int16) + (0 if zero_point is None else zero_point)
        packed = layout.join_nibbles(unsigned) if bits == 4 else unsigned
        return Integers(packed, scale.to(device), zeros.to(device), bits, place.shape[-1], size)

    return _integers(stored, place, key, bits, size, scale, unpack, f"{place.name}_g_idx")


def _by_column(stored: Stored, place: Place, bits: int, rules: list[Rule]) -> tuple[Tensor, Tensor, int | None]:
    """The scales and zero points of AWQ and GPTQ, and the size of a group."""
    scale, size = _group_scales(stored, place._replace(transposed=True), f"{place.stem}scales", rules)
    n, groups = scale.shape
    return scale.mT, stored.take(f"{place.stem}qzeros", (groups, ceil_div(n * bits, 32)), (torch.int32,)), size


def _awq(stored: Stored, scheme: Scheme, place: Place, key: str) -> Matrix:
    words = stored.take(key, (place.shape[1], place.shape[0] // 8), (torch.int32,))
    scales, zeros, size = _by_column(stored, place, 4, rules_for(stored, scheme, key, ["int4"]))

    def unpack(device: torch.device) -> Integers:
        return packed_integers.from_awq(words.to(device), scales.to(device), zeros.to(device), size)

    return _integers(stored, place, key, 4, size, scales, unpack)


def _gptq(stored: Stored, scheme: Scheme, place: Place, key: str) -> Matrix:
    n, k = place.shape
    bits, rules = _rules_by_words(stored, scheme, key, math.prod(stored.take(key).shape[:1]), k)
    words = stored.take(key, (k * bits // 32, n), (torch.int32,))
    scales, zeros, size = _by_column(stored, place, bits, rules)

    def unpack(device: torch.device) -> Integers:
        tensors = words.to(device), scales.to(device), zeros.to(device)
        return packed_integers.from_gptq(*tensors, bits, size, v2=scheme.gptq_v2)

    return _integers(stored, place, key, bits, size, scales, unpack, f"{place.stem}g_idx")


def _fp4(stored: Stored, scheme: Scheme, place: Place, key: str) -> Matrix:
    """Two codes to a byte, the even one low. MXFP4 has e8m0 scales, and NVFP4 e4m3 ones below a global scale."""
    k, in_blocks = place.shape[-1], key.endswith("_blocks")
    name = f"{place.name}_scales" if in_blocks else scale_key(stored, place)
    scale_type = stored.take(name, None, (torch.uint8, torch.float8_e8m0fnu, checks.E4M3)).dtype
    kind = "nvfp4" if scale_type == checks.E4M3 else "mxfp4"
    rules_for(stored, scheme, key, [kind])
    groups = ceil_div(k, FP4_GROUPS[kind])
    if in_blocks:  # gpt-oss, whose file has rows although its model has columns
        codes = stored.take(key, (*place.shape[:-1], groups, 16)).view(torch.uint8).flatten(-2)
        scales = stored.take(name, (*place.shape[:-1], groups))
    else:
        codes, scales = place.take(stored, key, ceil_div(k, 2)).view(torch.uint8), place.take(stored, name, groups)
    tensors = (codes, scales, _global_scale(stored, place)) if kind == "nvfp4" else (codes, scales.view(torch.uint8))

    def finish(rows: Any, dtype: torch.dtype | None) -> tuple[PackedWeight, None]:
        pack: Any = PackedWeight.from_nvfp4 if kind == "nvfp4" else PackedWeight.from_mxfp4
        return pack(*rows, dtype=dtype), None

    nbytes = sum(each.nbytes for each in tensors)
    return Matrix(stored.spelled(key), kind, nbytes, lambda _: tensors, finish, packed=True)


def _global_scale(stored: Stored, place: Place) -> Tensor:
    """For each row. ModelOpt's multiplies, and compressed-tensors' divides."""
    divisor = f"{place.stem}weight_global_scale"
    divides = stored.peek(f"{place.name}_packed") is not None or stored.peek(divisor) is not None
    key = divisor if divides else f"{place.stem}weight_scale_2"
    scale = factors(stored, key)
    if divides and not scale.all():
        raise ValueError(f"{stored.spelled(key)} divides the weights, so it must not be zero")
    return for_each_row(stored.spelled(key), 1 / scale if divides else scale, place)
