"""linear is at least as accurate as quantizing each row and multiplying."""

import random

import pytest
import torch
from support import (
    ACCURATE,
    BF16,
    E4M3,
    F16,
    F32,
    VIEWS,
    assert_exact,
    assert_refused,
    expected_gemm,
    expected_quantized,
    guarded,
    integer_bias,
    integers,
    label,
    operand,
    poison,
    relative_error,
    tolerance,
)

import gemmsmith as gs


def problem(m, n, k, device, dtype=BF16):
    """Keyword arguments with one exact answer, whether or not x is quantized: each row's scale is a power of two."""
    x, magnitudes = integers((m, k), F32, device)
    x[:, :1] = 3.5
    w, w_scale = integers((n, k), E4M3, device)
    return {"x": (x * magnitudes[:, None]).to(dtype), "w": w, "w_scale": w_scale, "bias": integer_bias((n,), device)}


def assert_accurate(y, x, w, w_scale, bias=None, *, margin, **quantization):
    """No further from the truth than exact arithmetic on the quantized x is, give or take the GEMM's own error."""
    bound = quantization.get("scale_ub", torch.inf)
    truth = expected_gemm(x.clamp(-bound, bound), w, None, w_scale, bias)
    q, scale = expected_quantized(x, **quantization)
    quantized_error = relative_error(expected_gemm(q, w, scale, w_scale, bias), truth)
    assert relative_error(y, truth) < quantized_error + margin


@pytest.mark.parametrize("dtype", [BF16, F16], ids=label)
@pytest.mark.parametrize("fast_accum", [True, False])
@pytest.mark.parametrize("shape", [(1, 1024, 2048), (16, 264, 1040), (64, 256, 1024), (300, 392, 528)], ids=label)
def test_accuracy(device, dtype, fast_accum, shape):
    m, n, k = shape
    x, (w, w_scale) = operand((m, k), dtype, device)[0], operand((n, k), E4M3, device)
    bias = 10 * torch.randn(n, device=device)
    y = gs.linear(x, w, w_scale, bias=bias, fast_accum=fast_accum)
    assert y.dtype == dtype
    assert_accurate(y, x, w, w_scale, bias, margin=tolerance(E4M3, fast_accum))


@pytest.mark.parametrize("m", [2, 130])
@pytest.mark.parametrize("scale_dtype", [F32, BF16], ids=label)
def test_a_static_scale_serves_every_row(device, scale_dtype, m):
    x, (w, w_scale) = torch.randn(m, 512, device=device).to(BF16), operand((256, 512), E4M3, device)
    scale = torch.tensor([0.003], device=device).to(scale_dtype)  # clips a fifth of the values
    q = (x.float() / scale.float()).clamp(-448, 448).to(E4M3)
    y = gs.linear(x, w, w_scale, input_scale=scale)
    assert relative_error(y, expected_gemm(q, w, scale.float().expand(m), w_scale, None)) < tolerance(E4M3)
    with pytest.raises(ValueError, match=r"input_scale.*scale_ub"):
        gs.linear(x, w, w_scale, input_scale=scale, scale_ub=1.0)


@pytest.mark.parametrize("m", [3, 12, 130])
def test_each_row_is_accurate_whatever_its_magnitude(device, m):
    x, (w, w_scale) = operand((m, 512), BF16, device)[0], operand((256, 512), E4M3, device)
    x[0] *= 2.0**40  # far outside float16's range
    x[1] *= 2.0**-10
    y = gs.linear(x, w, w_scale)
    for row in range(3):
        assert_accurate(y[row], x[row], w, w_scale, margin=tolerance(E4M3))


@pytest.mark.parametrize("m", [4, 200])
def test_long_positive_sums_are_promoted(device, m):
    x = operand((m, 16384), BF16, device, positive=True)[0]
    w, w_scale = operand((136, 16384), E4M3, device, positive=True)
    assert_accurate(gs.linear(x, w, w_scale, fast_accum=False), x, w, w_scale, margin=ACCURATE)


@pytest.mark.parametrize("m", [1, 12, 130])
def test_scale_ub_clips_outliers(device, m):
    x, (w, w_scale) = operand((m, 512), BF16, device)[0], operand((256, 512), E4M3, device)
    x[:, 7], x[:, 500] = 1000, -300
    for scale_ub in (2.0, torch.tensor([2.0], device=device)):
        y = gs.linear(x, w, w_scale, scale_ub=scale_ub)
        assert_accurate(y, x, w, w_scale, margin=tolerance(E4M3), scale_ub=2.0)


@pytest.mark.parametrize(
    "shape",
    [(0, 16, 32), (5, 0, 32), (5, 16, 0), (0, 0, 0), (1, 1, 1), (7, 15, 32), (3, 13653, 64), (130, 64, 33)],
    ids=label,
)
def test_empty_and_odd_shapes(device, shape):
    arguments = problem(*shape, device)
    assert_exact(gs.linear(**arguments), expected_gemm(**arguments))


@pytest.mark.parametrize("m", [6, 132])
def test_leading_dimensions_and_scale_forms(device, m):
    arguments = problem(m, 40, 96, device)
    x, w_scale = arguments["x"], arguments["w_scale"]
    for changes in (
        {"x": x[0]},
        {"x": x.view(2, -1, 96)},
        {"x": x.view(2, -1, 96).transpose(0, 1)},
        {"w_scale": None, "bias": None},
        {"w_scale": w_scale[:1]},
        {"w_scale": w_scale[:, None].to(BF16), "bias": arguments["bias"].to(F16)},
    ):
        assert_exact(gs.linear(**arguments | changes), expected_gemm(**arguments | changes))


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("m", [8, 144])
def test_views(device, view, m):
    plain = problem(m, 80, 160, device)
    expected = expected_gemm(**plain)
    for name in plain:
        assert_exact(gs.linear(**plain | {name: VIEWS[view](plain[name])}), expected)
    out = VIEWS[view](poison(expected.to(F32)))
    assert gs.linear(**plain, out=out) is out
    assert_exact(out, expected)


@pytest.mark.parametrize("m", [4, 200])
def test_out_may_be_x(device, m):
    arguments = problem(m, 512, 512, device)
    expected = expected_gemm(**arguments)
    assert_exact(gs.linear(**arguments, out=arguments["x"]), expected)


@pytest.mark.parametrize("m", [6, 140])
def test_rows_of_zeros_and_of_nan(device, m):
    arguments = problem(m, 72, 80, device)
    arguments["x"][1] = 0
    expected = expected_gemm(**arguments)
    poison(arguments["x"][0, 5:6])
    y = gs.linear(**arguments)
    assert y[0].isnan().all()
    assert_exact(y[1:], expected[1:])


@pytest.mark.parametrize("seed", range(3))
def test_random_calls(device, seed):
    random.seed(seed)
    for _ in range(10):
        m = random.randint(1, random.choice([4, 32, 300]))
        n, k = (random.choice([1, 16, 16]) * random.randint(1, 40) for _ in range(2))
        arguments = problem(m, n, k, device, random.choice([BF16, F16]))
        out, check_guards = guarded((m, n), random.choice([BF16, F16, F32]), device, pad=random.choice([0, 1, 8]))
        gs.linear(**arguments, out=out, fast_accum=random.random() < 0.5)
        assert_exact(out, expected_gemm(**arguments))
        check_guards()


REFUSALS = {
    "x-none": ({"x": None}, TypeError, "x"),
    "x-quantized": ({"x": lambda a: a["x"].to(E4M3)}, TypeError, "x"),
    "w-16-bit": ({"w": lambda a: a["w"].to(BF16)}, TypeError, "w"),
    "w-depth": ({"w": lambda a: a["w"][:, :16]}, ValueError, "w"),
    "w-device": ({"w": lambda a: a["w"].to("meta")}, ValueError, "w"),
    "w_scale-length": ({"w_scale": lambda a: a["w_scale"][:7]}, ValueError, "w_scale"),
    "bias-length": ({"bias": lambda a: a["bias"][:7]}, ValueError, "bias"),
    "scale_ub-zero": ({"scale_ub": 0.0}, ValueError, "scale_ub"),
    "scale_ub-vector": ({"scale_ub": lambda a: a["w_scale"]}, ValueError, "scale_ub"),
    "out-shape": ({"out": lambda a: a["x"].clone()}, ValueError, "out"),
    "out-dtype": ({"out": lambda a: a["w"].new_empty(6, 40)}, TypeError, "out"),
}


@pytest.mark.parametrize("case", REFUSALS)
def test_wrong_arguments(device, case):
    assert_refused(gs.linear, problem(6, 40, 32, device), *REFUSALS[case])
