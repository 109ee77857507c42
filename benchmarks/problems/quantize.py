"""bfloat16 rows to FP8."""

from collections.abc import Iterator

import torch

from ..cases import Cases
from .base import FP8, Problem, normal


def rowwise(cases: Cases) -> Iterator[Problem[torch.Tensor]]:
    name = "rowwise"
    if not cases.wants(name):
        return
    for k in cases.tables["quantize"]["widths"]:
        for m in cases.rows(name, "quantize"):
            inputs = [normal(m, k, device=cases.device) for _ in range(cases.copies(2 * m * k))]
            yield Problem(name, {"m": m, "k": k}, inputs, torch.Tensor.float, 0, 3 * m * k, FP8, tolerance=3e-2)
