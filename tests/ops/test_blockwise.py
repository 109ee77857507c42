"""Block-scaled FP8 through every operator. test_instances.py runs each of its kernels."""

import random

import pytest
import torch
from moe_support import FP8_ERROR, expected_layer, routed_tokens
from support import (
    ACCURATE,
    BF16,
    E4M3,
    E5M2,
    F16,
    F32,
    VIEWS,
    assert_close,
    assert_exact,
    assert_refused,
    assert_same_bits,
    block_scales,
    capture,
    counts,
    dequantize,
    expected_blocks,
    expected_gemm,
    expected_grouped,
    guarded,
    integer_bias,
    integers,
    label,
    operand,
    poison,
    relative_error,
)
from target import INSTANCES, TARGET

import gemmsmith as gs
from gemmsmith import moe
from gemmsmith._core import settings
from gemmsmith._core.device import profile
from gemmsmith._ops.moe import sorted_path


def problem(x_shape, w_shape, device):
    """Keyword arguments with one exact answer."""
    x, w = (integers(shape, E4M3, device)[0] for shape in (x_shape, w_shape))
    scales = {"x_scale": block_scales(x, 1), "w_scale": block_scales(w, 128)}
    return {"x": x, "w": w, **scales, "bias": integer_bias(w_shape[:-1], device)}


@pytest.mark.parametrize("dtype", [BF16, F16, F32], ids=label)
@pytest.mark.parametrize("rows", [1, 128])
@pytest.mark.parametrize("shape", [(1, 1), (130, 384), (3, 257, 131), (2, 2, 5, 4104), (0, 128), (4, 0)], ids=label)
def test_quantized_bytes_follow_the_formula(device, shape, rows, dtype):
    x = (torch.randn(shape) * torch.randn(*shape[:-1], 1).mul(2).exp()).to(device, dtype)
    x[..., 128:256] = 0
    expected = expected_blocks(x, rows)
    for view in (lambda each: each, *VIEWS.values()) if x.numel() else (lambda each: each,):
        out = tuple(view(poison(each.clone())) for each in expected)
        assert gs.quantize_blockwise(view(x), block=(rows, 128), out=out) == out
        for result in (out, gs.quantize_blockwise(view(x), block=(rows, 128))):
            for actual, wanted in zip(result, expected, strict=True):
                assert_same_bits(actual, wanted)


def test_nan_stays_in_its_block(device):
    x = torch.randn(256, 256, device=device)
    x[3, 200] = torch.nan
    assert gs.quantize_blockwise(x)[1].isnan().nonzero().tolist() == [[3, 1]]
    assert gs.quantize_blockwise(x, block=(128, 128))[1].isnan().nonzero().tolist() == [[0, 1]]


def test_random_shapes_are_exact(device):
    for _ in range(30):
        m, n, k = (random.choice([0, *[round(2 ** random.uniform(0, most))] * 9]) for most in (10, 10, 11))
        p = problem((m, k), (n + 129, k), device)
        assert_exact(gs.gemm(**p, out_dtype=F32), expected_gemm(**p) if k else p["bias"].expand(m, -1))


@pytest.mark.parametrize("m", [3, 200])
@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("scale_dtype", [F32, BF16], ids=label)
def test_scales_in_any_order_and_type(device, scale_dtype, view, m):
    p = problem((2, m, 400), (264, 400), device)
    moved = p | {name: VIEWS[view](p[name].to(scale_dtype)) for name in ("x_scale", "w_scale")}
    assert_exact(gs.gemm(**moved), expected_gemm(**p))


@pytest.mark.slow
@pytest.mark.parametrize("m", [2, 150])
def test_a_sum_as_long_as_a_vocabulary(device, m):
    x, w = (operand((rows, 128256), E4M3, device, positive=True)[0] for rows in (m, 136))
    scales = block_scales(x, 1) * 0.7, block_scales(w, 128) * 1.3
    assert_close(gs.gemm(x, w, *scales), expected_gemm(x, w, *scales), ACCURATE)


@pytest.mark.parametrize("leading", [(9,), (700,), (4, 150)], ids=label)
def test_groups(device, leading):
    p = problem((*leading, 272), (4, 200, 272), device)
    sizes = counts([leading[-1] // 3, 0, leading[-1] // 2, 1], device)
    answer, used = expected_grouped(**p, group_sizes=sizes)
    p["x_scale"][~used] = torch.nan
    assert_exact(gs.grouped_gemm(**p, group_sizes=sizes), answer)


@pytest.mark.parametrize("dtype", [BF16, F16], ids=label)
@pytest.mark.parametrize("m", [1, 14, 300])
def test_linear_is_as_accurate_as_quantizing_each_block(device, m, dtype):
    x = torch.randn(m, 656, device=device).to(dtype)
    x[:, :128] *= 30
    w, w_scale = expected_blocks(torch.randn(392, 656, device=device) * torch.rand(656, device=device), 128)
    truth, (q, scale) = expected_gemm(x, w, None, w_scale), expected_blocks(x, 1)
    limit = relative_error(expected_gemm(q, w, scale, w_scale), truth) + ACCURATE
    assert relative_error(gs.nn.Linear(w, w_scale)(x), truth) < limit
    assert relative_error(gs.linear(x, w, w_scale.to(BF16)), expected_gemm(x, w, None, w_scale.to(BF16))) < 1.1 * limit


def layer_weights(device, hidden, inner, gated=True):
    """Every block has a magnitude of its own, so that a wrong scale shows."""
    tensors = {}
    for name, shape in (("gate_up", (5, inner * (1 + gated), hidden)), ("down", (5, hidden, inner))):
        values = torch.randn(shape, device=device)
        values = dequantize(values, block_scales(values, 128)).float() / shape[2] ** 0.5
        tensors[name], tensors[f"{name}_scale"] = expected_blocks(values, 128)
    return tensors


def dequantized(w):
    return {name: dequantize(w[name], w[f"{name}_scale"]) for name in ("gate_up", "down")}


@pytest.mark.parametrize("tokens", [2, 40, 900])
@pytest.mark.parametrize(
    ("inner", "gated", "options"),
    [
        (256, True, {}),
        (192, True, {"weight_input": True}),
        (200, True, {}),
        (144, True, {"interleaved": True}),
        (272, False, {"activation": "relu2"}),
    ],
)
def test_experts(device, tokens, inner, gated, options):
    w, inputs = layer_weights(device, 400, inner, gated), routed_tokens(max(tokens, 40), 400, 5, 2, device)
    parts = zip(*(each.split(tokens) for each in inputs), strict=True)
    result = torch.cat([moe.experts(*part, **w, **options) for part in parts])
    assert relative_error(result, expected_layer(*inputs, **dequantized(w), **options)) < FP8_ERROR


@pytest.mark.gpu
@pytest.mark.skipif(TARGET.arch != "sm_90a", reason="only Hopper has a first GEMM that quantizes")
@pytest.mark.parametrize("plain", [True, False], ids=["plain", "weighted with a bias"])
def test_quantizing_in_the_first_gemm_changes_no_bit(plain, monkeypatch):
    """So the number of tokens, which decides whether it does, cannot change a token's result."""
    w, inputs = layer_weights("cuda", 400, 384), routed_tokens(900, 400, 5, 2, "cuda")
    options = {} if plain else {"weight_input": True, "gate_up_bias": torch.randn(5, 768, device="cuda")}
    results = []
    for rows in (0, 10**6):
        monkeypatch.setattr(sorted_path, "QUANTIZING_ROWS", rows)
        launched = []
        with settings.change(on_launch=launched.append, batch_invariant=True):
            results.append(moe.experts(*inputs, **w, **options))
        assert any("gated_silu_quantize" in name for name in launched) == (rows == 0)
    assert_same_bits(*results)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [3, 300])
def test_a_graph_of_experts_skips_padding(tokens):
    w, (x, ids, weights) = layer_weights("cuda", 256, 128), routed_tokens(tokens, 256, 5, 2, "cuda")
    layer, valid = gs.Experts(**w), counts([tokens], "cuda")
    whole, (out, check_guards) = layer(x, ids, weights), guarded(x.shape, BF16, "cuda")
    graph, _ = capture(lambda: layer(x, ids, weights, valid_tokens=valid, out=out))
    x[2:] = torch.nan
    valid.fill_(2)
    poison(out)
    graph.replay()
    assert_same_bits(out[:2], whole[:2])
    assert out[2:].isnan().all()
    check_guards()


REFUSALS = {
    "x_scale-rows": ({"x_scale": lambda a: a["x_scale"][:, 0]}, ValueError, "x_scale"),
    "x_scale-none": ({"x_scale": None}, ValueError, "x_scale"),
    "w_scale-transposed": ({"w_scale": lambda a: a["w_scale"].T}, ValueError, "w_scale|x_scale"),
    "w_scale-integers": ({"w_scale": lambda a: a["w_scale"].int()}, TypeError, "w_scale"),
    "x-e5m2": ({"x": lambda a: a["x"].view(E5M2)}, TypeError, "x"),
}


@pytest.mark.parametrize("case", REFUSALS)
def test_wrong_arguments(device, case):
    assert_refused(gs.gemm, problem((4, 384), (256, 384), device), *REFUSALS[case])


def test_an_instance_for_row_scales_is_refused(device):
    instances = profile("h100").instances if device == "cpu" else INSTANCES
    name = next(each.name for each in instances if "_dense_e4m3_nt_" in each.name and not each.blockwise)
    assert_refused(gs.gemm, problem((4, 384), (256, 384), device), {"instance": name}, ValueError, "block scales")


def test_no_rows_with_a_scale_each_are_no_blocks(device):
    x, w = (torch.ones(rows, 64, device=device).to(E4M3) for rows in (5, 0))
    assert gs.gemm(x, w, torch.ones(5, device=device), torch.ones(0, 1, device=device)).shape == (5, 0)


def test_other_refusals(device):
    p = problem((4, 384), (256, 384), device)
    with pytest.raises(ValueError, match="input_scale"):
        gs.linear(p["x"].to(BF16), p["w"], p["w_scale"], input_scale=torch.ones(1, device=device))
    with pytest.raises(ValueError, match="block"):
        gs.quantize_blockwise(p["x"].float(), block=(64, 64))
