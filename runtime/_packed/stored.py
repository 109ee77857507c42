"""The plain tensors that packed weights are saved as. docs/formats.md describes them."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .._core.view import ceil_div
from .._ops import checks
from . import layout
from .layout import FORMATS, Arranged, Index, Rows, Scheme
from .sources import Source, check_tensor, check_tensors, scheme_of

VERSION = 1
NAMES = ("header", "codes", "scale", "offset", "row_scale")
CODE_TYPES = {"int4": torch.uint8, "int8": torch.int8, "fp8": checks.E4M3}


def names(scheme: Scheme) -> tuple[str, ...]:
    return NAMES[:-1] if scheme.group_size else NAMES


def _code_shape(rows: tuple[int, ...], scheme: Scheme) -> tuple[int, ...]:
    return (*rows, ceil_div(scheme.k * scheme.format.bits, 8))


def write(weights: Arranged, scheme: Scheme) -> dict[str, Tensor]:
    """Contiguous copies, which share no memory."""
    rows = weights.codes.shape[:-1]
    codes = weights.codes.new_empty(_code_shape(rows, scheme), dtype=CODE_TYPES[scheme.format.name])
    for index in layout.slabs(rows, scheme.k):
        plain = layout.read(weights, scheme, index).codes
        codes[index] = layout.join_nibbles(plain) if scheme.format.bits == 4 else plain
    factors = (*layout.by_row(weights.pairs).unbind(-1), weights.row_scale)
    copies = (each.clone(memory_format=torch.contiguous_format) for each in factors if each is not None)
    header = torch.tensor([VERSION, scheme.k, scheme.group_size], device="cpu")
    return dict(zip(names(scheme), (header, codes, *copies), strict=True))


def read(state: Mapping[str, Any], prefix: str) -> Source:
    if not isinstance(state, Mapping):
        raise TypeError(f"state must be a dict of tensors, as state_dict gives, not {type(state).__name__}")
    if not isinstance(prefix, str):
        raise TypeError(f"prefix must be a string, not {type(prefix).__name__}")

    def take(name: str) -> Tensor:
        if not isinstance(tensor := state.get(prefix + name), Tensor):
            raise ValueError(f"the saved packed weights lack the tensor {prefix}{name}")
        return tensor

    if (header := take("header")).is_meta:
        raise ValueError(f"{prefix}header is on the meta device, so the weights' sizes cannot be read")
    checks.dtype_in(f"{prefix}header", header.dtype, (torch.int64,))
    if (version := header.flatten()[:1].tolist()) != [VERSION]:
        raise ValueError(f"{prefix}header gives the version {version}, and this gemmsmith reads only {VERSION}")
    check_tensor(f"{prefix}header", header, (torch.int64,), (3,))
    (_, k, group_size), codes = header.tolist(), take("codes")
    checks.whole(f"K in {prefix}header", k, 0)
    checks.dtype_in(f"{prefix}codes", codes.dtype, CODE_TYPES.values())
    format = next(FORMATS[name] for name, dtype in CODE_TYPES.items() if dtype == codes.dtype)
    scheme = scheme_of(format, k, group_size or None, f"the group size in {prefix}header")

    check_tensors(**{prefix + name: take(name) for name in names(scheme)[1:]})
    rows, scale, offset = codes.shape[:-1], take("scale"), take("offset")
    check_tensor(f"{prefix}codes", codes, (codes.dtype,), _code_shape(rows, scheme))
    check_tensor(f"{prefix}scale", scale, checks.HALVES, (*rows, scheme.groups))
    check_tensor(f"{prefix}offset", offset, (scale.dtype,), scale.shape)
    if not group_size:
        check_tensor(f"{prefix}row_scale", take("row_scale"), (torch.float32,), rows)

    def some(index: Index) -> Rows:
        plain = layout.split_nibbles(codes[index].view(torch.int8))[..., :k] if format.bits == 4 else codes[index]
        return Rows(plain, scale[index], offset[index], None if group_size else take("row_scale")[index])

    return Source(rows, scheme, scale.dtype, codes.device, some)
