"""The stages around the GEMMs of a mixture of experts. Each is made from a layer's sizes and a number of tokens."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from ..cases import Cases
from .base import BF16, FP8, Problem, count_ids, normal, routing


class Sizes(NamedTuple):
    tokens: int
    experts: int
    top_k: int
    hidden: int
    inner: int


class Scores(NamedTuple):
    """From logits to sorted pairs. Only the sizes are compared, because peers order an expert's rows differently."""

    logits: torch.Tensor
    top_k: int

    def solve(self) -> torch.Tensor:
        return count_ids(self.logits.topk(self.top_k).indices, self.logits.shape[1]).float()


class Gather(NamedTuple):
    x: torch.Tensor
    tokens: torch.Tensor  # of each sorted row, like the next two
    experts: torch.Tensor
    weights: torch.Tensor
    scores: torch.Tensor  # the same weights, by token and expert

    def solve(self) -> torch.Tensor:
        return self.x[self.tokens].float() * self.weights[:, None]


class Gated(NamedTuple):
    gate_up: torch.Tensor

    def solve(self) -> torch.Tensor:
        gate, up = self.gate_up.float().chunk(2, 1)
        return torch.nn.functional.silu(gate) * up


class Scatter(NamedTuple):
    y: torch.Tensor
    tokens: torch.Tensor  # of each row
    positions: torch.Tensor  # the rows of each token

    def zeros(self) -> torch.Tensor:
        return self.y.new_zeros(len(self.positions), self.y.shape[1])

    def solve(self) -> torch.Tensor:
        return self.zeros().float().index_add_(0, self.tokens, self.y.float())


Maker = Callable[[Sizes, str], tuple[Any, int]]  # gives the inputs, and the bytes that a 16-bit stage moves


def scores(s: Sizes, device: str) -> tuple[Scores, int]:
    return Scores(torch.randn(s.tokens, s.experts, device=device), s.top_k), 4 * s.tokens * (s.experts + 2 * s.top_k)


def gather(s: Sizes, device: str) -> tuple[Gather, int]:
    experts, order = routing(s.tokens, s.experts, s.top_k, device)[0].flatten().sort(stable=True)
    x, table = normal(s.tokens, s.hidden, device=device), torch.rand(s.tokens, s.experts, device=device)
    tokens = (order // s.top_k).int()
    return Gather(x, tokens, experts, table[tokens, experts], table), (1 + s.top_k) * x.nbytes


def gated(s: Sizes, device: str) -> tuple[Gated, int]:
    gate_up = normal(s.tokens * s.top_k, 2 * s.inner, device=device)
    return Gated(gate_up), gate_up.nbytes * 3 // 2


def scatter(s: Sizes, device: str) -> tuple[Scatter, int]:
    order = routing(s.tokens, s.experts, s.top_k, device)[0].flatten().argsort(stable=True)
    y, positions = normal(len(order), s.hidden, device=device), order.argsort().int().view(s.tokens, s.top_k)
    return Scatter(y, (order // s.top_k).int(), positions), y.nbytes + y.nbytes // s.top_k


def problems(cases: Cases, make: Maker, section: str = "stages", fp8: bool = False) -> Iterator[Problem[Any]]:
    for name, layer in cases.layers(section).items():
        for tokens in cases.rows(name, section, "tokens"):
            sizes = Sizes(tokens, *layer)
            first, moved = make(sizes, cases.device)
            inputs = [first, *(make(sizes, cases.device)[0] for _ in range(cases.copies(moved) - 1))]
            if fp8:  # a byte less for each element of the result
                moved -= first.solve().numel()
            dtype, tolerance = (FP8, 3e-2) if fp8 else (BF16, 1e-2)
            yield Problem(name, sizes._asdict(), inputs, type(first).solve, 0, moved, dtype, tolerance)
