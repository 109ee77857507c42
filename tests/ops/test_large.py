"""Tensors of more than 2^31 elements, and more rows than a grid dimension holds.

A large operand repeats a small one, so the whole result is checked against a small answer. The period is prime:
an offset that wraps at a power of two lands on other values.
"""

import pytest
import torch
from support import BF16, E4M3, F32, bits, counts, expected_gemm, expected_quantized, expected_wgrad, integers, operand

import gemmsmith as gs

pytestmark = pytest.mark.gpu
large = pytest.mark.large

PERIOD = 251


def repeated(tensor, times):
    return bits(tensor).expand(times, *tensor.shape).flatten(0, 1).view(tensor.dtype)


def repeats_past_int32(tensor):
    return 2**31 // tensor.numel() + 2


def assert_repeats(actual, expected):
    assert actual.numel() >= expected.numel()
    expected = expected.to(actual.dtype)
    if actual.dtype == E4M3:
        actual, expected = bits(actual), bits(expected)
    assert (actual.view(-1, *expected.shape) == expected).all().item()


@pytest.mark.parametrize(("period", "times", "k"), [(11, 23831, 128), pytest.param(PERIOD, 1785, 7168, marks=large)])
def test_quantize(period, times, k):
    x = operand((period, k), BF16, "cuda")[0]
    for actual, expected in zip(gs.quantize_rowwise(repeated(x, times)), expected_quantized(x), strict=True):
        assert_repeats(actual, expected)


@large
@pytest.mark.parametrize(("n", "k"), [(64, 1024), (1024, 64), (8, 1023)], ids=["x", "result", "unaligned-x"])
def test_gemm_with_many_rows(n, k):
    (x, x_scale), (w, w_scale) = integers((PERIOD, k), E4M3, "cuda"), integers((n, k), E4M3, "cuda")
    expected = expected_gemm(x, w, x_scale, w_scale)
    times = min(repeats_past_int32(x), repeats_past_int32(expected))
    assert_repeats(gs.gemm(repeated(x, times), w, repeated(x_scale, times), w_scale), expected)


@large
@pytest.mark.parametrize("m", [2, 130])
def test_gemm_with_large_weights(m):
    (x, x_scale), (w, w_scale) = integers((m, 2048), E4M3, "cuda"), integers((8 * PERIOD, 2048), E4M3, "cuda")
    times = repeats_past_int32(w)
    y = gs.gemm(x, repeated(w, times), x_scale, repeated(w_scale, times))
    assert (y.view(m, times, -1) == expected_gemm(x, w, x_scale, w_scale).to(BF16)[:, None]).all().item()


@large
@pytest.mark.parametrize("padded", [False, True], ids=["stacked", "padded"])
@pytest.mark.parametrize(("n", "k"), [(64, 7168), (7168, 64)], ids=["x", "result"])
def test_grouped_with_many_rows(n, k, padded):
    """About 56000 tokens with eight experts each."""
    groups, times = 8, 224
    (x, x_scale), (w, w_scale) = integers((PERIOD, k), E4M3, "cuda"), integers((groups, n, k), E4M3, "cuda")
    rows = (groups, -1) if padded else (-1,)
    many, scales = repeated(x, groups * times).view(*rows, k), repeated(x_scale, groups * times).view(rows)
    y = gs.grouped_gemm(many, w, scales, w_scale, group_sizes=counts([PERIOD * times] * groups, "cuda"))
    for group, part in enumerate(y.view(groups, -1, n)):
        assert_repeats(part, expected_gemm(x, w[group], x_scale, w_scale[group]))


@large
@pytest.mark.parametrize("size", [1, 70])
def test_grouped_with_large_weights(size):
    (x, x_scale), (w, w_scale) = integers((3, size, 2048), E4M3, "cuda"), integers((3, 512, 2048), E4M3, "cuda")
    expected = torch.cat([expected_gemm(*group) for group in zip(x, w, x_scale, w_scale, strict=True)])
    times = repeats_past_int32(w)
    operands = (repeated(tensor, times) for tensor in (x.flatten(0, 1), w, x_scale.flatten(), w_scale))
    assert_repeats(gs.grouped_gemm(*operands, group_sizes=counts([size] * 3 * times, "cuda")), expected)


@large
@pytest.mark.parametrize(("m", "n", "k"), [(PERIOD, 8, 4096), (9, 1024, 2048)], ids=["x", "result"])
def test_wgrad(m, n, k):
    dy, x, sizes = integers((m, n), BF16, "cuda")[0], integers((m, k), BF16, "cuda")[0], counts([2, 0, m - 2], "cuda")
    expected = expected_wgrad(dy, x, group_sizes=sizes).to(F32)
    times = min(repeats_past_int32(x), repeats_past_int32(expected))
    dw = gs.grouped_gemm_wgrad(repeated(dy, times), repeated(x, times), group_sizes=repeated(sizes, times))
    assert_repeats(dw, expected)
