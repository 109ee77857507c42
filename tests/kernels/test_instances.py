"""Runs every GEMM instance of the manifest against float64, on ragged shapes and between guard bands."""

import functools
import itertools
from types import SimpleNamespace

import pytest
import torch
from instance_support import DTYPES, LONG_K, gemms, instances, is_quantized
from packed_support import FP4_GROUPS, every_fp4_value, packed, plain
from support import (
    BF16,
    E4M3,
    F32,
    assert_exact,
    capture,
    counts,
    dequantize,
    expected_grouped,
    expected_wgrad,
    guarded,
    integers,
    poison,
)

import gemmsmith as gs
from gemmsmith._families.gemm import GemmInstance
from gemmsmith._tools.check.gemms import (
    check_dense,
    check_grouped,
    check_long_sums,
    check_long_wgrad,
    check_wgrad,
    one_matrix,
    run_dense,
    run_fused,
    run_one_matrix,
    variants,
)
from gemmsmith._tools.check.kinds import PACKED, group_sizes, operands

pytestmark = pytest.mark.gpu


@gemms("dense")
def test_dense_is_exact_on_whole_numbers(instance):
    check_dense(instance)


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
    check_long_sums(instance)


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


@functools.cache
def int4_of_every_size(group_size, leading):
    """Each block of 128 x 256 has scales of one size and either sign, and every second one has zero points."""
    exponents = torch.tensor([[-125, -7, 0], [-121, 1, -122], [-63, -1, 100], [-130, -64, -60]], device="cuda")
    blocks = torch.arange(12, device="cuda").view(4, 3)
    exponents, blocks = (
        each.repeat_interleave(128, 0).repeat_interleave(256 // group_size, 1) for each in (exponents, blocks)
    )
    generator = torch.Generator("cuda").manual_seed(group_size)
    draw = functools.partial(torch.randint, generator=generator, device="cuda")
    factors = draw(128, 256, blocks.shape).double() / 128 * (draw(1024, blocks.shape) - 300).sign()
    scale = (factors * exponents.double().exp2()).to(BF16)
    codes, zero_point = draw(-8, 8, (512, 768)).to(torch.int8), draw(-8, 8, blocks.shape) * (blocks % 2)
    tensors = (each.view(*leading, 512, -1) for each in (codes, scale, zero_point))
    w = gs.PackedWeight(*tensors, format="int4", group_size=group_size, dtype=BF16)
    scale, zero_point = (each.double().repeat_interleave(group_size, 1) for each in (scale, zero_point))
    offset = (-zero_point * scale).to(BF16).double()
    values = (codes * scale / 64 + (offset / 64).to(BF16)).to(BF16).double() * 64
    assert ((values == w.dequantize().view(512, 768)) | (scale.abs() < 2.0**-120)).all()
    return w, values


@gemms("dense", "stacked", "padded", only=lambda each: (each.dtype, each.w_dtype) == ("bf16", "pi4"))
def test_int4_is_exact_under_scales_of_every_size(instance):
    """Each height of x takes another main loop. All round the tiniest weights alike, at a 64th of their size."""
    for group_size, m in itertools.product((32, 64, 128), (8, 16, 31, 64, 768)):
        w, values = int4_of_every_size(group_size, () if instance.groups == "dense" else (1,))
        picked = torch.arange(m, device="cuda") * 101 % 768
        x, out = torch.eye(768, dtype=BF16, device="cuda")[picked], guarded((m, 512), F32, "cuda")[0]
        assert_exact(run_one_matrix(instance, x, w, None, None, out, instance=instance.name), values.T[picked])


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
    check_grouped(instance)


@gemms("k_grouped")
def test_wgrad_is_exact_with_any_counts(instance):
    check_wgrad(instance)


@gemms("k_grouped")
def test_wgrad_error_of_long_sums(instance):
    check_long_wgrad(instance)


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
