"""The order in which kernels read packed weights, as templates/formats/codec.cuh describes it."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core.view import ceil_div
from . import microscaled
from .weights import Microscaled, WeightOnly

PIECE = 16  # bytes
WORD = 4  # bytes of scales that a kernel loads at once
CHUNK = 1 << 22  # weights that are worked on at a time, which bounds the temporaries
GROUP_SIZES = (32, 64, 128)

Index = tuple[Any, ...]


class Scheme(NamedTuple):
    format: WeightOnly
    k: int
    group_size: int  # 0 for a scale per channel

    @property
    def groups(self) -> int:
        return ceil_div(self.k, self.group_size) if self.group_size else 1

    @property
    def groups_per_word(self) -> int:
        return WORD if isinstance(self.format, Microscaled) else 1

    @property
    def words(self) -> int:
        """Of scales, for each row."""
        return ceil_div(self.groups, self.groups_per_word)

    @property
    def has_row_scale(self) -> bool:
        return isinstance(self.format, Microscaled) or not self.group_size

    @property
    def row_bytes(self) -> int:
        return ceil_div(self.k * self.format.bits, 8 * PIECE) * PIECE


class Rows(NamedTuple):
    """Some rows in plain order: `(codes * scale + offset) * row_scale`."""

    codes: Tensor  # [..., rows, K]; if microscaled, two to a byte
    scale: Tensor  # [..., rows, groups] in 16 bits; if microscaled, in bytes
    offset: Any  # likewise; if microscaled, None
    row_scale: Tensor | None  # [..., rows] in float32, for a scale per channel or a global scale


class Arranged(NamedTuple):
    """Whole weights as kernels read them."""

    codes: Tensor  # [..., N, row bytes] in uint8
    pairs: Tensor  # [..., words, 2N]: each row's scale, then its offset; if microscaled [..., words, 4N], its scales
    row_scale: Tensor | None  # [..., N]


def chunks(rows: Sequence[int], k: int) -> Iterator[Index]:
    """Indices that cut `[*rows, k]` into a few whole matrices, or into runs of rows of one."""
    step = max(CHUNK // max(k, 1), 1)
    steps = (max(step // max(rows[-1], 1), 1), step)[-len(rows) :]
    cuts = ([slice(at, at + each) for at in range(0, size, each)] for size, each in zip(rows, steps, strict=True))
    return itertools.product(*cuts)


def join_nibbles(codes: Tensor) -> Tensor:
    """Two codes to a byte, the even one low."""
    nibbles = torch.nn.functional.pad(codes.view(torch.uint8) & 15, (0, codes.shape[-1] % 2))
    return nibbles[..., ::2] | nibbles[..., 1::2] << 4


def split_nibbles(packed: Tensor) -> Tensor:
    """Signed if `packed` is."""
    return torch.stack((packed << 4 >> 4, packed >> 4), -1).flatten(-2)


def _shuffled(codes: Tensor, scheme: Scheme) -> Tensor:
    bits, pieces = scheme.format.bits, scheme.row_bytes // PIECE
    padded = torch.nn.functional.pad(codes.view(torch.uint8), (0, scheme.row_bytes * 8 // bits - scheme.k))
    ordered = torch.unflatten(padded, -1, (pieces, 16 // bits, 8)).mT.flatten(-3)
    return join_nibbles(ordered) if bits == 4 else ordered


def as_read(values: Tensor, bits: int) -> Tensor:
    """The row that kernels see in codes of so many bits, if those lie in this order. It must hold whole pieces."""
    pieces = values.shape[-1] * bits // (8 * PIECE)
    return torch.unflatten(values, -1, (pieces, 8, 16 // bits)).mT.flatten(-3)


def _unshuffled(packed: Tensor, scheme: Scheme) -> Tensor:
    bits = scheme.format.bits
    ordered = split_nibbles(packed.view(torch.int8)) if bits == 4 else packed
    return as_read(ordered, bits)[..., : scheme.k].view(scheme.format.code_dtype)


def by_row(pairs: Tensor) -> Tensor:
    """A view shaped `[..., N, words, elements of a word]`."""
    each = WORD // pairs.itemsize
    return torch.unflatten(pairs, -1, (pairs.shape[-1] // each, each)).transpose(-2, -3)


def in_groups(values: Tensor, scheme: Scheme) -> Tensor:
    """`[..., K]` as `[..., groups, size]`, filled up with zeros."""
    size = scheme.group_size or max(scheme.k, 1)
    return torch.unflatten(
        torch.nn.functional.pad(values, (0, scheme.groups * size - scheme.k)), -1, (scheme.groups, size)
    )


def allocate(rows: Sequence[int], scheme: Scheme, dtype: torch.dtype, device: torch.device) -> Arranged:
    dtype = torch.uint8 if isinstance(scheme.format, Microscaled) else dtype
    return Arranged(
        torch.empty((*rows, scheme.row_bytes), dtype=torch.uint8, device=device),
        torch.empty((*rows[:-1], scheme.words, WORD // dtype.itemsize * rows[-1]), dtype=dtype, device=device),
        torch.empty(rows, dtype=torch.float32, device=device) if scheme.has_row_scale else None,
    )


def assign(weights: Arranged, index: Index, part: Arranged) -> None:
    """Copies `part` to the matrices and rows that `index` picks."""
    weights.codes[index] = part.codes
    by_row(weights.pairs)[index] = by_row(part.pairs)
    if weights.row_scale is not None and part.row_scale is not None:
        weights.row_scale[index] = part.row_scale


def select(weights: Arranged, index: Index) -> Arranged:
    """A copy of the matrices and rows that `index` picks."""
    pairs = by_row(weights.pairs)[index].transpose(-2, -3).clone(memory_format=torch.contiguous_format).flatten(-2)
    row_scale = None if weights.row_scale is None else weights.row_scale[index].clone()
    return Arranged(weights.codes[index].clone(), pairs, row_scale)


def _arrange(rows: Rows, scheme: Scheme) -> tuple[Tensor, Tensor, Any]:
    """The codes, the words of scales by row, and the row scales."""
    codes, scale, offset, row_scale = rows
    if isinstance(scheme.format, Microscaled):
        codes, scale, row_scale = scheme.format.hold(codes, scale, row_scale)
        if scheme.k % 2:  # the spare half of the last byte
            codes[..., -1] &= 15
        scale = torch.nn.functional.pad(scale, (0, -scheme.groups % WORD), value=microscaled.FILLER)
        words = microscaled.regrouped(torch.unflatten(scale, -1, (scheme.words, WORD)))
        return microscaled.shuffled(codes, scheme.row_bytes), words, row_scale
    if (is_nan := scheme.format.is_nan(codes)) is not None:  # kernels read no NaN, so its group's scale carries it
        codes = codes.view(torch.uint8).masked_fill(is_nan, 0)
        scale = scale.masked_fill(in_groups(is_nan, scheme).any(-1), torch.nan)
    return _shuffled(codes, scheme), torch.stack((scale, offset), -1), 1 if row_scale is None else row_scale


@torch.no_grad()
def fill(weights: Arranged, scheme: Scheme, source: Callable[[Index], Rows]) -> None:
    if weights.codes.is_meta:
        return
    for index in chunks(weights.codes.shape[:-1], scheme.k):
        weights.codes[index], by_row(weights.pairs)[index], row_scale = _arrange(source(index), scheme)
        if weights.row_scale is not None:
            weights.row_scale[index] = row_scale


def held_scales(pairs: Tensor, scheme: Scheme, index: Index) -> Tensor:
    """Those of microscaled rows, shaped `[..., rows, groups]`."""
    return microscaled.regrouped(by_row(pairs)[index]).flatten(-2)[..., : scheme.groups]


def read(weights: Arranged, scheme: Scheme, index: Index) -> Rows:
    row_scale: Any = None if weights.row_scale is None else weights.row_scale[index]
    if isinstance(scheme.format, Microscaled):
        scale, global_scale = scheme.format.release(held_scales(weights.pairs, scheme, index), row_scale)
        return Rows(microscaled.unshuffled(weights.codes[index], scheme.k), scale, None, global_scale)
    scale, offset = by_row(weights.pairs)[index].unbind(-1)
    return Rows(_unshuffled(weights.codes[index], scheme), scale, offset, row_scale)


def _widened(weights: Arranged, scheme: Scheme, index: Index) -> Tensor:
    """What kernels multiply x by, shaped `[..., rows, groups, size]`."""
    if isinstance(scheme.format, Microscaled):
        codes = microscaled.code_values(microscaled.unshuffled(weights.codes[index], scheme.k))[..., : scheme.k]
        factors = scheme.format.factors(held_scales(weights.pairs, scheme, index)).float()
        return in_groups(codes, scheme).mul_(factors[..., None])
    codes, scale, offset, _ = read(weights, scheme, index)
    return in_groups(scheme.format.decode(codes), scheme).mul_(scale[..., None]).add_(offset[..., None]).to(scale.dtype)


def dequantize(weights: Arranged, scheme: Scheme, dtype: torch.dtype) -> Tensor:
    """The weights' values, with the kernels' rounding to 16 bits before the scale of the row."""
    rows = weights.codes.shape[:-1]
    result = torch.empty((*rows, scheme.k), dtype=dtype, device=weights.codes.device)
    for index in chunks(rows, scheme.k):
        values = _widened(weights, scheme, index).flatten(-2)[..., : scheme.k]
        result[index] = values if weights.row_scale is None else values * weights.row_scale[index][..., None]
    return result
