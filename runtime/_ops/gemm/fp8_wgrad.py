"""`grouped_gemm_wgrad` in FP8: of operands that it quantizes, or that the caller has."""

from typing import Any

import torch
from torch import Tensor

from ..._core import checks
from ..._core.plan import Builder, Plan, Request, call, on_cpu
from ..._core.view import View, ceil_div
from ..._core.vocabulary import BLOCK
from ..._families import block_operands
from ..quantize import row_blocks
from ..quantize.two_layouts import Quantized, quantize
from .fp8_products import in_steps, weight_gradient
from .plan import check_wgrad


def _plan_copy(request: Request, codes: View, scales: View | None, table: View) -> Plan:
    """`scales` is `[G, blocks of rows, width]`."""
    if codes.device.type == "cpu":

        def compute(codes: Tensor, scales: Tensor | None, table: Tensor) -> tuple[Tensor, Tensor]:
            with_zeros = torch.cat([codes, codes.new_zeros(1, codes.shape[1])]).view(torch.uint8)
            copied = with_zeros[row_blocks.rows_of_blocks(table, len(codes))].mT.contiguous().view(codes.dtype)
            factors = torch.ones(copied.shape[:2], dtype=torch.float32)
            if scales is not None:
                index, first, _, group = table[table[:, 2] > 0].long().T
                factors[index] = scales[group, first // BLOCK]
            return copied, factors

        return on_cpu(compute)

    builder, shape = Builder(request), (table.shape[0], codes.shape[1])
    results = builder.allocate((*shape, BLOCK), codes.dtype), builder.allocate(shape, torch.float32)
    if results[0].numel:
        builder.launches.append(block_operands.codes(builder.device, codes, scales, table, *results))
    return builder.finish(*results)


def in_blocks(codes: Tensor, scales: Tensor | None, blocks: row_blocks.RowBlocks, groups: int) -> Quantized:
    if scales is not None:
        scales = scales.float().reshape(()) if scales.numel() == 1 else scales.float()
        scales = scales.expand(groups, ceil_div(len(codes), BLOCK), codes.shape[1])
    return Quantized(*call(_plan_copy, (codes, scales, blocks.table), ()))


def _check_scale(name: str, scale: View | None, operand: View, groups: int) -> None:
    if scale is None:
        return
    if operand.dtype not in checks.E4M3S:
        raise ValueError(f"{name} is for an operand that is already quantized, but this one is {operand.dtype}")
    checks.dtype_in(name, scale.dtype, checks.FLOATS)
    rows, width = operand.shape
    shapes = [(width,), (ceil_div(rows, BLOCK), width), (groups, 1, width)]
    if scale.numel != 1 and scale.shape not in shapes:
        allowed = ", ".join(str(list(shape)) for shape in shapes)
        raise ValueError(f"{name} must be shaped {allowed} or hold one element, not {list(scale.shape)}")


def plan(
    request: Request,
    dy: View,
    x: View,
    dy_scale: View | None,
    x_scale: View | None,
    group_sizes: View | None,
    group_ends: View | None,
    out: View | None,
    out_dtype: Any,
    accumulate: Any,
    instance: Any,
    max_sms: Any,
) -> Plan:
    checks.required("dy", dy, (checks.E4M3, *checks.HALVES), "[M, N]")
    shape, dtype = check_wgrad(dy, x, group_sizes, group_ends, out, out_dtype, accumulate, instance, max_sms)
    _check_scale("dy_scale", dy_scale, dy, shape[0])
    _check_scale("x_scale", x_scale, x, shape[0])
    on_grid = any(scale is not None and len(scale.shape) == 2 for scale in (dy_scale, x_scale))

    def compute(dy: Tensor, x: Tensor, dy_scale: Any, x_scale: Any, sizes: Any, ends: Any, out: Any) -> Tensor:
        blocks = row_blocks.cut(len(x), sizes, ends, on_grid=on_grid)
        if dy.dtype in checks.HALVES:
            left = quantize(dy, blocks, by_columns=True).columns
            right = quantize(x, blocks, by_columns=True, is_activation=True).columns
        else:
            left, right = in_blocks(dy, dy_scale, blocks, shape[0]), in_blocks(x, x_scale, blocks, shape[0])
        choice = {"accumulate": accumulate, "instance": instance, "max_sms": max_sms}
        return weight_gradient(
            left, right, blocks, shape, dtype, out=out, shared_scales=dy.dtype in checks.HALVES, **choice
        )

    return in_steps(dy, compute)
