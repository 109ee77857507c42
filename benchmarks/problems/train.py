"""A training step of a bfloat16 expert layer: its output and four gradients, from tokens and their top-k choices."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..cases import Cases
from .base import BF16, Problem, normal, routing

Layer = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]  # takes x, weights, gate_up and down


class Step(NamedTuple):
    x: Tensor
    weights: Tensor
    gate_up: Tensor
    down: Tensor
    ids: Tensor
    upstream: Tensor

    def through(self, layer: Layer, interleaved: bool = False) -> tuple[Tensor, ...]:
        """The output and the gradients. That of `gate_up` is a view shaped `[E, 2, I, H]`, whatever its order."""
        leaves = [each.detach().requires_grad_() for each in self[:4]]
        with torch.enable_grad():
            y = layer(*leaves)
        dx, d_weights, d_gate_up, d_down = torch.autograd.grad(y, leaves, self.upstream)
        halves = torch.unflatten(d_gate_up, 1, (-1, 2) if interleaved else (2, -1))
        return y.detach(), dx, d_weights, halves.transpose(1, 2) if interleaved else halves, d_down

    def solve(self) -> tuple[Tensor, ...]:
        """An expert at a time, since the whole layer's float32 activations might not fit."""
        y, dx, d_weights, d_gate_up, d_down = (
            torch.zeros_like(each, dtype=torch.float32) for each in (self.x, *self[:4])
        )
        for expert in range(len(self.down)):
            tokens, slots = torch.where(self.ids == expert)
            own = (self.x[tokens], self.weights[tokens, slots], self.gate_up[expert], self.down[expert])
            rows, factors, gate_up, down = leaves = [each.float().requires_grad_() for each in own]
            with torch.enable_grad():
                gate, up = (rows @ gate_up.T).chunk(2, 1)
                result = (torch.nn.functional.silu(gate) * up * factors[:, None]) @ down.T
            d_rows, *others = torch.autograd.grad(result, leaves, self.upstream[tokens].float())
            d_weights[tokens, slots], d_gate_up[expert], d_down[expert] = others
            y[tokens] += result.detach()
            dx[tokens] += d_rows
        return y, dx, d_weights, torch.unflatten(d_gate_up, 1, (2, -1)), d_down


def steps(cases: Cases) -> Iterator[Problem[Step]]:
    """The weights are not rotated, because a step moves far more than L2 holds."""
    for name, (usual_tokens, experts, top_k, hidden, inner) in cases.layers("train").items():
        gate_up = normal(experts, 2 * inner, hidden, device=cases.device, std=hidden**-0.5)
        down = normal(experts, hidden, inner, device=cases.device, std=inner**-0.5)
        for tokens in cases.seeded(name, [usual_tokens]):
            ids, weights = routing(tokens, experts, top_k, cases.device)
            x, upstream = normal(2, tokens, hidden, device=cases.device)
            yield Problem(
                name,
                {"tokens": tokens, "experts": experts, "top_k": top_k, "hidden": hidden, "inner": inner},
                [Step(x, weights, gate_up, down, ids, upstream)],
                Step.solve,
                flops=18 * tokens * top_k * hidden * inner,
                bytes=2 * (gate_up.nbytes + down.nbytes) + 4 * x.nbytes,
                dtype=BF16,
            )
