"""Runs every GEMM instance of the manifest against float64, on ragged shapes and between guard bands."""

import functools
import itertools
from types import SimpleNamespace

import pytest
import torch
from instance_support import (
    DTYPES,
    LONG_K,
    PACKED,
    fuses_quantizing,
    gemms,
    group_sizes,
    instances,
    is_quantized,
    laid_out,
    operands,
    run_fused,
    size_patterns,
    variants,
)
from packed_support import FP4_GROUPS, GROUP_SIZES, every_fp4_value, packed, plain
from support import (
    ACCURATE,
    BF16,
    E4M3,
    F16,
    F32,
    FAST,
    assert_close,
    assert_exact,
    capture,
    counts,
    dequantize,
    expected_gemm,
    expected_grouped,
    expected_wgrad,
    guarded,
    integer_bias,
    integers,
    operand,
    poison,
    untouched,
)

import gemmsmith as gs
from gemmsmith._families.gemm import GemmInstance

pytestmark = pytest.mark.gpu


def shapes(instance):
    """N, K and the output's type: each way out of the kernel, with ragged edges and a ring that wraps round."""
    cols, step = instance.tile[1], instance.tile_k
    own = DTYPES[instance.dtype] if instance.dtype in ("bf16", "f16") else None
    odd = 3 if instance.family != "direct" else 8 if instance.w_dtype in PACKED else 16
    return [
        (2 * cols + 72, 17 * step + 16, own or BF16),
        (cols + 8 + 128 * instance.blockwise, step - 16, own or F16),
        (3 * cols + 13, 2 * step + odd, BF16),
        (cols + 4, 3 * step, F32),
    ]


def run_dense(instance, x, w, x_scale, w_scale, bias, out, /, **keywords):
    """Returns the result and the float64 answer."""
    if fuses_quantizing(instance):
        return run_fused(x, w, w_scale, bias, out, **keywords), expected_gemm(x, w, None, w_scale, bias)
    y = gs.gemm(x, w, x_scale, w_scale, bias=bias, out=out, **keywords)
    return y, expected_gemm(x, plain(w), x_scale, w_scale, bias)


def run_one_matrix(instance, x, w, x_scale, w_scale, out, /, **keywords):
    """With an instance of any kind. For a grouped one `w` has one group."""
    if instance.groups == "dense" and fuses_quantizing(instance):
        return run_fused(x, w, w_scale, None, out, **keywords)
    if instance.groups == "dense":
        return gs.gemm(x, w, x_scale, w_scale, out=out, **keywords)
    x, x_scale, rows = (
        each if each is None or instance.groups == "stacked" else each[None] for each in (x, x_scale, out)
    )
    gs.grouped_gemm(x, w, x_scale, w_scale, group_sizes=counts([len(out)], "cuda"), out=rows, **keywords)
    return out


def one_matrix(instance, m, n, k, *how, **keywords):
    """The operands for `run_one_matrix`, and the answer."""
    x, w, x_scale, w_scale = operands(
        instance, (m, k), (n, k) if instance.groups == "dense" else (1, n, k), *how, **keywords
    )
    x_scale = None if fuses_quantizing(instance) else x_scale
    answer = dequantize(x, x_scale) @ dequantize(plain(w), w_scale).reshape(n, k).T
    return (x, w, x_scale, w_scale), answer


@gemms("dense")
def test_dense_is_exact_on_whole_numbers(instance):
    rows = instance.tile[0]
    for m, (n, k, dtype) in zip((4 * rows + 5, 1, rows + 1, 3 * rows - 19 % rows), shapes(instance), strict=True):
        for group_size in group_sizes(instance):
            tensors = operands(instance, (m, k), (n, k), group_size)
            for keywords in variants(instance):
                out, check_guards = guarded((m, n), dtype, "cuda", pad=8)
                assert_exact(*run_dense(instance, *tensors, integer_bias((n,), "cuda", dtype), out, **keywords))
                check_guards()


@instances(lambda each: isinstance(each, GemmInstance) and each.groups == "dense" and each.w_dtype == "e4m3")
def test_every_fp8_code_is_read_exactly(instance):
    """Each row holds one code, so that NaN and infinity stay in their own."""
    codes = torch.zeros(256, 256, dtype=torch.uint8, device="cuda")
    codes.diagonal().copy_(torch.arange(256))
    x_type, w_type = DTYPES[instance.dtype], DTYPES[instance.w_dtype]
    ones = torch.ones(256, 256, device="cuda")
    cases = [(ones.to(x_type), codes.view(w_type)), *[(codes.view(x_type), ones.to(w_type))] * (x_type.itemsize == 1)]
    scales = (ones[:, :2], ones[:2, :2]) if instance.blockwise else (None, None)
    for x, w in cases:
        out = guarded((256, 256), F32, "cuda")[0]
        y, answer = run_dense(instance, x, w, *scales, None, out, instance=instance.name)
        torch.testing.assert_close(y.double(), answer, rtol=0, atol=0, equal_nan=True)


@gemms("dense", "stacked", "padded")
def test_error_of_long_sums(instance):
    m, n, k = instance.tile[0] + 3, 264, 16384
    for positive in (False, True) if instance.is_accurate else (False,):
        tensors, answer = one_matrix(instance, m, n, k, 128, whole=False, positive=positive)
        y = run_one_matrix(instance, *tensors, guarded((m, n), BF16, "cuda")[0], instance=f"{instance.name}/1")
        assert_close(y, answer, ACCURATE if instance.is_accurate else FAST)


@gemms("dense", "stacked", "padded", only=lambda each: each.w_dtype in PACKED)
def test_packed_weights_are_widened_as_documented(instance):
    """Times the identity, so that every weight shows alone: each code in each place, under scales that round."""
    dtype, k, leading = DTYPES[instance.dtype], 384, () if instance.groups == "dense" else (1,)
    cases = [
        packed((*leading, 264, k), PACKED[instance.w_dtype], dtype, "cuda", size) for size in group_sizes(instance)
    ]
    if instance.w_dtype == "pe4m3":
        bits = (torch.arange(264, device="cuda")[:, None] + torch.arange(k, device="cuda")).to(torch.uint8)
        codes = bits.masked_fill(bits & 127 == 127, 0).view(E4M3).view(*leading, 264, k)
        cases.append(gs.PackedWeight(codes, torch.ones(codes.shape[:-1], device="cuda"), format="fp8", dtype=dtype))
        cases[-1].expected = codes.float()
    for w in cases:
        x, out = torch.eye(k, dtype=dtype, device="cuda"), guarded((k, 264), F32, "cuda")[0]
        assert_exact(run_one_matrix(instance, x, w, None, None, out, instance=instance.name), w.expected.view(264, k).T)


@gemms("dense", "stacked", "padded", only=lambda each: each.w_dtype in FP4_GROUPS)
def test_every_fp4_code_is_exact_under_every_scale(instance):
    dtype, leading = DTYPES[instance.dtype], () if instance.groups == "dense" else (1,)
    w, answer = every_fp4_value(instance.w_dtype, dtype, "cuda", leading)
    x, out = torch.eye(len(answer), dtype=dtype, device="cuda"), guarded(answer.shape, F32, "cuda")[0]
    y = run_one_matrix(instance, x, w, None, None, out, instance=instance.name)
    torch.testing.assert_close(y, answer, rtol=0, atol=0, equal_nan=True)


@functools.lru_cache(maxsize=2)
def longest_case(axes):
    """Shared by the instances of one kind."""
    instance = SimpleNamespace(**dict(axes))
    sizes = group_sizes(instance)
    cases = [one_matrix(instance, 19, 136, 128 * 9, size) for size in sizes]
    cases += [one_matrix(instance, 19, 136, LONG_K, size) for size in sizes[:2]]
    if instance.dtype == "i8":
        # Partial sums near 2^28 that cancel, which float32 would round, and the largest sum of all.
        x, w, x_scale, w_scale = cases[-1][0]
        x.bitwise_and_(127)
        w.bitwise_and_(127)[..., LONG_K // 2 :].neg_()
        x[0], w[..., 0, :] = -128, -128
        cases[-1] = cases[-1][0], dequantize(x, x_scale) @ dequantize(w, w_scale).reshape(136, LONG_K).T
    for (_, w, *_), _ in cases:
        vars(w).pop("expected", None)
    return cases


@gemms("dense", "stacked", "padded", only=is_quantized)
def test_an_odd_number_of_blocks_and_the_longest_sums_are_exact(instance):
    axes = {name: getattr(instance, name) for name in ("dtype", "w_dtype", "layout", "blockwise")}
    axes["groups"] = "dense" if instance.groups == "dense" else "stacked"
    for (tensors, answer), keywords in itertools.product(longest_case(tuple(axes.items())), variants(instance)):
        out, check_guards = guarded(answer.shape, F32, "cuda", pad=8)
        assert_exact(run_one_matrix(instance, *tensors, out, **keywords), answer)
        check_guards()


@gemms("stacked", "padded")
def test_grouped_is_exact_with_any_counts(instance):
    groups, stacked = 7, instance.groups == "stacked"
    rows = (5 if stacked else 2) * instance.tile[0] + 37
    leading = (rows,) if stacked else (groups, rows)
    patterns = size_patterns(groups, rows)
    for turn, (n, k, dtype) in enumerate(shapes(instance)):
        x, w, x_scale, w_scale = operands(instance, (*leading, k), (groups, n, k), GROUP_SIZES[turn])
        bias = integer_bias((groups, n), "cuda", dtype)
        for i, pattern in enumerate(patterns if turn == 0 else patterns[turn + 2 :][:1]):
            sizes = counts(pattern, "cuda", (torch.int32, torch.int64)[i % 2])
            given = {"group_ends": sizes.cumsum(0)} if stacked and i % 3 == 2 else {"group_sizes": sizes}
            answer, used = expected_grouped(x, plain(w), x_scale, w_scale, bias=bias, **given)
            spoilt = laid_out(x.float().masked_fill(~used[..., None], torch.nan).to(x.dtype), instance.layout[0] == "n")
            unused = ~used[..., None] if instance.blockwise else ~used
            arguments = (spoilt, w, None if x_scale is None else x_scale.masked_fill(unused, torch.nan), w_scale)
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
        tensors = operands(instance, (rows, k) if instance.groups == "stacked" else (groups, 24, k), (groups, n, k), 64)
        operator, expected = gs.grouped_gemm, lambda *tensors, **given: expected_grouped(*tensors, **given)[0]
    graph, result = capture(lambda: operator(*tensors, group_sizes=sizes, instance=instance.name))
    for pattern in ({0: 3, 255: 140, 256: 1, 299: 301}, {7: 9, 280: 9000}):
        sizes.copy_(counts([pattern.get(group, 0) for group in range(groups)], "cpu"))
        poison(result)
        graph.replay()
        assert_exact(result, expected(*map(plain, tensors), group_sizes=sizes))


@gemms("dense", only=lambda each: each.family == "wgmma" and each.dtype in ("e4m3", "i8"))
def test_a_gemm_that_starts_beside_its_quantizer_reads_nothing_stale(instance):
    """In a graph, each replay finds the scratch of the last, whose rows were of another size."""
    for m, k in ((40, 16384), (1500, 4096)):
        _, w, _, w_scale = operands(instance, (1, k), (512, k), whole=False)
        x, out = torch.empty(m, k, dtype=BF16, device="cuda"), torch.empty(m, 512, dtype=BF16, device="cuda")
        run = functools.partial(run_fused, x.normal_(), w, w_scale, None, out, instance.name)
        run()
        graph, _ = capture(run)
        for size in (1000, 1, 1000):
            x.normal_(0, size)
            graph.replay()
            first = out.clone()
            graph.replay()
            assert first.isfinite().all() and torch.equal(first, out)
