"""The kernels that make the operands of FP8 training: templates/block_table, block_rows, block_weights, block_codes."""

from typing import NamedTuple

from .._core.device import Device
from .._core.instance import Instance
from .._core.plan import Launch
from .._core.view import View, ceil_div
from .._core.vocabulary import BLOCK, TYPE_NAMES, Activation
from .params import Struct, counts, operand, run_time_activation, typed_matrix

PURPOSE = "FP8 training"
COMPARED_TILES = 32  # that a block takes where it most likely only finds that their fingerprints are as expected


class BlockTable(Instance, family="block_table"):
    pass


class BlockRows(Instance, family="block_rows"):
    source: str  # copy, activate or hidden_gradient
    dtype: str


class BlockWeights(Instance, family="block_weights"):
    dtype: str


class BlockCodes(Instance, family="block_codes"):
    pass


class Outputs(NamedTuple):
    """The results of templates/block_rows/params.h. All are contiguous, and None leaves a layout out."""

    row_codes: View | None
    row_scales: View | None
    column_codes: View | None
    column_scales: View | None


def _launch(instance: Instance, blocks: int, params: Struct) -> Launch:
    return Launch(instance, (blocks, 1, 1), instance.threads, instance.shared_bytes, params, waits_first=True)


def _addresses(**views: View | None) -> Struct:
    return {name: view and view.address for name, view in views.items()}


def table(
    device: Device,
    group_counts: View,
    entries: View,
    padded_sizes: View,
    rows: int,
    *,
    cumulative: bool,
    padded: bool,
    on_grid: bool,
) -> Launch:
    """For at least one group. There are as many slices as an average group has blocks."""
    (instance,) = device.built(BlockTable, lambda _: True, PURPOSE)
    groups = padded_sizes.numel
    slices = max(entries.shape[0] // groups, 1)
    params = {"counts": counts(group_counts, cumulative), **_addresses(table=entries, padded_sizes=padded_sizes)}
    params |= {"entries": entries.shape[0], "groups": groups, "rows": rows, "slices": slices}
    params |= {"padded": padded, "on_grid": on_grid}
    return _launch(instance, ceil_div(slices, instance.threads // device.warp), params)


def _layouts(layouts: Outputs | None, width: int, shares_scales: bool) -> Struct | None:
    if layouts is None:
        return None
    row_bytes = layouts.row_codes and layouts.row_codes.strides[0]
    return {**_addresses(**layouts._asdict()), "row_bytes": row_bytes, "width": width, "shares_scales": shares_scales}


def rows(
    device: Device,
    source: str,
    values: View,
    out: Outputs,
    entries: View | None,
    *,
    tokens: View | None = None,
    weights: View | None = None,
    shares_scales: bool = False,
    activation: Activation | None = None,
    d_hidden: View | None = None,
    weighted_hidden: Outputs | None = None,
    d_weights: View | None = None,
) -> Launch:
    """For at least one row and column. `values` is the pre-activation, unless the source is a copy."""
    axes = (source, TYPE_NAMES[values.dtype])
    (instance,) = device.built(BlockRows, lambda each: (each.source, each.dtype) == axes, PURPOSE)
    count, width = (tokens or values).shape[0], values.shape[1] // (1 if source == "copy" else 2)
    params = {
        **_addresses(table=entries, tokens=tokens, weights=weights, d_weights=d_weights),
        "in": operand(values.with_leading()),
        "d_hidden": d_hidden and operand(d_hidden.with_leading()),
        "out": _layouts(out, values.shape[1] if d_hidden else width, shares_scales),
        "weighted_hidden": _layouts(weighted_hidden, width, True),
        "rows": count,
        "width": width,
        **(run_time_activation(activation, device) if activation else {}),
    }
    down = entries.shape[0] if entries else ceil_div(count, BLOCK)
    return _launch(instance, down * ceil_div(width, BLOCK), params)


def weights(device: Device, w: View, scales: View, **others: View | None) -> Launch:
    """`others` are the codes and the fingerprints, under the names of the kernel's parameters."""
    (instance,) = device.built(BlockWeights, lambda each: each.dtype == TYPE_NAMES[w.dtype], PURPOSE)
    params = {"w": operand(w), **_addresses(scales=scales, **others), "rows": w.shape[1], "width": w.shape[2]}
    per_block = COMPARED_TILES if others.get("expected") else 1
    params |= {"tiles": scales.numel, "tiles_per_block": per_block}
    return _launch(instance, ceil_div(scales.numel, per_block), params)


def codes(
    device: Device, values: View, scales: View | None, entries: View, column_codes: View, column_scales: View
) -> Launch:
    """`values` is [rows, width], and `scales` is [groups, blocks of rows, width] in float32."""
    (instance,) = device.built(BlockCodes, lambda _: True, PURPOSE)
    params = {"in": typed_matrix(values), "width": values.shape[1]}
    params |= _addresses(table=entries, column_codes=column_codes, column_scales=column_scales)
    if scales:
        strides = dict(zip(("group_stride", "block_stride", "row_stride"), scales.strides, strict=True))
        params["scales"] = {"data": scales.address, **strides}
    return _launch(instance, entries.shape[0] * ceil_div(values.shape[1], BLOCK), params)
