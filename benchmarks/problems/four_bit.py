"""Weights of 4 bits as checkpoints store them, beside bfloat16 activations: one matrix, and an expert layer."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
import torch.nn.functional as F

from ..cases import Cases
from . import moe
from .base import BF16, FP8, Problem, Shared, normal

E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


class Format(NamedTuple):
    name: str
    group: int  # weights that share a scale
    scale_dtype: torch.dtype
    values: tuple[float, ...]  # of the sixteen codes

    @property
    def bytes(self) -> float:
        """For each weight, with its share of a scale."""
        return 1 / 2 + self.scale_dtype.itemsize / self.group


_INTEGERS, _FLOATS = tuple(range(-8, 8)), (*E2M1, *(-value for value in E2M1))
INT4_G128, INT4_G32 = Format("int4g128", 128, BF16, _INTEGERS), Format("int4g32", 32, BF16, _INTEGERS)
MXFP4, NVFP4 = Format("mxfp4", 32, torch.float8_e8m0fnu, _FLOATS), Format("nvfp4", 16, FP8, _FLOATS)


@dataclass(frozen=True, eq=False)
class FourBit(Shared):
    """`format.values[code] * scale * global_scale`, with no zero points."""

    format: Format
    codes: torch.Tensor  # [..., N, K / 2] in uint8, with the even one in the low half
    scale: torch.Tensor  # [..., N, groups] in bfloat16, which holds every format's scales exactly
    global_scale: float = 1.0

    def nibbles(self, index: int | slice = slice(None)) -> torch.Tensor:
        return torch.stack((self.codes[index] & 15, self.codes[index] >> 4), -1).flatten(-2)

    def stored_scale(self) -> torch.Tensor:
        return self.scale.to(self.format.scale_dtype)

    def widen(self, index: int | slice = slice(None)) -> torch.Tensor:
        values = torch.tensor(self.format.values, dtype=torch.float32).to(self.codes.device)[self.nibbles(index).int()]
        scale = (self.scale[index].float() * self.global_scale).repeat_interleave(self.format.group, -1)
        return values.mul_(scale[..., : values.shape[-1]])

    def padded(self, n: int, k: int) -> "FourBit":
        """New rows are zero. New columns need not be, as they meet only the zeros that x is padded with."""
        rows = n - self.codes.shape[-2]
        codes = F.pad(self.codes, (0, k // 2 - self.codes.shape[-1], 0, rows))
        scale = F.pad(self.scale, (0, math.ceil(k / self.format.group) - self.scale.shape[-1], 0, rows))
        return FourBit(self.format, codes, scale, self.global_scale)


def weights(format: Format, *shape: int, device: str) -> FourBit:
    """Rows of about unit length, in which all codes are equally likely."""
    *rows, k = shape
    codes = torch.randint(256, (*rows, k // 2), dtype=torch.uint8, device=device)
    typical = 1 / math.sqrt(k * sum(value**2 for value in format.values) / len(format.values))
    global_scale = typical / 256 if format == NVFP4 else 1.0  # which leaves the scales in the upper range of e4m3
    scale = torch.rand(*rows, math.ceil(k / format.group), device=device).add_(0.5).mul_(typical / global_scale)
    return FourBit(format, codes, scale.to(format.scale_dtype).to(BF16), global_scale)


class FourBitGemm(NamedTuple):
    x: torch.Tensor
    w: FourBit

    def solve(self) -> torch.Tensor:
        return self.x.float() @ self.w.widen().T


def _clamped_swiglu(both: torch.Tensor) -> torch.Tensor:
    gate, up = both[:, ::2].clamp(max=7), both[:, 1::2].clamp(-7, 7)
    return gate * torch.sigmoid(1.702 * gate) * (up + 1)


class FourBitMoe(NamedTuple):
    x: torch.Tensor
    ids: torch.Tensor
    weights: torch.Tensor
    gate_up: FourBit
    down: FourBit
    gpt_oss: bool = False  # gate and up rows alternate, and the SwiGLU is clamped; but there are no biases

    def solve(self) -> torch.Tensor:
        activate, experts = _clamped_swiglu if self.gpt_oss else moe.swiglu, len(self.down.codes)
        return moe.solve(self.x, self.ids, self.weights, experts, self.gate_up.widen, self.down.widen, activate)


def gemm(cases: Cases, format: Format) -> Iterator[Problem[FourBitGemm]]:
    for name, (n, k) in cases.layers("dense").items():
        size = n * k * format.bytes
        copies = [weights(format, n, k, device=cases.device) for _ in range(cases.copies(size))]
        for m in cases.rows(name, "dense", "four_bit_rows"):
            x = normal(m, k, device=cases.device)
            inputs, moved = [FourBitGemm(x, w) for w in copies], size + 2 * m * (n + k)
            yield Problem(name, {"m": m, "n": n, "k": k}, inputs, FourBitGemm.solve, 2 * m * n * k, moved, BF16)


def layer(cases: Cases, format: Format) -> Iterator[Problem[FourBitMoe]]:
    def stack(*shape: int) -> tuple[FourBit]:
        return (weights(format, *shape, device=cases.device),)

    for problem in moe.problems(cases, "moe-4-bit", FourBitMoe, stack, format.bytes, BF16):
        gpt_oss = problem.name in cases.tables["moe-4-bit"]["like_gpt_oss"]
        yield replace(problem, inputs=[each._replace(gpt_oss=gpt_oss) for each in problem.inputs])
