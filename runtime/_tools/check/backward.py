"""Runs what only training uses against float64, between guard bands."""

import itertools
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from ..._core.checks import HALVES
from ..._core.layer import Kept, Layer, Projection
from ..._core.plan import Builder, Plan, Request, call
from ..._core.view import View
from ..._core.vocabulary import ACTIVATIONS, TYPE_NAMES, Activation
from ..._families import hidden_gradient
from ..._families.dequantize import Dequantize
from ..._families.gemm import GemmInstance
from ..._formats.activations import checked_activation
from ..._ops.gemm.dequantized import plan_window
from ..._ops.moe import sorted_path
from .answers import dequantize, expected_grouped
from .compare import ACCURATE, assert_close, assert_error_below, assert_exact, assert_same_bits, assert_untouched
from .kinds import PACKED, group_sizes, half_for, operands, size_patterns, weights_for
from .memory import guarded, laid_out
from .moe_answers import expected_activation, options_for
from .operands import F32, counts, operand, plain

ROWS, VALID = 37, 30
ORDERS = [(True, False), (True, True), (False, False)]  # whether a layer is gated, and whether interleaved


def check_dequantize(instance: Dequantize) -> None:
    """A window that ends inside a piece of codes, and one that begins past the first block."""
    shape, windows = (3, 141, 299), [(range(141), range(299)), (range(128, 141), range(128, 256))]
    for dtype, blockwise in itertools.product(HALVES, {False, instance.weights == "e4m3"}):
        kind = SimpleNamespace(dtype=TYPE_NAMES[dtype], w_dtype=instance.weights, blockwise=blockwise)
        for group_size in group_sizes(kind):
            w, scale = weights_for(kind, shape, group_size)
            expected, tensors, packing = dequantize(plain(w), scale), (w, scale, None), (None, 0, 0)
            if instance.weights in PACKED:
                codes, pairs, row_scale = w._operands(None)
                tensors, packing = (codes, row_scale, pairs), w._options
            for rows, cols in windows:
                values = call(plan_window, tensors, (dtype, rows, cols, *packing))[..., : len(cols)]
                assert_exact(values, expected[:, rows.start : rows.stop, cols.start : cols.stop].float())


def _plan_hidden_gradient(
    request: Request,
    preactivation: View,
    d_hidden: View,
    d_preactivation: View,
    weighted_hidden: View,
    weights: View,
    valid: View,
    d_weights: View,
    activation: Activation,
    gated: bool,
    interleaved: bool,
) -> Plan:
    builder = Builder(request)
    matrices = hidden_gradient.Matrices(preactivation, d_hidden, d_preactivation, weighted_hidden)
    builder.launches.append(
        hidden_gradient.differentiate(
            builder.device,
            matrices,
            weights,
            valid,
            d_weights,
            activation=activation,
            gated=gated,
            interleaved=interleaved,
        )
    )
    return builder.finish(d_preactivation, weighted_hidden, d_weights)


def expected_hidden_gradient(
    both: Tensor, d_hidden: Tensor, weights: Tensor, interleaved: bool, constants: dict[str, Any]
) -> tuple[Tensor, ...]:
    """The gradients of the pre-activation and of the weights, and the weighted hidden rows."""
    gated = both.shape != d_hidden.shape
    with torch.enable_grad():
        exact, factors = (each.double().requires_grad_() for each in (both, weights))
        gate, up = (exact[:, ::2], exact[:, 1::2]) if interleaved else exact.chunk(2, 1) if gated else (exact, None)
        hidden = expected_activation(gate, up, biting=True, **constants) * factors[:, None]
        return *torch.autograd.grad(hidden, (exact, factors), d_hidden.double()), hidden.detach()


def check_hidden_gradient(instance: hidden_gradient.HiddenGradient) -> None:
    cases = itertools.product(ACTIVATIONS, ORDERS)
    turns = zip(cases, itertools.cycle(HALVES), itertools.cycle([72, 72, 1096, 1096]), strict=False)
    for (activation, (gated, interleaved)), dtype, inner in turns:
        inner += 3 * (not instance.aligned)
        both = laid_out(operand((ROWS, (1 + gated) * inner), dtype, "cuda")[0])
        d_hidden, weights = operand((ROWS, inner), dtype, "cuda")
        both[VALID:] = d_hidden[VALID:] = weights[VALID:] = torch.nan
        constants = options_for(activation, alpha=1.3, limit=0.9)
        (d_both, check_d_both), (hidden, check_hidden) = (
            guarded(like.shape, dtype, "cuda", pad=8) for like in (both, d_hidden)
        )
        d_weights, check_d_weights = guarded((ROWS,), F32, "cuda")
        tensors = (both, d_hidden, d_both, hidden, weights, counts([VALID], "cuda"), d_weights)
        formula = checked_activation(activation, constants.get("alpha"), constants.get("limit"))
        call(_plan_hidden_gradient, tensors, (formula, gated, interleaved))

        d_exact, d_factors, answer = expected_hidden_gradient(
            both[:VALID], d_hidden[:VALID], weights[:VALID], interleaved, constants
        )
        assert_close(d_both[:VALID], d_exact, ACCURATE)
        assert_close(hidden[:VALID], answer, ACCURATE)
        assert_error_below(d_weights[:VALID], d_factors, 1e-5)
        for result, check_guards in ((d_both, check_d_both), (hidden, check_hidden), (d_weights, check_d_weights)):
            assert_exact(result[VALID:], torch.zeros_like(result[VALID:]))
            check_guards()


def _plan_keeping(
    request: Request,
    x: View,
    w: View,
    bias: View,
    sizes: View,
    index: View,
    weights: View,
    out: View,
    preactivation: View | None,
    name: str,
    activation: Activation,
    gated: bool,
    interleaved: bool,
) -> Plan:
    builder = Builder(request)
    down = Projection(w.reshaped((w.shape[0], x.shape[1], out.shape[1]), w.strides), None, None)
    kept = Kept(preactivation, *[sizes] * 6) if preactivation else None  # the GEMM reads only the first
    gate_up = Projection(w, None, bias)
    layer = Layer(
        x, index, weights, gate_up, down, out, activation=activation, gated=gated, interleaved=interleaved, kept=kept
    )
    sorted_path.first_gemm(builder, layer, (x, None), sizes, index, weights, out, name)
    return builder.finish(out)


def check_kept_preactivation(instance: GemmInstance) -> None:
    """An expert's first GEMM stores it, and gives the result that it gives without."""
    tokens, rows, k, inner = 300, 3 * instance.tile[0] + 37, 2 * instance.tile_k + 16, instance.result_cols + 40
    activation = ACTIVATIONS["silu" if instance.activation == "any" else instance.activation]
    for interleaved in {False, instance.gated and instance.layout == "nt"}:
        shape = (7, (1 + instance.gated) * inner, k)
        x, w, _, _ = operands(instance, (tokens, k), shape)
        index, sizes = (
            torch.randint(tokens, (rows,), dtype=torch.int32, device="cuda"),
            counts(size_patterns(7, rows)[3], "cuda"),
        )
        weights, bias = (
            torch.randint(-2, 2, (rows,), device="cuda").float().exp2(),
            torch.randint(-9, 9, shape[:2], device="cuda").float(),
        )
        both, check_guards = guarded((rows, shape[1]), half_for(instance), "cuda", pad=8)
        results = [
            call(
                _plan_keeping,
                (x, w, bias, sizes, index, weights, guarded((rows, inner), both.dtype, "cuda")[0], kept),
                (instance.name, activation, instance.gated, interleaved),
            )
            for kept in (both, None)
        ]
        answer, used = expected_grouped(x[index].double() * weights[:, None], w, group_sizes=sizes, bias=bias)
        assert_exact(both[used], answer[used])
        assert_untouched(both[~used])
        assert_same_bits(*results)
        check_guards()
