"""Gradients of the matrix products."""

import math
from functools import partial

import pytest
import torch
from autograd_support import LAYER_ERROR, PRODUCT_ERROR, check_gradients, gradients, normal
from support import (
    BF16,
    F16,
    F32,
    assert_same_bits,
    counts,
    expected_wgrad,
    group_spans,
    label,
    operand,
    relative_error,
)

import gemmsmith as gs


def product(x, w, bias=0, x_scale=1, w_scale=1):
    return (x * x_scale) @ (w * w_scale).mT + bias


def stacked_product(x, w, bias, spans, x_scale=None, w_scale=None):
    x, w = (each if scale is None else each * scale[..., None] for each, scale in ((x, x_scale), (w, w_scale)))
    parts = [product(x[start:end], w[group], bias[group]) for group, (start, end) in enumerate(spans)]
    return torch.cat([*parts, x.new_zeros(len(x) - spans[-1][1], w.shape[1])])


@pytest.mark.parametrize("dtype", [BF16, F16], ids=label)
@pytest.mark.parametrize(("rows", "n", "k"), [((200,), 136, 264), ((3, 50), 77, 131), ((), 520, 512)], ids=label)
@pytest.mark.parametrize("transposed", [False, True])
def test_gemm(device, rows, n, k, dtype, transposed):
    shapes = {"x": (*rows, k), "w": (n, k), "bias": (n,)}
    tensors = {name: normal(*shape, device=device, dtype=dtype) for name, shape in shapes.items()}
    if transposed:
        tensors["w"] = tensors["w"].T.contiguous().T
    found = check_gradients(gs.gemm, product, tensors, PRODUCT_ERROR)
    assert found["w"].stride() == tensors["w"].stride()


@pytest.mark.parametrize("out_dtype", [None, F32], ids=label)
@pytest.mark.parametrize("transposed", [False, True])
def test_gemm_with_constant_scales(device, out_dtype, transposed):
    (x, x_scale), (w, w_scale) = operand((2, 40, 96), BF16, device), operand((72, 96), BF16, device)
    check_gradients(
        lambda x, w: gs.gemm(x, w, x_scale, w_scale[:, None], out_dtype=out_dtype),
        lambda x, w: product(x, w, 0, x_scale[..., None], w_scale[:, None]),
        {"x": x, "w": w.T.contiguous().T if transposed else w},
        PRODUCT_ERROR,
    )


@pytest.mark.parametrize("shape", [(0, 8, 16), (4, 0, 16), (4, 8, 0)], ids=label)
def test_empty_products(device, shape):
    m, n, k = shape
    x, w, sizes = normal(m, k, device=device), normal(2, n, k, device=device), counts([m, 0], device)
    upstream = torch.ones(m, n, device=device)
    for function in (lambda x, w: gs.gemm(x, w[0]), lambda x, w: gs.grouped_gemm(x, w, group_sizes=sizes)):
        found = gradients(function, {"x": x, "w": w}, upstream)
        assert (found["x"].shape, found["w"].shape) == (x.shape, w.shape)
        assert not found["x"].any() and not found["w"].any()


def test_a_gradient_that_is_one_number_repeated(device):
    x, w = normal(70, 64, device=device).requires_grad_(), normal(2, 48, 64, device=device).requires_grad_()
    (gs.gemm(x, w[0]).sum() + gs.grouped_gemm(x, w, group_sizes=counts([0, 70], device)).sum()).backward()
    assert relative_error(x.grad, w.detach().double().sum((0, 1)).expand(70, 64)) < PRODUCT_ERROR
    assert relative_error(w.grad, x.detach().double().sum(0).expand(2, 48, 64)) < PRODUCT_ERROR


@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("rows", "keyword", "values"),
    [
        (3268, "group_sizes", [162, 0, 2577, 446, 0, 83]),
        (32, "group_ends", [8, 16]),
        (90, "group_sizes", [30, -5, 2**31 - 1, 7]),
        (90, "group_ends", [30, 10, -1, 70]),
    ],
)
def test_stacked_groups(device, rows, keyword, values, transposed, scaled):
    (x, x_scale), (w, w_scale) = operand((rows, 72), BF16, device), operand((len(values), 104, 72), BF16, device)
    groups, scales = {keyword: counts(values, device)}, {"x_scale": x_scale, "w_scale": w_scale} if scaled else {}
    spans = group_spans(rows, **groups)
    found = check_gradients(
        lambda **tensors: gs.grouped_gemm(**tensors, **groups, **scales),
        lambda **tensors: stacked_product(**tensors, spans=spans, **scales),
        {"x": x, "w": w.mT.contiguous().mT if transposed else w, "bias": normal(len(w), 104, device=device)},
        PRODUCT_ERROR,
    )
    empty = [start == end for start, end in spans]
    assert not found["x"][spans[-1][1] :].any()
    assert not found["w"][empty].any() and not found["bias"][empty].any()


@pytest.mark.parametrize("sizes", [None, [50, 0, 17, 99, -3]])
@pytest.mark.parametrize("transposed", [False, True])
def test_padded_groups(device, sizes, transposed):
    (x, x_scale), (w, w_scale) = operand((5, 50, 72), F16, device), operand((5, 40, 72), F16, device)
    used = (torch.arange(50, device=device) < counts(sizes or [50] * 5, device)[:, None])[..., None]
    group_sizes = sizes and counts(sizes, device)
    check_gradients(
        lambda x, w, bias: gs.grouped_gemm(x, w, x_scale, w_scale, bias=bias, group_sizes=group_sizes),
        lambda x, w, bias: product(x, w, bias[:, None], x_scale[..., None], w_scale[..., None]) * used,
        {"x": x, "w": w.mT.contiguous().mT if transposed else w, "bias": normal(5, 40, device=device, dtype=F32)},
        PRODUCT_ERROR,
    )


@pytest.mark.parametrize("stacked", [True, False])
def test_nan_in_unused_rows_reaches_no_gradient(device, stacked):
    rows, unused = ((40,), slice(25, None)) if stacked else ((2, 40), (slice(None), slice(20, None)))
    shapes = {"x": (*rows, 32), "w": (2, 24, 32), "bias": (2, 24)}
    tensors = {name: normal(*shape, device=device) for name, shape in shapes.items()}
    upstream = normal(*rows, 24, device=device)

    def function(**tensors):
        return gs.grouped_gemm(**tensors, group_sizes=counts([20, 5], device))

    clean = gradients(function, tensors, upstream)
    tensors["x"][unused] = upstream[unused] = math.nan
    for name, found in gradients(function, tensors, upstream).items():
        assert_same_bits(found, clean[name])


@pytest.mark.parametrize("name", ["x", "w", "bias"])
def test_one_gradient_of_a_product_alone_is_the_same(device, name):
    sizes = counts([9, 20], device)
    for function, rows, groups in (
        (gs.gemm, (40,), ()),
        (partial(gs.grouped_gemm, group_sizes=sizes), (40,), (2,)),
        (partial(gs.grouped_gemm, group_sizes=sizes), (2, 20), (2,)),
    ):
        shapes = {"x": (*rows, 32), "w": (*groups, 24, 32), "bias": (*groups, 24)}
        tensors = {key: normal(*shape, device=device) for key, shape in shapes.items()}
        upstream = normal(*rows, 24, device=device)
        alone = gradients(partial(function, **tensors), {name: tensors[name]}, upstream)
        assert_same_bits(alone[name], gradients(function, tensors, upstream)[name])


def test_weight_gradients_have_gradients(device):
    sizes = counts([40, 0, 50], device)
    check_gradients(
        lambda dy, x: gs.grouped_gemm_wgrad(dy, x, group_sizes=sizes),
        lambda dy, x: expected_wgrad(dy, x, group_sizes=sizes),
        {"dy": normal(100, 48, device=device), "x": normal(100, 56, device=device)},
        PRODUCT_ERROR,
    )


def test_second_derivatives(device):
    sizes, bias = counts([40, 0, 50], device), torch.zeros(3, 48, device=device)

    def slope(function):
        def of(x, w):
            with torch.enable_grad():
                return torch.autograd.grad(function(x.requires_grad_(), w).square().sum(), x, create_graph=True)[0]

        return of

    check_gradients(
        slope(lambda x, w: gs.grouped_gemm(x, w, group_sizes=sizes) + gs.gemm(x, w[1])),
        slope(lambda x, w: stacked_product(x, w, bias, group_spans(100, sizes)) + product(x, w[1])),
        {"x": normal(100, 56, device=device), "w": normal(3, 48, 56, device=device)},
        LAYER_ERROR,
    )
