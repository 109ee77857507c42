"""The contract of gemm."""

import math
import random

import pytest
import torch
from support import (
    ACCURATE,
    BF16,
    E4M3,
    E5M2,
    F16,
    F32,
    FAST,
    INPUT_DTYPES,
    VIEWS,
    assert_close,
    assert_exact,
    assert_refused,
    expected_gemm,
    guarded,
    integer_bias,
    integers,
    label,
    operand,
    poison,
    tolerance,
)

import gemmsmith as gs


def problem(m, n, k, device, x_dtype=E4M3, w_dtype=E4M3):
    """Keyword arguments whose answer is exact in float32."""
    x, x_scale = integers((m, k), x_dtype, device)
    w, w_scale = integers((n, k), w_dtype, device)
    return {"x": x, "w": w, "x_scale": x_scale, "w_scale": w_scale, "bias": integer_bias((n,), device)}


@pytest.mark.parametrize(("x_dtype", "w_dtype"), INPUT_DTYPES, ids=label)
@pytest.mark.parametrize("fast_accum", [True, False])
@pytest.mark.parametrize("shape", [(1, 1024, 2048), (16, 264, 1040), (129, 392, 528), (600, 520, 256)], ids=label)
def test_accuracy(device, x_dtype, w_dtype, fast_accum, shape):
    m, n, k = shape
    (x, x_scale), (w, w_scale) = operand((m, k), x_dtype, device), operand((n, k), w_dtype, device)
    bias = 10 * torch.randn(n, device=device)
    y = gs.gemm(x, w, x_scale, w_scale, bias=bias, fast_accum=fast_accum)
    assert y.dtype == (F16 if x_dtype == F16 else BF16)
    assert y.is_contiguous()
    assert_close(y, expected_gemm(x, w, x_scale, w_scale, bias), tolerance(x_dtype, fast_accum))


@pytest.mark.parametrize(("x_dtype", "w_dtype"), INPUT_DTYPES, ids=label)
@pytest.mark.parametrize("m", [4, 200])
def test_long_positive_sums_are_promoted(device, x_dtype, w_dtype, m):
    x, x_scale = operand((m, 16384), x_dtype, device, positive=True)
    w, w_scale = operand((136, 16384), w_dtype, device, positive=True)
    y = gs.gemm(x, w, x_scale, w_scale, fast_accum=x_dtype.itemsize == 2)  # the option concerns FP8 alone
    assert_close(y, expected_gemm(x, w, x_scale, w_scale), ACCURATE)


@pytest.mark.parametrize("out_dtype", [BF16, F16, F32], ids=label)
@pytest.mark.parametrize("bias_dtype", [BF16, F16, F32], ids=label)
@pytest.mark.parametrize("m", [3, 150])
def test_bias_is_added_in_float32_and_rounded_once(device, out_dtype, bias_dtype, m):
    arguments = problem(m, 72, 256, device)
    arguments["x_scale"] *= 37  # products and bias both need more bits than a 16-bit type has
    arguments["bias"] = (torch.randint(-(2**15), 2**15, (72,)) / 256).to(bias_dtype).to(device)
    y = gs.gemm(**arguments, out_dtype=out_dtype)
    assert y.dtype == out_dtype
    assert_exact(y, expected_gemm(**arguments))


SCALE_FORMS = {
    "none": lambda scale: None,
    "scalar": lambda scale: scale.new_full((), 0.5),
    "one-element": lambda scale: scale.new_full((1,), 2.0),
    "column": lambda scale: scale[..., None],
    "expanded": lambda scale: scale.new_full((), 4.0).expand(scale.shape),
    "bfloat16": lambda scale: scale.to(BF16),
    "float16": lambda scale: scale.to(F16),
}


@pytest.mark.parametrize("form", SCALE_FORMS)
@pytest.mark.parametrize("dtype", [E4M3, BF16], ids=label)
def test_scale_forms(device, form, dtype):
    for m in (5, 140):
        plain = problem(m, 88, 64, device, dtype, dtype)
        for names in (["x_scale"], ["w_scale"], ["x_scale", "w_scale"]):
            arguments = plain | {name: SCALE_FORMS[form](plain[name]) for name in names}
            assert_exact(gs.gemm(**arguments), expected_gemm(**arguments))


@pytest.mark.parametrize("leading", [(), (2, 5), (3, 1, 4), (2, 0)], ids=str)
def test_leading_dimensions(device, leading):
    arguments = problem(1, 40, 96, device)
    arguments["x"], arguments["x_scale"] = integers((*leading, 96), E4M3, device)
    assert_exact(gs.gemm(**arguments), expected_gemm(**arguments))


def test_leading_dimensions_that_do_not_flatten(device):
    arguments = problem(1, 40, 96, device)
    x, x_scale = integers((4, 6, 96), E4M3, device)
    for view in (lambda t: t.transpose(0, 1), lambda t: t[:, :5], lambda t: t[:1].expand(3, *t.shape[1:])):
        arguments |= {"x": view(x), "x_scale": view(x_scale)}
        expected = expected_gemm(**arguments)
        assert_exact(gs.gemm(**arguments), expected)
        out = poison(expected.new_empty(expected.shape[1], expected.shape[0], 40, dtype=BF16)).transpose(0, 1)
        gs.gemm(**arguments, out=out)
        assert_exact(out, expected)


@pytest.mark.parametrize("dtype", [E4M3, BF16], ids=label)
@pytest.mark.parametrize(
    "shape",
    [(0, 16, 32), (5, 0, 32), (5, 16, 0), (300, 15, 0), (0, 0, 0), (1, 1, 1), (7, 15, 32), (200, 15, 32),
     (3, 13653, 64), (70, 13653, 48), (130, 64, 33), (9, 24, 1001)],
    ids=label,
)  # fmt: skip
def test_empty_and_odd_shapes(device, dtype, shape):
    arguments = problem(*shape, device, dtype, dtype)
    assert_exact(gs.gemm(**arguments), expected_gemm(**arguments))
    out, check_guards = guarded(shape[:2], F32, device)
    arguments["bias"] = None
    gs.gemm(**arguments, out=out)
    assert_exact(out, expected_gemm(**arguments))
    check_guards()


def test_every_row_count_of_a_narrow_layer(device):
    arguments = problem(300, 32, 4096, device)
    expected = expected_gemm(**arguments)
    for m in range(1, 301):
        rows = {name: arguments[name][:m] for name in ("x", "x_scale")}
        assert_exact(gs.gemm(**arguments | rows), expected[:m])


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(8352, 1536, 4096), (8193, 1280, 512), (128, 1280, 8192)], ids=label)
def test_model_sized_problems(shape):
    m, n, k = shape
    (x, x_scale), (w, w_scale) = operand((m, k), E4M3, "cuda"), operand((n, k), E4M3, "cuda")
    assert_close(gs.gemm(x, w, x_scale, w_scale), expected_gemm(x, w, x_scale, w_scale), FAST)


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("dtype", [E4M3, BF16], ids=label)
@pytest.mark.parametrize("m", [8, 144])
def test_views(device, view, dtype, m):
    plain = problem(m, 80, 160, device, dtype, dtype)
    expected = expected_gemm(**plain)
    for names in (["x"], ["w"], ["x_scale", "w_scale", "bias"], plain):
        assert_exact(gs.gemm(**plain | {name: VIEWS[view](plain[name]) for name in names}), expected)
    out = VIEWS[view](poison(expected.to(BF16)))
    assert gs.gemm(**plain, out=out) is out
    assert_exact(out, expected)


@pytest.mark.parametrize("m", [4, 2048])
@pytest.mark.parametrize("name", ["x", "w", "x_scale", "w_scale", "bias"])
def test_out_may_overlap_an_input(device, name, m):
    arguments = problem(m, 512, 512, device, BF16, BF16)
    expected, shared = expected_gemm(**arguments), arguments[name]
    storage = shared.new_empty(max(m, 512) * 512)
    arguments[name] = storage[: shared.numel()].view_as(shared).copy_(shared)
    assert_exact(gs.gemm(**arguments, out=storage[: m * 512].view(m, 512)), expected)


@pytest.mark.parametrize("m", [6, 140])
def test_nan_stays_in_its_row_and_column(device, m):
    arguments = problem(m, 72, 80, device)
    expected = expected_gemm(**arguments)
    poison(arguments["x"][2, :1])
    poison(arguments["w"][5, :1])
    expected[2], expected[:, 5] = math.nan, math.nan
    y = gs.gemm(**arguments, out_dtype=F32)
    assert torch.equal(y.isnan(), expected.isnan())
    assert_exact(y.nan_to_num(), expected.nan_to_num())


@pytest.mark.parametrize("max_sms", [1, 3, 10_000])
@pytest.mark.parametrize("shape", [(2, 1000, 512), (100, 264, 4096), (700, 520, 128)], ids=label)
def test_max_sms_keeps_the_result(device, max_sms, shape):
    arguments = problem(*shape, device)
    assert_exact(gs.gemm(**arguments, max_sms=max_sms), expected_gemm(**arguments))


@pytest.mark.parametrize("seed", range(6))
def test_random_calls(device, seed):
    random.seed(seed)
    for _ in range(10):
        m = random.randint(1, random.choice([16, 400]))
        n, k = (random.choice([1, 16, 16]) * random.randint(1, 40) for _ in range(2))
        arguments = problem(m, n, k, device, *random.choice(INPUT_DTYPES))
        name = random.choice(list(arguments))
        arguments[name] = random.choice(list(VIEWS.values()))(arguments[name])
        arguments |= dict.fromkeys(random.sample(["x_scale", "w_scale", "bias"], random.randint(0, 2)))
        out_dtype, pad, offset = random.choice([BF16, F16, F32]), random.choice([0, 1, 8]), random.choice([0, 0, 1])
        out, check_guards = guarded((m, n), out_dtype, device, pad, offset)
        gs.gemm(**arguments, out=out, fast_accum=random.random() < 0.5)
        assert_exact(out, expected_gemm(**arguments))
        check_guards()


def empty(*shape, dtype=F32):
    return lambda arguments: arguments["x"].new_empty(shape, dtype=dtype)


REFUSALS = {  # of a problem with M = 6, N = 256, K = 384
    "x-list": ({"x": [[1.0]]}, TypeError, "x"),
    "x-float32": ({"x": empty(6, 384), "w": empty(256, 384)}, TypeError, "x"),
    "x-scalar": ({"x": empty(dtype=E4M3), "x_scale": None}, ValueError, "x"),
    "uint8": ({"x": empty(6, 384, dtype=torch.uint8), "w": empty(256, 384, dtype=torch.uint8)}, TypeError, "x|w"),
    "mixed-widths": ({"x": empty(6, 384, dtype=BF16)}, TypeError, "x|w"),
    "mixed-16-bit": ({"x": empty(6, 384, dtype=BF16), "w": empty(256, 384, dtype=F16)}, TypeError, "x|w"),
    "w-none": ({"w": None}, TypeError, "w"),
    "w-e5m2": ({"w": empty(256, 384, dtype=E5M2)}, TypeError, "w"),
    "w-rank": ({"w": empty(1, 256, 384, dtype=E4M3)}, ValueError, "w"),
    "w-depth": ({"w": empty(256, 368, dtype=E4M3)}, ValueError, "w"),
    "w-device": ({"w": lambda a: a["w"].to("meta")}, ValueError, "w"),
    "x_scale-number": ({"x_scale": 2.0}, TypeError, "x_scale"),
    "x_scale-float64": ({"x_scale": empty(6, dtype=torch.float64)}, TypeError, "x_scale"),
    "x_scale-length": ({"x_scale": empty(5)}, ValueError, "x_scale"),
    "x_scale-block": ({"x_scale": empty(6, 3)}, ValueError, "x_scale"),
    "x_scale-device": ({"x_scale": torch.empty(6, device="meta")}, ValueError, "x_scale"),
    "w_scale-integer": ({"w_scale": empty(256, dtype=torch.int32)}, TypeError, "w_scale"),
    "w_scale-length": ({"w_scale": empty(255)}, ValueError, "w_scale"),
    "w_scale-block": ({"w_scale": empty(2, 3)}, ValueError, "w_scale"),
    "bias-integer": ({"bias": empty(256, dtype=torch.int32)}, TypeError, "bias"),
    "bias-length": ({"bias": empty(6)}, ValueError, "bias"),
    "bias-matrix": ({"bias": empty(6, 256)}, ValueError, "bias"),
    "bias-device": ({"bias": torch.empty(256, device="meta")}, ValueError, "bias"),
    "out-list": ({"out": []}, TypeError, "out"),
    "out-dtype": ({"out": empty(6, 256, dtype=E4M3)}, TypeError, "out"),
    "out-shape": ({"out": empty(256, 6)}, ValueError, "out"),
    "out-device": ({"out": torch.empty(6, 256, device="meta")}, ValueError, "out"),
    "out-self-overlap": ({"out": lambda a: a["bias"].clone().expand(6, 256)}, ValueError, "out"),
    "out-conflict": ({"out": empty(6, 256), "out_dtype": BF16}, ValueError, "out_dtype"),
    "out_dtype": ({"out_dtype": torch.float64}, TypeError, "out_dtype"),
    "instance": ({"instance": "no_such_kernel"}, ValueError, "instance"),
    "max_sms-zero": ({"max_sms": 0}, ValueError, "max_sms"),
    "max_sms-fraction": ({"max_sms": 1.5}, (TypeError, ValueError), "max_sms"),
}


@pytest.mark.parametrize("case", REFUSALS)
def test_wrong_arguments(device, case):
    assert_refused(gs.gemm, problem(6, 256, 384, device), *REFUSALS[case])


def test_an_error_says_what_came_and_what_is_needed(device):
    arguments = problem(6, 40, 32, device) | {"bias": torch.zeros(39, device=device)}
    with pytest.raises(ValueError, match=r"(?s)(?=.*\bbias\b)(?=.*\b39\b)(?=.*\b40\b)"):
        gs.gemm(**arguments)
