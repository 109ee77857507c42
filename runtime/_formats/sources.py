"""Checks the weights that users bring, in each form, and reads them some rows at a time."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core import checks
from .._core.plan import views_of
from .._core.view import ceil_div
from . import layout, quantizer, scales
from .layout import GROUP_SIZES, Arranged, Index, Rows, Scheme
from .weights import WEIGHT_ONLY, Microscaled, WeightOnly, weight_only_named

BYTES = (torch.int8, torch.uint8)


class Source(NamedTuple):
    rows: tuple[int, ...]  # [N] or [E, N]
    scheme: Scheme
    dtype: torch.dtype
    device: torch.device
    read: Callable[[Index], Rows]


def check_tensors(optional: Collection[str] = (), **tensors: Any) -> None:
    """The first holds the weights."""
    views_of(list(tensors), list(tensors.values()), ("cpu", "cuda", "meta"))
    for name, tensor in tensors.items():
        if tensor is None and name not in optional:
            raise TypeError(f"{name} must be a tensor, not None")
    name, weights = next(iter(tensors.items()))
    if weights.dim() not in (2, 3):
        raise ValueError(f"{name} must be shaped [N, K] or [E, N, K], not {list(weights.shape)}")


def check_tensor(name: str, tensor: Tensor, dtypes: Collection[torch.dtype], *shapes: Sequence[int]) -> None:
    checks.dtype_in(name, tensor.dtype, dtypes)
    if tensor.shape not in map(tuple, shapes):
        raise ValueError(f"{name} must be shaped {' or '.join(str(list(s)) for s in shapes)}, not {list(tensor.shape)}")


def scheme_of(format: WeightOnly, k: int, group_size: Any, name: str = "group_size") -> Scheme:
    if group_size is not None:
        checks.whole(name, group_size, 1)
        if format.group_size and group_size != format.group_size:
            raise ValueError(f"{name} must be {format.group_size} or None for {format.name}, not {group_size}")
        if not format.group_size and group_size not in GROUP_SIZES:
            raise ValueError(f"{name} must be 32, 64, 128 or None for a scale per channel, not {group_size}")
    return Scheme(format, k, group_size or format.group_size)


def _activation_type(dtype: Any, like: Tensor) -> torch.dtype:
    if dtype is None:
        return like.dtype if like.dtype in checks.HALVES else torch.bfloat16
    checks.dtype_in("dtype", dtype, checks.HALVES)
    return dtype  # type: ignore[no-any-return]


def _per_group(name: str, tensor: Tensor, dtypes: Any, rows: Sequence[int], scheme: Scheme) -> Tensor:
    shape = (*rows, scheme.groups)
    check_tensor(name, tensor, dtypes, *([] if scheme.group_size else [rows]), shape)
    return tensor.detach().reshape(shape)


def _scaled(
    rows: tuple[int, ...], scheme: Scheme, scale: Tensor, dtype: Any, read: Callable[[Index], tuple[Tensor, Any]]
) -> Source:
    """`read` gives signed codes and their zero points."""
    dtype = _activation_type(dtype, scale)
    if scheme.group_size:
        scales.check_underflow(scale, dtype)

    def rounded(index: Index) -> Rows:
        (codes, zero_point), own = read(index), scale[index].float()
        return scales.with_zero_points(codes, own, torch.zeros_like(own) + zero_point, scheme, dtype)

    return Source(rows, scheme, dtype, scale.device, rounded)


def of_floats(w: Tensor, format: Any, group_size: Any, zero_points: Any, dtype: Any) -> Source:
    check_tensors(w=w)
    checks.dtype_in("w", w.dtype, checks.FLOATS)
    checks.flag("zero_points", zero_points)
    scheme, dtype = scheme_of(weight_only_named("format", format), w.shape[-1], group_size), _activation_type(dtype, w)
    if zero_points:
        takers = [each.short_name for each in WEIGHT_ONLY.values() if each.has_zero_points]
        checks.only_for(takers, scheme.format.short_name, zero_points=zero_points)
    if isinstance(micro := scheme.format, Microscaled):
        whole = quantizer.global_scales(w) if micro.has_global_scale else None

        def read(index: Index) -> Rows:
            return quantizer.quantize_microscaled(w[index], micro, dtype, None if whole is None else whole[index])

        return Source(w.shape[:-1], scheme, dtype, w.device, read)
    if group_size and w.numel() and w.dtype != dtype:  # weights of that type lose nothing that they had
        extremes = torch.stack((w.detach().amin(-1), w.detach().amax(-1)), -1)
        scales.check_underflow(extremes.float() / scheme.format.most, dtype)
    return Source(w.shape[:-1], scheme, dtype, w.device, lambda i: quantizer.quantize(w[i], scheme, zero_points, dtype))


def of_codes(codes: Tensor, scale: Tensor, zero_point: Any, format: Any, group_size: Any, dtype: Any) -> Source:
    check_tensors(("zero_point",), codes=codes, scale=scale, zero_point=zero_point)
    rows, scheme = codes.shape[:-1], scheme_of(weight_only_named("format", format), codes.shape[-1], group_size)
    if isinstance(scheme.format, Microscaled):
        raise ValueError(f"the codes of {scheme.format.name} go to PackedWeight.from_{scheme.format.short_name}")
    checks.dtype_in("codes", codes.dtype, scheme.format.given_dtypes)
    scale = _per_group("scale", scale, checks.FLOATS, rows, scheme)
    shift = -scheme.format.least if codes.dtype == torch.uint8 else 0
    if zero_point is not None:
        zero_point = _per_group("zero_point", zero_point, (*BYTES, *checks.INTEGERS, *checks.FLOATS), rows, scheme)
    elif shift:
        raise ValueError(f"unsigned codes need a zero_point; for symmetric {format} weights it is {shift} throughout")
    if scheme.format.bits < 8 and codes.numel() and not codes.is_meta:
        low, high = int(codes.amin()), int(codes.amax())
        least, most = shift + scheme.format.least, shift + scheme.format.most
        if low < least or high > most:
            raise ValueError(f"codes must lie from {least} to {most}, one to an element, not from {low} to {high}")

    def read(index: Index) -> tuple[Tensor, Any]:
        signed = (codes[index] - shift).view(torch.int8) if shift else codes[index]
        return signed, 0 if zero_point is None else zero_point[index].float() - shift

    return _scaled(rows, scheme, scale, dtype, read)


def _as_bytes(name: str, tensor: Tensor, own_dtype: str) -> Tensor:
    """Older versions of torch lack some of the formats' own types."""
    checks.dtype_in(name, tensor.dtype, (torch.uint8, getattr(torch, own_dtype, torch.uint8)))
    return tensor.detach().view(torch.uint8)


def _global_scale(given: Any, codes: Tensor) -> Tensor:
    """One for each row."""
    rows = codes.shape[:-1]
    if not isinstance(given, Tensor):
        given = torch.tensor(checks.number("global_scale", given), dtype=torch.float32, device="cpu")
    shapes = dict.fromkeys([(), (1,), tuple(rows[:-1]), (*rows[:-1], 1), tuple(rows)])
    check_tensor("global_scale", given, checks.FLOATS, *shapes)
    if given.is_meta and not codes.is_meta:
        raise ValueError(f"global_scale is on the meta device, but codes is on {codes.device}")
    scale: Tensor = given.detach().to(codes.device, torch.float32)
    if not scale.is_meta and (scale.isfinite() & (scale.abs() >= 2.0**121)).any():
        raise ValueError("global_scale must be under 2^121, or most weights would overflow float32")
    return (scale[..., None] if scale.shape == rows[:-1] else scale).expand(rows)


def of_microscaled(name: str, codes: Tensor, scale: Tensor, global_scale: Any, dtype: Any) -> Source:
    check_tensors(codes=codes, scales=scale)
    format: Any = weight_only_named("format", name)
    codes, scale = _as_bytes("codes", codes, "float4_e2m1fn_x2"), _as_bytes("scales", scale, format.scale_dtype)
    rows, scheme = codes.shape[:-1], scheme_of(format, 2 * codes.shape[-1], None)
    check_tensor("scales", scale, (torch.uint8,), (*rows, scheme.groups))
    whole = _global_scale(global_scale, codes) if format.has_global_scale else None

    def read(index: Index) -> Rows:
        return Rows(codes[index], scale[index], None, None if whole is None else whole[index])

    return Source(rows, scheme, _activation_type(dtype, scale), codes.device, read)


def of_columns(weights: Arranged, whole: Scheme, dtype: torch.dtype, start: int, length: int) -> Source:
    """A part of K, which begins with a group."""
    if whole.group_size and start % whole.group_size:
        raise ValueError(f"start must be a multiple of the group size, {whole.group_size}, along K, not {start}")
    scheme, first = whole._replace(k=length), start // whole.group_size if whole.group_size else 0
    per_element = 2 if isinstance(whole.format, Microscaled) else 1
    columns, groups = (
        slice(start // per_element, ceil_div(start + length, per_element)),
        slice(first, first + scheme.groups),
    )

    def read(index: Index) -> Rows:
        codes, scale, offset, row_scale = layout.read(weights, whole, index)
        return Rows(codes[..., columns], scale[..., groups], None if offset is None else offset[..., groups], row_scale)

    return Source(weights.codes.shape[:-1], scheme, dtype, weights.codes.device, read)


def of_onnx(
    weights: Tensor, scale: Tensor, zero_points: Tensor | None, bits: Any, block_size: Any, dtype: Any
) -> Source:
    check_tensors(("zero_points",), weights=weights, scales=scale, zero_points=zero_points)
    checks.dtype_in("weights", weights.dtype, (torch.uint8,))
    checks.whole("bits", bits, 1)
    if bits not in (4, 8):
        raise ValueError(f"bits must be 4 or 8, not {bits}")
    rows, per_byte, shift = weights.shape[:-1], 8 // bits, 1 << bits - 1
    scheme = scheme_of(weight_only_named("bits", f"int{bits}"), weights.shape[-1] * per_byte, block_size, "block_size")
    scale = _per_group("scales", scale, checks.FLOATS, rows, scheme)

    def unpacked(packed: Tensor) -> Tensor:
        return layout.split_nibbles(packed) if bits == 4 else packed

    if zero_points is not None:  # packed along the blocks, or without blocks along N
        *others, count = scale.shape if block_size else rows
        check_tensor("zero_points", zero_points, (torch.uint8,), (*others, ceil_div(count, per_byte)))
        zero_points = unpacked(zero_points)[..., :count].reshape(scale.shape)

    def read(index: Index) -> tuple[Tensor, Any]:
        signed = (unpacked(weights[index]) - shift).view(torch.int8)
        return signed, 0 if zero_points is None else zero_points[index].float() - shift

    return _scaled(rows, scheme, scale, dtype, read)


def of_fbgemm(wq: Tensor, scale: Tensor, zero: Tensor | None, group_size: Any, dtype: Any) -> Source:
    check_tensors(("zero",), wq=wq, scale=scale, zero=zero)
    checks.dtype_in("wq", wq.dtype, BYTES)
    rows, dtype = wq.shape[:-1], _activation_type(dtype, scale)
    scheme = scheme_of(weight_only_named("format", "int4"), 2 * wq.shape[-1], group_size)
    for name, tensor in (("scale", scale), ("zero", zero)):
        if tensor is not None:
            check_tensor(name, tensor, checks.FLOATS, (*rows[:-1], scheme.groups, rows[-1]))

    def codes(index: Index) -> Tensor:
        return layout.split_nibbles(wq[index].view(torch.int8))

    if zero is None:
        return _scaled(rows, scheme, scale.mT, dtype, lambda index: (codes(index), 0))
    scales.check_underflow(scale, dtype)

    def read(index: Index) -> Rows:
        factors = scale.mT[index].float(), zero.mT[index].float()
        return Rows(codes(index), *scales.narrowed(*factors, scheme.format, dtype), None)

    return Source(rows, scheme, dtype, wq.device, read)
