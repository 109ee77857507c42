"""The ways of storing weights, and the names that they go by. Each is a row of codegen/vocabulary.py."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor

from .._core import checks
from .._core.vocabulary import BYTES, ROWS
from . import microscaled


@dataclass(frozen=True)
class WeightFormat:
    """A format whose weights are a plain tensor, with or without a tensor of scales."""

    name: str
    w_dtype: str  # the element type. Exported programs hold it, so another order of codes needs another name
    inputs: tuple[str, ...]  # the element types of x that `gemm` takes beside it, the usual one first
    aliases: tuple[str, ...]
    blockwise: bool

    @property
    def quantizes_inputs(self) -> bool:
        """Whether `linear` and `Experts` may quantize their 16-bit x for it."""
        return BYTES[self.inputs[0]] == 1


@dataclass(frozen=True)
class WeightOnly(WeightFormat):
    """A format that a `PackedWeight` holds, beside 16-bit activations. Each has a subclass that describes its codes."""

    short_name: str
    bits: int
    saved_number: int
    group_size: int  # that the format fixes, or 0

    code_dtype: ClassVar[torch.dtype]  # of codes that lie one to an element
    given_dtypes: ClassVar[tuple[torch.dtype, ...]]  # that users may bring them in
    saved_dtype: ClassVar[torch.dtype]
    least: ClassVar[int]  # value of a code
    most: ClassVar[int]
    has_zero_points: ClassVar[bool] = False
    usual: ClassVar[dict[str, Any]] = {}  # the keywords of `PackedWeight.quantize` that `convert` uses

    def encode(self, values: Tensor) -> Tensor:
        """The nearest codes to float32 values from `least` to `most`. It may overwrite the values."""
        raise NotImplementedError

    def decode(self, codes: Tensor) -> Tensor:
        """The codes' values in float32, as a new tensor."""
        return codes.float()

    def is_nan(self, codes: Tensor) -> Tensor | None:
        """Which codes stand for NaN, or None if the format has no such code."""
        return None


class _Integer(WeightOnly):
    code_dtype, given_dtypes = torch.int8, (torch.int8, torch.uint8)
    has_zero_points = True

    def encode(self, values: Tensor) -> Tensor:
        return values.round_().to(self.code_dtype)


class Int4Weights(_Integer):
    saved_dtype, least, most = torch.uint8, -8, 7
    usual: ClassVar = {"group_size": 128, "zero_points": True}


class Int8Weights(_Integer):
    saved_dtype, least, most = torch.int8, -128, 127


class Fp8Weights(WeightOnly):
    code_dtype, given_dtypes = torch.float8_e4m3fn, (torch.float8_e4m3fn,)
    saved_dtype, least, most = torch.float8_e4m3fn, -448, 448

    def encode(self, values: Tensor) -> Tensor:
        return values.to(self.code_dtype)

    def is_nan(self, codes: Tensor) -> Tensor:
        return codes.view(torch.uint8) & 0x7F == 0x7F


class Microscaled(WeightOnly):
    """E2m1 codes, which always lie two to a byte, with a byte of scale for each group and no offset."""

    saved_dtype, least, most = torch.uint8, -6, 6
    scale_dtype: ClassVar[str]  # torch's name for the scales' type; they may also come as bytes
    has_global_scale: ClassVar[bool]
    # By how many powers of two a held scale may lie under the top, for its weights to be exact in each type.
    spans: ClassVar[dict[torch.dtype, int]] = {}

    def choose_scales(self, amax: Tensor, dtype: torch.dtype, global_scale: Any) -> tuple[Tensor, Tensor]:
        """For groups with these largest magnitudes: the scales' bytes, and what to divide the weights by."""
        raise NotImplementedError

    def hold(self, codes: Tensor, scales: Tensor, global_scale: Any) -> tuple[Tensor, Tensor, Tensor]:
        """The codes, scales and row scales that kernels take."""
        raise NotImplementedError

    def release(self, held: Tensor, row_scale: Tensor) -> tuple[Tensor, Tensor | None]:
        """The format's own scales, and the global scale of each row if it has one."""
        raise NotImplementedError

    def factors(self, held: Tensor) -> Tensor:
        """What a kernel multiplies the codes' values by, in float64."""
        raise NotImplementedError


class Mxfp4Weights(Microscaled):
    scale_dtype, has_global_scale = "float8_e8m0fnu", False
    spans: ClassVar = {torch.bfloat16: 133, torch.float16: 24}  # half of the least factor is the type's least number

    def choose_scales(self, amax: Tensor, dtype: torch.dtype, global_scale: Any) -> tuple[Tensor, Tensor]:
        """The power of two that brings the largest weight to between 3.5 and 7, so that it too rounds to nearest."""
        exponent = ((amax.view(torch.int32) + (1 << 21) >> 23) - 2).clamp_(min=0)
        if exponent.numel():  # a group too far below its row's largest is rounded as coarsely as `dtype` needs
            least = exponent.masked_fill(~amax.isfinite(), 0).amax(-1, keepdim=True) - self.spans[dtype]
            exponent = exponent.maximum(least * (amax > 0))
        scales = exponent.masked_fill(~amax.isfinite(), microscaled.NAN).to(torch.uint8)
        return scales, microscaled.power_of_two(exponent - 127).float()

    def hold(self, codes: Tensor, scales: Tensor, global_scale: Any) -> tuple[Tensor, Tensor, Tensor]:
        return microscaled.hold_e8m0(codes, scales)

    def release(self, held: Tensor, row_scale: Tensor) -> tuple[Tensor, None]:
        return microscaled.release_e8m0(held, row_scale), None

    def factors(self, held: Tensor) -> Tensor:
        return microscaled.e8m0_factors(held)


class Nvfp4Weights(Microscaled):
    scale_dtype, has_global_scale = "float8_e4m3fn", True

    def choose_scales(self, amax: Tensor, dtype: torch.dtype, global_scale: Any) -> tuple[Tensor, Tensor]:
        wanted = (amax / (self.most * global_scale[..., None])).clamp_(max=448)
        scales = wanted.where(amax.isfinite(), torch.nan).to(torch.float8_e4m3fn)
        return scales.view(torch.uint8), scales.float() * global_scale[..., None]

    def hold(self, codes: Tensor, scales: Tensor, global_scale: Any) -> tuple[Tensor, Tensor, Tensor]:
        return microscaled.hold_e4m3(codes, scales, global_scale)

    def release(self, held: Tensor, row_scale: Tensor) -> tuple[Tensor, Tensor]:
        return microscaled.release_e4m3(held, row_scale)

    def factors(self, held: Tensor) -> Tensor:
        return microscaled.e4m3_factors(held)


_CLASSES = {
    "int4_weights": Int4Weights,
    "int8_weights": Int8Weights,
    "fp8_weights": Fp8Weights,
    "mxfp4_weights": Mxfp4Weights,
    "nvfp4_weights": Nvfp4Weights,
}


def _of_row(row: dict[str, Any]) -> WeightFormat:
    fields = (row["name"], row["element"], tuple(row["inputs"]), tuple(row["aliases"]), row["blockwise"])
    return _CLASSES[row["name"]](*fields, **row["packing"]) if row["packing"] else WeightFormat(*fields)


FORMATS = {row["name"]: _of_row(row) for row in ROWS["formats"]}
WEIGHT_ONLY = {each.w_dtype: each for each in FORMATS.values() if isinstance(each, WeightOnly)}  # by element type

Format = TypeVar("Format", bound=WeightFormat)


def spellings(formats: Iterable[Format]) -> dict[str, Format]:
    return {spelling: each for each in formats for spelling in (each.name, *each.aliases)}


def format_named(argument: str, spelling: Any, among: Iterable[Format]) -> Format:
    """The format with this name or alias. An error names the `argument`, and lists the main names."""
    known = spellings(among)
    if not (isinstance(spelling, str) and spelling in known):
        checks.choice(argument, spelling, dict.fromkeys(each.name for each in known.values()))
    return known[spelling]


def weight_only_named(argument: str, spelling: Any) -> WeightOnly:
    """Where only a weight-only format makes sense, "int8" and "fp8" are short for theirs."""
    short = next((each for each in WEIGHT_ONLY.values() if each.short_name == spelling), None)
    return short or format_named(argument, spelling, WEIGHT_ONLY.values())


def format_of(w_dtype: str, blockwise: bool = False) -> WeightFormat:
    """The format whose weights have this element type."""
    return {(each.w_dtype, each.blockwise): each for each in FORMATS.values()}[w_dtype, blockwise]
