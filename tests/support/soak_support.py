"""Cases for the soak: each operator and format, on any run of rows, with the CPU reference's answer."""

import copy
import itertools
import random
from collections.abc import Callable
from typing import NamedTuple

import torch
from moe_support import routed_tokens
from support import BF16, F16, F32
from tune_support import WEIGHTS, shape

import gemmsmith as gs
from gemmsmith._tools.tune.operands import activations, weights

GROUPS = 6
EXACT, ROUNDED, REQUANTIZED = 1e-5, 0.015, 0.1  # the largest error, over the largest value


class Case(NamedTuple):
    name: str
    call: Callable  # takes a slice of the rows
    expected: Callable
    limit: float


def on_cpu(value):
    return None if value is None else copy.deepcopy(value).cpu()


def by_row(name, operator, per_row, shared, limit=ROUNDED):
    """`operator` takes the tensors that have a row each, then the others."""
    answer = operator(*map(on_cpu, (*per_row, *shared))).float()

    def call(rows):
        return operator(*(None if each is None else each[rows] for each in per_row), *shared)

    return Case(name, call, answer.to(per_row[0].device).__getitem__, limit * float(answer.abs().max()))


def products(stored, m, n, k, place):
    s, fast = shape(m=m, n=n, k=k, weights=stored), {"fast_accum": random.random() < 0.7}
    x, w, stack = activations(s, (m,), place), weights(s, (n, k), place), weights(s, (GROUPS, n, k), place)
    bias, dtype = torch.randn(n, device=place), random.choice([BF16, F16, F32])

    def dense(x, x_scale, w, w_scale, bias):
        return gs.gemm(x, w, x_scale, w_scale, bias=bias, out_dtype=dtype, **fast)

    def stacked(x, x_scale, groups, w, w_scale):
        sizes = (groups == torch.arange(GROUPS, device=groups.device)[:, None]).sum(1)
        return gs.grouped_gemm(x, w, x_scale, w_scale, group_sizes=sizes, **fast)

    def padded(x, x_scale, w, w_scale):
        x, x_scale = (None if each is None else each.expand(GROUPS, *each.shape) for each in (x, x_scale))
        return gs.grouped_gemm(x, w, x_scale, w_scale, **fast).transpose(0, 1)

    groups = torch.randint(GROUPS, (m,), device=place).sort().values
    yield by_row(f"gemm {s}", dense, (x.values, x.scale), (w.values, w.scale, bias))
    yield by_row(f"stacked {s}", stacked, (x.values, x.scale, groups), (stack.values, stack.scale))
    yield by_row(f"padded {s}", padded, (x.values, x.scale), (stack.values, stack.scale))
    if WEIGHTS[stored].quantizes_inputs:
        s = shape(operator="linear", m=m, n=n, k=k, weights=stored)
        yield by_row(str(s), gs.linear, (activations(s, (m,), place).values,), (w.values, w.scale))


def layer(stored, m, inner, hidden, place):
    s = shape(m=m, n=inner, k=hidden, groups=GROUPS, top_k=2, weights=stored)
    first, down = (weights(s, (GROUPS, *each), place) for each in ((2 * inner, hidden), (hidden, inner)))
    rows = activations(s, (m,), place).values, *routed_tokens(m, 1, GROUPS, 2, place)[1:]
    activation = random.choice(["silu", "silu", "gelu"])
    limit = REQUANTIZED if WEIGHTS[stored].quantizes_inputs else ROUNDED

    def experts(*tensors):
        return gs.moe.experts(*tensors, activation=activation)

    return by_row(f"{s}, {activation}", experts, rows, (first.values, down.values, first.scale, down.scale), limit)


def weight_gradient(m, n, k, place):
    dy, x = (torch.randn(m, width, dtype=BF16, device=place) for width in (n, k))

    def call(rows):
        ends = torch.full((1,), rows.stop - rows.start, device=place)
        return gs.grouped_gemm_wgrad(dy[rows], x[rows], group_ends=ends, out_dtype=F32)[0]

    return Case("wgrad", call, lambda rows: dy[rows].double().T @ x[rows].double(), 1e-4 * m)


def stages(m, k, place):
    x, logits = torch.randn(m, k, dtype=BF16, device=place), torch.randn(m, 40, device=place)
    index, shares = torch.randint(m, (m, 3), device=place), torch.rand(m, 3, device=place)

    def quantized(quantize, **options):
        def operator(x):
            q, scale = quantize(x, **options)
            return torch.cat([q.float(), scale.view(len(x), -1)], 1)

        return operator

    def sorted_rows(ids):
        """Finds each pair's expert again, by way of its sorted row."""
        pairs = gs.moe.sort_pairs(ids, 40)
        return pairs.experts[pairs.positions]

    def scattered(y, shares):
        backwards = torch.arange(len(y) - 1, -1, -1, device=y.device)
        return gs.moe.scatter_add(y, backwards, shares, out=torch.ones(y.shape, device=y.device)).flip(0)

    yield by_row("quantize_rowwise", quantized(gs.quantize_rowwise), (x,), (), 0)
    yield by_row("quantize_rowwise int8", quantized(gs.quantize_rowwise, dtype=torch.int8), (x,), (), 0)
    yield by_row("quantize_blockwise", quantized(gs.quantize_blockwise), (x,), (), 0)
    yield by_row("route", lambda rows: torch.cat([each.float() for each in gs.route(rows, 4)], 1), (logits,), (), EXACT)
    yield by_row("sort_pairs", sorted_rows, (index % 40,), (), 0)
    yield by_row("gather", lambda index, scale, x: gs.moe.gather(x, index, scale), (index[:, 0], shares[:, 0]), (x,))
    yield by_row("activate", gs.moe.activate, (x, x.flip(0)), ())
    yield by_row("combine", lambda index, shares, y: gs.moe.combine(y, index, shares), (index, shares), (x,))
    yield by_row("scatter_add", scattered, (x, shares[:, 0]), (), EXACT)


def cases(formats, m, sizes, place):
    found = [weight_gradient(m, *sizes[0], place), *stages(m, sizes[0][1], place)]
    for stored, (n, k) in itertools.product(formats, sizes):
        found += [*products(stored, m, n, k, place), layer(stored, m, n, k, place)]
    return found
