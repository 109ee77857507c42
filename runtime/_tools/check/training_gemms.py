"""Runs the GEMMs that gather along K, take blocked FP8, or have an epilogue of their own, between guard bands."""

import itertools
from typing import Any

import torch
from torch import Tensor

from ..._core.checks import MIN_AMAX
from ..._core.layer import Kept, Layer, Projection
from ..._core.plan import Builder, Plan, Request, call
from ..._core.product import Gather, HiddenRows, Product
from ..._core.view import View, ceil_div
from ..._core.vocabulary import ACTIVATIONS, BLOCK, Activation
from ..._families.gemm import GemmInstance
from ..._formats.activations import checked_activation
from ..._ops.gemm.blocked import add_blocked_wgrad
from ..._ops.gemm.launch import add_product
from ..._ops.moe import sorted_path
from .answers import dequantize, expected_grouped, expected_wgrad
from .backward import ORDERS, expected_hidden_gradient
from .compare import ACCURATE, assert_close, assert_error_below, assert_exact, assert_untouched
from .kinds import dtype_of, operands, size_patterns
from .memory import guarded, laid_out
from .moe_answers import expected_activation, options_for
from .operands import F32, counts, integer_bias, integers, operand

GROUPS, TOKENS = 7, 300
FEW_SMS = 4  # so that each block takes many tiles, and draws them from a counter
FP8_ROUNDING = 0.03  # the relative error of normal values in e4m3 is 0.027


def _tokens(rows: int, used: int) -> Tensor:
    """Past the groups they point far beyond any tensor."""
    tokens = torch.randint(TOKENS, (rows,), dtype=torch.int32, device="cuda")
    tokens[used:] = 2**30
    return tokens


def _used(pattern: list[int], rows: int) -> int:
    return min(sum(max(size, 0) for size in pattern), rows)


def _plan_gathered_wgrad(
    request: Request, x: View, w: View, tokens: View, sizes: View, out: View, of_w: bool, name: str, max_sms: int | None
) -> Plan:
    builder = Builder(request)
    x, w = (each.permuted(1, 0).with_leading() for each in (x, w))
    product = Product("k_grouped", sizes.shape[0], x, w, out, counts=sizes, gather=Gather(tokens, of_w=of_w))
    add_product(builder, product, product.query(True, max_sms), name)
    return builder.finish(out)


def check_gathered_wgrad(instance: GemmInstance) -> None:
    """It is exact on whole numbers with any counts."""
    rows, dtype, of_w = 1500, dtype_of(instance.dtype), instance.gathers_w
    tile_m, tile_n = instance.tile
    shapes = [(2 * tile_m + 72, 2 * tile_n + 8, dtype), (8, tile_n + 56, dtype), (tile_m + 16, 40, F32)]
    for pattern, (m, n, out_dtype) in zip(size_patterns(GROUPS, rows), itertools.cycle(shapes), strict=False):
        used, sizes = _used(pattern, rows), counts(pattern, "cuda")
        tokens = _tokens(rows, used)
        source = laid_out(integers((TOKENS, n if of_w else m), dtype, "cuda")[0])
        other = laid_out(integers((rows, m if of_w else n), dtype, "cuda")[0])
        order = slice(None, None, -1 if of_w else 1)
        answer = expected_wgrad(*(source[tokens % TOKENS], other)[order], group_sizes=sizes)
        other[used:] = torch.nan
        for max_sms in (None, FEW_SMS):
            out, check_guards = guarded((GROUPS, m, n), out_dtype, "cuda", pad=8)
            call(_plan_gathered_wgrad, (*(source, other)[order], tokens, sizes, out), (of_w, instance.name, max_sms))
            assert_exact(out, answer)
            check_guards()


def _plan_blocked_wgrad(
    request: Request,
    a: View,
    a_scales: View,
    b: View,
    b_scales: View,
    sizes: View | None,
    out: View,
    name: str,
    accumulate: bool,
    max_sms: int | None,
) -> Plan:
    builder = Builder(request)
    add_blocked_wgrad(
        builder, a, a_scales, b, b_scales, sizes, out, accumulate=accumulate, max_sms=max_sms, instance=name
    )
    return builder.finish(out)


def check_blocked_wgrad(instance: GemmInstance) -> None:
    """It is exact on whole numbers, also when it accumulates, and its accumulator is wide."""
    tile_m, tile_n = instance.tile
    shapes = [(2 * tile_m + 11, 2 * tile_n + 72, torch.bfloat16), (tile_m, 8, torch.float16), (5, tile_n + 3, F32)]
    shapes += [(2 * tile_m + 21, 2 * tile_n + 44, F32), (3, 4, F32)]  # whose rows are aligned
    groups = ([0, 9, 1, 0, 2, 5, 0], [1, 0, 3], [2, 7], [0, 7, 1, 0, 2], [1, 2])
    for (m, n, dtype), blocks in zip(shapes, groups, strict=True):
        tensors = [
            each for rows in (m, n) for each in integers((sum(blocks) + 1, rows, BLOCK), dtype_of("e4m3"), "cuda")
        ]
        for place, start in enumerate(range(0, n, BLOCK)):  # some tiles share a scale, and others have one exception
            shared = tensors[3][place % 2 :: 2, start : start + BLOCK]
            shared[...] = shared[:, :1].clone()
            shared[1::3, -1] *= 2
        a, b = (dequantize(*tensors[i : i + 2]) for i in (0, 2))
        answer = torch.stack([each.sum(0) for each in (a @ b.mT)[:-1].split(blocks)])
        tensors[1][-1] = tensors[3][-1] = torch.nan
        for max_sms in (None, FEW_SMS):
            out, check_guards = guarded(answer.shape, dtype, "cuda", pad=8)
            arguments = (*tensors, counts(blocks, "cuda") * BLOCK, out)
            assert_exact(call(_plan_blocked_wgrad, arguments, (instance.name, False, max_sms)), answer)
            if dtype == F32:
                assert_exact(call(_plan_blocked_wgrad, arguments, (instance.name, True, max_sms)), 2 * answer)
            check_guards()

    tensors = [each for rows in (72, 136) for each in operand((128, rows, BLOCK), dtype_of("e4m3"), "cuda", True)]
    out = guarded((1, 72, 136), F32, "cuda")[0]
    call(_plan_blocked_wgrad, (*tensors, None, out), (instance.name, False, None))
    assert_close(out[0], (dequantize(*tensors[:2]) @ dequantize(*tensors[2:]).mT).sum(0), ACCURATE)


def _plan_down_gradient(
    request: Request,
    dy: View,
    w: View,
    preactivation: View,
    weights: View,
    tokens: View,
    sizes: View,
    d_preactivation: View,
    d_weights: View,
    out: View,
    name: str,
    activation: Activation,
    interleaved: bool,
    max_sms: int | None,
) -> Plan:
    builder, rows = (
        Builder(request),
        HiddenRows(preactivation, weights, d_preactivation, d_weights, activation, interleaved),
    )
    product = Product(
        "stacked",
        w.shape[0],
        dy.with_leading(),
        w,
        out.with_leading(),
        counts=sizes,
        gather=Gather(tokens),
        hidden_rows=rows,
    )
    add_product(builder, product, product.query(True, max_sms), name)
    return builder.finish(d_preactivation, d_weights, out)


def check_down_gradient(instance: GemmInstance) -> None:
    """Every activation, order of gate and up, and pattern of counts has a turn."""
    rows, dtype = 5 * instance.tile[0] + 37, dtype_of(instance.dtype)
    patterns = size_patterns(GROUPS, rows)
    del patterns[1]  # without rows there is no error to measure
    for turn, activation in enumerate(ACTIVATIONS):
        (gated, interleaved), pattern = ORDERS[turn % len(ORDERS)], patterns[turn % len(patterns)]
        inner, k = (2 * instance.result_cols + 72, 40)[turn % 4 == 3], (9 * instance.tile_k + 16, 48)[turn % 5 == 2]
        dy, w, _, _ = operands(instance, (TOKENS, k), (GROUPS, inner, k))
        used, sizes = _used(pattern, rows), counts(pattern, "cuda")
        tokens, weights = _tokens(rows, used), torch.rand(rows, device="cuda") + 0.5
        both = guarded((rows, (1 + gated) * inner), dtype, "cuda", pad=8)[0]
        both.copy_(operand(both.shape, dtype, "cuda")[0])
        both[used:] = weights[used:] = torch.nan
        outs = [
            guarded(both.shape, dtype, "cuda", pad=8),
            guarded((ceil_div(inner, instance.result_cols), rows), F32, "cuda"),
            guarded((rows, inner), dtype, "cuda", pad=8),
        ]
        constants = options_for(activation, alpha=1.3, limit=0.9)
        formula = checked_activation(activation, constants.get("alpha"), constants.get("limit"))
        d_both, shares, hidden = call(
            _plan_down_gradient,
            (dy, w, both, weights, tokens, sizes, *(out for out, _ in outs)),
            (instance.name, formula, interleaved, (None, FEW_SMS)[turn % 2]),
        )
        d_hidden = expected_grouped(dy[tokens % TOKENS], w, group_sizes=sizes)[0].to(dtype)
        answers = expected_hidden_gradient(both[:used], d_hidden[:used], weights[:used], interleaved, constants)
        assert_error_below(d_both[:used], answers[0], ACCURATE)
        assert_error_below(shares.sum(0)[:used], answers[1], 1e-5)
        assert_close(hidden[:used], answers[2], ACCURATE)
        for result, (_, check_guards) in zip((d_both, shares.T.contiguous(), hidden), outs, strict=True):
            assert_untouched(result[used:])
            check_guards()


def _plan_quantizing(
    request: Request,
    x: View,
    x_scale: View,
    w: View,
    w_scale: View,
    bias: View | None,
    weights: View | None,
    tokens: View,
    sizes: View,
    preactivation: View | None,
    scales: View,
    out: View,
    name: str,
    activation: Activation,
) -> Plan:
    builder = Builder(request)
    down = Projection(w.reshaped((w.shape[0], x.shape[1], out.shape[1]), w.strides), None, None)
    kept = Kept(preactivation, *[sizes] * 6) if preactivation else None  # the GEMM reads only the first
    layer = Layer(x, tokens, tokens, Projection(w, w_scale, bias), down, out, activation=activation, kept=kept)
    sorted_path.first_gemm(builder, layer, (x, x_scale), sizes, tokens, weights, out, name, scales)
    return builder.finish(out, scales)


def check_quantizing_gemm(instance: GemmInstance) -> None:
    """What it keeps is exact on whole numbers. Each block of its result has the scale of its own maximum."""
    rows, inner = 30 * instance.tile[0] + 37, 5 * instance.result_cols
    constants: Any = options_for(instance.activation, limit=5.0)
    formula = checked_activation(instance.activation, limit=constants.get("limit"))
    for turn, pattern in enumerate(size_patterns(GROUPS, rows)):
        k = (4 + turn % 2) * instance.tile_k + 16
        x, w, x_scale, w_scale = operands(instance, (TOKENS, k), (GROUPS, 2 * inner, k), gain=1 / 8)
        used, sizes = _used(pattern, rows), counts(pattern, "cuda")
        tokens, weights = _tokens(rows, used), torch.randint(-2, 2, (rows,), device="cuda").float().exp2()
        bias = integer_bias((GROUPS, 2 * inner), "cuda") if turn % 2 else None
        outs = [
            guarded((rows, 2 * inner), torch.bfloat16, "cuda", pad=8),
            guarded((rows, inner // BLOCK), F32, "cuda", pad=1),
            guarded((rows, inner), x.dtype, "cuda", pad=16),
        ]
        both, scales, codes = (out for out, _ in outs)
        keeps, weighs = turn != 2, turn >= 3
        inputs = (x, x_scale, w, w_scale, bias, weights if weighs else None, tokens, sizes)
        call(_plan_quantizing, (*inputs, both if keeps else None, scales, codes), (instance.name, formula))
        for out, check_guards in outs:
            assert_untouched(out[used:])
            check_guards()
        if not used:
            continue
        picked = dequantize(x, x_scale)[tokens % TOKENS] * (weights[:, None] if weighs else 1)
        exact = expected_grouped(picked, w, None, w_scale, group_sizes=sizes, bias=bias)[0][:used]
        if keeps:
            assert_exact(both[:used], exact)
        hidden = expected_activation(exact[:, :inner], exact[:, inner:], **constants)
        amax = hidden.view(used, -1, BLOCK).abs().amax(2).clamp(min=MIN_AMAX)
        assert_close(scales[:used], amax / torch.finfo(x.dtype).max, ACCURATE)
        assert_error_below(dequantize(codes[:used], scales[:used]), hidden, FP8_ROUNDING)
