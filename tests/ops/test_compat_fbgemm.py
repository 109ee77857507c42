"""FBGEMM's functions against their contracts in float64."""

import inspect
import itertools
import math
import random

import pytest
import torch
from fbgemm_calls import N, examples, int4_weights, long, outcome, sorted_pairs, tensors_of
from moe_support import HALF_ERROR, expected_activation, expected_layer, expert_weights, routed_tokens
from packed_support import int8_operand
from support import (
    ACCURATE,
    BF16,
    E4M3,
    E5M2,
    F16,
    F32,
    assert_exact,
    assert_refused,
    assert_same_bits,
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

from gemmsmith.compat import fbgemm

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


@pytest.mark.parametrize("eps", [None, 1e-6, 1 / 512])
def test_eps_opt_is_the_floor_under_a_rows_maximum(device, eps):
    x = torch.tensor([[3e-9, -1e-9], [0, 0], [5, 1], [7, 7]], device=device)
    floor = eps or 1e-12
    q, scale = fbgemm.triton_quantize_fp8_row(x, None, counts([3], device), eps_opt=eps)
    torch.testing.assert_close(scale.cpu() * 448, torch.tensor([max(3e-9, floor), floor, 5, floor]), rtol=1e-6, atol=0)
    assert (q[0, 0].float() == 448) == (eps is None)


def test_the_quantizing_stages_keep_tiny_rows(device):
    (token, expert, scores), x = sorted_pairs(device), operand((40, 72), BF16, device)[0]
    found = fbgemm.gather_scale_quant_dense_tokens(x, token, expert, scores * 1e-10)
    assert relative_error(dequantize(*found), x[token].double() * scores[token, expert, None] * 1e-10) < 0.03
    assert relative_error(dequantize(*fbgemm.silu_mul_quant(x, x * 1e-10)), expected_activation(x, x * 1e-10)) < 0.03


def blocks_of(values, height, width):
    return [row.split(width, 1) for row in values.flatten(0, -2).split(height)]


@pytest.mark.parametrize("limit", [None, 1.5])
@pytest.mark.parametrize("block", [(128, 128), (256, 256), (1, 128), (1, 32), (7, 100)], ids=label)
def test_quantizing_blocks(device, block, limit):
    x, bound = torch.randn(2, 135, 300, device=device).to(BF16), limit and torch.tensor([limit], device=device)
    q, scale = fbgemm.quantize_fp8_block(x, *block, bound)
    assert q.shape == x.shape and q.is_contiguous() and scale.shape == (-(-270 // block[0]), -(-300 // block[1]))
    given, found = blocks_of(x, *block), blocks_of(q, *block)
    for i, j in itertools.product((0, 1, -1), repeat=2):
        codes, factor = expected_quantized(given[i][j].flatten(), E4M3, limit or math.inf)
        assert_same_bits(found[i][j].flatten(), codes)
        assert_same_bits(scale[i, j], factor)
    others = [fbgemm.quantize_fp8_block(x, *block, bound, k_major=False)]
    others += [fbgemm.quantize_fp8_group(x, block[1], bound, k_major=False)] if block[0] == 1 else []
    for same, transposed in others:
        assert_same_bits(same, q)
        assert transposed.is_contiguous() and torch.equal(transposed, scale.T)


def in_groups(scale, sizes):
    """The scales of each group transposed, one group after another."""
    return torch.cat([each.T.flatten() for each in scale.split([*sizes, len(scale) - sum(sizes)])]).view(scale.shape)


@pytest.mark.parametrize("sizes", [[3, 0, 1, 16], [0, 5], []], ids=str)
def test_quantizing_groups_orders_the_scales_by_group(device, sizes):
    x = torch.randn(20, 384, device=device)
    (q, scale), found = fbgemm.quantize_fp8_group(x), fbgemm.quantize_fp8_group(x, m_sizes=long(sizes, device))
    assert_same_bits(found[0], q)
    assert_same_bits(found[1], in_groups(scale, sizes))


# Products


@pytest.mark.parametrize("scale_shape", [(6,), (2, 3), (6, 1), (2, 3, 1)], ids=label)
def test_rowwise(device, scale_shape):
    (x, x_scale), (w, w_scale) = integers((2, 3, 33), E4M3, device), integers((15, 33), E4M3, device)
    bias, out = integer_bias((15,), device, BF16), poison(torch.empty(2, 3, 15, dtype=BF16, device=device))
    arguments, answer = (x, w, x_scale.view(scale_shape), w_scale[None]), expected_gemm(x, w, x_scale, w_scale, bias)
    assert fbgemm.f8f8bf16_rowwise_out(*arguments, out, bias) is None
    assert_exact(out, answer)
    assert_same_bits(fbgemm.f8f8bf16_rowwise(*arguments, bias, False), out)
    assert_same_bits(fbgemm.matmul_fp8_row(*arguments, bias, F32), answer.float())
    assert_exact(fbgemm.matmul_fp8_row(x, w, None, w_scale), expected_gemm(x, w, None, w_scale))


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


def test_a_flat_output_comes_back_in_the_results_shape(device):
    x, w, dy = (integers(shape, BF16, device)[0] for shape in ((20, 32), (3, 24, 32), (20, 24)))
    for name, operands in {"stacked": (x, w), "grad": (dy, w.mT), "wgrad": (dy, x)}.items():
        function, arguments = getattr(fbgemm, f"bf16bf16bf16_grouped_{name}"), (*operands, long([9, 0, 11], device))
        answer = function(*arguments)
        flat = poison(answer.new_empty(answer.numel()))
        assert_same_bits(function(*arguments, flat), answer)
        assert_same_bits(flat, answer.flatten())
        with pytest.raises(ValueError, match="out must be shaped"):
            function(*arguments, flat[1:])


def test_the_four_forms_of_grouped_mm(device):
    (x, x_scale), (w, w_scale) = integers((3, 16, 48), E4M3, device), integers((3, 24, 48), E4M3, device)

    def check(answer, *arguments):
        out = torch.zeros_like(answer, dtype=BF16)
        assert fbgemm.f8f8bf16_rowwise_grouped_mm(*arguments, out) is out
        assert_exact(out, answer)

    ends, spans = counts([5, 5, 14], device), [slice(0, 5), slice(5, 5), slice(5, 14)]
    check(expected_grouped(x, w, x_scale, w_scale)[0], x, w, x_scale, w_scale, None)
    check(expected_grouped(x[0], w, x_scale[0], w_scale, group_ends=ends)[0], x[0], w, x_scale[0], w_scale, ends)
    check(expected_grouped(w[0], x, w_scale[0], x_scale, group_ends=ends)[0].T, x, w[0], x_scale, w_scale[0], ends)
    parts = [expected_gemm(x[0, :, span], w[0, :, span], x_scale[g], w_scale[g]) for g, span in enumerate(spans)]
    check(torch.stack(parts), x[0], w[0], x_scale.flatten(), w_scale.flatten(), ends)


def in_blocks(shape, height, width, device):
    """Whole numbers, a power of two for each block, and the values that they stand for."""
    q, (*leading, rows, k) = integers(shape, E4M3, device)[0], shape
    scale = torch.randint(-2, 2, (*leading, -(-rows // height), -(-k // width)), device=device).float().exp2()
    return q, scale, q.float() * scale.repeat_interleave(height, -2).repeat_interleave(width, -1)[..., :rows, :k]


@pytest.mark.parametrize(
    "shape", [(270, 300, 400), (2, 40, 48), (2, 300, 48), (0, 8, 16), (4, 0, 16), (4, 8, 0)], ids=label
)
def test_products_with_block_scales(device, shape):
    m, n, k = shape
    for blocks in ((128, 128, 128), (256, 256, 256), (3, 256, 128), (1, 128, 128)):
        xq, x_scale, x = in_blocks((m, k), blocks[0], blocks[2], device)
        wq, w_scale, w = in_blocks((n, k), *blocks[1:], device)
        answer = expected_gemm(x, w)
        found = fbgemm.f8f8bf16_blockwise(xq.view(2, m // 2, k), wq, x_scale, w_scale, *blocks)
        assert_exact(found, answer.view(2, m // 2, n))
        assert_same_bits(fbgemm.matmul_fp8_block(xq, wq, x_scale, w_scale, *blocks, F32) + 0, answer.float() + 0)
    assert_exact(fbgemm.f8f8bf16_groupwise(xq, wq, x_scale.T.contiguous(), w_scale.T.contiguous()), answer)

    sizes, (wq, w_scale, w) = [m // 3, 0, m // 2], in_blocks((3, n, k), 128, 128, device)
    scales = in_groups(x_scale, sizes), w_scale.mT.contiguous()
    found = fbgemm.f8f8bf16_groupwise_grouped(xq, wq, *scales, long(sizes, device))
    assert_exact(found, expected_grouped(x, w, group_sizes=long(sizes, device))[0])


def test_int8(device):
    x, w = (int8_operand((rows, 80), device)[0] for rows in (5, 24))
    assert_exact(fbgemm.i8i8bf16(x, w, 0.125, 4), expected_gemm(x, w) / 8)
    assert_exact(fbgemm.i8i8bf16_dynamic(x, w, torch.tensor(0.125, device=device)), expected_gemm(x, w) / 8)


@pytest.mark.parametrize(("k", "group_size"), [(96, 32), (192, 64), (192, 96), (384, 128), (512, 512), (0, 128)])
@pytest.mark.parametrize("m", [0, 3, 150])
def test_int4(device, m, k, group_size):
    x, (wq, scale, zero, w) = integers((2, m, k), BF16, device)[0], int4_weights((2, 40, k), group_size, device, F32)
    assert_exact(fbgemm.bf16i4bf16_rowwise(x, wq[0], scale[0], zero[0]), expected_gemm(x, w[0]))
    for factors in ((scale, zero), (scale.flatten(0, 1), zero.flatten(0, 1).to(BF16))):
        assert_exact(fbgemm.bf16i4bf16_rowwise_batched(x, wq, *factors), expected_grouped(x, w)[0])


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


@pytest.mark.parametrize("dtype", [BF16, F32, torch.int32], ids=label)
def test_scattering(device, dtype):
    rows, index = integers((2, 12, 40), dtype, device)[0], torch.randint(6, (12,), device=device).int()
    start = integers((6, 40), dtype, device)[0]
    out = start.clone()
    assert fbgemm.scatter_add_dense_tokens(out, rows[0], index, counts([9], device)) is None
    assert_exact(out, start.double().index_add(0, index[:9], rows[0, :9].double()))
    assert fbgemm.scatter_add_along_first_dim(out, rows[0, 9:], index[9:].long()) is None
    assert_exact(out, start.double().index_add(0, index, rows[0].double()))

    out, own = start.clone(), torch.cat((rows[0, :4], rows[1, 4:11]))
    rows[0, 4:] = rows[1, :4] = rows[1, 11:] = math.nan if dtype.is_floating_point else 99
    assert fbgemm.scatter_add_padded_tokens(rows, counts([3, 1, 0, 7], device), index, out) is None
    assert_exact(out, start.double().index_add(0, index[:11], own.double()))


@pytest.mark.parametrize("is_padded", [False, True])
def test_shuffling_moves_each_run_and_back(device, is_padded):
    """On random counts, some negative and some too large, against a loop over the rows."""
    for _ in range(40):
        ranks, experts, share = random.randint(1, 4), random.randint(0, 5), random.choice([0, 3, 12])
        start, end = sorted(random.randint(0, experts) for _ in range(2))
        sizes = torch.randint(-1, 5, (ranks, experts), dtype=random.choice([torch.int32, torch.int64]))
        row, kept = 0, []
        for rank, own in enumerate(sizes.tolist()):
            row, limit = (rank * share, (rank + 1) * share) if is_padded else (row, ranks * share)
            for expert, size in enumerate(own):
                run = range(row, min(row + max(size, 0), limit))
                kept += [(expert, each) for each in run if start <= expert < end]
                row += len(run)
        order, tokens = [each for _, each in sorted(kept)], operand((ranks * share, 24), BF16, device)[0]
        packed, spread = torch.zeros_like(tokens), torch.zeros_like(tokens)
        packed[: len(order)] = spread[order] = tokens[order]

        arguments = (sizes.to(device), start, end, is_padded)
        found, totals = fbgemm.combine_shuffling(tokens, *arguments)
        assert_same_bits(found, packed)
        assert totals.dtype == sizes.dtype
        assert totals.tolist() == [*(sum(e == expert for e, _ in kept) for expert in range(start, end)), len(kept)]
        found[len(order) :] = math.nan
        assert_same_bits(fbgemm.split_shuffling(found, *arguments), spread)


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
    ("quantize_fp8_row", {"eps_opt": -1.0}, ValueError, "eps_opt"),
    ("quantize_fp8_block", {"block_k": 0}, ValueError, "block_k"),
    ("quantize_fp8_group", {"m_sizes": torch.ones(4)}, TypeError, "m_sizes"),
    ("f8f8bf16_blockwise", {"block_n": 64}, ValueError, "block_n"),
    ("f8f8bf16_blockwise", {"block_m": 1}, ValueError, "x_scale"),
    ("f8f8bf16_blockwise", {"WQ": lambda a: a["WQ"].to(BF16)}, TypeError, "WQ"),
    ("matmul_fp8_block", {"scale_block_k": 256}, ValueError, "a_scale"),
    ("f8f8bf16_groupwise", {"w_scale": lambda a: a["w_scale"].T}, ValueError, "w_scale"),
    ("f8f8bf16_groupwise", {"x_scale": lambda a: a["x_scale"].T}, ValueError, "x_scale"),
    ("f8f8bf16_groupwise_grouped", {"x_scale": torch.ones(3)}, ValueError, "x_scale"),
    ("f8f8bf16_rowwise_grouped_mm", {"offsets": None}, ValueError, "offsets"),
    ("i8i8bf16", {"WQ": lambda a: a["WQ"].to(E4M3)}, TypeError, "WQ"),
    ("i8i8bf16_dynamic", {"scale": torch.ones(N)}, ValueError, "scale"),
    ("bf16i4bf16_rowwise", {"w_scale_group": torch.ones(32, N)}, ValueError, "w_scale_group"),
    ("bf16i4bf16_rowwise", {"w_zero_group": torch.ones(N, 4)}, ValueError, "w_zero_group"),
    ("bf16i4bf16_rowwise", {"X": lambda a: a["X"][:, :64]}, ValueError, "X"),
    ("bf16i4bf16_rowwise_batched", {"w_zp": torch.ones(3, N)}, ValueError, "w_zp"),
    ("combine_shuffling", {"expert_end": 5}, ValueError, "expert_end"),
    ("split_shuffling", {"tokens": lambda a: a["tokens"][1:]}, ValueError, "is_padded"),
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
