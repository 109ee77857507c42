"""A kernel that may start while another call's kernel runs still sees all that this one writes."""

import pytest
import torch
from moe_support import expert_weights, routed_tokens
from support import BF16, assert_same_bits, capture, poison

import gemmsmith as gs
from gemmsmith import moe

pytestmark = pytest.mark.gpu

WIDTH = 4096


def readers(rows):
    """Each takes `[rows, WIDTH]` values."""
    other, w = torch.randn(8, WIDTH, device="cuda").div(64).to(BF16), expert_weights(4, WIDTH, 64, "cuda", fp8=True)
    _, *routing = routed_tokens(rows, WIDTH, 4, 2, "cuda")
    return {
        "gemm's x": lambda values: gs.gemm(values, other),
        "gemm's w": lambda values: gs.gemm(other, values),
        "router's x": lambda values: moe.route_tokens(values, other, 4)[1],
        "router's w": lambda values: moe.route_tokens(other, values, 2)[1],
        "route": lambda values: gs.route(values[:, -64:], 4)[1],
        "sort": lambda values: moe.sort_pairs(values.view(torch.int32)[:, -4:], 1).total,
        "experts": lambda values: moe.experts(values, *routing, **w),
    }


@pytest.mark.parametrize("rows", [2, 64])
def test_it_waits_for_the_kernel_that_writes_its_operands(rows):
    """A GEMM lets the next kernel start long before it stores."""
    values, eye = torch.randn(rows, WIDTH, device="cuda").to(BF16), torch.eye(WIDTH, dtype=BF16, device="cuda")
    values[:, -4:] = 0  # which the sort reads as ids
    spare = values.clone()
    for read in readers(rows).values():
        expected = read(gs.gemm(values, eye, out=spare))
        graph, results = capture(lambda read=read: [read(gs.gemm(values, eye, out=poison(spare))) for _ in range(5)])
        graph.replay()
        for result in results:
            assert_same_bits(result, expected)
