"""Fills the structs of templates/common/params.h, as dictionaries by field name. None leaves a field zero."""

from typing import Any

from .._core.device import Device
from .._core.product import Gating, Packing, Product
from .._core.view import ALIGNMENT, View, ceil_div, round_up
from .._core.vocabulary import Activation

Struct = dict[str, Any]

LINE_BYTES = 128  # of L2
PREFETCH_BYTES = 6_000_000  # what memory can bring in the gap between two kernels of an expert layer


def vector(view: View | None) -> Struct | None:
    """From a view shaped [groups, length]."""
    if view is None:
        return None
    return {"data": view.address, "group_stride": view.strides[0], "stride": view.strides[1], "type": view.dtype}


def counts(view: View | None, cumulative: bool = False) -> Struct | None:
    if view is None:
        return None
    stride = view.strides[0] if view.shape else 0
    return {"data": view.address, "stride": stride, "type": view.dtype, "cumulative": cumulative}


def operand(view: View) -> Struct:
    """From a view shaped [groups, rows, k]. A single group serves every index."""
    group_bytes = view.byte_stride(0) if view.shape[0] > 1 else 0
    return {"data": view.address, "row_bytes": view.byte_stride(1), "group_bytes": group_bytes}


def output(view: View) -> Struct:
    """From a view shaped [groups, rows, columns]."""
    strides = dict(zip(("group_stride", "row_stride", "col_stride"), view.strides, strict=True))
    return {"data": view.address, "type": view.dtype, **strides}


def matrix(view: View) -> Struct:
    """The rows that a stage reads or writes, from a view shaped [rows, columns]."""
    return {"data": view.address, "row_stride": view.strides[0], "col_stride": view.strides[1]}


def typed_matrix(view: View) -> Struct:
    return {**matrix(view), "type": view.dtype}


def _block_scales(view: View) -> Struct:
    strides = dict(zip(("group_stride", "row_stride", "block_stride"), view.strides, strict=True))
    return {"data": view.address, **strides}


def blocks(x_scale: View | None, w_scale: View | None, packing: Packing | None, gating: Gating) -> Struct | None:
    """The scales that vary along K: those of packed weights, or block scales shaped [groups, rows, blocks of K]."""
    pairing = {"row_step": gating.row_step, "up_row": gating.up_row}
    if packing:
        shift = (packing.group_size * packing.groups_per_word).bit_length() - 1 if packing.group_size else 31
        return {"w": _block_scales(packing.pairs), "group_shift": shift, **pairing}
    if w_scale and len(w_scale.shape) == 3:
        return {"x": x_scale and _block_scales(x_scale), "w": _block_scales(w_scale), **pairing}
    return None


def prefetch(w: View, most_bytes: int, block_count: int) -> Struct | None:
    """From weights shaped [groups, n, k]. There is none if the rows have gaps, which need not be memory."""
    row_bytes = w.shape[2] * w.dtype.itemsize
    if not w.runs_along(2) or w.byte_stride(1) != row_bytes:
        return None
    size = min(w.shape[1] * row_bytes, most_bytes) // ALIGNMENT * ALIGNMENT
    share = round_up(ceil_div(size, block_count), LINE_BYTES)
    return {"data": w.address, "group_bytes": operand(w)["group_bytes"], "bytes": size, "share": share}


def clamp(activation: Activation) -> Struct:
    return {"alpha": activation.alpha, "limit": activation.limit}


def run_time_activation(activation: Activation, device: Device) -> Struct:
    """The two fields of a kernel that is told its activation when it is launched."""
    return {"activation": device.manifest.enumerator("Activation", activation.name), "clamp": clamp(activation)}


def gating(given: Gating) -> Struct:
    return {"w_scale_offset": given.w_scale_offset, "bias_offset": given.bias_offset}


def up_bytes(w: View, given: Gating) -> int:
    """How far the up projection's weights lie from the gate's."""
    return given.up.address - w.address if given.up else 0


def product_fields(product: Product) -> Struct:
    """The two fields that the parameters of every GEMM family have."""
    flags = {"accumulate": product.accumulate, "aligned": product.aligned_output, "zero_rest": product.zero_rest}
    flags["weighted"] = product.weighted
    problem = {
        "m": product.m,
        "n": product.n,
        "k": product.k,
        "groups": product.group_count,
        "counts": counts(product.counts, product.cumulative),
        "x_scale": None if product.blockwise else vector(product.x_scale),
        "w_scale": None if product.blockwise else vector(product.w_scale),
        "bias": vector(product.bias),
        "out": output(product.out) | flags,
    }
    return {"problem": problem, "blocks": blocks(product.x_scale, product.w_scale, product.packing, product.gating)}
