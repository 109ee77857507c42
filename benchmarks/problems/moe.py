"""A whole mixture-of-experts layer: from bfloat16 tokens and their top-k choices to the combined output."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from ..cases import Cases
from .base import BLOCK, FP8, Problem, block_operand, count_ids, mean_active, normal, operand, routing, widen


class Moe(NamedTuple):
    x: torch.Tensor
    ids: torch.Tensor
    weights: torch.Tensor
    gate_up: torch.Tensor
    gate_up_scale: torch.Tensor | None
    down: torch.Tensor
    down_scale: torch.Tensor | None

    def solve(self) -> torch.Tensor:
        x, weights, top_k = self.x.float(), self.weights.flatten(), self.ids.shape[1]
        answer = torch.zeros_like(x)
        by_expert = self.ids.flatten().argsort().split(count_ids(self.ids, len(self.down)).tolist())
        for expert, pairs in enumerate(by_expert):
            if len(pairs):
                tokens = pairs // top_k
                gate, up = (x[tokens] @ widen(self.gate_up, self.gate_up_scale, expert).T).chunk(2, dim=-1)
                rows = (torch.nn.functional.silu(gate) * up) @ widen(self.down, self.down_scale, expert).T
                answer.index_add_(0, tokens, rows * weights[pairs, None])
        return answer


def layer(cases: Cases, dtype: torch.dtype, blocks: bool = False) -> Iterator[Problem[Moe]]:
    def weights(*shape: int) -> tuple[torch.Tensor, torch.Tensor | None]:
        if blocks:
            return block_operand(*shape, rows=BLOCK, device=cases.device, std=shape[-1] ** -0.5)
        return operand(*shape, dtype=dtype, device=cases.device, std=shape[-1] ** -0.5)

    for name, (experts, top_k, hidden, inner) in cases.layers("moe").items():
        expert_bytes = 3 * hidden * inner * dtype.itemsize
        copies = [
            weights(experts, 2 * inner, hidden) + weights(experts, hidden, inner)
            for _ in range(cases.copies(experts * expert_bytes))
        ]
        for tokens in cases.rows(name, "moe", "tokens"):
            turns = cases.copies(min(tokens * top_k, experts) * expert_bytes)
            choices = [routing(tokens, experts, top_k, cases.device) for _ in range(turns)]
            x = normal(tokens, hidden, device=cases.device)
            yield Problem(
                name,
                {"tokens": tokens, "experts": experts, "top_k": top_k, "hidden": hidden, "inner": inner},
                [Moe(x, *choice, *copies[turn % len(copies)]) for turn, choice in enumerate(choices)],
                Moe.solve,
                flops=6 * tokens * top_k * hidden * inner,
                bytes=mean_active([count_ids(ids, experts) for ids, _ in choices]) * expert_bytes + 2 * x.nbytes,
                dtype=dtype,
                tolerance=6e-2 if dtype == FP8 else 1e-2,
            )
