"""Runs one GEMM instance against float64, on ragged shapes and between guard bands."""

from typing import Any

import torch
from torch import Tensor

from ..._core.checks import HALVES
from ..._core.plan import Builder, Plan, Request, call
from ..._core.product import Product
from ..._core.view import View
from ..._families.gemm import GemmInstance
from ..._ops.gemm import gemm, grouped_gemm, grouped_gemm_wgrad
from ..._ops.gemm.launch import add_product
from ..._ops.gemm.linear import plan as plan_linear
from .answers import dequantize, expected_gemm, expected_grouped, expected_wgrad
from .compare import ACCURATE, FAST, assert_close, assert_exact, assert_untouched
from .kinds import PACKED, Operands, Types, dtype_of, group_sizes, operands, size_patterns
from .memory import guarded, laid_out
from .operands import F32, GROUP_SIZES, counts, integer_bias, integers, operand, plain

BF16, F16 = HALVES
LONG_SUM = 16384


def shapes(instance: GemmInstance) -> list[tuple[int, int, torch.dtype]]:
    """N, K and the output's type: each way out of the kernel, with ragged edges and a ring that wraps round."""
    cols, step = instance.tile[1], instance.tile_k
    own = dtype_of(instance.dtype) if instance.dtype in ("bf16", "f16") else None
    odd = 3 if instance.family != "direct" else 8 if instance.w_dtype in PACKED else 16
    return [
        (2 * cols + 72, 17 * step + 16, own or BF16),
        (cols + 8 + 128 * instance.blockwise, step - 16, own or F16),
        (3 * cols + 13, 2 * step + odd, BF16),
        (cols + 4, 3 * step, F32),
    ]


def variants(instance: GemmInstance) -> list[dict[str, Any]]:
    """Its name with the ways of sharing out K, and the keywords that make each block take many tiles."""
    if instance.family == "direct":
        return [{"instance": f"{instance.name}/{warps}"} for warps in (1, 3, 16)]
    if instance.splits_across_blocks:
        return [{"instance": f"{instance.name}/{blocks}"} for blocks in (1, 3, 8)]
    return [{"instance": instance.name}, {"instance": instance.name, "max_sms": 4}]


def fuses_quantizing(kind: Types) -> bool:
    return kind.w_dtype in ("e4m3", "i8") and kind.dtype in ("bf16", "f16")


def _plan_on_few_sms(
    request: Request, x: View, w: View, w_scale: View | None, bias: View | None, out: View, name: str, max_sms: int
) -> Plan:
    """The one kernel of `linear`, which has no such keyword."""
    builder = Builder(request)
    views: Any = (view and view.with_leading() for view in (x, w, out, None, w_scale, bias))
    product = Product("dense", 1, *views)
    add_product(builder, product, product.query(True, max_sms), name)
    return builder.finish(out)


def run_fused(
    x: Tensor, w: Tensor, w_scale: Any, bias: Tensor | None, out: Tensor, instance: str, max_sms: int | None = None
) -> Any:
    if max_sms:
        return call(_plan_on_few_sms, (x, w, w_scale, bias, out), (instance, max_sms))
    return call(plan_linear, (x, w, w_scale, bias, None, None, out), (None, True, instance))


def run_dense(
    kind: Types, x: Tensor, w: Any, x_scale: Any, w_scale: Any, bias: Tensor | None, out: Tensor, /, **keywords: Any
) -> tuple[Tensor, Tensor]:
    """Returns the result and the float64 answer."""
    if fuses_quantizing(kind):
        return run_fused(x, w, w_scale, bias, out, **keywords), expected_gemm(x, w, None, w_scale, bias)
    y = gemm(x, w, x_scale, w_scale, bias=bias, out=out, **keywords)
    return y, expected_gemm(x, plain(w), x_scale, w_scale, bias)


def run_one_matrix(
    instance: GemmInstance, x: Any, w: Any, x_scale: Any, w_scale: Any, out: Tensor, /, **keywords: Any
) -> Any:
    """With an instance of any kind. For a grouped one `w` has one group."""
    if instance.groups == "dense" and fuses_quantizing(instance):
        return run_fused(x, w, w_scale, None, out, **keywords)
    if instance.groups == "dense":
        return gemm(x, w, x_scale, w_scale, out=out, **keywords)
    x, x_scale, rows = (
        each if each is None or instance.groups == "stacked" else each[None] for each in (x, x_scale, out)
    )
    grouped_gemm(x, w, x_scale, w_scale, group_sizes=counts([len(out)], "cuda"), out=rows, **keywords)
    return out


def one_matrix(instance: GemmInstance, m: int, n: int, k: int, *how: Any, **keywords: Any) -> tuple[Operands, Tensor]:
    """The operands for `run_one_matrix`, and the answer."""
    x, w, x_scale, w_scale = operands(
        instance, (m, k), (n, k) if instance.groups == "dense" else (1, n, k), *how, **keywords
    )
    x_scale = None if fuses_quantizing(instance) else x_scale
    answer = dequantize(x, x_scale) @ dequantize(plain(w), w_scale).reshape(n, k).T
    return (x, w, x_scale, w_scale), answer


def check_dense(instance: GemmInstance) -> None:
    """It is exact on whole numbers."""
    rows = instance.tile[0]
    for m, (n, k, dtype) in zip((4 * rows + 5, 1, rows + 1, 3 * rows - 19 % rows), shapes(instance), strict=True):
        for group_size in group_sizes(instance):
            tensors = operands(instance, (m, k), (n, k), group_size)
            for keywords in variants(instance):
                out, check_guards = guarded((m, n), dtype, "cuda", pad=8)
                assert_exact(*run_dense(instance, *tensors, integer_bias((n,), "cuda", dtype), out, **keywords))
                check_guards()


def check_grouped(instance: GemmInstance) -> None:
    """It is exact on whole numbers with any counts, and ignores the rows of no group."""
    groups, stacked = 7, instance.groups == "stacked"
    rows = (5 if stacked else 2) * instance.tile[0] + 37
    leading = (rows,) if stacked else (groups, rows)
    patterns = size_patterns(groups, rows)
    for turn, (n, k, dtype) in enumerate(shapes(instance)):
        x, w, x_scale, w_scale = operands(instance, (*leading, k), (groups, n, k), GROUP_SIZES[turn])
        bias = integer_bias((groups, n), "cuda", dtype)
        for i, pattern in enumerate(patterns if turn == 0 else patterns[turn + 2 :][:1]):
            sizes = counts(pattern, "cuda", (torch.int32, torch.int64)[i % 2])
            given: dict[str, Any] = (
                {"group_ends": sizes.cumsum(0)} if stacked and i % 3 == 2 else {"group_sizes": sizes}
            )
            answer, used = expected_grouped(x, plain(w), x_scale, w_scale, bias=bias, **given)
            spoilt = laid_out(x.float().masked_fill(~used[..., None], torch.nan).to(x.dtype), instance.layout[0] == "n")
            unused = ~used[..., None] if instance.blockwise else ~used
            arguments: Any = (spoilt, w, None if x_scale is None else x_scale.masked_fill(unused, torch.nan), w_scale)
            for keywords in variants(instance):
                out, check_guards = guarded((*leading, n), dtype, "cuda", pad=8)
                grouped_gemm(*arguments, bias=bias, out=out, **given | keywords)
                assert_exact(out[used], answer[used])
                assert_untouched(out[~used])
                check_guards()
            assert_exact(grouped_gemm(*arguments, bias=bias, out_dtype=dtype, **given, instance=instance.name), answer)


def check_long_sums(instance: GemmInstance) -> None:
    """Its accumulator is as wide as the manual says."""
    m, n, k = instance.tile[0] + 3, 264, LONG_SUM
    for positive in (False, True) if instance.is_accurate else (False,):
        tensors, answer = one_matrix(instance, m, n, k, 128, whole=False, positive=positive)
        y = run_one_matrix(instance, *tensors, guarded((m, n), BF16, "cuda")[0], instance=f"{instance.name}/1")
        assert_close(y, answer, ACCURATE if instance.is_accurate else FAST)


def check_wgrad(instance: GemmInstance) -> None:
    """It is exact on whole numbers with any counts, also when it accumulates."""
    groups, rows, dtype = 7, 1500, dtype_of(instance.dtype)
    n = 2 * instance.tile[0] + 11
    for turn, (k, _, out_dtype) in enumerate(shapes(instance)):
        dy, x = (integers((rows, width), dtype, "cuda")[0] for width in (n, k))
        for pattern in size_patterns(groups, rows)[turn * 2 - 2 if turn else 0 :]:
            sizes = counts(pattern, "cuda")
            answer = expected_wgrad(dy, x, group_sizes=sizes)
            spoilt = [laid_out(each, True) for each in (dy, x)]
            for each in spoilt:
                each[int(sizes.clamp(min=0).sum()) :] = torch.nan
            for keywords in variants(instance):
                out, check_guards = guarded((groups, n, k), out_dtype, "cuda", pad=8)
                assert_exact(grouped_gemm_wgrad(*spoilt, group_sizes=sizes, out=out, **keywords), answer)
                if out_dtype == F32:
                    grouped_gemm_wgrad(*spoilt, group_sizes=sizes, out=out, accumulate=True, **keywords)
                    assert_exact(out, 2 * answer)
                check_guards()


def check_long_wgrad(instance: GemmInstance) -> None:
    dy, x = (operand((LONG_SUM, width), dtype_of(instance.dtype), "cuda", positive=True)[0] for width in (72, 136))
    sizes = counts([LONG_SUM], "cuda")
    result = grouped_gemm_wgrad(dy, x, group_sizes=sizes, instance=instance.name)
    assert_close(result, expected_wgrad(dy, x, group_sizes=sizes), ACCURATE)
