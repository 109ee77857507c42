"""A whole mixture-of-experts layer: from bfloat16 tokens and their top-k choices to the combined output."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch

from ..cases import Cases
from .base import BLOCK, FP8, Problem, block_operand, count_ids, mean_active, normal, operand, routing, widen

Matrices = Callable[[int], torch.Tensor]  # gives an expert's in float32


class Moe(NamedTuple):
    x: torch.Tensor
    ids: torch.Tensor
    weights: torch.Tensor
    gate_up: torch.Tensor
    gate_up_scale: torch.Tensor | None
    down: torch.Tensor
    down_scale: torch.Tensor | None

    def solve(self) -> torch.Tensor:
        gate_up, down = partial(widen, self.gate_up, self.gate_up_scale), partial(widen, self.down, self.down_scale)
        return solve(self.x, self.ids, self.weights, len(self.down), gate_up, down)


def swiglu(both: torch.Tensor) -> torch.Tensor:
    gate, up = both.chunk(2, dim=-1)
    return torch.nn.functional.silu(gate) * up


def solve(
    x: torch.Tensor,
    ids: torch.Tensor,
    weights: torch.Tensor,
    experts: int,
    gate_up: Matrices,
    down: Matrices,
    activate: Callable[[torch.Tensor], torch.Tensor] = swiglu,
) -> torch.Tensor:
    x, weights, top_k = x.float(), weights.flatten(), ids.shape[1]
    answer = torch.zeros_like(x)
    for expert, pairs in enumerate(ids.flatten().argsort().split(count_ids(ids, experts).tolist())):
        if len(pairs):
            tokens = pairs // top_k
            rows = activate(x[tokens] @ gate_up(expert).T) @ down(expert).T
            answer.index_add_(0, tokens, rows * weights[pairs, None])
    return answer


def layer(cases: Cases, dtype: torch.dtype, blocks: bool = False) -> Iterator[Problem[Moe]]:
    def weights(*shape: int) -> tuple[torch.Tensor, torch.Tensor | None]:
        if blocks:
            return block_operand(*shape, rows=BLOCK, device=cases.device, std=shape[-1] ** -0.5)
        return operand(*shape, dtype=dtype, device=cases.device, std=shape[-1] ** -0.5)

    return problems(cases, "moe", Moe, weights, dtype.itemsize, dtype)


def problems(
    cases: Cases, section: str, kind: Any, weights: Callable[..., tuple[Any, ...]], size: float, dtype: torch.dtype
) -> Iterator[Problem[Any]]:
    """`weights` makes the fields of `kind` for one projection, with `size` bytes for each weight."""
    for name, (experts, top_k, hidden, inner) in cases.layers(section).items():
        expert_bytes = 3 * hidden * inner * size
        copies = [
            weights(experts, 2 * inner, hidden) + weights(experts, hidden, inner)
            for _ in range(cases.copies(experts * expert_bytes))
        ]
        for tokens in cases.rows(name, section, "tokens"):
            turns = cases.copies(min(tokens * top_k, experts) * expert_bytes)
            choices = [routing(tokens, experts, top_k, cases.device) for _ in range(turns)]
            x = normal(tokens, hidden, device=cases.device)
            yield Problem(
                name,
                {"tokens": tokens, "experts": experts, "top_k": top_k, "hidden": hidden, "inner": inner},
                [kind(x, *choice, *copies[turn % len(copies)]) for turn, choice in enumerate(choices)],
                kind.solve,
                flops=6 * tokens * top_k * hidden * inner,
                bytes=mean_active([count_ids(ids, experts) for ids, _ in choices]) * expert_bytes + 2 * x.nbytes,
                dtype=dtype,
                tolerance=6e-2 if dtype == FP8 else 1e-2,
            )
