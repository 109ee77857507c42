"""From tokens to their routing weights, by a renormalized softmax."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from ..cases import Cases
from .base import BF16, Problem, normal

MAX_COPIES = 256  # more than other suites have, as a router's weights are small


class Router(NamedTuple):
    """Only the weights are compared, best first, because rounding can swap two experts that are nearly tied."""

    x: torch.Tensor
    w: torch.Tensor
    top_k: int

    def solve(self) -> torch.Tensor:
        return (self.x.float() @ self.w.float().T).to(BF16).float().topk(self.top_k).values.softmax(-1)


def problems(cases: Cases) -> Iterator[Problem[Router]]:
    for name, (experts, top_k, hidden) in cases.layers("router").items():
        for tokens in cases.rows(name, "router", "tokens"):
            x, moved = normal(tokens, hidden, device=cases.device), 2 * hidden * (tokens + experts) + 8 * tokens * top_k
            copies = max(min(int(cases.cold_bytes // (2 * experts * hidden)), MAX_COPIES), 1)
            inputs = [
                Router(x, w, top_k) for w in normal(copies, experts, hidden, device=cases.device, std=hidden**-0.5)
            ]
            shape = {"tokens": tokens, "experts": experts, "top_k": top_k, "hidden": hidden}
            yield Problem(name, shape, inputs, Router.solve, 2 * tokens * experts * hidden, moved, BF16)
