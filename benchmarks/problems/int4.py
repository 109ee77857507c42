"""Int4 weights in groups of 128 beside bfloat16 activations: one matrix, and a mixture-of-experts layer."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch

from ..cases import Cases
from . import moe
from .base import BF16, Problem, Shared, normal

GROUP = 128
BYTES = 1 / 2 + 4 / GROUP  # for each weight, with its share of a 16-bit scale and offset


@dataclass(frozen=True, eq=False)
class Int4(Shared):
    """`code * scale + zero`, packed as FBGEMM does."""

    codes: torch.Tensor  # [..., N, K / 2]
    scale: torch.Tensor  # [..., K / GROUP, N]
    zero: torch.Tensor

    def widen(self, index: int | slice = slice(None)) -> torch.Tensor:
        packed = self.codes[index]
        groups = torch.stack((packed << 4 >> 4, packed >> 4), -1).view(*packed.shape[:-1], -1, GROUP).float()
        return groups.mul_(self.scale[index].mT[..., None]).add_(self.zero[index].mT[..., None]).flatten(-2)


def weights(*shape: int, device: str) -> Int4:
    """Normal codes. The zero points are whole, so that contenders that want them so hold the same weights."""
    *stack, n, k = shape
    pairs = normal(*stack, n, k // 2, 2, device=device, std=2.8).round_().clamp_(-8, 7).to(torch.int8)
    scale = (torch.rand(*stack, k // GROUP, n, device=device) + 0.5).mul_(k**-0.5 / 2.8).to(BF16)
    return Int4(pairs[..., 0] & 15 | pairs[..., 1] << 4, scale, scale * torch.randint_like(scale, -1, 2))


class Int4Gemm(NamedTuple):
    x: torch.Tensor
    w: Int4

    def solve(self) -> torch.Tensor:
        return self.x.float() @ self.w.widen().T


class Int4Moe(NamedTuple):
    x: torch.Tensor
    ids: torch.Tensor
    weights: torch.Tensor
    gate_up: Int4
    down: Int4

    def solve(self) -> torch.Tensor:
        return moe.solve(self.x, self.ids, self.weights, len(self.down.codes), self.gate_up.widen, self.down.widen)


def gemm(cases: Cases) -> Iterator[Problem[Int4Gemm]]:
    for name, (n, k) in cases.layers("dense").items():
        copies = [weights(n, k, device=cases.device) for _ in range(cases.copies(n * k * BYTES))]
        for m in cases.rows(name, "dense"):
            x = normal(m, k, device=cases.device)
            inputs, moved = [Int4Gemm(x, w) for w in copies], 2 * m * k + n * k * BYTES + 2 * m * n
            yield Problem(name, {"m": m, "n": n, "k": k}, inputs, Int4Gemm.solve, 2 * m * n * k, moved, BF16)


def layer(cases: Cases) -> Iterator[Problem[Int4Moe]]:
    def stack(*shape: int) -> tuple[Int4]:
        return (weights(*shape, device=cases.device),)

    return moe.problems(cases, "moe-int4", Int4Moe, stack, BYTES, BF16)
