"""Quantizes an activation or a gradient for the two products that it enters in FP8 training, in one pass.

Each product needs scales along the axis that it sums: the columns for a projection, and the rows for a weight gradient.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._core import checks
from ..._core.plan import Builder, Plan, Request, call, on_cpu
from ..._core.view import ALIGNMENT, View, ceil_div, round_up
from ..._core.vocabulary import BLOCK
from ..._families import block_operands
from ..._families.rows import PACK
from .row_blocks import RowBlocks, most_blocks, rows_of_blocks

LEAST_AMAX = checks.amax_floor(0, checks.E4M3)
MAX_ROW_BYTES = 2**32
NEAR = 64  # a column of activations takes the scale of its tile unless it is more than so many times smaller


class Quantized(NamedTuple):
    codes: Tensor
    scales: Tensor


class TwoLayouts(NamedTuple):
    """Rows in no group, and blocks past the last, may hold anything."""

    rows: Any  # Quantized: [R, W] and [R, W / 128]; or None
    columns: Any  # Quantized: [blocks, W, 128] and [blocks, W], with W rounded up to whole packs; or None


def in_packs(values: Tensor) -> Tensor:
    """As the kernels read a matrix: with aligned rows of whole packs, which are filled up with zeros."""
    width, strides = values.shape[-1], values.stride()
    if width % PACK:
        padded = values.new_zeros(*values.shape[:-1], round_up(width, PACK))
        padded[..., :width] = values
        return padded
    offsets = (values.data_ptr(), *(stride * values.itemsize for stride in strides[:-1]))
    is_near = strides[-2] * values.itemsize < MAX_ROW_BYTES
    if strides[-1] == 1 and is_near and not values.is_neg() and not any(offset % ALIGNMENT for offset in offsets):
        return values
    return values.clone(memory_format=torch.contiguous_format)


def _shared_if_near(amax: Tensor) -> Tensor:
    """Takes the largest magnitudes of each block's columns. templates/block_rows/tile.cuh gives the reason."""
    tiles = [each.amax(1, keepdim=True).expand_as(each) for each in amax.split(BLOCK, 1)]
    return torch.where((most := torch.cat(tiles, 1)) / NEAR <= amax, most, amax)


def _quantize_runs(runs: Tensor, shares_scales: bool = False) -> Quantized:
    """Gives each run along the last dimension a scale, with the kernel's arithmetic."""
    amax = runs.abs().amax(-1)
    scales = (_shared_if_near(amax) if shares_scales and amax.numel() else amax).clamp(min=LEAST_AMAX) / checks.largest(
        checks.E4M3
    )
    return Quantized((runs * scales.reciprocal()[..., None]).clamp(-448, 448).to(checks.E4M3), scales)


def _reference(
    values: Tensor, table: Tensor | None, by_rows: bool, by_columns: bool, is_activation: bool
) -> list[Tensor]:
    """The tensors that `allocate` describes, from 16-bit values."""
    (count, width), values, results = values.shape, values.float(), []
    if by_rows:
        runs = values.new_zeros(count, ceil_div(width, BLOCK), BLOCK)
        runs.flatten(1)[:, :width] = values
        codes, scales = _quantize_runs(runs)
        results += [codes.flatten(1)[:, : round_up(width, ALIGNMENT)].contiguous(), scales.T.contiguous()]
    if by_columns:
        with_zeros = torch.cat([values, values.new_zeros(1, width)])
        results += _quantize_runs(with_zeros[rows_of_blocks(table, count)].mT.contiguous(), is_activation)
    return results


def allocate(
    builder: Builder, count: int, width: int, table: View | None, by_rows: bool, by_columns: bool
) -> block_operands.Outputs:
    """The rows' scales lie transposed, so that a GEMM reads those of a tile together."""
    blocks = table.shape[0] if table else most_blocks(count, None)
    shapes = [
        (count, round_up(width, ALIGNMENT)),
        (ceil_div(width, BLOCK), count),
        (blocks, width, BLOCK),
        (blocks, width),
    ]
    layouts = zip(shapes, (checks.E4M3, torch.float32) * 2, (by_rows, by_rows, by_columns, by_columns), strict=True)
    return block_operands.Outputs(
        *(builder.allocate(shape, dtype) if wanted else None for shape, dtype, wanted in layouts)
    )


def collect(results: Sequence[Tensor], width: int, by_rows: bool, by_columns: bool) -> TwoLayouts:
    """From the first of a plan's results."""
    rows = Quantized(results[0][:, :width], results[1].T) if by_rows else None
    return TwoLayouts(rows, Quantized(*results[2 * by_rows :][:2]) if by_columns else None)


def _plan(
    request: Request,
    values: View,
    table: View | None,
    tokens: View | None,
    weights: View | None,
    by_rows: bool,
    by_columns: bool,
    is_activation: bool,
) -> Plan:
    if values.device.type == "cpu":

        def compute(values: Tensor, table: Tensor | None, tokens: Tensor | None, weights: Any) -> list[Tensor]:
            rows = values if tokens is None else values[tokens]
            rows = rows if weights is None else (rows * weights[:, None]).to(rows.dtype)
            return _reference(rows, table, by_rows, by_columns, is_activation)

        return on_cpu(compute)

    builder, count = Builder(request), (tokens or values).shape[0]
    out = allocate(builder, count, values.shape[1], table, by_rows, by_columns)
    if count and values.shape[1] and (table is None or table.numel):
        others: Any = {"tokens": tokens, "weights": weights, "shares_scales": is_activation}
        builder.launches.append(block_operands.rows(builder.device, "copy", values, out, table, **others))
    return builder.finish(*filter(None, out))


def quantize(
    values: Tensor,
    blocks: RowBlocks,
    *,
    by_rows: bool = False,
    by_columns: bool = False,
    is_activation: bool = False,
    tokens: Tensor | None = None,
    weights: Tensor | None = None,
) -> TwoLayouts:
    """Of `values[tokens] * weights[:, None]`, rounded to the 16 bits of `values`. Both vectors come from the sort.

    The columns of an activation may share a scale, whereas those of a gradient always have their own.
    """
    if not by_rows and not by_columns:
        return TwoLayouts(None, None)
    results = call(_plan, (in_packs(values), blocks.table, tokens, weights), (by_rows, by_columns, is_activation))
    return collect(results, values.shape[1], by_rows, by_columns)
