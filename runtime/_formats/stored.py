"""The plain tensors that packed weights are saved as. docs/formats.md describes them."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .._core import checks
from .._core.view import ceil_div
from . import layout
from .layout import Arranged, Index, Rows, Scheme
from .sources import Source, check_tensor, check_tensors, scheme_of
from .weights import WEIGHT_ONLY, Microscaled, WeightOnly

VERSION = 2
# The header's first element holds the version and the format. A fourth element would stop torch.distributed.checkpoint,
# which loads in place, from reading version 1.
FORMAT_SHIFT = 8
FLOAT16_FLAG = 1 << 16  # in that element too, for microscaled weights, whose scales do not tell the type of x
NAMES = ("header", "codes", "scale", "offset", "row_scale")

_BY_NUMBER = {each.saved_number: each for each in WEIGHT_ONLY.values()}
_VERSION_1_NUMBERS = {torch.uint8: 1, torch.int8: 2, checks.E4M3: 3}  # it told the format by the type of its codes


def names(scheme: Scheme) -> tuple[str, ...]:
    if isinstance(scheme.format, Microscaled):
        return NAMES[:3] + NAMES[4:] * scheme.format.has_global_scale
    return NAMES[:-1] if scheme.group_size else NAMES


def _code_shape(rows: tuple[int, ...], scheme: Scheme) -> tuple[int, ...]:
    return (*rows, ceil_div(scheme.k * scheme.format.bits, 8))


def _header(scheme: Scheme, flags: int = 0) -> Tensor:
    first = VERSION | scheme.format.saved_number << FORMAT_SHIFT | flags
    return torch.tensor([first, scheme.k, scheme.group_size], device="cpu")


def _write_microscaled(weights: Arranged, scheme: Scheme, dtype: torch.dtype) -> dict[str, Tensor]:
    rows, new = weights.codes.shape[:-1], weights.codes.new_empty
    header = _header(scheme, FLOAT16_FLAG * (dtype == torch.float16))
    tensors = new(_code_shape(rows, scheme)), new((*rows, scheme.groups)), new(rows, dtype=torch.float32)
    for index in () if weights.codes.is_meta else layout.chunks(rows, scheme.k):
        codes, scale, _, global_scale = layout.read(weights, scheme, index)
        for tensor, some in zip(tensors, (codes, scale, 1 if global_scale is None else global_scale), strict=True):
            tensor[index] = some
    return dict(zip(names(scheme), (header, *tensors), strict=False))


def write(weights: Arranged, scheme: Scheme, dtype: torch.dtype) -> dict[str, Tensor]:
    """Contiguous copies, which share no memory."""
    if isinstance(scheme.format, Microscaled):
        return _write_microscaled(weights, scheme, dtype)
    rows = weights.codes.shape[:-1]
    codes = weights.codes.new_empty(_code_shape(rows, scheme), dtype=scheme.format.saved_dtype)
    for index in layout.chunks(rows, scheme.k):
        plain = layout.read(weights, scheme, index).codes
        codes[index] = layout.join_nibbles(plain) if scheme.format.bits == 4 else plain
    factors = (*layout.by_row(weights.pairs).unbind(-1), weights.row_scale)
    copies = (each.clone(memory_format=torch.contiguous_format) for each in factors if each is not None)
    return dict(zip(names(scheme), (_header(scheme), codes, *copies), strict=True))


def _read_header(header: Tensor, codes: Tensor, prefix: str) -> tuple[WeightOnly, int, int]:
    """The format, K and the group size."""
    if header.is_meta:
        raise ValueError(f"{prefix}header is on the meta device, so the weights' sizes cannot be read")
    checks.dtype_in(f"{prefix}header", header.dtype, (torch.int64,))
    first = int(header.flatten()[:1].sum())
    number, version = divmod(first & ~FLOAT16_FLAG if first > 0 else first, 1 << FORMAT_SHIFT)
    if version not in (1, VERSION):
        raise ValueError(f"{prefix}header gives the version {version}, and this gemmsmith reads only 1 to {VERSION}")
    check_tensor(f"{prefix}header", header, (torch.int64,), (3,))
    _, k, group_size = header.tolist()
    if version == 1:
        checks.dtype_in(f"{prefix}codes", codes.dtype, _VERSION_1_NUMBERS)
        number = _VERSION_1_NUMBERS[codes.dtype]
    if number not in _BY_NUMBER:
        raise ValueError(f"{prefix}header gives the format {number}, which this gemmsmith does not know; upgrade it")
    checks.whole(f"K in {prefix}header", k, 0)
    return _BY_NUMBER[number], k, group_size


def _read_microscaled(tensors: dict[str, Tensor], scheme: Scheme, prefix: str) -> Source:
    codes, scale, row_scale = tensors["codes"], tensors["scale"], tensors.get("row_scale")
    rows, dtype = codes.shape[:-1], torch.float16 if tensors["header"][0] & FLOAT16_FLAG else torch.bfloat16
    check_tensor(f"{prefix}scale", scale, (torch.uint8,), (*rows, scheme.groups))
    if row_scale is not None:
        check_tensor(f"{prefix}row_scale", row_scale, (torch.float32,), rows)

    def some(index: Index) -> Rows:
        return Rows(codes[index], scale[index], None, None if row_scale is None else row_scale[index])

    return Source(rows, scheme, dtype, codes.device, some)


def read(state: Mapping[str, Any], prefix: str) -> Source:
    if not isinstance(state, Mapping):
        raise TypeError(f"state must be a dict of tensors, as state_dict gives, not {type(state).__name__}")
    if not isinstance(prefix, str):
        raise TypeError(f"prefix must be a string, not {type(prefix).__name__}")

    def take(name: str) -> Tensor:
        if not isinstance(tensor := state.get(prefix + name), Tensor):
            raise ValueError(f"the saved packed weights lack the tensor {prefix}{name}")
        return tensor

    header, codes = take("header"), take("codes")
    format, k, group_size = _read_header(header, codes, prefix)
    scheme = scheme_of(format, k, group_size or None, f"the group size in {prefix}header")

    check_tensors(**{prefix + name: take(name) for name in names(scheme)[1:]})
    rows = codes.shape[:-1]
    check_tensor(f"{prefix}codes", codes, (format.saved_dtype,), _code_shape(rows, scheme))
    if isinstance(format, Microscaled):
        return _read_microscaled({name: take(name) for name in names(scheme)}, scheme, prefix)
    scale, offset = take("scale"), take("offset")
    check_tensor(f"{prefix}scale", scale, checks.HALVES, (*rows, scheme.groups))
    check_tensor(f"{prefix}offset", offset, (scale.dtype,), scale.shape)
    if not group_size:
        check_tensor(f"{prefix}row_scale", take("row_scale"), (torch.float32,), rows)

    def some(index: Index) -> Rows:
        plain = layout.split_nibbles(codes[index].view(torch.int8))[..., :k] if format.bits == 4 else codes[index]
        return Rows(plain, scale[index], offset[index], None if group_size else take("row_scale")[index])

    return Source(rows, scheme, scale.dtype, codes.device, some)
