"""`gemm`, `grouped_gemm` and `grouped_gemm_wgrad` in FP8, against the float64 results of the unquantized operands."""

import random
from functools import partial
from unittest import mock

import pytest
import torch
from autograd_support import check_gradients, gradients, normal
from fp8_support import PRODUCT_ERROR, gemm, grouped_gemm, only_with_kernels  # noqa: F401
from support import (
    BF16,
    E4M3,
    F16,
    F32,
    assert_exact,
    assert_same_bits,
    counts,
    expected_wgrad,
    group_spans,
    guarded,
    relative_error,
    untouched,
)

import gemmsmith as gs
from gemmsmith._core.device import profile
from gemmsmith._core.view import View
from gemmsmith._ops.gemm import fp8_products
from gemmsmith.compat.torch import grouped_mm, scaled_grouped_mm

SIZES = [130, 0, 1, 256, 77]
ROWS = 500


def product(x, w, bias=0):
    return x @ w.mT + bias


def stacked(x, w, spans, bias=None):
    parts = [product(x[a:b], w[g], 0 if bias is None else bias[g]) for g, (a, b) in enumerate(spans)]
    return torch.cat([*parts, x.new_zeros(len(x) - spans[-1][1], w.shape[1])])


@pytest.mark.parametrize(("x_dtype", "w_dtype"), [(BF16, BF16), (F16, F16), (BF16, F32), (F32, F32)])
@pytest.mark.parametrize(
    ("n", "k", "transposed"), [(256, 384, False), (136, 264, True), (75, 203, False), (90, 70, True)]
)
def test_a_dense_product(device, x_dtype, w_dtype, n, k, transposed):
    x, w = normal(3, 90, k, device=device, dtype=x_dtype), normal(n, k, device=device, dtype=w_dtype)
    tensors = {"x": x, "w": w.T.contiguous().T if transposed else w, "bias": normal(n, device=device, dtype=w_dtype)}
    y = gemm(**tensors)
    assert y.dtype == x_dtype
    assert 0.02 < relative_error(y, product(*(each.double() for each in tensors.values()))) < PRODUCT_ERROR
    found = check_gradients(gemm, product, tensors, PRODUCT_ERROR)
    assert found["w"].stride() == tensors["w"].stride()


def test_all_three_products_are_those_of_the_quantized_operands(device):
    """The largest magnitude of every block is 448, so quantizing is a plain cast."""

    def operand(*shape):
        values = (100 * torch.randn(shape, device=device)).clamp(-448, 448).bfloat16()
        return values.masked_fill((torch.arange(shape[0])[:, None] - torch.arange(shape[1])).to(device) % 128 == 0, 448)

    x, w, dy = operand(256, 384), operand(128, 384), operand(256, 128)
    exact = {name: each.to(E4M3).double() for name, each in (("x", x), ("w", w))}
    found, expected = gradients(gemm, {"x": x, "w": w}, dy), gradients(product, exact, dy.to(E4M3))
    assert relative_error(gemm(x, w), product(**exact)) < 0.003
    assert all(relative_error(found[name], expected[name]) < 0.003 for name in exact)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("kind", ["group_sizes", "group_ends"])
def test_a_stacked_product(device, kind, transposed):
    groups = {kind: counts(SIZES, device) if kind == "group_sizes" else counts(SIZES, device).cumsum(0)}
    w = normal(5, 136, 264, device=device)
    tensors = {"x": normal(ROWS, 264, device=device), "w": w.mT.contiguous().mT if transposed else w}
    tensors["bias"] = normal(5, 136, device=device)
    formula = partial(stacked, spans=group_spans(ROWS, **groups))
    found = check_gradients(partial(grouped_gemm, **groups), formula, tensors, PRODUCT_ERROR)
    assert not found["w"][1].any() and not found["x"][sum(SIZES) :].any()


@pytest.mark.parametrize("sizes", [None, [140, 0, 33]])
def test_a_padded_product(device, sizes):
    tensors = {"x": normal(3, 140, 256, device=device), "w": normal(3, 136, 256, device=device)}
    valid = counts(sizes or [140] * 3, device)
    used = (torch.arange(140, device=device) < valid[:, None])[..., None]
    function = partial(grouped_gemm, group_sizes=sizes and valid)
    check_gradients(function, lambda x, w: product(x, w) * used, tensors, PRODUCT_ERROR)


def test_rows_in_no_group_and_other_groups_never_leak(device):
    x, w, dy = normal(ROWS, 256, device=device), normal(5, 128, 256, device=device), normal(ROWS, 128, device=device)
    function = partial(grouped_gemm, group_sizes=counts(SIZES, device))
    clean = gradients(function, {"x": x, "w": w}, dy)
    for each in (x, dy):
        each[sum(SIZES) :] = each[130] = torch.nan
    found, others = gradients(function, {"x": x, "w": w}, dy), torch.arange(ROWS, device=device) != 130
    assert_same_bits(found["w"][[0, 1, 3, 4]], clean["w"][[0, 1, 3, 4]])
    assert_same_bits(found["x"][others], clean["x"][others])
    assert found["w"][2].isnan().all()


def test_out_keeps_the_rows_in_no_group(device):
    x, w, sizes = normal(ROWS, 256, device=device), normal(5, 136, 256, device=device), counts(SIZES, device)
    out, check_guards = guarded((ROWS, 136), BF16, device, pad=8)
    assert grouped_gemm(x, w, group_sizes=sizes, out=out) is out
    assert_same_bits(out[: sum(SIZES)], grouped_gemm(x, w, group_sizes=sizes)[: sum(SIZES)])
    assert untouched(out[sum(SIZES) :])
    check_guards()


@pytest.mark.parametrize(("m", "n", "k"), [(0, 256, 256), (5, 0, 256), (5, 256, 0), (1, 1, 1), (5, 8, 0)])
@pytest.mark.parametrize("groups", [None, 0, 2])
def test_empty_and_tiny_sizes(device, groups, m, n, k):
    w = torch.ones(*[groups] * (groups is not None), n, k, dtype=BF16, device=device)
    tensors, dy = {"x": w.new_ones(m, k), "w": w}, w.new_ones(m, n)
    sizes = {} if groups is None else {"group_sizes": counts([m, 0][:groups], device)}
    plain = partial(gs.gemm if groups is None else gs.grouped_gemm, **sizes)
    assert_exact(plain(**tensors, precision="fp8"), plain(**tensors))
    for name, expected in gradients(plain, tensors, dy).items():
        assert_exact(gradients(partial(plain, precision="fp8"), tensors, dy)[name], expected)


def test_autocast_narrows_x_and_leaves_the_parameter_and_its_gradient_in_float32(device):
    x, w = torch.randn(200, 256, device=device), torch.randn(128, 256, device=device, requires_grad=True)
    with torch.autocast(device, BF16):
        y = gemm(x, w)
    assert_same_bits(y.detach(), gemm(x.bfloat16(), w.detach()))
    y.sum().backward()
    assert w.grad.dtype == F32 and (w.grad != w.grad.bfloat16()).any()


def test_x_is_kept_in_fp8(device):
    x, w, saved = normal(256, 256, device=device), normal(128, 256, device=device).requires_grad_(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        gemm(x, w)
    assert sum(each.nbytes for each in saved if each is not w) < 0.52 * x.nbytes


def test_there_is_no_second_derivative():
    x, w = (normal(rows, 16, device="cpu").requires_grad_() for rows in (4, 8))
    (dx,) = torch.autograd.grad(gemm(x, w).square().sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        dx.sum().backward()


@pytest.mark.parametrize("seed", range(4))
def test_the_weight_gradient_of_groups_of_any_size(device, seed):
    draw = random.Random(seed)
    sizes = counts([draw.choice([0, 1, -3, 127, 128, 129, draw.randrange(400)]) for _ in range(7)], device)
    dy, x = (normal(600, draw.randrange(60, 300), device=device) for _ in range(2))
    found = gs.grouped_gemm_wgrad(dy * 1e-9, x, group_sizes=sizes, precision="fp8")
    assert relative_error(found, expected_wgrad(dy * 1e-9, x, group_sizes=sizes)) < PRODUCT_ERROR
    assert not found[sizes <= 0].any()


@pytest.mark.parametrize("scaling", ["none", "tensor", "column", "group", "block"])
@pytest.mark.parametrize("transposed", [False, True])
def test_the_weight_gradient_of_quantized_operands_is_exact(device, scaling, transposed):
    sizes, codes, scales, values = counts(SIZES, device), [], [], []
    group = torch.arange(5, device=device).repeat_interleave(sizes)
    for width in (75, 136):
        whole = torch.randint(-2, 3, (ROWS, width), device=device).float()
        shape = {"column": (width,), "group": (5, 1, width), "block": (4, width)}.get(scaling, ())
        scale = torch.randint(-2, 2, shape, device=device).float().exp2()
        factors = scale[group, 0] if scaling == "group" else scale
        factors = scale.repeat_interleave(128, 0)[: len(group)] if scaling == "block" else factors
        values.append(whole[: len(group)] * (1 if scaling == "none" else factors))
        whole[len(group) :] = torch.nan
        codes.append(whole.T.contiguous().to(E4M3).T if transposed else whole.to(E4M3))
        scales.append(None if scaling == "none" else scale)
    expected, out = expected_wgrad(*values, group_sizes=sizes), torch.ones(5, 75, 136, device=device)
    found = gs.grouped_gemm_wgrad(*codes, *scales, group_ends=sizes.cumsum(0))
    assert found.dtype == BF16
    assert_exact(found, expected)
    assert gs.grouped_gemm_wgrad(*codes, *scales, group_sizes=sizes, out=out, accumulate=True) is out
    assert_exact(out, expected + 1)


@pytest.mark.parametrize("order", [(0, 1, 2), (1, 0, 2), (0, 2, 1)])
def test_a_weight_gradient_adds_to_a_buffer_in_any_order(device, order):
    """TMA adds to the first, and threads to the others."""
    dy, x = (torch.randint(-2, 3, (700, width), device=device).float() for width in (200, 264))
    sizes, shape = counts([300, 0, 129, 271], device), (4, 200, 264)
    before = torch.randint(-9, 9, [shape[dim] for dim in order], device=device).float().permute(order)
    out = gs.grouped_gemm_wgrad(dy.to(E4M3), x.to(E4M3), group_sizes=sizes, out=before.clone(), accumulate=True)
    assert out.stride() == before.stride()
    assert_exact(out, expected_wgrad(dy, x, group_sizes=sizes) + before)


def test_torchs_scaled_product_splits_k_without_widening(device):
    a, b = torch.randn(64, 300, device=device).to(E4M3), torch.randn(48, 300, device=device).to(E4M3).T
    scales, ends = (torch.ones(2 * size, device=device) for size in (64, 48)), counts([130, 300], device)
    with mock.patch.object(torch.Tensor, "bfloat16", side_effect=AssertionError):
        found = scaled_grouped_mm(a, b, *scales, ends)
    assert relative_error(found, expected_wgrad(a.T, b, group_ends=ends)) < 0.003


def test_its_scales_still_have_gradients(device):
    a, b = torch.randn(64, 300, device=device).to(E4M3), torch.randn(300, 48, device=device).to(E4M3)
    scale = torch.ones(64, device=device, requires_grad=True)
    found = scaled_grouped_mm(a, b, scale, torch.ones(48, device=device), counts([300], device), out_dtype=F32)
    found.sum().backward()
    assert relative_error(scale.grad, found.detach()[0].sum(1)) < 1e-5


def test_experts_as_torchtitan_writes_them(device):
    ends = counts(SIZES, device).cumsum(0).int()
    tensors = {"x": normal(ROWS, 256, device=device), "w": torch.randn(5, 128, 256, device=device)}
    check_gradients(
        lambda x, w: grouped_mm(x.bfloat16(), w.bfloat16().transpose(-2, -1), offs=ends, precision="fp8"),
        partial(stacked, spans=group_spans(ROWS, group_ends=ends)),
        tensors,
        PRODUCT_ERROR,
    )


def wrong_calls():
    x, w, sizes = normal(8, 32, device="cpu"), normal(16, 32, device="cpu"), counts([3, 5], "cpu")
    q, one, wgrad = x.to(E4M3), torch.ones(()), partial(gs.grouped_gemm_wgrad, group_sizes=sizes)
    return [
        (partial(gs.gemm, x, w, precision="fp4"), ValueError, "precision must be one of fp8"),
        (partial(gs.gemm, x, w, precision=True), TypeError, "precision must be a string"),
        (partial(gemm, x, w, w_scale=one), ValueError, "w_scale must be None"),
        (partial(gemm, x, w.to(E4M3)), TypeError, "quantizes w itself"),
        (partial(gemm, x, gs.PackedWeight.quantize(w, "int4")), TypeError, "not a PackedWeight"),
        (partial(gemm, q, w), TypeError, "x must be"),
        (partial(gemm, x, None), TypeError, "w must be a tensor"),
        (partial(gemm, x, w[:, :8]), ValueError, "same K"),
        (partial(gemm, x, w[None]), ValueError, r"w must be shaped \[N, K\]"),
        (partial(gemm, x, w, bias=one), ValueError, "bias must be shaped"),
        (partial(gemm, x, w, instance="none"), ValueError, "none"),
        (partial(grouped_gemm, x, w[None]), ValueError, "exactly one of group_sizes"),
        (partial(wgrad, x, x, one), ValueError, "dy_scale is for an operand that is already quantized"),
        (partial(wgrad, q, q, one, precision="fp8"), ValueError, "dy_scale must be None"),
        (partial(wgrad, q, q, None, torch.ones(2, 32)), ValueError, r"x_scale must be shaped \[32\], \[1, 32\]"),
        (partial(wgrad, q, x), TypeError, "x must be torch.float8_e4m3fn"),
    ]


@pytest.mark.parametrize(("call", "error", "message"), wrong_calls())
def test_a_wrong_call_is_refused(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("gpu", ["a100", "mi300x"])
def test_another_gpu_is_refused_by_name(gpu):
    x = View.contiguous(0, (8, 32), BF16, torch.device("cuda", 0))
    message = f"needs a Hopper GPU .* {profile(gpu).name} .* precision=None"
    with mock.patch.object(fp8_products, "card", lambda _: profile(gpu)), pytest.raises(RuntimeError, match=message):
        fp8_products.in_steps(x, print)


@pytest.mark.parametrize("factor", [30, 1e3, 1e6])
def test_large_channels_of_x_cost_the_others_no_accuracy(device, factor):
    """Columns of like size share a scale in the weight gradient, and these must not."""
    x, w, dy = normal(512, 256, device=device), normal(256, 256, device=device), normal(512, 256, device=device)
    x[:, ::50] *= factor
    found, expected = gradients(gemm, {"x": x, "w": w}, dy)["w"], dy.double().T @ x.double()
    errors = (found - expected).norm(dim=0) / expected.norm(dim=0)
    assert errors.mean() < PRODUCT_ERROR and errors.max() < 1.3 * PRODUCT_ERROR
