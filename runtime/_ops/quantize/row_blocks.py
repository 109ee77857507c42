"""Cuts groups of rows into blocks of 128, which is how an FP8 weight gradient sums them. Each group starts a block.

This and the other steps of FP8 training run inside its operators, which have checked the arguments.
"""

import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._core.plan import Builder, Plan, Request, call, on_cpu
from ..._core.view import View
from ..._core.vocabulary import BLOCK
from ..._families import block_operands


class RowBlocks(NamedTuple):
    """Both are None for a single group of all rows."""

    table: Tensor | None = None  # [blocks, 4], in any order: a block's index, first row, number of rows and group
    padded_sizes: Tensor | None = None  # [G]: 128 times the number of each group's blocks


def most_blocks(rows: int, groups: int | None, padded: bool = False) -> int:
    """`groups` is None for a dense matrix. If `padded`, each group has room for `rows`. The sizes may be symbolic."""
    if groups is None or padded:
        return (rows + BLOCK - 1) // BLOCK * (1 if groups is None else groups)
    return rows // BLOCK + groups


def spans(rows: int, sizes: Tensor | None, ends: Tensor | None) -> list[slice]:
    """The rows of each stacked group, whatever the counts hold."""
    if sizes is not None:
        stops = itertools.accumulate(sizes.clamp(min=0).tolist())
    else:
        assert ends is not None
        stops = itertools.accumulate(ends.clamp(min=0).tolist(), max)
    return [slice(*span) for span in itertools.pairwise([0, *(min(stop, rows) for stop in stops)])]


def _reference(groups: list[slice], entries: int, on_grid: bool) -> tuple[Tensor, Tensor]:
    table: list[tuple[int, int, int, int]] = []
    padded_sizes = []
    for group, span in enumerate(groups):
        origin = span.start // BLOCK * BLOCK if on_grid and span.start < span.stop else span.start
        starts = range(origin, span.stop, BLOCK)
        padded_sizes.append(len(starts) * BLOCK)
        for start in starts:
            begin = max(start, span.start)
            table.append((len(table), begin, min(start + BLOCK, span.stop) - begin, group))
    table += [(0, 0, 0, 0)] * (entries - len(table))
    return torch.tensor(table, dtype=torch.int32).view(entries, 4), torch.tensor(padded_sizes, dtype=torch.int32)


def _plan(request: Request, counts: View, cumulative: bool, rows: int, padded: bool, on_grid: bool) -> Plan:
    groups = counts.shape[0]
    entries = most_blocks(rows, groups, padded)
    if counts.device.type == "cpu":

        def compute(counts: Tensor) -> tuple[Tensor, Tensor]:
            if padded:
                parts = [slice(i * rows, i * rows + size) for i, size in enumerate(counts.clamp(0, rows).tolist())]
            else:
                parts = spans(rows, *((None, counts) if cumulative else (counts, None)))
            return _reference(parts, entries, on_grid)

        return on_cpu(compute)

    builder = Builder(request)
    table, padded_sizes = builder.allocate((entries, 4), torch.int32), builder.allocate((groups,), torch.int32)
    if groups:
        cut = {"cumulative": cumulative, "padded": padded, "on_grid": on_grid}
        builder.launches.append(block_operands.table(builder.device, counts, table, padded_sizes, rows, **cut))
    elif entries:
        return lambda tensors, _: (tensors[0].new_zeros(table.shape, dtype=torch.int32), tensors[0].int())
    return builder.finish(table, padded_sizes)


def cut(
    rows: int, sizes: Tensor | None, ends: Tensor | None = None, *, padded: bool = False, on_grid: bool = False
) -> RowBlocks:
    """With `on_grid`, blocks end at the multiples of 128, so that none lies under two of a caller's scales."""
    if sizes is None and ends is None:
        return RowBlocks()
    return RowBlocks(*call(_plan, (ends if sizes is None else sizes,), (sizes is None, rows, padded, on_grid)))


def rows_of_blocks(table: Tensor | None, rows: int) -> Any:
    """For the references: `[blocks, 128]`, with the row at each place of each block, or -1."""
    places = torch.arange(BLOCK)
    if table is None:
        found = torch.arange(most_blocks(rows, None))[:, None] * BLOCK + places
        return found.where(found < rows, -1)
    index, first, count, _ = table[table[:, 2] > 0].long().T
    found = torch.full((len(table), BLOCK), -1)
    found[index] = (first[:, None] + places).where(places < count[:, None], -1)
    return found
