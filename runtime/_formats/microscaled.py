"""MXFP4 and NVFP4 as kernels read them. templates/formats/e2m1.cuh says why their bits lie as they do.

A kernel widens a pair of codes with one multiplication. For that each scale is held as the top of a 16-bit float's
range, and the scale of its row makes up the difference. All of it is undone exactly, but for codes that cannot matter.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # the magnitudes; the fourth bit of a code is its sign
NAN = 255  # as e8m0, and as a held scale of either format
TOP = 254  # the held e8m0 of the largest scale of a row
FILLER = 240  # a held scale past the end of K, which is an ordinary number in both formats
NVFP4_SHIFT = 7  # NVFP4's scales are held as unsigned e5m3, times two to this power

# Where the four bits of each pair's even code lie in a word, lowest first. Those of its odd code lie 16 bits on.
_PLACES = ((6, 7, 8, 15), (9, 10, 11, 18), (12, 13, 14, 21), (3, 4, 0, 1))
_SPREAD = tuple((place + 16 * odd) % 32 for places in _PLACES for odd in (0, 1) for place in places)
_GATHER = tuple(map(_SPREAD.index, range(32)))


def _byte_table(places: tuple[int, ...]) -> tuple[int, ...]:
    """For each byte of a word and each of its values, the int32 that has bit i of the word at `places[i]`."""
    words = (
        sum((value >> bit & 1) << places[8 * at + bit] for bit in range(8)) for at in range(4) for value in range(256)
    )
    return tuple(word - (word >> 31 << 32) for word in words)


# Made here, or `torch.compile` would trace their making.
_SPREAD_TABLE, _GATHER_TABLE = _byte_table(_SPREAD), _byte_table(_GATHER)


def _moved(packed: Tensor, byte_table: tuple[int, ...]) -> Tensor:
    """Moves the bits within every four bytes of the last dimension."""
    table = torch.tensor(byte_table, dtype=torch.int32, device=packed.device)
    index = packed.reshape(-1, 4) + torch.arange(0, 1024, 256, dtype=torch.int32, device=packed.device)
    return table[index].sum(-1, dtype=torch.int32).view(torch.uint8).view(packed.shape)


def _transposed(packed: Tensor) -> Tensor:
    return torch.unflatten(packed, -1, (packed.shape[-1] // 16, 4, 4)).mT.flatten(-3)


def shuffled(codes: Tensor, row_bytes: int) -> Tensor:
    """From two codes to a byte in the order of K."""
    return _moved(_transposed(pad(codes, (0, row_bytes - codes.shape[-1]))), _SPREAD_TABLE)


def unshuffled(packed: Tensor, k: int) -> Tensor:
    return _transposed(_moved(packed, _GATHER_TABLE))[..., : (k + 1) // 2]


def regrouped(words: Tensor) -> Tensor:
    """The four scales of each word to the order 0, 2, 1, 3, or back."""
    return torch.unflatten(words, -1, (2, 2)).mT.flatten(-2)


def code_values(codes: Tensor) -> Tensor:
    """In float32, from two codes to a byte."""
    signed = torch.tensor([*E2M1, *(-each for each in E2M1)], device=codes.device)
    return torch.cartesian_prod(signed, signed).flip(-1)[codes.int()].flatten(-2)


def nearest_codes(values: Tensor) -> Tensor:
    """One to an element. Ties go to the even code, and what is beyond 6 to 6."""
    size = values.abs()
    steps = torch.where(size < 2, size * 2, torch.where(size < 4, size + 2, size / 2 + 4))
    return steps.nan_to_num_(0).round_().clamp_(max=7).to(torch.uint8) | values.signbit().to(torch.uint8) << 3


def power_of_two(exponent: Tensor) -> Tensor:
    """Exactly, in float64."""
    return ((exponent.long() + 1023) << 52).view(torch.float64)


def for_each_byte(of_groups: Tensor, codes: Tensor, group_size: int) -> Tensor:
    return of_groups.repeat_interleave(group_size // 2, -1)[..., : codes.shape[-1]]


def hold_e8m0(codes: Tensor, scales: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The codes, scales and row scales to hold. NaN widens to infinity, which gives NaN only with codes of zero."""
    is_nan = scales == NAN
    largest = pad(scales.masked_fill(is_nan, 0), (0, 1), value=2).amax(-1, keepdim=True)  # so a row scale is normal
    held = (scales + (TOP - largest)).masked_fill_(is_nan, NAN)
    row_scale = power_of_two(largest[..., 0].int() - 128).float()
    return codes.masked_fill(for_each_byte(is_nan, codes, 32), 0), held, row_scale


def release_e8m0(held: Tensor, row_scale: Tensor) -> Tensor:
    largest = ((row_scale.view(torch.int32) >> 23) + 1).to(torch.uint8)
    return (held - (TOP - largest[..., None])).masked_fill_(held == NAN, NAN)


def e8m0_factors(held: Tensor) -> Tensor:
    """What a kernel multiplies the codes' values by, in float64."""
    return power_of_two(held.int() - (TOP - 1)).masked_fill_(held == NAN, torch.nan)


def hold_e4m3(codes: Tensor, scales: Tensor, global_scale: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """A held scale has no sign and, in bfloat16, no zero, so the codes take those over."""
    values = scales.view(torch.float8_e4m3fn).float()
    held = ((values.abs() * 2**NVFP4_SHIFT).half().view(torch.int16) >> 7).to(torch.uint8)
    signs = for_each_byte((values < 0).to(torch.uint8) * 0x88, codes, 16)
    codes = (codes ^ signs).masked_fill_(for_each_byte(values == 0, codes, 16), 0)
    return codes, held.masked_fill_(values.isnan(), NAN), global_scale * 2**NVFP4_SHIFT


def _e5m3(held: Tensor) -> Tensor:
    return (held.to(torch.int16) << 7).view(torch.float16).float()


def release_e4m3(held: Tensor, row_scale: Tensor) -> tuple[Tensor, Tensor]:
    scales: Any = (_e5m3(held) / 2**NVFP4_SHIFT).to(torch.float8_e4m3fn).view(torch.uint8) & 0x7F
    return scales, row_scale / 2**NVFP4_SHIFT


def e4m3_factors(held: Tensor) -> Tensor:
    return _e5m3(held).double() / (1 << 2 * NVFP4_SHIFT)
