"""quantize_rowwise gives the bits of its documented formula."""

import math
import random

import pytest
import torch
from support import (
    BF16,
    E4M3,
    E5M2,
    F16,
    F32,
    VIEWS,
    assert_refused,
    assert_same_bits,
    bits,
    counts,
    dequantize,
    expected_blocks,
    expected_quantized,
    guarded,
    label,
    poison,
    poison_freed_memory,
    relative_error,
    untouched,
)

import gemmsmith as gs


def activations(shape, dtype, device):
    """Rows whose magnitudes differ widely, some of them under the floor of the scale."""
    magnitudes = torch.randint(-14, 9, (*shape[:-1], 1), dtype=F32).exp2()
    return (torch.randn(shape) * magnitudes).to(dtype).to(device)


def assert_quantized(result, x, **options):
    for actual, expected in zip(result, expected_quantized(x, **options), strict=True):
        assert_same_bits(actual, expected)


@pytest.mark.parametrize("source", [BF16, F16, F32], ids=label)
@pytest.mark.parametrize("dtype", [E4M3, E5M2], ids=label)
def test_every_width(device, source, dtype):
    for k in (1, 7, 16, 128, 1000, 1024, 2880, 4099, 8192, 14336, 32768, 65544, 300_001):
        x = activations((3 if k > 8192 else 19, k), source, device)
        assert_quantized(gs.quantize_rowwise(x, dtype=dtype), x, dtype=dtype)


@pytest.mark.parametrize("dtype", [E4M3, E5M2], ids=label)
def test_rounding_is_that_of_a_true_division(device, dtype):
    """Every bfloat16 maximum meets every smaller value, so each tie occurs."""
    magnitudes = torch.arange(0x3880, 0x4080, dtype=torch.int16).view(BF16)
    maxima = magnitudes[-128:, None]
    x = torch.cat([magnitudes, -magnitudes]).clamp(-maxima, maxima).to(device)
    assert_quantized(gs.quantize_rowwise(x, dtype=dtype), x, dtype=dtype)


@pytest.mark.parametrize("shape", [(96,), (2, 5, 96), (2, 3, 4, 40), (0, 128), (0, 0), (5, 0), (2, 0, 8)], ids=label)
def test_any_rank_and_zero_sizes(device, shape):
    x = activations(shape, BF16, device)
    assert_quantized(gs.quantize_rowwise(x), x)


@pytest.mark.parametrize("k", [5, 512, 4104, 70_001])
def test_the_maximum_may_lie_anywhere(device, k):
    x = torch.ones(4, k, dtype=BF16)
    x[range(4), [0, k // 2, k - 2, k - 1]] = -100
    assert_quantized(gs.quantize_rowwise(x.to(device)), x.to(device))


def test_a_row_of_zeros_has_the_floor_scale(device):
    x = activations((3, 256), BF16, device)
    x[1] = 0
    q, scale = gs.quantize_rowwise(x)
    assert not bits(q[1]).any()
    assert scale[1].item() == pytest.approx(1 / 512 / 448)


@pytest.mark.parametrize("k", [33, 1024, 16384])
@pytest.mark.parametrize(("dtype", "size"), [(torch.int8, 1e-5), (E4M3, 1e-9), (E5M2, 1e-13), (E4M3, 1e-33)], ids=label)
def test_without_a_floor_tiny_rows_are_as_accurate_as_others(device, dtype, size, k):
    def error(x, **options):
        return relative_error(dequantize(*gs.quantize_rowwise(x, dtype=dtype, **options)), x)

    x = torch.randn(64, k, device=device)
    assert error(x * size, min_amax=0) == pytest.approx(error(x), rel=0.01)
    assert error(x * size) > 0.3


@pytest.mark.parametrize("min_amax", [0, 1e-6, 3.0])
def test_min_amax_is_the_floor_of_rows_and_blocks(device, min_amax):
    x = activations((300, 264), BF16, device) / 2**14
    x[1], x[128:256, :128] = 0, 0
    for scale_ub in (math.inf, 1e-3):
        options = {"min_amax": min_amax, "scale_ub": scale_ub}
        assert_quantized(gs.quantize_rowwise(x, **options), x, **options)
    for rows in (1, 128):
        result = gs.quantize_blockwise(x, block=(rows, 128), min_amax=min_amax)
        for actual, expected in zip(result, expected_blocks(x, rows, min_amax=min_amax), strict=True):
            assert_same_bits(actual, expected)
        assert not bits(result[0][1]).any()


@pytest.mark.parametrize("quantize", [gs.quantize_rowwise, gs.quantize_blockwise])
@pytest.mark.parametrize(("floor", "error"), [(-1.0, ValueError), (math.nan, ValueError), (None, TypeError)])
def test_a_wrong_min_amax_is_refused(quantize, floor, error):
    assert_refused(quantize, {"x": torch.ones(2, 8)}, {"min_amax": floor}, error, "min_amax")


@pytest.mark.parametrize("k", [33, 1024, 16384])
@pytest.mark.parametrize("scale_ub", [None, 2.0])
def test_special_values_stay_in_their_row(device, k, scale_ub):
    x = activations((8, k), BF16, device)
    x[1, k - 1], x[2, 0], x[4, 3], x[5, 7], x[6] = math.nan, math.nan, math.inf, -math.inf, -0.0
    q, scale = gs.quantize_rowwise(x, scale_ub=scale_ub)
    assert scale.isnan().nonzero().flatten().tolist() == [1, 2]
    assert_quantized((q, scale), x, scale_ub=scale_ub or math.inf)


@pytest.mark.parametrize("dtype", [E4M3, E5M2], ids=label)
@pytest.mark.parametrize("bound", [1e-4, 0.3, 1200.0])
def test_scale_ub_caps_the_maximum_and_larger_values_saturate(device, dtype, bound):
    x = activations((40, 520), BF16, device) * 16
    for scale_ub in (bound, torch.tensor(bound, device=device), torch.tensor([bound], device=device)):
        assert_quantized(gs.quantize_rowwise(x, dtype=dtype, scale_ub=scale_ub), x, dtype=dtype, scale_ub=bound)


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("shape", [(37, 256), (3, 5, 72)], ids=label)
def test_views(device, view, shape):
    x = activations(shape, BF16, device)
    assert_quantized(gs.quantize_rowwise(VIEWS[view](x)), x)
    out = tuple(VIEWS[view](poison(tensor)) for tensor in expected_quantized(x))
    gs.quantize_rowwise(x, out=out)
    assert_quantized(out, x)


def test_leading_dimensions_that_do_not_flatten(device):
    x = activations((4, 6, 64), BF16, device)
    for view in (x.transpose(0, 1), x[:, :5], x[:1].expand(3, 6, 64)):
        assert_quantized(gs.quantize_rowwise(view), view)


def check_valid_rows(x, valid_rows, valid):
    """`valid` masks the rows that count. The others hold NaN, and are zero or untouched in the result."""
    expected = expected_quantized(x)
    x = x.masked_fill(~valid[..., None], math.nan)
    poison_freed_memory(x.device)
    allocated = gs.quantize_rowwise(x, valid_rows=valid_rows)
    out, guards = zip(*(guarded(tensor.shape, tensor.dtype, x.device) for tensor in expected), strict=True)
    gs.quantize_rowwise(x, valid_rows=valid_rows, out=out)
    for fresh, given, answer, check_guards in zip(allocated, out, expected, guards, strict=True):
        assert torch.equal(bits(fresh)[valid], bits(answer)[valid])
        assert torch.equal(bits(given)[valid], bits(answer)[valid])
        assert not bits(fresh)[~valid].any()
        assert untouched(bits(given)[~valid])
        check_guards()


@pytest.mark.parametrize("k", [100, 4096])
@pytest.mark.parametrize(
    ("count", "dtype"),
    [(0, torch.int32), (13, torch.int32), (13, torch.int64), (-4, torch.int32), (2**32 + 1, torch.int64)],
    ids=label,
)
def test_one_valid_count_covers_flattened_rows(device, k, count, dtype):
    valid = torch.arange(30, device=device).view(3, 10) < count
    check_valid_rows(activations((3, 10, k), BF16, device), counts([count], device, dtype), valid)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=label)
def test_a_valid_count_for_each_matrix(device, dtype):
    valid_rows = counts([[0, 9, 4], [-1, 100, 1]], device, dtype)
    valid = torch.arange(9, device=device) < valid_rows[..., None]
    x = activations((2, 3, 9, 264), BF16, device)
    check_valid_rows(x, valid_rows, valid)
    check_valid_rows(x, VIEWS["transposed"](valid_rows), valid)


@pytest.mark.parametrize("seed", range(4))
def test_random_calls(device, seed):
    random.seed(seed)
    for _ in range(10):
        shape = random.randint(1, 70), random.choice([1, 8, 128]) * random.randint(1, 70)
        x = activations(shape, random.choice([BF16, F16, F32]), device)
        options = {"dtype": random.choice([E4M3, E5M2]), "scale_ub": random.choice([0.5, 1e9])}
        q, check_q = guarded(shape, options["dtype"], device, random.choice([0, 5, 16]), random.choice([0, 1]))
        scale, check_scale = guarded(shape[:1], F32, device)
        result = gs.quantize_rowwise(random.choice([torch.clone, *VIEWS.values()])(x), out=(q, scale), **options)
        assert result[0] is q
        assert result[1] is scale
        assert_quantized(result, x, **options)
        check_q()
        check_scale()


def pair(arguments, q_shape=(6, 32), q_dtype=E4M3, scale_shape=(6,), scale_dtype=F32):
    x = arguments["x"]
    return x.new_empty(q_shape, dtype=q_dtype), x.new_empty(scale_shape, dtype=scale_dtype)


REFUSALS = {
    "x-list": ({"x": [[1.0]]}, TypeError, "x"),
    "x-integer": ({"x": lambda a: a["x"].int()}, TypeError, "x"),
    "x-quantized": ({"x": lambda a: a["x"].to(E4M3)}, TypeError, "x"),
    "x-scalar": ({"x": lambda a: a["x"][0, 0]}, ValueError, "x"),
    "dtype": ({"dtype": BF16}, TypeError, "dtype"),
    "scale_ub-zero": ({"scale_ub": 0.0}, ValueError, "scale_ub"),
    "scale_ub-negative": ({"scale_ub": -1.0}, ValueError, "scale_ub"),
    "scale_ub-nan": ({"scale_ub": math.nan}, ValueError, "scale_ub"),
    "scale_ub-text": ({"scale_ub": "1"}, TypeError, "scale_ub"),
    "scale_ub-vector": ({"scale_ub": lambda a: a["x"].new_ones(2, dtype=F32)}, ValueError, "scale_ub"),
    "valid_rows-number": ({"valid_rows": 3}, TypeError, "valid_rows"),
    "valid_rows-float": ({"valid_rows": lambda a: a["x"].new_ones(1)}, TypeError, "valid_rows"),
    "valid_rows-shape": ({"valid_rows": lambda a: counts([1, 2], a["x"].device)}, ValueError, "valid_rows"),
    "valid_rows-device": ({"valid_rows": counts([1], "meta")}, ValueError, "valid_rows"),
    "out-single": ({"out": lambda a: pair(a)[0]}, TypeError, "out"),
    "out-q-shape": ({"out": lambda a: pair(a, q_shape=(6, 16))}, ValueError, "out"),
    "out-q-dtype": ({"out": lambda a: pair(a, q_dtype=BF16)}, TypeError, "out"),
    "out-scale-shape": ({"out": lambda a: pair(a, scale_shape=(5,))}, ValueError, "out"),
    "out-scale-dtype": ({"out": lambda a: pair(a, scale_dtype=BF16)}, TypeError, "out"),
    "out-conflict": ({"out": pair, "dtype": E5M2}, (TypeError, ValueError), "out|dtype"),
}


@pytest.mark.parametrize("case", REFUSALS)
def test_wrong_arguments(device, case):
    assert_refused(gs.quantize_rowwise, {"x": activations((6, 32), BF16, device)}, *REFUSALS[case])
