"""The two GEMMs of a mixture-of-experts layer on rows sorted by expert, and their gradients."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from ..cases import Cases
from .base import BF16, FP8, Problem, count_ids, mean_active, normal, operand, routing, widen


class Grouped(NamedTuple):
    x: torch.Tensor
    x_scale: torch.Tensor | None
    w: torch.Tensor
    w_scale: torch.Tensor | None
    sizes: torch.Tensor  # int64
    ends: torch.Tensor  # int32

    def solve(self) -> torch.Tensor:
        parts = enumerate(widen(self.x, self.x_scale).split(self.sizes.tolist()))
        return torch.cat([rows @ widen(self.w, self.w_scale, group).T for group, rows in parts if len(rows)])


class Wgrad(NamedTuple):
    dy: torch.Tensor
    x: torch.Tensor
    sizes: torch.Tensor
    ends: torch.Tensor

    def solve(self) -> torch.Tensor:
        sizes = self.sizes.tolist()
        answer = self.x.new_empty(len(sizes), self.dy.shape[1], self.x.shape[1], dtype=torch.float32)
        for dw, dy, x in zip(answer, self.dy.float().split(sizes), self.x.float().split(sizes), strict=True):
            torch.mm(dy.T, x, out=dw)
        return answer


def routed_sizes(tokens: int, experts: int, top_k: int, device: str) -> torch.Tensor:
    return count_ids(routing(tokens, experts, top_k, device)[0], experts)


def skewed_sizes(tokens: int, experts: int, top_k: int, device: str) -> torch.Tensor:
    """One group, anywhere, has half of all rows. The rest are routed among the others."""
    crowd = tokens * top_k // 2
    sizes = count_ids(routing(tokens, experts - 1, top_k, device)[0].flatten()[crowd:], experts)
    sizes[-1] = crowd
    return sizes.roll(int(torch.randint(experts, ())))


def occupied_sizes(tokens: int, experts: int, top_k: int, device: str) -> torch.Tensor:
    """As routed, but each empty group takes a row from the largest: some releases of torch trap on an empty sum."""
    sizes = routed_sizes(tokens, experts, top_k, device).tolist()
    for group in range(experts):
        if sizes[group] == 0:
            sizes[sizes.index(max(sizes))] -= 1
            sizes[group] = 1
    return torch.tensor(sizes, device=device)


def _projections(cases: Cases) -> Iterator[tuple[str, int, int, int, int]]:
    for layer, (experts, top_k, hidden, inner) in cases.tables["moe"]["layers"].items():
        for name, n, k in [(f"{layer}-up", 2 * inner, hidden), (f"{layer}-down", hidden, inner)]:
            if cases.wants(name):
                yield name, experts, top_k, n, k


def _stacked(
    cases: Cases,
    dtype: torch.dtype,
    tokens_key: str,
    draw_sizes: Callable[[int, int, int, str], torch.Tensor] = routed_sizes,
    transposed: bool = False,
) -> Iterator[Problem[Grouped]]:
    for name, groups, top_k, n, k in _projections(cases):
        group_bytes = n * k * dtype.itemsize
        weights = [
            operand(groups, n, k, dtype=dtype, device=cases.device, std=k**-0.5)
            for _ in range(cases.copies(groups * group_bytes))
        ]
        if transposed:
            weights, n, k = [(w.mT, scale) for w, scale in weights], k, n
        for tokens in cases.rows(name, "moe", tokens_key):
            m = tokens * top_k
            # Few rows read few experts, so it takes more routings than copies to fill the cache.
            turns = cases.copies(min(m, groups) * group_bytes)
            sizes = [draw_sizes(tokens, groups, top_k, cases.device) for _ in range(turns)]
            x = operand(m, k, dtype=dtype, device=cases.device)
            inputs = [
                Grouped(*x, *weights[turn % len(weights)], each, each.cumsum(0).int())
                for turn, each in enumerate(sizes)
            ]
            moved = mean_active(sizes) * group_bytes + m * k * dtype.itemsize + 2 * m * n
            shape = {"tokens": tokens, "groups": groups, "m": m, "n": n, "k": k}
            yield Problem(name, shape, inputs, Grouped.solve, 2 * m * n * k, moved, dtype)


def forward(cases: Cases, dtype: torch.dtype) -> Iterator[Problem[Grouped]]:
    return _stacked(cases, dtype, "tokens")


def skewed(cases: Cases) -> Iterator[Problem[Grouped]]:
    return _stacked(cases, FP8, "skewed_tokens", skewed_sizes)


def dgrad(cases: Cases) -> Iterator[Problem[Grouped]]:
    """The input gradient: x is the output's gradient, and w the transposed view of the forward weights."""
    return _stacked(cases, BF16, "gradient_tokens", transposed=True)


def wgrad(cases: Cases) -> Iterator[Problem[Wgrad]]:
    """The weight gradient. It reads no weights, so the activations take turns instead."""
    for name, groups, top_k, n, k in _projections(cases):
        for tokens in cases.rows(name, "moe", "gradient_tokens"):
            m = tokens * top_k
            if m < groups:  # no way to occupy every group
                continue
            read = 2 * m * (n + k)
            inputs = []
            for sizes in [occupied_sizes(tokens, groups, top_k, cases.device) for _ in range(cases.copies(read))]:
                dy, x = normal(m, n, device=cases.device), normal(m, k, device=cases.device)
                inputs.append(Wgrad(dy, x, sizes, sizes.cumsum(0).int()))
            shape = {"tokens": tokens, "groups": groups, "m": m, "n": n, "k": k}
            yield Problem(name, shape, inputs, Wgrad.solve, 2 * m * n * k, read + 2 * groups * n * k, BF16)
