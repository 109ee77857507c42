"""Runs every instance of the manifest against float64, on ragged shapes and between guard bands."""

import itertools
import random

import pytest
import torch
from moe_support import ACTIVATIONS
from support import (
    ACCURATE,
    BF16,
    F16,
    F32,
    FAST,
    assert_close,
    assert_exact,
    assert_same_bits,
    block_scales,
    capture,
    counts,
    dequantize,
    expected_blocks,
    expected_gemm,
    expected_grouped,
    expected_quantized,
    expected_wgrad,
    guarded,
    integer_bias,
    integers,
    operand,
    poison,
    relative_error,
    untouched,
)
from target import INSTANCES, TARGET

import gemmsmith as gs
from gemmsmith._core.device import card
from gemmsmith._core.manifest import TYPE_NAMES
from gemmsmith._core.plan import Builder, call
from gemmsmith._kernels import chain
from gemmsmith._kernels.layer import Layer, Projection
from gemmsmith._ops import experts, linear, moe_reference, quantize, quantize_blocks
from gemmsmith._select.legal import FAMILIES, is_accurate

pytestmark = pytest.mark.gpu
DTYPES = {name: dtype for dtype, name in TYPE_NAMES.items()} | dict(zip(("e4m3", "e5m2"), TARGET.fp8, strict=True))


def instances(wanted):
    found = [each for each in INSTANCES if wanted(each)]
    return pytest.mark.parametrize("instance", found, ids=lambda each: each.name)


def gemms(*groups):
    return instances(
        lambda each: each.family in FAMILIES and each.groups in groups and getattr(each, "activation", "none") == "none"
    )


def laid_out(values, k_major):
    """A copy with the instance's contiguous dimension, in aligned rows with NaN between them."""
    stored = values if k_major else values.mT
    copy = guarded(stored.shape, stored.dtype, "cuda", pad=16 + -stored.shape[-1] % 16)[0].copy_(stored)
    return copy if k_major else copy.mT


def has_blocks(instance):
    return getattr(instance, "blockwise", False)


def operands(instance, x_shape, w_shape, make=integers, **how):
    x, x_scale = make(x_shape, DTYPES[instance.dtype], "cuda", **how)
    w, w_scale = make(w_shape, DTYPES[instance.w_dtype], "cuda", **how)
    if has_blocks(instance):
        x_scale, w_scale = block_scales(x, 1), block_scales(w, 128)
    return laid_out(x, instance.layout[0] == "n"), laid_out(w, instance.layout[1] == "t"), x_scale, w_scale


def variants(instance):
    """Its name with the ways of sharing out K, and the keywords that make each block take many tiles."""
    if instance.family == "direct":
        return [{"instance": f"{instance.name}/{warps}"} for warps in (1, 3, 16)]
    if getattr(instance, "schedule", None) == "split_k":
        return [{"instance": f"{instance.name}/{blocks}"} for blocks in (1, 3, 8)]
    return [{"instance": instance.name}, {"instance": instance.name, "max_sms": 4}]


def shapes(instance):
    """N, K and the output's type: each way out of the kernel, with ragged edges and a ring that wraps round."""
    cols, step = instance.tile[1], instance.tile_k
    own = DTYPES[instance.dtype] if instance.dtype in ("bf16", "f16") else None
    odd = 16 if instance.family == "direct" else 3
    return [
        (2 * cols + 72, 17 * step + 16, own or BF16),
        (cols + 8 + 128 * has_blocks(instance), step - 16, own or F16),
        (3 * cols + 13, 2 * step + odd, BF16),
        (cols + 4, 3 * step, F32),
    ]


def fuses_quantizing(instance):
    return instance.w_dtype == "e4m3" and instance.dtype in ("bf16", "f16")


def run_dense(instance, x, w, x_scale, w_scale, bias, out, /, **keywords):
    """Returns the result and the float64 answer."""
    if fuses_quantizing(instance):
        y = call(linear.plan, (x, w, w_scale, bias, None, None, out), (None, True, keywords["instance"]))
        return y, expected_gemm(x, w, None, w_scale, bias)
    y = gs.gemm(x, w, x_scale, w_scale, bias=bias, out=out, **keywords)
    return y, expected_gemm(x, w, x_scale, w_scale, bias)


@gemms("dense")
def test_dense_is_exact_on_whole_numbers(instance):
    rows = instance.tile[0]
    for m, (n, k, dtype) in zip((4 * rows + 5, 1, rows + 1, 3 * rows - 19 % rows), shapes(instance), strict=True):
        tensors = operands(instance, (m, k), (n, k))
        for keywords in variants(instance):
            out, check_guards = guarded((m, n), dtype, "cuda", pad=8)
            assert_exact(*run_dense(instance, *tensors, integer_bias((n,), "cuda", dtype), out, **keywords))
            check_guards()


@instances(lambda each: each.family in FAMILIES and each.groups == "dense" and each.w_dtype == "e4m3")
def test_every_fp8_code_is_read_exactly(instance):
    """Each row holds one code, so that NaN and infinity stay in their own."""
    codes = torch.zeros(256, 256, dtype=torch.uint8, device="cuda")
    codes.diagonal().copy_(torch.arange(256))
    x_type, w_type = DTYPES[instance.dtype], DTYPES[instance.w_dtype]
    ones = torch.ones(256, 256, device="cuda")
    cases = [(ones.to(x_type), codes.view(w_type)), *[(codes.view(x_type), ones.to(w_type))] * (x_type.itemsize == 1)]
    scales = (ones[:, :2], ones[:2, :2]) if has_blocks(instance) else (None, None)
    for x, w in cases:
        out = guarded((256, 256), F32, "cuda")[0]
        y, answer = run_dense(instance, x, w, *scales, None, out, instance=instance.name)
        torch.testing.assert_close(y.double(), answer, rtol=0, atol=0, equal_nan=True)


@gemms("dense", "stacked", "padded")
def test_error_of_long_sums(instance):
    m, n, k = instance.tile[0] + 3, 264, 16384
    for positive in (False, True) if is_accurate(instance) else (False,):
        x, w, x_scale, w_scale = operands(instance, (m, k), (n, k), operand, positive=positive)
        name = f"{instance.name}/1"
        if instance.groups == "dense":
            y, answer = run_dense(
                instance, x, w, x_scale, w_scale, None, guarded((m, n), BF16, "cuda")[0], instance=name
            )
        else:
            rows = (x, x_scale) if instance.groups == "stacked" else (x[None], x_scale[None])
            sizes = counts([m], "cuda")
            y = gs.grouped_gemm(rows[0], w[None], rows[1], w_scale[None], group_sizes=sizes, instance=name).view(m, n)
            answer = expected_gemm(x, w, x_scale, w_scale)
        assert_close(y, answer, ACCURATE if is_accurate(instance) else FAST)


def size_patterns(groups, rows):
    """Empty groups first, last and everywhere; one giant; multiples of nothing; too few and too many rows."""
    ragged = [random.randrange(1, 2 * rows // groups) | 1 for _ in range(groups)]
    return [
        [0, *ragged[1:-1], 0],
        [0] * groups,
        [0, 0, rows, *[0] * (groups - 3)],
        [size * (i % 2) // 2 for i, size in enumerate(ragged)],
        [rows // 2 + 1, -5, *[rows // 3 + 2] * (groups - 2)],
        [1, 15, 17, 33, *ragged[4:]],
    ]


@gemms("stacked", "padded")
def test_grouped_is_exact_with_any_counts(instance):
    groups, stacked = 7, instance.groups == "stacked"
    rows = (5 if stacked else 2) * instance.tile[0] + 37
    leading = (rows,) if stacked else (groups, rows)
    patterns = size_patterns(groups, rows)
    for turn, (n, k, dtype) in enumerate(shapes(instance)):
        x, w, x_scale, w_scale = operands(instance, (*leading, k), (groups, n, k))
        bias = integer_bias((groups, n), "cuda", dtype)
        for i, pattern in enumerate(patterns if turn == 0 else patterns[turn + 2 :][:1]):
            sizes = counts(pattern, "cuda", (torch.int32, torch.int64)[i % 2])
            given = {"group_ends": sizes.cumsum(0)} if stacked and i % 3 == 2 else {"group_sizes": sizes}
            answer, used = expected_grouped(x, w, x_scale, w_scale, bias=bias, **given)
            spoilt = laid_out(x.float().masked_fill(~used[..., None], torch.nan).to(x.dtype), instance.layout[0] == "n")
            arguments = (
                spoilt,
                w,
                x_scale.masked_fill(~used[..., None] if has_blocks(instance) else ~used, torch.nan),
                w_scale,
            )
            for keywords in variants(instance):
                out, check_guards = guarded((*leading, n), dtype, "cuda", pad=8)
                gs.grouped_gemm(*arguments, bias=bias, out=out, **given, **keywords)
                assert_exact(out[used], answer[used])
                assert untouched(out[~used])
                check_guards()
            assert_exact(
                gs.grouped_gemm(*arguments, bias=bias, out_dtype=dtype, **given, instance=instance.name), answer
            )


@gemms("k_grouped")
def test_wgrad_is_exact_with_any_counts(instance):
    groups, rows, dtype = 7, 1500, DTYPES[instance.dtype]
    n = 2 * instance.tile[0] + 11
    for turn, (k, _, out_dtype) in enumerate(shapes(instance)):
        dy, x = (integers((rows, width), dtype, "cuda")[0] for width in (n, k))
        for pattern in size_patterns(groups, rows)[turn * 2 - 2 if turn else 0 :]:
            sizes = counts(pattern, "cuda")
            answer = expected_wgrad(dy, x, group_sizes=sizes)
            spoilt = [laid_out(each, True) for each in (dy, x)]
            for each in spoilt:
                each[int(sizes.clamp(min=0).sum()) :] = torch.nan
            for keywords in variants(instance):
                out, check_guards = guarded((groups, n, k), out_dtype, "cuda", pad=8)
                assert_exact(gs.grouped_gemm_wgrad(*spoilt, group_sizes=sizes, out=out, **keywords), answer)
                if out_dtype == F32:
                    gs.grouped_gemm_wgrad(*spoilt, group_sizes=sizes, out=out, accumulate=True, **keywords)
                    assert_exact(out, 2 * answer)
                check_guards()


@gemms("k_grouped")
def test_wgrad_error_of_long_sums(instance):
    dy, x = (operand((16384, width), DTYPES[instance.dtype], "cuda", positive=True)[0] for width in (72, 136))
    sizes = counts([16384], "cuda")
    result = gs.grouped_gemm_wgrad(dy, x, group_sizes=sizes, instance=instance.name)
    assert_close(result, expected_wgrad(dy, x, group_sizes=sizes), ACCURATE)


@gemms("stacked", "padded", "k_grouped")
def test_graph_replays_with_other_counts(instance):
    groups, rows, n, k = 300, 700, 136, 144  # more groups than one window of the scheduler holds
    sizes = counts([0] * groups, "cuda")
    if instance.groups == "k_grouped":
        tensors = [integers((rows, width), DTYPES[instance.dtype], "cuda")[0] for width in (n, k)]
        operator, expected = gs.grouped_gemm_wgrad, expected_wgrad
    else:
        tensors = operands(instance, (rows, k) if instance.groups == "stacked" else (groups, 24, k), (groups, n, k))
        operator, expected = gs.grouped_gemm, lambda *tensors, **given: expected_grouped(*tensors, **given)[0]
    graph, result = capture(lambda: operator(*tensors, group_sizes=sizes, instance=instance.name))
    for pattern in ({0: 3, 255: 140, 256: 1, 299: 301}, {7: 9, 280: 9000}):
        sizes.copy_(counts([pattern.get(group, 0) for group in range(groups)], "cpu"))
        poison(result)
        graph.replay()
        assert_exact(result, expected(*tensors, group_sizes=sizes))


@instances(lambda each: each.family == "rows" and each.source == "quantize" and each.blockwise)
def test_quantized_blocks_equal_the_reference(instance):
    for rows, width in ((301, 136), (3, 8 * instance.packs * instance.threads + 1040)):
        x = torch.randn(rows, width + 3 * (not instance.aligned)).mul(2).exp().to(DTYPES[instance.dtype]).cuda()
        expected = expected_blocks(x, 1)
        outs, checks = zip(*(guarded(each.shape, each.dtype, "cuda", pad=8) for each in expected), strict=True)
        call(quantize_blocks.plan, (x, *outs), (1, instance.name))
        for actual, wanted, check_guards in zip(outs, expected, checks, strict=True):
            assert_same_bits(actual, wanted)
            check_guards()


@instances(lambda each: each.family == "rows" and each.source == "quantize" and not each.blockwise)
def test_quantized_bytes_equal_the_reference(instance):
    dtype, fp8 = DTYPES[instance.dtype], DTYPES[instance.out_dtype]
    held = 8 * instance.packs * instance.threads
    for rows, width, limit in ((301, 136, None), (67, 4104, 2.5), (3, held + 1040, None)):
        width += 0 if instance.aligned else 3
        x = (torch.randn(rows, width) * torch.randn(rows, 1).mul(3).exp().clamp(max=1e3)).to(dtype)
        x[0, :4] = torch.tensor([0.0, -0.0, 1e-7, -1e-7])
        x[1, -1], x[2, 5] = torch.inf, torch.nan if rows > 3 else 1
        (q, check_q), (scale, check_scale) = guarded(x.shape, fp8, "cuda", pad=8), guarded((rows,), F32, "cuda")
        call(quantize.plan, (x.cuda(), None, None, q, scale), (None, limit, instance.name))
        for actual, expected in zip((q, scale), expected_quantized(x.cuda(), fp8, limit or torch.inf), strict=True):
            assert_same_bits(actual, expected)
        check_q()
        check_scale()


def run_layer(path, x, ids, weights, stored, activation="silu", weight_input=False, out=None):
    tensors = (x, ids, weights, *stored, None, None, None, None, out)
    return call(experts.plan, tensors, (activation, False, weight_input, None, None, 0, True, path))


def layer_case(x_dtype, w_dtype, tokens, hidden, inner, gated=True, count=5, top_k=3, blocks=False):
    """A layer with biases and with ids out of range, whose first expert is in most tokens' choice."""
    x = laid_out(operand((tokens, hidden), x_dtype, "cuda")[0], True)
    gate_up, gate_up_scale = operand((count, (1 + gated) * inner, hidden), w_dtype, "cuda")
    down, down_scale = operand((count, hidden, inner), w_dtype, "cuda")
    biases = [torch.randn(each.shape[:2], device="cuda").to(x_dtype) for each in (gate_up, down)]
    ids = torch.randint(-1, count + 1, (tokens, top_k), device="cuda")
    ids[tokens // 8 :, 0] = 0
    if blocks:
        gate_up_scale, down_scale = block_scales(gate_up, 128), block_scales(down, 128)
    scales = (gate_up_scale * 3 * hidden**-0.5, down_scale * inner**-0.5)
    stored = (laid_out(gate_up, True), laid_out(down, True), *scales, *biases)
    return x, ids, torch.rand(tokens, top_k, device="cuda"), stored


def expected_layer(x, ids, weights, stored, activation, weight_input):
    gate_up, down, gate_up_scale, down_scale, gate_up_bias, down_bias = stored

    answer = torch.zeros_like(x, dtype=torch.float64)
    for e in range(len(down)):
        token, slot = (ids == e).nonzero(as_tuple=True)
        weight = weights[token, slot, None].double()
        both = expected_gemm(
            x[token].double() * (weight if weight_input else 1), gate_up[e], None, gate_up_scale[e], gate_up_bias[e]
        )
        gate, up = both.chunk(2, -1) if gate_up.shape[1] > down.shape[2] else (both, None)
        hidden = moe_reference.activate(gate, up, activation, 1.702, 7.0).double()
        y = expected_gemm(hidden, down[e], None, down_scale[e], down_bias[e])
        answer.index_add_(0, token, y if weight_input else y * weight)
    return answer


@instances(lambda each: getattr(each, "activation", "none") != "none")
def test_first_gemm_of_experts(instance):
    """Alone, so that the rounding of later stages hides nothing."""
    dtype, groups, tokens, k = DTYPES[instance.dtype], 7, 300, 9 * instance.tile_k + 16
    rows, inner = 5 * instance.tile[0] + 37, 2 * instance.tile_cols + (64 if has_blocks(instance) else 24)
    fp8, width = dtype.itemsize == 1, (1 + instance.gated) * inner

    def plan(x, x_scale, w, w_scale, bias, sizes, index, weights, out, name, activation):
        builder = Builder(card(0), (x, x_scale, w, w_scale, bias, sizes, index, weights, out), plan, (name, activation))
        down = Projection(w.reshaped((groups, x.shape[1], inner), w.strides), None, None)
        options = {"activation": activation, "gated": instance.gated, "clamp": {"alpha": 1.702, "limit": 7.0}}
        layer = Layer(x, index, weights, Projection(w, w_scale, bias), down, out, **options)
        chain.first_gemm(builder, layer, (x, x_scale), sizes, index, weights, out, name)
        return builder.finish(out)

    cases = [(k, False, pattern) for pattern in size_patterns(groups, rows)[2:]]
    cases += [(k, False, pattern) for pattern in size_patterns(groups, rows)[:1]]
    cases += [(16384, True, [9, 0, 0, 0, 0, 0, 70])] * is_accurate(instance)
    activations = itertools.cycle(ACTIVATIONS if instance.activation == "any" else [instance.activation])
    for (k, positive, pattern), activation in zip(cases, activations, strict=False):
        x, w, x_scale, w_scale = operands(instance, (tokens, k), (groups, width, k), operand, positive=positive)
        w_scale, bias = w_scale * 4 / (k if positive else k**0.5), torch.randn(groups, width, device="cuda")
        index = torch.randint(tokens, (rows,), dtype=torch.int32, device="cuda")
        sizes, weights = counts(pattern, "cuda"), torch.rand(rows, device="cuda") + 0.5
        out, check_guards = guarded((rows, inner), BF16 if fp8 else dtype, "cuda", pad=8)
        call(plan, (x, x_scale, w, w_scale, bias, sizes, index, weights, out), (instance.name, activation))
        gathered = dequantize(x, x_scale)[index] * weights[:, None]
        both, used = expected_grouped(gathered, w, None, w_scale, group_sizes=sizes, bias=bias)
        gate, up = both.chunk(2, -1) if instance.gated else (both, None)
        answer = moe_reference.activate(gate, up, activation, 1.702, 7.0)
        assert relative_error(out[used], answer[used]) < (ACCURATE if is_accurate(instance) else FAST)
        assert untouched(out[~used])
        check_guards()


@instances(lambda each: each.family == "decode" and each.stage == "up")
@pytest.mark.parametrize(("gated", "weight_input", "top_k"), [(True, False, 3), (False, True, 1), (True, True, 19)])
def test_decode_layer(instance, gated, weight_input, top_k):
    for tokens, hidden, inner in ((1, 2064, 48), (5, 80, 4112)):
        case = layer_case(
            DTYPES[instance.dtype],
            DTYPES[instance.w_dtype],
            tokens,
            hidden,
            inner,
            gated,
            top_k=top_k,
            blocks=instance.blockwise,
        )
        out, check_guards = guarded((tokens, hidden), F32, "cuda", pad=3)
        run_layer("decode", *case, "gelu", weight_input, out)
        assert relative_error(out, expected_layer(*case, "gelu", weight_input)) < ACCURATE
        check_guards()
