"""Plans random awkward calls for GPUs that are not here, and holds each launch to the hardware's limits."""

import dataclasses
import random
import sys

import pytest
import torch
from packed_support import FP4_GROUPS, GROUP_SIZES, I8, RANGES
from support import BF16, E4M3, E5M2, F16, F32

import gemmsmith as gs
from gemmsmith._core import device, plan
from gemmsmith._core.view import View
from gemmsmith._families import wgmma_rules
from gemmsmith._formats import availability
from gemmsmith._ops.gemm import fp8_products
from gemmsmith._ops.gemm.linear import plan as plan_linear
from gemmsmith._ops.gemm.plan import plan_dense
from gemmsmith._ops.moe.down_gradient import DOWN_GRADIENT
from gemmsmith._ops.moe.gathered_wgrad import GATHERED_WGRAD
from gemmsmith._ops.quantize.row_blocks import RowBlocks
from gemmsmith._ops.quantize.two_layouts import Quantized
from gemmsmith._select import hopper_cost

PACKED = [*RANGES, *FP4_GROUPS]


@pytest.fixture(params=["h100", "a10", "mi355x"])
def launches(request, monkeypatch):
    """Makes CPU tensors plan as if they were on the profile's GPU, and collects the launches."""
    target, real_card, real_view, found = device.profile(request.param), device.card, View.of, []

    def finish(builder, *results):
        found.extend((builder, launch) for launch in builder.launches)
        return lambda tensors, _: tensors[0] if len(results) == 1 else (tensors[0],) * len(results)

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


def weights_of(format, shape, dtype):
    """w and w_scale. `dtype` is that of the activations."""
    if format in PACKED:
        group_size = FP4_GROUPS.get(format) or random.choice(GROUP_SIZES)
        w = gs.PackedWeight.quantize(torch.empty(shape, dtype=dtype, device="meta"), format, group_size=group_size)
        return w.to_empty(device="cpu"), None  # plans read no values
    w = awkward(shape, {"blocks": E4M3, "rowwise": E4M3, "integers": I8, "halves": dtype}[format])
    return w, scale_of(w, format == "blocks")


def maybe_out(*shape):
    return random.choice([None, awkward(shape, random.choice([BF16, F16, F32]))])


def product(format):
    groups, m, n, k = random.choice([(), (1,), (5,)]), size(), size(), size()
    dtype = random.choice({"blocks": [E4M3], "rowwise": [E4M3, E5M2], "integers": [I8]}.get(format, [BF16, F16]))
    rows = random.choice([(m,), (*groups, m)])
    x, (w, w_scale) = awkward((*rows, k), dtype), weights_of(format, (*groups, n, k), dtype)
    scales = () if format in PACKED else (awkward((*rows, -(-k // 128)) if format == "blocks" else rows, F32), w_scale)
    keywords = {"out": maybe_out(*rows, n), "fast_accum": random.random() < 0.5, "max_sms": random.choice([None, 3])}
    if groups:
        return gs.grouped_gemm(x, w, *scales, group_sizes=awkward(groups, torch.int32), **keywords)
    return gs.gemm(x, w, *scales, **keywords)


def weight_gradient(_):
    m, n, k = size(), size(), size()
    counts = awkward((3,), torch.int64)
    gs.grouped_gemm_wgrad(awkward((m, n), BF16), awkward((m, k), BF16), group_ends=counts, out=maybe_out(3, n, k))


def linear(format):
    m, n, k, dtype = size(), size(), size(), random.choice([BF16, F16])
    stored = weights_of("rowwise" if format == "halves" else format, (n, k), dtype)
    gs.linear(awkward((m, k), dtype), *stored, out=maybe_out(m, n))


def layer(format):
    tokens, top_k, hidden, inner = random.choice([0, 1, 3, 300]), random.choice([0, 1, 2, 20]), size(), size()
    dtype, gated = random.choice([BF16, F16]), random.random() < 0.7
    gate_up, down = (
        weights_of("rowwise" if format == "blocks" and random.random() < 0.2 else format, shape, dtype)
        for shape in ((3, inner * (1 + gated), hidden), (3, hidden, inner))
    )
    gs.moe.experts(
        awkward((tokens, hidden), dtype),
        *(awkward((tokens, top_k), each) for each in (torch.int64, F32)),
        *(each[place] for place in (0, 1) for each in (gate_up, down)),
        activation=random.choice(["silu", "gelu"]),
        interleaved=gated and random.random() < 0.5,
        weight_input=random.random() < 0.5,
        out=maybe_out(tokens, hidden),
    )


def backward_products(_):
    tokens, pairs, experts, hidden, inner = size() + 1, size(), random.choice([0, 1, 3]), size(), size()
    dy, both = awkward((tokens, hidden), BF16), awkward((pairs, random.choice([1, 2]) * inner), BF16)
    sort = [torch.empty(length, dtype=torch.int32) for length in (pairs, experts, 1)]
    down, weights = awkward((experts, hidden, inner), BF16), awkward((pairs,), F32)
    DOWN_GRADIENT.run((dy, down, both, weights, *sort), ("silu", None, None, False))
    GATHERED_WGRAD.run((both, dy, *sort), (random.random() < 0.5, random.choice([None, F32])))


@pytest.mark.parametrize("operator", [product, weight_gradient, linear, layer, backward_products])
def test_every_call_has_a_launchable_plan(launches, operator):
    _, found = launches
    for format in ["halves", "rowwise", "blocks", "integers", *PACKED] * 40:
        operator(format)
    assert len(found) > 50
    for each in found:
        assert_launchable(*each)


@pytest.mark.parametrize("launches", ["mi300x"], indirect=True)
@pytest.mark.parametrize("operator", [product, linear, layer])
def test_a_format_that_the_gpu_lacks_is_named(monkeypatch, launches, operator):
    monkeypatch.setattr(availability, "_archs", lambda *_: ["sm_80"])
    with pytest.raises(RuntimeError, match=r"format int4_weights, which .*\(gfx942\) lacks; .* sm_80"):
        operator("int4")


def test_rows_too_far_apart_for_tma_are_stored_by_threads(launches):
    x, w = (View.of(torch.empty(rows, 256, dtype=BF16), slot) for slot, rows in ((1, 300), (2, 256)))
    out = View.of(torch.empty(300, 256, dtype=BF16), 6).reshaped((300, 256), (2**33, 1))
    plan.Request(plan_dense, (x, w, None, None, None, out), (None, True, None, None)).plan()
    assert_launchable(*launches[1][0])


@pytest.mark.parametrize("launches", ["h100"], indirect=True)
@pytest.mark.parametrize(
    ("m", "n", "early"),
    [(700, 5000, True), (700, 30000, False), (3000, 1000, False)],
    ids=["one band", "a result beyond L2", "two bands"],
)
def test_weights_leave_l2_first_only_if_no_tile_needs_them_later(launches, m, n, early):
    gs.gemm(torch.empty(m, 512, dtype=BF16), torch.empty(n, 512, dtype=BF16))
    ((_, launch),) = launches[1]
    assert launch.params["w_policy"] == (wgmma_rules.EVICT_FIRST if early else wgmma_rules.EVICT_NORMAL)
    assert launch.params["out_policy"] == wgmma_rules.EVICT_NORMAL


@pytest.mark.parametrize("launches", ["h100"], indirect=True)
@pytest.mark.parametrize(
    ("rows", "n", "k", "early"),
    [(60, 1024, 256, True), (200, 1024, 256, True), (60, 8192, 64, False), (60, 128, 8192, False)],
    ids=["one strip", "two strips", "a result beyond L2", "x beyond L2"],
)
def test_groups_weights_leave_l2_first_only_while_x_and_the_result_fit(launches, rows, n, k, early):
    x, w = torch.empty(32 * rows, k, dtype=BF16), torch.empty(32, n, k, dtype=BF16)
    gs.grouped_gemm(x, w, group_sizes=torch.full((32,), rows))
    ((_, launch),) = launches[1]
    assert launch.params["w_policy"] == (wgmma_rules.EVICT_FIRST if early else wgmma_rules.EVICT_NORMAL)
    assert launch.params["out_policy"] == launch.params["w_policy"]


@pytest.mark.parametrize("launches", ["h100"], indirect=True)
@pytest.mark.parametrize(
    ("tile", "n", "k", "early"),
    [
        ("128x128x128_pingpong", 8192, 3584, False),
        ("128x128x128_pingpong", 16384, 1536, False),
        ("128x128x128_pingpong", 2048, 512, True),
        ("128x128x128_c2x1_pingpong", 8192, 3584, True),
    ],
)
def test_only_a_short_or_clustered_product_starts_beside_its_quantizer(launches, tile, n, k, early):
    tensors = (torch.empty(1024, k, dtype=BF16), torch.empty(n, k, dtype=E4M3), torch.empty(n), None, None, None, None)
    plan.call(plan_linear, tensors, (None, True, f"sm90_dense_e4m3_nt_t{tile}"))
    (_, quantizer), (_, product) = launches[1]
    assert quantizer.waits_first and product.dependent == early


@pytest.mark.parametrize("launches", ["h100"], indirect=True)
@pytest.mark.parametrize(
    ("order", "width", "by_tma"), [((0, 1, 2), 264, True), ((0, 1, 2), 263, False), ((1, 0, 2), 264, False)]
)
def test_tma_adds_an_fp8_weight_gradient_to_aligned_matrices(launches, order, width, by_tma):
    dy, x = (Quantized(torch.empty(6, size, 128, dtype=E4M3), torch.empty(6, size)) for size in (200, width))
    shape, blocks = (3, 200, width), RowBlocks(padded_sizes=torch.empty(3, dtype=torch.int32))
    out = torch.empty([shape[dim] for dim in order]).permute(order)
    fp8_products.weight_gradient(dy, x, blocks, shape, F32, out=out, accumulate=True)
    ((builder, launch),) = launches[1]
    assert launch.params["tma_store"] == by_tma == ("out" in launch.maps)
    assert_launchable(builder, launch)


@pytest.mark.parametrize("launches", ["h100"], indirect=True)
@pytest.mark.parametrize(("tiles", "blocks"), [(5, 5), (132, 132), (133, 110), (512, 128)])
def test_a_dense_product_drops_some_blocks_that_save_no_wave(launches, tiles, blocks):
    x, w = (torch.empty(rows, 64, dtype=BF16) for rows in (128, 128 * tiles))
    gs.gemm(x, w, instance="sm90_dense_bf16_nt_t128x128x64_pingpong")
    ((_, launch),) = launches[1]
    assert launch.grid == (blocks, 1, 1)


@pytest.mark.parametrize(
    ("tokens", "hidden", "experts", "fuses"),
    [(1, 2048, 128, True), (64, 8192, 8, True), (4096, 2048, 128, False), (1, 16384, 256, False), (1, 2044, 8, False)],
)
def test_a_router_takes_one_launch_on_hopper_while_it_is_small(launches, tokens, hidden, experts, fuses):
    target, found = launches
    x, w = (torch.empty(rows, hidden, dtype=BF16) for rows in (tokens, experts))
    gs.moe.route_tokens(x, w, 2)
    assert found[-1][1].instance.family == ("router" if fuses and target.starts_early else "route")
    found.clear()
    for _ in range(40):
        rows = (random.choice([1, 9, 100]), random.choice([3, 32, 100, 500]))
        hidden = random.choice([8, 1032, 5120])
        gs.moe.route_tokens(*(awkward((count, hidden), F16) for count in rows), 2)
    for builder, launch in found:
        assert_launchable(builder, launch)
        assert launch.shared_bytes <= launch.instance.shared_bytes and launch.grid[0] % launch.cluster == 0


@pytest.mark.parametrize("launches", ["h100"], indirect=True)
@pytest.mark.parametrize("factor", [0.01, 100])
def test_a_launch_does_not_follow_the_predicted_time(launches, monkeypatch, factor):
    def launched():
        plan._plans.clear()
        launches[1].clear()
        for n, k in ((8192, 3584), (2048, 512)):
            tensors = (torch.empty(1024, k, dtype=BF16), torch.empty(n, k, dtype=E4M3), torch.empty(n), *[None] * 4)
            plan.call(plan_linear, tensors, (None, True, "sm90_dense_e4m3_nt_t128x128x128_pingpong"))
        return [launch for _, launch in launches[1]]

    before, micros = launched(), hopper_cost.micros
    monkeypatch.setattr(hopper_cost, "micros", lambda *arguments: factor * micros(*arguments))
    assert launched() == before


def _int4(*shape):
    return gs.PackedWeight(
        torch.zeros(shape, dtype=I8), torch.ones(*shape[:-1], shape[-1] // 128), format="int4", group_size=128
    )


@pytest.mark.parametrize("launches", ["h100"], indirect=True)
def test_4_bit_weights_that_may_be_evicted_first_are_not_fetched_far_ahead(launches):
    x, dense = torch.empty(2048, 256, dtype=BF16), "sm90_dense_bf16_pi4_nt_t128x128x128_cooperative_swapped"
    gs.gemm(x[:64], _int4(256, 256), instance=dense)
    gs.gemm(x, _int4(256, 256), instance=dense)
    gs.grouped_gemm(x, _int4(32, 256, 256), group_sizes=torch.full((32,), 64))
    found = [(launch.params["w_policy"], launch.maps["w"]["l2_promotion"]) for _, launch in launches[1]]
    assert found == [(wgmma_rules.EVICT_FIRST, 128), *[(wgmma_rules.EVICT_NORMAL, 256)] * 2]


@pytest.mark.parametrize("launches", ["h100"], indirect=True)
@pytest.mark.parametrize(("max_sms", "blocks"), [(None, 264), (132, 264), (100, 100)])
def test_blocks_share_sms_only_if_they_may_use_all(launches, max_sms, blocks):
    instance = "sm90_stacked_bf16_pi4_nt_t32x256x128_cooperative_swapped_r2"
    x, sizes = torch.empty(9600, 128, dtype=BF16), torch.full((4,), 2400)
    gs.grouped_gemm(x, _int4(4, 256, 128), group_sizes=sizes, instance=instance, max_sms=max_sms)
    ((_, launch),) = launches[1]
    assert launch.grid == (blocks, 1, 1)
    assert 2 * (launch.shared_bytes + 1024) <= 228 * 1024
