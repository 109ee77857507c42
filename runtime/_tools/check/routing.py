"""Runs the instances that choose experts and sort the choices against their answers."""

from typing import Any

import torch
from torch import Tensor

from ..._families.route import Route
from ..._families.router import Router
from ..._families.sort import ONE_LAUNCH_PAIRS, Sort
from ..._ops.moe.route import METHODS, route
from ..._ops.moe.route_tokens import route_tokens
from ..._ops.moe.sort_pairs import sort_pairs
from .answers import expected_gemm
from .compare import assert_close, assert_exact
from .kinds import dtype_of
from .moe_answers import expected_row
from .operands import F32, counts, integers, logits_with_ties

TOKENS, VALID, TOP_K = 11, 8, 5


def _assert_routed(found: tuple[Tensor, Tensor], logits: Tensor, method: str, **options: Any) -> None:
    rows = [expected_row(row, TOP_K, method, **options) for row in logits[:VALID].tolist()]
    rows += [([0] * TOP_K, [0.0] * TOP_K)] * (TOKENS - VALID)
    ids, weights = (torch.tensor(each, dtype=torch.float64, device="cuda") for each in zip(*rows, strict=True))
    assert_exact(found[0], ids)
    assert_close(found[1], weights, 1e-5)


def check_route(instance: Route) -> None:
    for method in METHODS:
        options: dict[str, Any] = {"groups": 4, "top_groups": 3} if method == "grouped_sigmoid" else {}
        logits = logits_with_ties(TOKENS, instance.experts - 4, "cuda")
        found = route(logits, TOP_K, method=method, valid_tokens=counts([VALID], "cuda"), **options)
        _assert_routed(found, logits, method, **options)


def check_router(instance: Router) -> None:
    """Its logits are exact, so ties are too."""
    dtype = dtype_of(instance.dtype)
    for hidden in (136, 1032):
        x, w = (integers((count, hidden), dtype, "cuda")[0] for count in (TOKENS, instance.experts - 4))
        found = route_tokens(x / 64, w, TOP_K, logits_dtype=F32, valid_tokens=counts([VALID], "cuda"))
        _assert_routed(found, expected_gemm(x, w) / 64, "softmax")


def check_sort(_: Sort) -> None:
    for tokens, experts in ((50, 7), (ONE_LAUNCH_PAIRS // 4 + 100, 130)):
        ids, valid = torch.randint(experts, (tokens, 4), device="cuda"), tokens - 9
        pairs = sort_pairs(ids, experts, valid_tokens=counts([valid], "cuda"))
        used = ids[:valid].flatten()
        order = used.argsort(stable=True)
        assert_exact(pairs.sizes, used.bincount(minlength=experts))
        assert_exact(pairs.tokens[: len(used)], order // 4)
        assert_exact(pairs.positions[:valid].flatten(), order.argsort())
