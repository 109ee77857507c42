"""The layer and each stage on buffers of which an eighth is valid, beside the same call on just that eighth."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from ..cases import Cases
from . import moe, stages
from .base import BF16, FP8, Problem, count_ids, routing

FACTOR = 8


class Logits(NamedTuple):
    logits: torch.Tensor
    top_k: int

    def solve(self) -> torch.Tensor:
        return self.logits.topk(self.top_k).values.softmax(-1)


class Ids(NamedTuple):
    ids: torch.Tensor
    experts: int

    def solve(self) -> torch.Tensor:
        return count_ids(self.ids, self.experts).float()


class Padded(NamedTuple):
    stage: str
    exact: Any
    padded: Any

    def solve(self) -> torch.Tensor:
        answer: torch.Tensor = self.exact.solve()
        return answer


def _pad(stage: str, exact: Any, fields: tuple[str, ...]) -> Padded:
    """The padding repeats the valid rows, so a stage that ignored the count would have eight times the work."""
    longer = {name: torch.cat([value] * FACTOR) for name in fields if torch.is_tensor(value := getattr(exact, name))}
    return Padded(stage, exact, exact._replace(**longer))


def _logits(s: stages.Sizes, device: str) -> tuple[Logits, int]:
    scores, moved = stages.scores(s, device)
    return Logits(*scores), moved


def _ids(s: stages.Sizes, device: str) -> tuple[Ids, int]:
    ids = routing(s.tokens, s.experts, s.top_k, device)[0]
    return Ids(ids, s.experts), 4 * ids.nbytes


STAGES: dict[str, stages.Maker] = {
    "route": _logits,
    "sort": _ids,
    "gather": stages.gather,
    "activate": stages.gated,
    "combine": stages.scatter,
    "scatter-add": stages.scatter,
}


def problems(cases: Cases) -> Iterator[Problem[Padded]]:
    totals = cases.row_counts or cases.tables["moe"]["padded_tokens"]
    cases = replace(cases, row_counts=tuple(max(tokens // FACTOR, 1) for tokens in totals))
    for layer in moe.layer(cases, FP8):
        name, shape = layer.name, layer.shape
        inputs = [_pad("layer", each, ("x", "ids", "weights")) for each in layer.inputs]
        yield Problem(f"{name}-layer", shape, inputs, Padded.solve, layer.flops, layer.bytes, FP8, layer.tolerance)
        for stage, make in STAGES.items():
            exact, moved = make(stages.Sizes(**shape), cases.device)
            yield Problem(f"{name}-{stage}", shape, [_pad(stage, exact, exact._fields)], Padded.solve, 0, moved, BF16)
