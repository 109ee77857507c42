"""Training in FP8: a step of an expert layer or of a dense one, and the weight gradient alone."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..cases import Cases
from . import train
from .base import BLOCK, FP8, Problem, count_ids, normal, routing

TOLERANCE = 0.08  # of a gradient, against that of the unquantized operands


def expert_steps(cases: Cases) -> Iterator[Problem[train.Step]]:
    return (replace(problem, dtype=FP8, tolerance=TOLERANCE) for problem in train.steps(cases))


class DenseStep(NamedTuple):
    x: Tensor
    w: Tensor
    upstream: Tensor

    def through(self, layer: Callable[[Tensor], Tensor], w: Tensor) -> tuple[Tensor, ...]:
        """The output and the gradients. `w` is the layer's parameter."""
        x = self.x.detach().requires_grad_()
        with torch.enable_grad():
            y = layer(x)
        return y.detach(), *torch.autograd.grad(y, (x, w), self.upstream)

    def solve(self) -> tuple[Tensor, ...]:
        x, w, upstream = (each.float() for each in self)
        return x @ w.T, upstream @ w, upstream.T @ x


def dense_steps(cases: Cases) -> Iterator[Problem[DenseStep]]:
    for name, (n, k) in cases.layers("train-dense").items():
        w = normal(n, k, device=cases.device, std=k**-0.5)
        for m in cases.rows(name, "train-dense"):
            step = DenseStep(normal(m, k, device=cases.device), w, normal(m, n, device=cases.device))
            moved = 2 * sum(each.nbytes for each in step)
            yield Problem(name, {"m": m, "n": n, "k": k}, [step], DenseStep.solve, 6 * m * n * k, moved, FP8, TOLERANCE)


class Wgrad(NamedTuple):
    """Each contender first brings the operands into the layout that its own quantizer would write."""

    dy: Tensor  # [M, N] in e4m3
    x: Tensor  # [M, K]
    dy_scale: Tensor  # [M / 128, N]
    x_scale: Tensor  # [M / 128, K]
    sizes: list[int]  # multiples of 128, which DeepGEMM needs

    @property
    def spans(self) -> list[slice]:
        return [slice(*span) for span in itertools.pairwise([0, *itertools.accumulate(self.sizes)])]

    def new_gradient(self) -> Tensor:
        """In float32, because DeepGEMM can only add to such a one. Every contender clears it and adds to it."""
        return self.dy_scale.new_empty(len(self.sizes), self.dy.shape[1], self.x.shape[1])

    def solve(self) -> Tensor:
        def widened(codes: Tensor, scale: Tensor, rows: slice) -> Tensor:
            return codes[rows].float() * scale[rows.start // BLOCK : rows.stop // BLOCK].repeat_interleave(BLOCK, 0)

        products = (
            widened(self.dy, self.dy_scale, rows).T @ widened(self.x, self.x_scale, rows) for rows in self.spans
        )
        return torch.stack(list(products))


def _wgrad(name: str, sizes: list[int], n: int, k: int, device: str) -> Problem[Wgrad]:
    rows = sum(sizes)
    dy, x = (normal(rows, width, device=device, std=128).clamp_(-448, 448).to(FP8) for width in (n, k))
    dy_scale, x_scale = (torch.rand(rows // BLOCK, width, device=device).add_(0.5) / 128 for width in (n, k))
    shape, moved = {"groups": len(sizes), "m": rows, "n": n, "k": k}, rows * (n + k) + 12 * len(sizes) * n * k
    return Problem(name, shape, [Wgrad(dy, x, dy_scale, x_scale, sizes)], Wgrad.solve, 2 * rows * n * k, moved, FP8)


def weight_gradients(cases: Cases) -> Iterator[Problem[Wgrad]]:
    for name, (n, k) in cases.layers("train-dense").items():
        for rows in cases.rows(name, "train-dense"):
            yield _wgrad(name, [rows + -rows % BLOCK], n, k, cases.device)
    for name, (usual_tokens, experts, top_k, hidden, inner) in cases.layers("train").items():
        for tokens in cases.seeded(name, [usual_tokens]):
            counts = count_ids(routing(tokens, experts, top_k, cases.device)[0], experts).tolist()
            sizes = [count + -count % BLOCK for count in counts]
            yield _wgrad(f"{name}-gate-up", sizes, 2 * inner, hidden, cases.device)
            yield _wgrad(f"{name}-down", sizes, hidden, inner, cases.device)
