"""The unchanged HIP kernels, run on the host under a wave64 emulation through the public operators, against float64."""

import itertools
import shutil
from unittest import mock

import pytest
import torch
from moe_support import (
    ACTIVATIONS,
    FP8_ERROR,
    HALF_ERROR,
    expected_activation,
    expected_layer,
    expected_row,
    expert_weights,
    logits_with_ties,
    options_for,
    overflowing_layer,
    routed_tokens,
)
from packed_support import int8_operand
from support import (
    BF16,
    E4M3,
    F16,
    F32,
    assert_exact,
    assert_same_bits,
    block_scales,
    counts,
    expected_gemm,
    expected_grouped,
    expected_quantized,
    expected_wgrad,
    guarded,
    integer_bias,
    integers,
    label,
    operand,
    relative_error,
    untouched,
)

import gemmsmith as gs
from gemmsmith._core.manifest import shipped
from gemmsmith._core.plan import call
from gemmsmith._core.vocabulary import PACKED
from gemmsmith._families.gemm import GemmInstance
from gemmsmith._ops.gemm import linear
from gemmsmith._ops.moe import experts_plan
from gemmsmith._tools.check.memory import laid_out
from native.wave64 import ARCHS, ROOT

every_arch = pytest.mark.parametrize("arch", ARCHS)


def gemms(*groups):
    """Each GEMM on the MI300X, but float16 on the other two, as its instances differ from bfloat16's in one word. Int8
    and block scales take all three in turn. test_emulated_packed.py has the weight-only formats."""
    turns = {
        "f16": itertools.cycle(["gfx90a", "gfx950"]),
        "i8": itertools.cycle(ARCHS),
        "blocks": itertools.cycle(ARCHS),
    }
    found = [
        pytest.param(each, next(turns.get("blocks" if each.blockwise else each.dtype, iter(["gfx942"]))), id=each.name)
        for each in shipped().instances.values()
        if isinstance(each, GemmInstance) and "gfx942" in each.archs
        if each.groups in groups and each.activation == "none" and each.w_dtype not in PACKED
    ]
    return pytest.mark.parametrize(("instance", "arch"), found)


def operands(instance, gpu, x_shape, w_shape):
    types = {"e4m3": gpu.fp8[0], "e5m2": gpu.fp8[1], "bf16": BF16, "f16": F16}
    (x, x_scale), (w, w_scale) = (
        int8_operand(shape, "cpu", whole=True) if dtype == "i8" else integers(shape, types[dtype], "cpu")
        for shape, dtype in ((x_shape, instance.dtype), (w_shape, instance.w_dtype))
    )
    if instance.blockwise:  # x's with the blocks of K outermost
        x_scale, w_scale = laid_out(block_scales(x, 1), k_major=False), laid_out(block_scales(w, 128))
    return laid_out(x, instance.layout[0] == "n"), laid_out(w, instance.layout[1] == "t"), x_scale, w_scale


def ragged_k(instance):
    return 2 * instance.tile_k + (16 if instance.family == "direct" else 19)


def ragged_n(instance, extra):
    """With block scales, more than one block."""
    return max(instance.tile[1], 128 * instance.blockwise) + extra


def check_dense(instance, gpu):
    """Two tiles each way, and three blocks of K, all with ragged ends."""
    m, n, k = instance.tile[0] + 5, ragged_n(instance, 13), ragged_k(instance)
    x, w, x_scale, w_scale = operands(instance, gpu, (m, k), (n, k))
    bias, (out, check_guards) = integer_bias((n,), "cpu"), guarded((m, n), F32, "cpu", pad=3)
    if instance.dtype != instance.w_dtype and x.dtype.itemsize == 2:
        call(linear.plan, (x, w, w_scale, bias, None, None, out), (None, True, f"{instance.name}/3"))
        x_scale = None
    else:
        gs.gemm(x, w, x_scale, w_scale, bias=bias, out=out, instance=instance.name)
    assert_exact(out, expected_gemm(x, w, x_scale, w_scale, bias))
    check_guards()


@gemms("dense")
def test_dense(emulate, instance, arch):
    with emulate(arch) as gpu:
        check_dense(instance, gpu)


@gemms("stacked", "padded")
def test_grouped_with_empty_groups(emulate, instance, arch):
    rows, n, k = instance.tile[0] + 21, ragged_n(instance, 8), ragged_k(instance)
    sizes = counts([0, 3, 0, instance.tile[0] + 9, -2, 0], "cpu")
    with emulate(arch) as gpu:
        tensors = operands(instance, gpu, (rows, k) if instance.groups == "stacked" else (6, rows, k), (6, n, k))
        bias = integer_bias((6, n), "cpu")
        y = gs.grouped_gemm(*tensors, group_sizes=sizes, bias=bias, instance=instance.name)
    assert_exact(y, expected_grouped(*tensors, group_sizes=sizes, bias=bias)[0])


@gemms("k_grouped")
def test_weight_gradient(emulate, instance, arch):
    dy, x = (
        laid_out(integers((200, width), BF16 if instance.dtype == "bf16" else F16, "cpu")[0]) for width in (133, 24)
    )
    ends = counts([0, 150, 150, 171], "cpu")
    with emulate(arch):
        dw = gs.grouped_gemm_wgrad(dy, x, group_ends=ends, instance=instance.name, max_sms=3)
    assert_exact(dw, expected_wgrad(dy, x, group_ends=ends))


def test_more_groups_than_a_wave_scans_at_once(emulate):
    sizes = counts([{0: 2, 511: 20, 512: 1, 599: 7}.get(group, 0) for group in range(600)], "cpu")
    x, w = integers((33, 16), BF16, "cpu")[0], integers((600, 8, 16), BF16, "cpu")[0]
    with emulate("gfx942"):
        y = gs.grouped_gemm(x, w, group_sizes=sizes)
    assert_exact(y, expected_grouped(x, w, group_sizes=sizes)[0])


def test_dies_share_out_every_tile(emulate):
    x, w = integers((70, 32), BF16, "cpu")[0], integers((200, 32), BF16, "cpu")[0]
    with emulate("gfx942"):
        y = gs.gemm(x, w, instance="cdna_dense_bf16_nt_t32x32x256_w1x1x4_s2")  # 21 tiles on 8 dies
    assert_exact(y, expected_gemm(x, w))


@every_arch
@pytest.mark.parametrize("kind", ["e4m3", "e5m2", "bf16", "f16"])
def test_every_fp8_code_is_read_exactly(emulate, arch, kind):
    with emulate(arch) as gpu:
        codes, ones = torch.zeros(256, 16, dtype=torch.uint8), torch.ones(1, 16)
        codes[range(256), [code % 16 for code in range(256)]] = torch.arange(256, dtype=torch.uint8)
        values = codes.view(gpu.fp8[kind == "e5m2"])
        if kind in ("e4m3", "e5m2"):
            y = gs.gemm(values, ones.to(gpu.fp8[0]), out_dtype=F32)
        else:
            y = gs.linear(ones.to(BF16 if kind == "bf16" else F16), values, out=torch.empty(1, 256)).T
    torch.testing.assert_close(y, values.float().sum(1, keepdim=True), rtol=0, atol=0, equal_nan=True)


@every_arch
@pytest.mark.parametrize(("dtype", "width", "e5m2"), [(BF16, 1048, False), (F16, 131, True)], ids=label)
def test_quantized_bytes_equal_the_formula(emulate, arch, dtype, width, e5m2):
    x = (torch.randn(9, width) * torch.randn(9, width).mul(3).exp().clamp(max=1e3)).to(dtype)
    x[0, :4] = torch.tensor([0.0, -0.0, 1e-7, -1e-7])
    x[1, -1], x[2, 5], x[3] = torch.inf, torch.nan, 0
    for limit in (None, 2.5):
        with emulate(arch) as gpu:
            result = gs.quantize_rowwise(x, dtype=gpu.fp8[1] if e5m2 else None, scale_ub=limit)
        for actual, expected in zip(result, expected_quantized(x, gpu.fp8[e5m2], limit or torch.inf), strict=True):
            assert_same_bits(actual, expected)


def test_the_other_fp8_format_is_refused(emulate):
    x, w = operand((4, 32), BF16, "cpu")[0], operand((8, 32), E4M3, "cpu")[0]
    with emulate("gfx942"):
        with pytest.raises(TypeError, match=r"w is torch.float8_e4m3fn, but .* gemmsmith.fp8.convert"):
            gs.linear(x, w)
        with pytest.raises(TypeError, match=r"dtype is torch.float8_e4m3fn, but"):
            gs.quantize_rowwise(x, dtype=E4M3)
    with emulate("gfx950"), pytest.raises(TypeError, match=r"w is torch.float8_e4m3fnuz, but"):
        gs.linear(x, w.float().to(torch.float8_e4m3fnuz))


@pytest.mark.parametrize(
    ("count", "method", "options"),
    [(16, "sparse_mixer", {}), (60, "softmax", {}), (256, "grouped_sigmoid", {"groups": 8, "top_groups": 3})],
)
def test_route_with_a_valid_count(emulate, count, method, options):
    logits = logits_with_ties(11, count, "cpu")
    with emulate("gfx942"):
        ids, weights = gs.route(logits, 5, method=method, valid_tokens=counts([8], "cpu"), **options)
    answers = [expected_row(row, 5, method, **options) for row in logits[:8].tolist()]
    assert ids[:8].tolist() == [answer[0] for answer in answers]
    torch.testing.assert_close(weights[:8], torch.tensor([answer[1] for answer in answers]), rtol=1e-5, atol=0)
    assert not ids[8:].any() and not weights[8:].any()


@pytest.mark.parametrize(("tokens", "experts"), [(50, 7), (2300, 130)])
def test_sort_with_a_valid_count(emulate, tokens, experts):
    ids, valid = torch.randint(experts, (tokens, 4)), tokens - 9
    with emulate("gfx942", sms=3):
        pairs = gs.moe.sort_pairs(ids, experts, valid_tokens=counts([valid], "cpu"))
    order = ids[:valid].flatten().argsort(stable=True)
    assert_exact(pairs.sizes, ids[:valid].flatten().bincount(minlength=experts))
    assert_exact(pairs.tokens[: 4 * valid], order // 4)
    assert_exact(pairs.positions[:valid].flatten(), order.argsort())


@pytest.mark.parametrize("width", [1048, 37])
def test_row_stages_with_a_valid_count(emulate, width):
    (x, _), valid, index = integers((9, width), BF16, "cpu"), counts([5], "cpu"), torch.randint(9, (7,))
    scale, positions, weights = (
        integers((7, 1), F32, "cpu")[1],
        torch.randint(9, (7, 3)),
        integers((7, 3), F32, "cpu")[0],
    )
    gate, up = torch.randn(2, 7, width).to(F16)
    outs = {name: guarded((7, width), BF16, "cpu")[0] for name in ("gather", "combine")}
    with emulate("gfx942") as gpu:
        gs.moe.gather(x, index, scale, valid_rows=valid, out=outs["gather"])
        gs.moe.combine(x, positions, weights, valid_tokens=valid, out=outs["combine"])
        quantized = gs.moe.gather(x, index, scale, out_dtype=gpu.fp8[0], valid_rows=valid)
        activated = gs.moe.activate(gate, up, activation="gelu", out_dtype=F32, valid_rows=valid)
        added = gs.moe.scatter_add(x[:7], index, scale, valid_rows=valid, out=x.clone())
    gathered = (x[index].double() * scale[:, None])[:5]
    assert_exact(outs["gather"][:5], gathered)
    assert_exact(outs["combine"][:5], (x[positions].double() * weights[..., None]).sum(1)[:5])
    assert all(untouched(out[5:]) for out in outs.values())
    for actual, expected in zip(quantized, expected_quantized(gathered, gpu.fp8[0]), strict=True):
        assert_same_bits(actual[:5], expected)
    assert relative_error(activated[:5], expected_activation(gate, up, "gelu")[:5]) < 1e-6 and not activated[5:].any()
    assert_exact(added, x.double().index_add(0, index[:5], x[:5].double() * scale[:5, None]))


def check_layer(path, weights, dtype, activation, limit, e4m3=None):
    x, ids, factors = routed_tokens(5 if path == "decode" else 70, 80, 5, 2, "cpu", dtype)
    ids[ids == 3] = -1
    tensors, options = dict(weights), options_for(activation, limit=1.5)
    for name in ("gate_up", "down") if weights["down"].dtype == E4M3 else ():
        tensors[name], tensors[f"{name}_scale"] = gs.fp8.convert(weights[name], weights[f"{name}_scale"], dtype=e4m3)
    with mock.patch.object(experts_plan, "_path", lambda *_: path):
        y = gs.Experts(**tensors, **options)(x, ids, factors, valid_tokens=counts([len(x) - 1], "cpu"))
    answer = expected_layer(x, ids, factors, **weights, biting=True, **options)
    assert relative_error(y[:-1], answer[:-1]) < limit and not y[-1].any()


@pytest.mark.parametrize("path", ["decode", "sorted"])
@pytest.mark.parametrize("gated", [True, False], ids=["gated", "plain"])
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("dtype", [BF16, F16], ids=label)
def test_layer(emulate, dtype, activation, gated, path):
    with emulate("gfx942"):
        check_layer(
            path, expert_weights(5, 80, 72, "cpu", dtype, gated=gated, biases=True), dtype, activation, HALF_ERROR
        )


@every_arch
@pytest.mark.parametrize("path", ["decode", "sorted"])
def test_layer_with_converted_fp8_weights(emulate, arch, path):
    with emulate(arch) as gpu:
        limit = HALF_ERROR if path == "decode" else FP8_ERROR
        check_layer(path, expert_weights(5, 80, 48, "cpu", fp8=True), BF16, "silu", limit, gpu.fp8[0])


@pytest.mark.parametrize("bias", [0, 49152])
def test_a_float16_expert_may_exceed_its_type_until_it_is_weighted(emulate, bias):
    w, *inputs = overflowing_layer(70, 2, bias, "cpu")
    with emulate("gfx942"), mock.patch.object(experts_plan, "_path", lambda *_: "sorted"):
        assert (gs.moe.experts(*inputs, **w, activation="relu") == 2 * 12288).all()


def test_layer_with_quantized_tokens(emulate):
    """A width that is no multiple of 16 takes the gather of codes."""
    w, (x, *routing) = expert_weights(5, 88, 48, "cpu", fp8=True), routed_tokens(20, 88, 5, 2, "cpu")
    with emulate("gfx950"), mock.patch.object(experts_plan, "_path", lambda *_: "sorted"):
        q, scale = gs.quantize_rowwise(x)
        assert_same_bits(gs.moe.experts(q, *routing, **w, x_scale=scale), gs.moe.experts(x, *routing, **w))


FAULTS = {
    "no barrier before a refill": ("hip/pipeline.cuh", "if constexpr (C::stages == 1) __syncthreads();", ""),
    "no barrier after it": ("hip/pipeline.cuh", "acquire() { __syncthreads(); }", "acquire() {}"),
    "sums in the wrong lanes": ("hip/mfma.cuh", "return 4 * piece() + i;", "return 4 * (piece() ^ 1) + i;"),
    "the end of K not cleared": ("hip/pipeline.cuh", "piece[word] &= kept;", ";"),
    "e4m3 read as e5m2": ("hip/mfma.cuh", "16x16x32_fp8_fp8", "16x16x32_fp8_bf8"),
    "block scales that never advance": ("hip/pipeline.cuh", "next_k_ += C::tile_k;", ""),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_fails(emulate, tmp_path, fault):
    file, right, wrong = FAULTS[fault]
    path = shutil.copytree(ROOT / "templates", tmp_path / "templates") / file
    assert path.read_text().count(right) == 1
    path.write_text(path.read_text().replace(right, wrong))
    faulty = emulate("gfx942", templates=tmp_path / "templates", index=1 + list(FAULTS).index(fault))
    with faulty as gpu, pytest.raises(AssertionError, match=r"elements of .* differ"):
        check_dense(
            shipped().instances["cdna_dense_e4m3_nt_t64x128x128_w2x2x1_s1" + "_blockwise" * ("block" in fault)], gpu
        )
