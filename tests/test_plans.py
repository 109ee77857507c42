"""Plans random awkward calls for GPUs that are not here, and holds each launch to the hardware's limits."""

import dataclasses
import random
import sys

import pytest
import torch
from support import BF16, E4M3, E5M2, F16, F32

import gemmsmith as gs
from gemmsmith._core import device, plan
from gemmsmith._core.view import View


@pytest.fixture(params=["h100", "a10", "mi355x"])
def launches(request, monkeypatch):
    """Makes CPU tensors plan as if they were on the profile's GPU, and collects the launches."""
    target, real_card, real_view, found = device.profile(request.param), device.card, View.of, []

    def finish(builder, *results):
        found.extend((builder, launch) for launch in builder.launches)
        return lambda tensors, _: tensors[0]

    for module in list(sys.modules.values()):
        if module.__name__.startswith("gemmsmith.") and getattr(module, "card", None) is real_card:
            monkeypatch.setattr(module, "card", lambda _: target)
    monkeypatch.setattr(View, "of", lambda *each: dataclasses.replace(real_view(*each), device=torch.device("cuda", 0)))
    monkeypatch.setattr(plan.Builder, "finish", finish)
    monkeypatch.setattr(plan, "_plans", {})
    return target, found


def assert_launchable(builder, launch):
    builder.device.manifest.pack(launch.instance.params, launch.params)
    assert min(launch.grid) > 0 and launch.grid[0] < 2**31 and launch.grid[1] < 2**16
    assert 0 < launch.threads <= launch.instance.threads and launch.shared_bytes <= builder.device.shared_bytes
    for tensor_map in launch.maps.values():
        assert all(0 < size <= 2**32 for size in tensor_map["dims"])
        assert all(0 < stride < 2**40 and stride % 16 == 0 for stride in tensor_map["strides"])
        assert max(tensor_map["box"]) <= 256 and tensor_map["box"][0] * tensor_map["element_bytes"] % 16 == 0


def awkward(shape, dtype):
    """Contiguous, transposed, at an odd address or with gaps."""
    if not shape or random.random() < 0.5:
        return torch.empty(shape, dtype=dtype)
    *leading, width = shape
    return random.choice(
        [
            torch.empty(shape[::-1], dtype=dtype).permute(*range(len(shape))[::-1]),
            torch.empty(*leading, width + 1, dtype=dtype)[..., 1:],
            torch.empty(*leading, 2 * width, dtype=dtype)[..., ::2],
        ]
    )


def size():
    return random.choice([0, 1, 2, 8, 15, 16, 64, 128, 129, 200, 256, 272])


def scale_of(w, blocks):
    *groups, n, k = w.shape
    shape = (*groups, -(-n // 128), -(-k // 128)) if blocks else random.choice([(*groups, n), (*groups, n, 1), groups])
    return awkward(tuple(shape), random.choice([F32, BF16]))


def maybe_out(*shape):
    return random.choice([None, awkward(shape, random.choice([BF16, F16, F32]))])


def product(blocks):
    groups, m, n, k = random.choice([(), (1,), (5,)]), size(), size(), size()
    dtype = E4M3 if blocks else random.choice([E4M3, E5M2, BF16, F16])
    rows = random.choice([(m,), (*groups, m)])
    x, w = awkward((*rows, k), dtype), awkward((*groups, n, k), E4M3 if dtype.itemsize == 1 else dtype)
    scales = awkward((*rows, -(-k // 128)) if blocks else rows, F32), scale_of(w, blocks)
    keywords = {"out": maybe_out(*rows, n), "fast_accum": random.random() < 0.5, "max_sms": random.choice([None, 3])}
    if groups:
        return gs.grouped_gemm(x, w, *scales, group_sizes=awkward(groups, torch.int32), **keywords)
    return gs.gemm(x, w, *scales, **keywords)


def weight_gradient(_):
    m, n, k = size(), size(), size()
    counts = awkward((3,), torch.int64)
    gs.grouped_gemm_wgrad(awkward((m, n), BF16), awkward((m, k), BF16), group_ends=counts, out=maybe_out(3, n, k))


def linear(blocks):
    m, w = size(), awkward((size(), size()), E4M3)
    gs.linear(awkward((m, w.shape[1]), random.choice([BF16, F16])), w, scale_of(w, blocks), out=maybe_out(m, len(w)))


def layer(blocks):
    tokens, top_k, hidden, inner = random.choice([0, 1, 3, 300]), random.choice([0, 2, 20]), size(), size()
    dtype, gated = random.choice([BF16, F16]), random.random() < 0.7
    stored = E4M3 if blocks else random.choice([E4M3, dtype])
    weights = awkward((3, inner * (1 + gated), hidden), stored), awkward((3, hidden, inner), stored)
    gs.moe.experts(
        awkward((tokens, hidden), dtype),
        *(awkward((tokens, top_k), each) for each in (torch.int64, F32)),
        *weights,
        *(scale_of(each, blocks and random.random() < 0.8) for each in weights),
        activation=random.choice(["silu", "gelu"]),
        interleaved=gated and random.random() < 0.5,
        weight_input=random.random() < 0.5,
        out=maybe_out(tokens, hidden),
    )


@pytest.mark.parametrize("operator", [product, weight_gradient, linear, layer])
def test_every_call_has_a_launchable_plan(launches, operator):
    target, found = launches
    for _ in range(150):
        operator(target.arch == device.HOPPER and random.random() < 0.5)
    assert len(found) > 50
    for each in found:
        assert_launchable(*each)


def test_rows_too_far_apart_for_tma_are_stored_by_threads(launches):
    x, w = (View.of(torch.empty(rows, 256, dtype=BF16), slot) for slot, rows in ((1, 300), (2, 256)))
    out = View.of(torch.empty(300, 256, dtype=BF16), 6).reshaped((300, 256), (2**33, 1))
    gs._ops.gemm.plan_dense(x, w, None, None, None, out, None, True, None, None)
    assert_launchable(*launches[1][0])
