"""Runs the instances that quantize, gather, activate and sum rows against their answers, between guard bands."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._core.checks import FLOATS, HALVES, block_shape
from ..._core.plan import Builder, Plan, Request, call
from ..._core.view import View
from ..._core.vocabulary import ACTIVATIONS, BLOCK, Activation
from ..._families import codes, rows
from ..._families.combine import Combine
from ..._families.rows import PACK, Rows
from ..._formats.activations import checked_activation
from ..._ops.moe.combine import combine, scatter_add
from ..._ops.quantize import quantize_blockwise, quantize_rowwise
from .answers import dequantize, expected_blocks, expected_quantized
from .compare import ACCURATE, assert_error_below, assert_exact, assert_same_bits, assert_untouched, relative_error
from .kinds import dtype_of
from .memory import bits, guarded, laid_out
from .moe_answers import expected_activation, options_for
from .operands import F32, counts, integers, operand

ROWS, VALID = 37, 30


def _outputs(like: Sequence[Tensor]) -> tuple[Any, Callable[[], None]]:
    outs, checks = zip(*(guarded(each.shape, each.dtype, "cuda", pad=16) for each in like), strict=True)

    def check_guards() -> None:
        for check in checks:
            check()

    return outs, check_guards


def _widths(instance: Rows) -> list[int]:
    """Rows that one warp takes, that a block takes, and that are too long for a block's registers."""
    held = PACK * instance.packs * instance.threads
    if instance.lean and instance.out_dtype != "any":  # which takes no longer row
        return [136, held // 2 + PACK, held]
    return [width + 3 * (not instance.aligned) for width in (136, 4104, held + 1040)]


def check_quantize(instance: Rows) -> None:
    dtype, narrow = dtype_of(instance.dtype), dtype_of(instance.out_dtype)
    for count, width, limit in zip((301, 67, 3), _widths(instance), (None, 2.5, None), strict=True):
        x = (torch.randn(count, width) * torch.randn(count, 1).mul(3).exp().clamp(max=1e3)).to(dtype)
        x[0, :4] = torch.tensor([0.0, -0.0, 1e-7, -1e-7])
        x[1, -1], x[2, 5] = torch.inf, torch.nan if count > 3 else 1
        x = x.cuda()
        expected = expected_quantized(x, narrow, limit or torch.inf)
        outs, check_guards = _outputs(expected)
        for actual, wanted in zip(quantize_rowwise(x, scale_ub=limit, out=outs), expected, strict=True):
            assert_same_bits(actual, wanted)
        check_guards()


def check_quantize_blocks(instance: Rows) -> None:
    if instance.source == "tiles":
        height, cases = BLOCK, [((2, 139, 261), dtype) for dtype in FLOATS]
    else:
        narrow, _, wide = _widths(instance)
        height, cases = 1, [(shape, dtype_of(instance.dtype)) for shape in ((1, 301, narrow), (1, 3, wide))]
    for shape, dtype in cases:
        x = torch.randn(shape).mul(2).exp().clamp(max=1e4).to(dtype).cuda()
        expected = expected_blocks(x, height, dtype_of(instance.out_dtype))
        outs, check_guards = _outputs(expected)
        for actual, wanted in zip(quantize_blockwise(x, block=(height, BLOCK), out=outs), expected, strict=True):
            assert_same_bits(actual, wanted)
        check_guards()


# Only the expert layer gathers or activates into blocks, so these two are planned here and not by their operators.


def _plan_gather(request: Request, x: View, index: View, factor: View, valid: View, out: View, scale: Any) -> Plan:
    builder = Builder(request)
    builder.launches.append(rows.gather(builder.device, x, index, out, scale, factor=factor, valid_rows=valid))
    return builder.finish(out)


def _plan_activate(
    request: Request, gate: View, up: Any, valid: View, out: View, scale: Any, activation: Activation
) -> Plan:
    builder = Builder(request)
    builder.launches.append(
        rows.activate(builder.device, gate, up, out, scale, activation=activation, valid_rows=valid)
    )
    return builder.finish(out)


def _computed_cases(instance: Rows, count: int) -> Iterator[tuple[int, torch.dtype]]:
    """Widths and types of the input. Aligned instances read 16 bits."""
    widths, dtypes = (
        _widths(instance),
        [dtype_of(instance.dtype)] if instance.lean else HALVES if instance.aligned else FLOATS,
    )
    return ((widths[turn % len(widths)], dtypes[turn % len(dtypes)]) for turn in range(count))


def _stored(instance: Rows, values: Tensor, dtype: torch.dtype) -> tuple[Tensor, ...]:
    """What the instance should store for these rows, in `dtype` unless it quantizes."""
    if instance.out_dtype == "any":
        return (values.float().to(dtype),)
    narrow = dtype_of(instance.out_dtype)
    return expected_blocks(values, 1, narrow) if instance.blockwise else expected_quantized(values, narrow)


def _counted(instance: Rows, valid: int, count: int) -> tuple[int, Tensor | None]:
    """How many rows a call computes, and its count. A lean instance takes none."""
    return (count, None) if instance.lean else (valid, counts([valid], "cuda"))


def check_gather(instance: Rows) -> None:
    for (width, dtype), out_dtype in zip(_computed_cases(instance, 3), FLOATS[::-1], strict=True):
        x, index = operand((9, width), dtype, "cuda")[0], torch.randint(9, (ROWS,), device="cuda")
        factor = torch.rand(ROWS, device="cuda") + 0.5
        values = x[index].double() * factor[:, None]
        index[3], index[4], values[3:5] = -1, 9, 0
        expected = _stored(instance, values, dtype if instance.lean else out_dtype)
        outs, check_guards = _outputs(expected)
        used, valid = _counted(instance, VALID, ROWS)
        call(_plan_gather, (x, index, factor, valid, *(*outs, None)[:2]), ())
        for actual, wanted in zip(outs, expected, strict=True):
            assert_same_bits(actual[:used], wanted[:used])
            assert_untouched(actual[used:])
        check_guards()


def check_activate(instance: Rows) -> None:
    activations = ["silu"] * 3 if instance.lean else list(ACTIVATIONS)
    cases = zip(activations, _computed_cases(instance, len(activations)), strict=True)
    used, valid = _counted(instance, 5, 7)
    for turn, (activation, (width, dtype)) in enumerate(cases):
        gate, up = (operand((7, width), dtype, "cuda")[0] for _ in range(2))
        inputs, options = (
            (gate, None if turn % 4 == 1 and not instance.lean else up),
            options_for(activation, limit=1.5),
        )
        answer = expected_activation(*inputs, biting=True, **options)
        expected = _stored(instance, answer, dtype if instance.lean else FLOATS[turn // 2 % 3])
        outs, check_guards = _outputs(expected)
        tensors = (*inputs, valid, *(*outs, None)[:2])
        call(_plan_activate, tensors, (checked_activation(activation, limit=options.get("limit")),))
        # A last bit of the activation may move a code, so the result need only be as near as the formula's own.
        found, wanted = (dequantize(*each)[:used] for each in (outs, expected))
        assert_error_below(found, answer[:used], 1.05 * relative_error(wanted, answer[:used]) + ACCURATE / 10)
        for out in outs:
            assert_untouched(out[used:])
        check_guards()


def check_scatter(instance: Rows) -> None:
    """The sums are small whole numbers, which every order gives exactly."""
    for width, dtype in _computed_cases(instance, 3):
        y, factor = (torch.randint(-2, 3, shape, device="cuda").to(dtype) for shape in ((ROWS, width), (ROWS,)))
        index = torch.randint(-1, 10, (ROWS,), device="cuda")
        out, check_guards = guarded((9, width), dtype, "cuda", pad=PACK)
        start = out.copy_(y[:9]).double()
        scatter_add(y, index, factor, out=out, valid_rows=counts([VALID], "cuda"), deterministic=False)
        factors = (index == torch.arange(9, device="cuda")[:, None]) * factor.double()
        assert_exact(out, start + factors[:, :VALID] @ y[:VALID].double())
        check_guards()


def _plan_codes(
    request: Request, x: View, x_scale: View, tokens: View, weights: View, total: View, out: View, out_scale: View
) -> Plan:
    builder = Builder(request)
    builder.launches.append(codes.gather(builder.device, x, x_scale, tokens, weights, total, out, out_scale))
    return builder.finish(out)


def check_codes(_: codes.Codes) -> None:
    for width, blockwise in ((88, False), (5003, True)):
        x = laid_out(operand((9, width), dtype_of("e4m3"), "cuda")[0])
        x_scale = torch.rand(block_shape(x.shape, 1) if blockwise else (9, 1), device="cuda")
        tokens, weights = torch.randint(9, (ROWS,), dtype=torch.int32, device="cuda"), torch.rand(ROWS, device="cuda")
        out, check_out = guarded((ROWS, width), x.dtype, "cuda", pad=16 + -width % 16)
        scale, check_scale = guarded((ROWS, x_scale.shape[1]), F32, "cuda", pad=3)
        call(_plan_codes, (x, x_scale, tokens, weights, counts([VALID], "cuda"), out, scale), ())
        for actual, wanted in ((bits(out), bits(x)[tokens]), (scale, x_scale[tokens].double() * weights[:, None])):
            assert_exact(actual[:VALID], wanted[:VALID])
            assert_untouched(actual[VALID:])
        check_out()
        check_scale()


def _sum_cases(instance: Combine) -> list[tuple[int, int, torch.dtype, torch.dtype]]:
    """The width, the terms of a sum, and the types of the rows and of the result."""
    odd, (bf16, f16) = 3 * (not instance.aligned), HALVES
    return [(40 + odd, 1, bf16, bf16), (4104 + odd, 3, f16, f16), (520 + odd, 70, bf16, F32)]


def check_combine(instance: Combine) -> None:
    for width, terms, dtype, out_dtype in _sum_cases(instance):
        y, weights = integers((9, width), dtype, "cuda")[0], integers((ROWS, terms), F32, "cuda")[0]
        positions = torch.randint(-1, 10, (ROWS, terms), device="cuda")
        out, check_guards = guarded((ROWS, width), out_dtype, "cuda")
        combine(y, positions, weights, valid_tokens=counts([VALID], "cuda"), out=out)
        factors = weights.double() * ((positions >= 0) & (positions < 9))
        assert_exact(out[:VALID], (y[positions % 9].double() * factors[..., None]).sum(1)[:VALID])
        assert_untouched(out[VALID:])
        check_guards()


def check_scatter_add(instance: Combine) -> None:
    wide = [] if instance.aligned else [(264, 4, dtype, dtype) for dtype in (F32, torch.int32)]
    for width, terms, dtype, out_dtype in _sum_cases(instance) + wide:
        (y, scale), valid = integers((9 * terms, width), dtype, "cuda"), 9 * terms - 2
        index = torch.randint(-1, 10, (len(y),), device="cuda")
        out, check_guards = guarded((9, width), out_dtype, "cuda")
        start = out.copy_(integers(out.shape, F32, "cuda")[0]).double()
        factors = (index == torch.arange(9, device="cuda")[:, None]).double()
        if dtype.is_floating_point:
            factors *= scale
            scatter_add(y, index, scale, out=out, valid_rows=counts([valid], "cuda"))
        else:
            y *= 2**25 + 1  # which float32 would round
            scatter_add(y, index, out=out, valid_rows=counts([valid], "cuda"))
        assert_exact(out, start + factors[:, :valid] @ y[:valid].double())
        check_guards()
