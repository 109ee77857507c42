"""Runs the quantizers of FP8 training against float64, and then a whole step as a user would."""

import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..._core.checks import E4M3
from ..._core.vocabulary import ACTIVATIONS, BLOCK, DTYPES
from ..._families.block_operands import BlockCodes, BlockRows, BlockTable, BlockWeights
from ..._ops.gemm.fp8_wgrad import in_blocks
from ..._ops.moe import fp8_hidden
from ..._ops.moe.experts import experts
from ..._ops.moe.sort_pairs import SortedPairs
from ..._ops.quantize import row_blocks, two_layouts, weight_tiles
from .answers import group_spans
from .backward import expected_hidden_gradient
from .compare import assert_error_below, assert_exact, assert_same_bits, assert_untouched
from .kinds import size_patterns
from .memory import guarded, laid_out, poison
from .moe_answers import expected_layer, options_for
from .operands import counts

ROWS, SIZES = 700, [130, 0, 256, 1, 127, 90, 0]
USED = sum(SIZES)
LEAST_SCALE = 2.0**-126
STEP_ERROR = 0.08  # of a layer's gradients: each operand on the way to one adds an error of 0.026

Span = tuple[int, int, int]  # a block's first row, end and group


def _blocks(groups: list[tuple[int, int]], on_grid: bool = False) -> Iterator[Span]:
    for group, (row, end) in enumerate(groups):
        while row < end:
            stop = min(row + BLOCK - row % BLOCK * on_grid, end)
            yield row, stop, group
            row = stop


def _in_blocks(values: Tensor, blocks: list[Span]) -> Tensor:
    """`[blocks, width, 128]`."""
    padded = (torch.nn.functional.pad(values[start:end].T, (0, BLOCK - end + start)) for start, end, _ in blocks)
    return torch.stack(list(padded))


def check_table(_: BlockTable) -> None:
    cases = [(5000, sizes) for sizes in size_patterns(7, 5000)] + [(9000, size_patterns(150, 9000)[0]), (0, [3, 0])]
    for (rows, sizes), form in itertools.product(cases, ("sizes", "ends", "on_grid", "padded")):
        given = counts(list(itertools.accumulate(sizes)) if form == "ends" else sizes, "cuda")
        arguments = (None, given.long()) if form == "ends" else (given, None)
        table, padded_sizes = row_blocks.cut(rows, *arguments, padded=form == "padded", on_grid=form == "on_grid")
        groups = group_spans(rows, *arguments)
        if form == "padded":
            groups = [(i * rows, i * rows + min(max(size, 0), rows)) for i, size in enumerate(sizes)]
        blocks = list(_blocks(groups, form == "on_grid"))
        answer = [(index, start, end - start, group) for index, (start, end, group) in enumerate(blocks)]
        assert table is not None and padded_sizes is not None
        found = torch.tensor(sorted(table.tolist())).view(-1, 4)
        assert_exact(found, torch.tensor([(0, 0, 0, 0)] * (len(table) - len(blocks)) + answer).view(-1, 4))
        owners = torch.tensor([group for _, _, group in blocks], dtype=torch.int64)
        assert_exact(padded_sizes.cpu(), BLOCK * owners.bincount(minlength=len(sizes)))


def _assert_runs(codes: Tensor, scales: Tensor, runs: Tensor, slack: float, shared: bool = False) -> None:
    """Each run along the last dimension has its scale, and its nearest codes. `slack` is for an earlier rounding."""
    scales, amax = scales.double()[..., None], runs.abs().amax(-1, keepdim=True)

    def is_scale_of(most: Tensor) -> Tensor:
        wanted = (most / 448).clamp(min=LEAST_SCALE)
        return (scales - wanted).abs() <= (slack + 1e-6) * wanted

    right_scale = is_scale_of(amax)
    if shared:  # by the columns of a tile that are at most 64 times smaller than its largest
        most = torch.cat([each.amax(1, keepdim=True).expand_as(each) for each in amax.split(BLOCK, 1)], 1)
        may, must = (most <= 64 * amax * (1 + sign * 2 * slack) for sign in (1, -1))
        right_scale = (may & is_scale_of(most)) | (~must & right_scale)
    half_step = (runs.abs() / 16).maximum(scales / 1024)
    right_code = (codes.double() * scales - runs).abs() <= 1.0001 * half_step + slack * (runs.abs() + amax / 256)
    for right in (right_scale, right_code, (codes.double() == 0) | (runs != 0)):
        assert_exact(right, torch.ones_like(right))


def _assert_layouts(
    found: two_layouts.TwoLayouts, values: Tensor, blocks: list[Span], slack: float = 0, shared: bool = False
) -> None:
    """`values` holds the rows that are in a group."""
    if found.rows:
        codes, runs = (
            torch.nn.functional.pad(each[: len(values)].double(), (0, -values.shape[1] % BLOCK)).view(
                len(values), -1, BLOCK
            )
            for each in (found.rows.codes, values)
        )
        _assert_runs(codes, found.rows.scales[: len(values)], runs, slack)
    if found.columns:
        codes, scales = (each[: len(blocks), : values.shape[1]] for each in found.columns)
        _assert_runs(codes, scales, _in_blocks(values.double(), blocks), slack, shared)


def _varied(rows: int, width: int, dtype: torch.dtype) -> Tensor:
    """Each row and each column has a size of its own, so that no other one's scale would do."""
    sizes = torch.randn(rows, 1, device="cuda").exp() * torch.randn(width, device="cuda").exp()
    return (torch.randn(rows, width, device="cuda") * sizes).to(dtype)


def check_copy(instance: BlockRows) -> None:
    dtype, grouped = DTYPES[instance.dtype], row_blocks.cut(ROWS, counts(SIZES, "cuda"))
    blocks = list(_blocks(group_spans(ROWS, counts(SIZES, "cuda"))))
    for width, size in ((264, 1), (75, 1e-9 if dtype == torch.bfloat16 else 1e-3)):
        values = laid_out(_varied(ROWS, width, dtype) * size)
        values[5] = values[:, 7] = 0
        dense = two_layouts.quantize(values, row_blocks.RowBlocks(), by_rows=True, by_columns=True)
        _assert_layouts(dense, values, list(_blocks([(0, ROWS)])))
        values[USED:] = torch.nan
        _assert_layouts(two_layouts.quantize(values, grouped, by_rows=True, by_columns=True), values[:USED], blocks)
        tokens, weights = (
            torch.randint(USED, (ROWS,), dtype=torch.int32, device="cuda"),
            torch.rand(ROWS, device="cuda"),
        )
        for rows in (False, True):
            found = two_layouts.quantize(
                values, grouped, by_rows=rows, by_columns=not rows, is_activation=True, tokens=tokens, weights=weights
            )
            _assert_layouts(found, (values[tokens] * weights[:, None]).to(dtype)[:USED], blocks, shared=True)


def check_hidden(instance: BlockRows) -> None:
    sizes, differentiates = counts(SIZES, "cuda"), instance.source == "hidden_gradient"
    grouped, blocks, inner = row_blocks.cut(ROWS, sizes), list(_blocks(group_spans(ROWS, sizes))), 256
    inner -= 0 if differentiates else 56
    pairs: Any = SortedPairs(sizes, counts([USED], "cuda"), *[sizes] * 3)
    for activation in ACTIVATIONS:
        both, d_hidden = torch.randn(ROWS, 2 * inner, device="cuda").bfloat16(), _varied(ROWS, inner, torch.bfloat16)
        weights = torch.rand(ROWS, device="cuda") if differentiates else torch.ones(ROWS, device="cuda")
        both[USED:] = d_hidden[USED:] = weights[USED:] = torch.nan
        constants = options_for(activation, alpha=1.3, limit=0.9)
        formula = fp8_hidden.Formula(activation, constants.get("alpha"), constants.get("limit"), True, False)
        d_both, d_weights, hidden = expected_hidden_gradient(
            both[:USED], d_hidden[:USED], weights[:USED], False, constants
        )
        if not differentiates:
            rows = fp8_hidden.hidden_rows(both, pairs, grouped, formula)
            _assert_layouts(two_layouts.TwoLayouts(rows, None), hidden, blocks, 2**-7)
            continue
        wanted = {"by_rows": True, "by_columns": True, "hidden": True, "values": False}
        found = fp8_hidden.hidden_gradients(both, d_hidden, weights, pairs, grouped, formula, **wanted)
        _assert_layouts(found.d_both, d_both, blocks, 2**-7)
        _assert_layouts(two_layouts.TwoLayouts(None, found.weighted_hidden), hidden, blocks, 2**-7, shared=True)
        assert found.d_weights is not None
        assert_error_below(found.d_weights[:USED], d_weights, 1e-5)


def _tiles(matrices: Tensor) -> Tensor:
    """`[G, tiles down, tiles across, 128 * 128]`."""
    _, rows, width = matrices.shape
    padded = torch.nn.functional.pad(matrices.double(), (0, -width % BLOCK, 0, -rows % BLOCK))
    return padded.unfold(1, BLOCK, BLOCK).unfold(2, BLOCK, BLOCK).flatten(-2)


def check_weights(instance: BlockWeights) -> None:
    """After one weight has changed, its tile alone is written again."""
    groups, n, k = 2, 141, 264
    w = laid_out(_varied(groups * n, k, DTYPES[instance.dtype]).view(groups, n, k))
    layouts = weight_tiles.Buffers.of(w)
    made, guards = zip(*(guarded(each.shape, each.dtype, "cuda") for each in layouts), strict=True)
    buffers = weight_tiles.Buffers(*made)
    codes, transposed = buffers.codes[..., :k], buffers.transposed[:, :k, :n]
    fingerprints = weight_tiles.refresh(w, buffers)
    _assert_runs(_tiles(codes), buffers.scales, _tiles(w), 0)
    assert_same_bits(transposed.mT, codes)

    w[1, 140, 130] = w[1, 140, 130] * -2 + 1
    for each in buffers[:3]:
        poison(each)
    weight_tiles.refresh(w, buffers, expected=fingerprints)
    assert_untouched(codes)
    changed = weight_tiles.refresh(w, buffers) != fingerprints
    assert_exact(changed.nonzero().cpu(), torch.tensor([[10]]))
    tile = (slice(1, 2), slice(128, n), slice(128, 256))
    _assert_runs(_tiles(codes[tile]), buffers.scales[1:, 1:, 1:2], _tiles(w[tile]), 0)
    assert_same_bits(transposed.mT, codes)
    poison(codes[tile])
    assert_untouched(codes)
    for signs in itertools.product((1, -1), repeat=4):  # a weak hash lets these cancel out
        for columns in (slice(0, 4), slice(1, 8, 2)):
            before = weight_tiles.refresh(w, buffers)
            w[0, :, columns] *= w.new_tensor(signs)
            assert_exact(weight_tiles.refresh(w, buffers)[0] != before[0], before.new_tensor(-1 in signs))
    for check_guards in guards:
        check_guards()


def check_codes(_: BlockCodes) -> None:
    sizes, width = counts(SIZES, "cuda"), 203
    codes = torch.randn(ROWS, width, device="cuda").to(E4M3)
    for values, on_grid in itertools.product((codes, codes.T.contiguous().T), (False, True)):
        blocks = list(_blocks(group_spans(ROWS, sizes), on_grid))
        scales = torch.rand((-(-ROWS // BLOCK), width) if on_grid else (len(SIZES), 1, width), device="cuda")
        found = in_blocks(values, scales, row_blocks.cut(ROWS, sizes, on_grid=on_grid), len(SIZES))
        assert_exact(found.codes[: len(blocks)].float(), _in_blocks(values.float(), blocks))
        answer = [scales[start // BLOCK] if on_grid else scales[group, 0] for start, _, group in blocks]
        assert_exact(found.scales[: len(blocks)], torch.stack(answer))


def check_step() -> None:
    """A layer that the fused kernels take, and one that they do not."""
    for hidden, inner in ((256, 128), (200, 72)):
        weights, ids = torch.rand(300, 5, device="cuda").topk(2)
        shapes = {"x": (300, hidden), "gate_up": (5, 2 * inner, hidden), "down": (5, hidden, inner)}
        tensors = {
            name: torch.randn(shape, device="cuda") / shape[-1] ** (0.5 * (name != "x"))
            for name, shape in shapes.items()
        }
        upstream, results = 1e-9 * torch.randn_like(tensors["x"]), []
        for layer, dtype in ((partial(experts, precision="fp8"), torch.bfloat16), (expected_layer, torch.float64)):
            leaves: Any = {
                name: each.to(dtype).requires_grad_() for name, each in (tensors | {"weights": weights}).items()
            }
            with torch.enable_grad():
                y = layer(ids=ids, **leaves)
            results.append([y.detach(), *torch.autograd.grad(y, list(leaves.values()), upstream.to(dtype))])
        for found, answer in zip(*results, strict=True):
            assert_error_below(found, answer, STEP_ERROR)
