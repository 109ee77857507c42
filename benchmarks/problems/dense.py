"""One weight matrix, of 8 bits or in bfloat16."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch

from ..cases import Cases
from .base import BF16, BLOCK, FP8, Problem, block_operand, fp8_operand, int8_operand, normal, widen

Weights = list[tuple[torch.Tensor, torch.Tensor]]
OPERANDS = {FP8: fp8_operand, torch.int8: int8_operand}


class Gemm(NamedTuple):
    x: torch.Tensor
    x_scale: torch.Tensor
    w: torch.Tensor
    w_scale: torch.Tensor

    def solve(self) -> torch.Tensor:
        return widen(self.x, self.x_scale) @ widen(self.w, self.w_scale).T


class Linear(NamedTuple):
    x: torch.Tensor
    w: torch.Tensor
    w_scale: torch.Tensor

    def solve(self) -> torch.Tensor:
        return self.x.float() @ widen(self.w, self.w_scale).T


class Plain(NamedTuple):
    x: torch.Tensor
    w: torch.Tensor

    def solve(self) -> torch.Tensor:
        return self.x.float() @ self.w.float().T


def _shapes(cases: Cases, dtype: torch.dtype = FP8) -> Iterator[tuple[str, int, int, int, Weights]]:
    for name, (n, k) in cases.layers("dense").items():
        weights = [OPERANDS[dtype](n, k, device=cases.device, std=k**-0.5) for _ in range(cases.copies(n * k))]
        for m in cases.rows(name, "dense"):
            yield name, m, n, k, weights


def gemm(cases: Cases, dtype: torch.dtype = FP8) -> Iterator[Problem[Gemm]]:
    for name, m, n, k, weights in _shapes(cases, dtype):
        x = OPERANDS[dtype](m, k, device=cases.device)
        inputs, moved = [Gemm(*x, *w) for w in weights], m * k + n * k + 2 * m * n
        yield Problem(name, {"m": m, "n": n, "k": k}, inputs, Gemm.solve, 2 * m * n * k, moved, dtype)


def plain_gemm(cases: Cases) -> Iterator[Problem[Plain]]:
    for name, (n, k) in cases.layers("dense").items():
        weights = [normal(n, k, device=cases.device, std=k**-0.5) for _ in range(cases.copies(2 * n * k))]
        for m in cases.rows(name, "dense"):
            x = normal(m, k, device=cases.device)
            inputs, moved = [Plain(x, w) for w in weights], 2 * (m * k + n * k + m * n)
            yield Problem(name, {"m": m, "n": n, "k": k}, inputs, Plain.solve, 2 * m * n * k, moved, BF16)


def block_gemm(cases: Cases) -> Iterator[Problem[Gemm]]:
    """The activations' scales lie with M contiguous, as the peers need them."""
    for name, (n, k) in cases.layers("block").items():
        weights = [
            block_operand(n, k, rows=BLOCK, device=cases.device, std=k**-0.5) for _ in range(cases.copies(n * k))
        ]
        for m in cases.rows(name, "block"):
            x, x_scale = block_operand(m, k, rows=1, device=cases.device)
            x_scale = x_scale.T.contiguous().T
            inputs, moved = [Gemm(x, x_scale, *w) for w in weights], m * k + n * k + 2 * m * n
            yield Problem(name, {"m": m, "n": n, "k": k}, inputs, Gemm.solve, 2 * m * n * k, moved, FP8)


def _without_signs(values: torch.Tensor) -> torch.Tensor:
    return (values.view(torch.uint8) & 0x7F).view(FP8)


def accurate_gemm(cases: Cases) -> Iterator[Problem[Gemm]]:
    """Also checked on all-positive inputs, which only a kernel that promotes its sums gets right."""
    for problem in gemm(cases):
        first = problem.inputs[0]
        positive = first._replace(x=_without_signs(first.x), w=_without_signs(first.w))
        yield replace(problem, hard_inputs=[positive], tolerance=3e-3)


def linear(cases: Cases) -> Iterator[Problem[Linear]]:
    for name, m, n, k, weights in _shapes(cases):
        x = normal(m, k, device=cases.device)
        inputs, moved = [Linear(x, *w) for w in weights], 2 * m * k + n * k + 2 * m * n
        yield Problem(name, {"m": m, "n": n, "k": k}, inputs, Linear.solve, 2 * m * n * k, moved, FP8, tolerance=3e-2)
