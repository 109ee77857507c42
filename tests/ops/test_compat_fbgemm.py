"""FBGEMM's functions against their contracts in float64 and, on a GPU that has it, against MSLK itself."""

import importlib
import inspect
import math

import pytest
import torch
from moe_support import HALF_ERROR, expected_activation, expected_layer, expert_weights, routed_tokens
from support import (
    ACCURATE,
    BF16,
    E4M3,
    E5M2,
    F16,
    F32,
    FAST,
    assert_exact,
    assert_refused,
    assert_same_bits,
    bits,
    capture,
    counts,
    dequantize,
    expected_gemm,
    expected_grouped,
    expected_quantized,
    expected_wgrad,
    integer_bias,
    integers,
    label,
    operand,
    poison,
    relative_error,
    untouched,
)
from torch.utils._pytree import tree_leaves, tree_map_only

from gemmsmith.compat import fbgemm

SIZES, N, K, WIDTH = [40, 0, 130, 7], 256, 512, 1024  # MSLK's stages need such a width


def long(values, device):
    return counts(values, device, torch.int64)


def sorted_pairs(device, tokens=40, experts=16):
    scores = torch.rand(tokens, experts, device=device)
    expert, token = scores.argmax(1).sort(stable=True)
    return token.int(), expert.int(), scores


# Quantizers


@pytest.mark.parametrize("shape", [(2, 5, 72), (0, 128), (0, 0), (5, 0)], ids=label)
def test_quantizers(device, shape):
    x, limit = torch.randn(shape, device=device).to(BF16), torch.tensor([1.5], device=device)
    for found, expected in (
        (fbgemm.quantize_fp8_per_row(x), expected_quantized(x)),
        (fbgemm.quantize_fp8_per_row(x, long([1], device), limit, E5M2), expected_quantized(x, E5M2, 1.5)),
        (fbgemm.quantize_fp8_row(x, limit, use_triton=False), expected_quantized(x, E4M3, 1.5)),
    ):
        for ours, answer in zip(found, expected, strict=True):
            assert_same_bits(ours, answer)


def test_quantizing_jagged_rows_with_padding(device):
    x, valid = torch.randn(2, 2, 6, 20, device=device), long([6, 0, 3, 1], device)
    used = (torch.arange(6, device=device) < valid.view(2, 2, 1))[..., None]
    expected = expected_quantized(torch.nn.functional.pad(x * used, (0, 12)) + 0.0)
    found = fbgemm.quantize_fp8_row(x.where(used, math.nan), None, valid, True, torch.device("cpu"), 16)
    for ours, answer in zip(found, expected, strict=True):
        assert_same_bits(ours, answer.cpu())


# Products


@pytest.mark.parametrize("scale_shape", [(6,), (2, 3), (6, 1), (2, 3, 1)], ids=label)
def test_rowwise(device, scale_shape):
    (x, x_scale), (w, w_scale) = integers((2, 3, 33), E4M3, device), integers((15, 33), E4M3, device)
    bias, out = integer_bias((15,), device, BF16), poison(torch.empty(2, 3, 15, dtype=BF16, device=device))
    arguments, answer = (x, w, x_scale.view(scale_shape), w_scale[None]), expected_gemm(x, w, x_scale, w_scale, bias)
    assert fbgemm.f8f8bf16_rowwise_out(*arguments, out, bias) is None
    assert_exact(out, answer)
    assert_same_bits(fbgemm.f8f8bf16_rowwise(*arguments, bias, False), out)


def test_batched_and_dynamic(device):
    (x, x_scale), (w, w_scale) = integers((3, 9, 32), E4M3, device), integers((3, 24, 32), E4M3, device)
    bias, sizes = integer_bias((3, 24), device), long([9, 0, 4], device)
    out = torch.empty(3, 9, 24, dtype=BF16, device=device)
    assert fbgemm.f8f8bf16_rowwise_batched(x, w, x_scale.flatten(), w_scale, bias, output=out) is out
    assert_exact(out, expected_grouped(x, w, x_scale, w_scale, bias=bias)[0])
    found = fbgemm.f8f8bf16_rowwise_grouped_dynamic(x, w, x_scale, w_scale, sizes)
    assert_exact(found, expected_grouped(x, w, x_scale, w_scale, group_sizes=sizes)[0])
    found = fbgemm.bf16bf16bf16_grouped_dynamic(x.to(BF16), w.to(BF16), sizes)
    assert_exact(found, expected_grouped(x, w, group_sizes=sizes)[0])


@pytest.mark.parametrize("dtype", [E4M3, BF16, F16], ids=label)
def test_lists(device, dtype):
    name, count = ("f8f8bf16_rowwise_grouped", 4) if dtype == E4M3 else ("bf16bf16bf16_grouped", 2)
    x, x_scale = zip(*(integers(shape, dtype, device) for shape in ((5, 32), (0, 16), (9, 7))), strict=True)
    w, w_scale = zip(*(integers((12, each.shape[1]), dtype, device) for each in x), strict=True)
    lists = (x, w, x_scale, w_scale)[:count]
    found = getattr(fbgemm, name)(*lists)
    for ours, group in zip(found, zip(*lists, strict=True), strict=True):
        assert_exact(ours, expected_gemm(*group))
    assert_same_bits(getattr(fbgemm, f"{name}_cat")(*lists), torch.cat(found))
    w[0].requires_grad_()
    assert_same_bits(getattr(fbgemm, f"{name}_cat")(*lists).detach(), torch.cat(found))


def test_stacked_and_its_gradients(device):
    (x, x_scale), (w, w_scale) = integers((20, 32), E4M3, device), integers((3, 24, 32), E4M3, device)
    sizes, dy = long([9, 0, 6], device), integers((20, 24), BF16, device)[0]
    found = fbgemm.f8f8bf16_rowwise_grouped_stacked(x, w, x_scale, w_scale, sizes)
    assert_exact(found, expected_grouped(x, w, x_scale, w_scale, group_sizes=sizes)[0])

    x, w, out = x.to(BF16), w.to(BF16), poison(torch.empty_like(dy))
    assert fbgemm.bf16bf16bf16_grouped_stacked(x, w, sizes, out, 8) is out
    assert_exact(out[:15], expected_grouped(x, w, group_sizes=sizes)[0][:15])
    assert untouched(out[15:])
    assert_exact(fbgemm.bf16bf16bf16_grouped_grad(dy, w.mT, sizes), expected_grouped(dy, w.mT, group_sizes=sizes)[0])
    answer, total = expected_wgrad(dy, x, group_sizes=sizes), torch.ones_like(w, dtype=F32)
    assert_exact(fbgemm.bf16bf16bf16_grouped_wgrad(dy, x, sizes, poison(torch.empty_like(w))), answer)
    assert_exact(fbgemm.bf16bf16bf16_grouped_wgrad(dy, x, sizes, total, True), answer + 1)


# Mixture of experts


@pytest.mark.parametrize(
    ("tokens", "experts", "top_k", "start", "end", "valid"),
    [(50, 16, 1, None, None, None), (70, 60, 8, 7, 31, 44), (0, 16, 2, None, 8, None), (9, 4, 2, 2, 2, None)],
)
def test_index_shuffling(device, tokens, experts, top_k, start, end, valid):
    scores = torch.randn(experts, tokens, device=device).T.requires_grad_()
    found = fbgemm.index_shuffling(scores, start, end, valid and counts([valid], device), top_k)
    local, chosen = range(experts)[start:end], scores[:valid].topk(top_k).indices.tolist()
    pairs = sorted((expert, token) for token, row in enumerate(chosen) for expert in row if expert in local)
    rest = [0] * (tokens * top_k - len(pairs))
    assert {each.dtype for each in found} == {torch.int32}
    assert found[0].tolist() == [*(sum(e == expert for e, _ in pairs) for expert in range(experts)), tokens, len(pairs)]
    assert found[1].tolist() == [expert - local.start for expert, _ in pairs] + rest
    assert found[2].tolist() == [token for _, token in pairs] + rest


def test_gathering_survives_any_indices_past_the_count(device):
    (token, expert, scores), x = sorted_pairs(device), operand((40, 72), BF16, device)[0]
    rows, valid = x[token].float() * scores[token, expert, None], counts([30], device)
    token[30:], expert[30:35], rows[30:] = 2**31 - 1, -(2**31), 0
    assert_exact(fbgemm.gather_scale_dense_tokens(x, token, expert, scores.T.contiguous().T, valid), rows)
    found = fbgemm.gather_scale_quant_dense_tokens(x, token, expert, scores, torch.ones(1, device=device), valid)
    for ours, answer in zip(found, expected_quantized(rows, scale_ub=1), strict=True):
        assert_same_bits(ours[:30], answer[:30])


def test_scattering(device):
    rows, index = integers((2, 12, 40), BF16, device)[0], torch.randint(6, (12,), device=device).int()
    start = integers((6, 40), BF16, device)[0]
    out = start.clone()
    assert fbgemm.scatter_add_dense_tokens(out, rows[0], index, counts([9], device)) is None
    assert_exact(out, start.double().index_add(0, index[:9], rows[0, :9].double()))

    out, own = start.clone(), torch.cat((rows[0, :4], rows[1, 4:11]))
    rows[0, 4:] = rows[1, :4] = rows[1, 11:] = math.nan
    assert fbgemm.scatter_add_padded_tokens(rows, counts([3, 1, 0, 7], device), index, out) is None
    assert_exact(out, start.double().index_add(0, index[:11], own.double()))


def test_silu_mul(device):
    (x0, x1), valid = operand((30, 2 * 77), BF16, device)[0].chunk(2, 1), counts([20], device)
    answer = expected_activation(x0, x1) * (torch.arange(30, device=device) < 20)[:, None]
    assert relative_error(fbgemm.silu_mul(x0, x1, valid), answer) < ACCURATE
    found = fbgemm.silu_mul_quant(x0, x1, torch.ones(1, device=device), valid)
    assert relative_error(dequantize(*found), answer.clamp(-1, 1)) < 0.03


@pytest.mark.parametrize("dtype", [BF16, F16], ids=label)
@pytest.mark.parametrize("gate_only", [True, False])
def test_fused_moe(device, gate_only, dtype):
    w = expert_weights(5, 128, 64, device, dtype, gated=not gate_only)
    x, ids, weights = routed_tokens(40, 128, 5, 2, device, dtype)
    found = fbgemm.fused_moe(x, w["gate_up"], w["down"], ids, weights, gate_only=gate_only)
    assert found.dtype == dtype
    assert relative_error(found, expected_layer(x, ids, weights, **w)) < HALF_ERROR


# All functions alike


def examples(device, make=operand):
    """Arguments for each function, of sizes that MSLK takes too. Every row is in a group."""
    (x, x_scale), (w, w_scale) = make((sum(SIZES), K), E4M3, device), make((4, N, K), E4M3, device)
    (padded, padded_scale), sizes = make((4, 136, K), E4M3, device), long(SIZES, device)
    x16, w16, dy = x.to(BF16), w.to(BF16), make((len(x), N), BF16, device)[0]
    lists = [
        [each for i, each in enumerate(parts) if SIZES[i]]
        for parts in (x.split(SIZES), w, x_scale.split(SIZES), w_scale)
    ]
    lists = tree_map_only(torch.Tensor, torch.clone, lists)
    lists16 = tree_map_only(torch.Tensor, lambda each: each.to(BF16), lists[:2])
    (token, expert, scores), rows = sorted_pairs(device), make((3, 40, WIDTH), BF16, device)[0]
    limit, bias = torch.tensor([1.5], device=device), integer_bias((4, N), device)
    layer = expert_weights(16, WIDTH, 16, device, gated=False)
    return {
        "quantize_fp8_per_row": (x16, None, limit),
        "quantize_fp8_row": (operand((4, 136, 100), BF16, device)[0], limit, sizes, True, None, 16),
        "f8f8bf16_rowwise": (x, w[0], x_scale, w_scale[0], bias[0]),
        "f8f8bf16_rowwise_out": (x, w[0], x_scale, w_scale[0], torch.zeros_like(dy), None, False),
        "f8f8bf16_rowwise_batched": (padded, w, padded_scale, w_scale, bias),
        "f8f8bf16_rowwise_grouped": tuple(lists),
        "f8f8bf16_rowwise_grouped_cat": tuple(lists),
        "f8f8bf16_rowwise_grouped_stacked": (x, w, x_scale, w_scale, sizes),
        "f8f8bf16_rowwise_grouped_dynamic": (padded, w, padded_scale, w_scale, sizes),
        "bf16bf16bf16_grouped": tuple(lists16),
        "bf16bf16bf16_grouped_cat": tuple(lists16),
        "bf16bf16bf16_grouped_stacked": (x16, w16, sizes),
        "bf16bf16bf16_grouped_dynamic": (padded.to(BF16), w16, sizes),
        "bf16bf16bf16_grouped_grad": (dy, w16.mT, sizes),
        "bf16bf16bf16_grouped_wgrad": (dy, x16, sizes, torch.ones_like(w, dtype=F32), True),
        "index_shuffling": (scores,),
        "gather_scale_dense_tokens": (rows[0], token, expert, scores),
        "gather_scale_quant_dense_tokens": (rows[0], token, expert, scores, limit),
        "scatter_add_dense_tokens": (rows[0].clone(), rows[1], token, counts([33], device)),
        "scatter_add_padded_tokens": (rows[:2], expert.bincount(minlength=16).int(), token, rows[2].clone()),
        "silu_mul": (rows[0], rows[1]),
        "silu_mul_quant": (rows[0], rows[1], limit),
        "fused_moe": (rows[0], layer["gate_up"], layer["down"], expert[:, None], scores[:, :1]),
    }


def outcome(function, arguments):
    """The results, then the arguments as the call left them."""
    arguments = tree_map_only(torch.Tensor, torch.clone, arguments)
    return function(*arguments), arguments


def tensors_of(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


@pytest.mark.slow
def test_every_function_compiles_into_one_graph(device):
    def everything(problems):
        return [getattr(fbgemm, name)(*arguments) for name, arguments in problems.items()]

    problems = examples(device)
    assert sorted(problems) == sorted(fbgemm.__all__)
    found = outcome(torch.compile(everything, backend="aot_eager", fullgraph=True), (problems,))
    for ours, eager in zip(tensors_of(found), tensors_of(outcome(everything, (problems,))), strict=True):
        assert_same_bits(ours, eager)


@pytest.mark.gpu
@pytest.mark.parametrize("name", fbgemm.__all__)
def test_every_function_is_captured(name):
    function, arguments = getattr(fbgemm, name), examples("cuda")[name]
    expected = outcome(function, arguments)
    graph, found = capture(lambda: outcome(function, arguments))
    graph.replay()
    for ours, eager in zip(tensors_of(found), tensors_of(expected), strict=True):
        assert_same_bits(ours, eager)


REFUSALS = [
    ("quantize_fp8_per_row", {"stochastic_rounding": True}, ValueError, "stochastic_rounding"),
    ("quantize_fp8_row", {"eps_opt": 1e-12}, ValueError, "eps_opt"),
    ("quantize_fp8_row", {"align_rows_to": 0}, ValueError, "align_rows_to"),
    ("quantize_fp8_row", {"zero_start_index_M": torch.ones(1).long()}, ValueError, "zero_start_index_M"),
    ("f8f8bf16_rowwise", {"x_scale": torch.ones(3)}, ValueError, "x_scale"),
    ("f8f8bf16_rowwise_out", {"output": None}, TypeError, "output"),
    ("f8f8bf16_rowwise_grouped", {"w_scale": []}, ValueError, "w_scale"),
    ("bf16bf16bf16_grouped_cat", {"W": lambda a: [a["W"][0][:8], *a["W"][1:]]}, ValueError, "N"),
    ("bf16bf16bf16_grouped_dynamic", {"X": lambda a: a["X"][0]}, ValueError, "X"),
    ("index_shuffling", {"expert_index_end": 17}, ValueError, "expert_index_end"),
    ("gather_scale_dense_tokens", {"expert_indices": lambda a: a["expert_indices"][:1]}, ValueError, "expert_indices"),
    ("scatter_add_padded_tokens", {"token_counts": torch.ones(3).int()}, ValueError, "token_counts"),
    ("silu_mul", {"x1": None}, TypeError, "x1"),
    ("fused_moe", {"gate_only": False}, ValueError, "gate_only"),
    ("fused_moe", {"down_scales": torch.ones(1)}, ValueError, "down_scales"),
    ("fused_moe", {"fused_quant": 1}, ValueError, "fused_quant"),
]


@pytest.mark.parametrize(("name", "changes", "error", "cause"), REFUSALS)
def test_wrong_arguments(name, changes, error, cause):
    function = getattr(fbgemm, name)
    assert_refused(function, inspect.signature(function).bind(*examples("cpu")[name]).arguments, changes, error, cause)


# MSLK

SHARED = [name for name in fbgemm.__all__ if name not in ("quantize_fp8_per_row", "fused_moe")]
QUANTIZING = ["gather_scale_quant_dense_tokens", "silu_mul_quant"]


def from_mslk(name):
    pytest.importorskip("mslk")
    if name == "quantize_fp8_row":
        return importlib.import_module("mslk.quantize.triton.fp8_quantize").quantize_fp8_row
    return getattr(importlib.import_module("mslk.moe"), name, None) or getattr(torch.ops.mslk, name)


@pytest.mark.gpu
@pytest.mark.parametrize("name", SHARED)
def test_arguments_are_mslks(name):
    theirs = from_mslk(name)
    if inspect.isfunction(theirs):
        parameters = inspect.signature(theirs).parameters.values()
        expected = [(each.name, each.default) for each in parameters]
    else:
        parameters = getattr(theirs, "_opoverload", None) or theirs.default
        expected = [
            (each.name, each.default_value if each.has_default_value() else inspect.Parameter.empty)
            for each in parameters._schema.arguments
        ]
    ours = inspect.signature(getattr(fbgemm, name)).parameters.values()
    assert [(each.name, each.default) for each in ours] == expected


@pytest.mark.gpu
@pytest.mark.parametrize("name", [name for name in SHARED if name not in ("index_shuffling", *QUANTIZING)])
def test_results_are_mslks(name):
    """To the bit where the sums are exact, and within rounding where their order matters."""
    for make in (integers, operand):
        arguments = examples("cuda", make)[name]
        ours, theirs = outcome(getattr(fbgemm, name), arguments), outcome(from_mslk(name), arguments)
        assert type(ours[0]) is type(theirs[0])
        for found, expected in zip(tensors_of(ours), tensors_of(theirs), strict=True):
            assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
            if name == "quantize_fp8_row" or (make is integers and name != "silu_mul"):
                assert torch.equal(found.double(), expected.double())
            else:
                assert relative_error(found, expected) < FAST


@pytest.mark.gpu
@pytest.mark.parametrize("name", QUANTIZING)
def test_quantized_stages_are_mslks_but_for_ties(name):
    """MSLK multiplies by a reciprocal where gemmsmith divides."""
    arguments = examples("cuda")[name]
    (q, scale), (their_q, their_scale) = getattr(fbgemm, name)(*arguments), from_mslk(name)(*arguments)
    torch.testing.assert_close(scale, their_scale, rtol=1e-5, atol=0)
    steps = (bits(q).int() - bits(their_q).int()).abs()
    assert q.dtype == their_q.dtype and steps.max() <= 1 and steps.float().mean() < 0.01


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("experts", "top_k", "start", "end", "valid"),
    [(16, 1, None, None, None), (128, 4, 32, 96, 170), (32, 2, 0, 8, 300)],
)
def test_index_shuffling_is_mslks_but_for_the_order_within_an_expert(experts, top_k, start, end, valid):
    arguments = (torch.randn(300, experts, device="cuda"), start, end, valid and counts([valid], "cuda"), top_k)
    ours, theirs = fbgemm.index_shuffling(*arguments), from_mslk("index_shuffling")(*arguments)
    assert [(each.shape, each.dtype) for each in ours] == [(each.shape, each.dtype) for each in theirs]
    assert ours[0].tolist() == theirs[0].tolist()
    pairs, their_pairs = (torch.stack(result[1:], 1)[: ours[0][-1]].tolist() for result in (ours, theirs))
    assert pairs == sorted(their_pairs)
