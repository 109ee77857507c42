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
from .weights import WEIGHT_ONLY, WeightOnly

VERSION = 2
# The header's first element holds the version and the format. A fourth element would stop torch.distributed.checkpoint,
# which loads in place, from reading version 1.
FORMAT_SHIFT = 8
NAMES = ("header", "codes", "scale", "offset", "row_scale")

_BY_NUMBER = {each.saved_number: each for each in WEIGHT_ONLY.values()}
_VERSION_1_NUMBERS = {torch.uint8: 1, torch.int8: 2, checks.E4M3: 3}  # it told the format by the type of its codes


def names(scheme: Scheme) -> tuple[str, ...]:
    return NAMES[:-1] if scheme.group_size else NAMES


def _code_shape(rows: tuple[int, ...], scheme: Scheme) -> tuple[int, ...]:
    return (*rows, ceil_div(scheme.k * scheme.format.bits, 8))


def write(weights: Arranged, scheme: Scheme) -> dict[str, Tensor]:
    """Contiguous copies, which share no memory."""
    rows = weights.codes.shape[:-1]
    codes = weights.codes.new_empty(_code_shape(rows, scheme), dtype=scheme.format.saved_dtype)
    for index in layout.chunks(rows, scheme.k):
        plain = layout.read(weights, scheme, index).codes
        codes[index] = layout.join_nibbles(plain) if scheme.format.bits == 4 else plain
    factors = (*layout.by_row(weights.pairs).unbind(-1), weights.row_scale)
    copies = (each.clone(memory_format=torch.contiguous_format) for each in factors if each is not None)
    header = torch.tensor(
        [VERSION | scheme.format.saved_number << FORMAT_SHIFT, scheme.k, scheme.group_size], device="cpu"
    )
    return dict(zip(names(scheme), (header, codes, *copies), strict=True))


def _read_header(header: Tensor, codes: Tensor, prefix: str) -> tuple[WeightOnly, int, int]:
    """The format, K and the group size."""
    if header.is_meta:
        raise ValueError(f"{prefix}header is on the meta device, so the weights' sizes cannot be read")
    checks.dtype_in(f"{prefix}header", header.dtype, (torch.int64,))
    number, version = divmod(int(header.flatten()[:1].sum()), 1 << FORMAT_SHIFT)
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
    rows, scale, offset = codes.shape[:-1], take("scale"), take("offset")
    check_tensor(f"{prefix}codes", codes, (format.saved_dtype,), _code_shape(rows, scheme))
    check_tensor(f"{prefix}scale", scale, checks.HALVES, (*rows, scheme.groups))
    check_tensor(f"{prefix}offset", offset, (scale.dtype,), scale.shape)
    if not group_size:
        check_tensor(f"{prefix}row_scale", take("row_scale"), (torch.float32,), rows)

    def some(index: Index) -> Rows:
        plain = layout.split_nibbles(codes[index].view(torch.int8))[..., :k] if format.bits == 4 else codes[index]
        return Rows(plain, scale[index], offset[index], None if group_size else take("row_scale")[index])

    return Source(rows, scheme, scale.dtype, codes.device, some)
