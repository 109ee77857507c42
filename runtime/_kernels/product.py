"""A checked matrix product, in the one form that all GEMM families take."""

from dataclasses import dataclass, field
from typing import Any

import torch

from .._core.manifest import TYPE_NAMES
from .._core.view import ALIGNMENT, View, ceil_div, round_up
from .._select.query import Query

BLOCK = 128  # elements of K, and rows of w, that share a block scale
LINE_BYTES = 128  # of L2
MAX_CLIPPED_PITCH = 2**34  # bytes from row to row; see templates/wgmma/tma.cuh


def vector(view: View | None) -> dict[str, Any] | None:
    """A Vector of templates/common/params.h, from a view shaped [groups, length]."""
    if view is None:
        return None
    return {"data": view.address, "group_stride": view.strides[0], "stride": view.strides[1], "type": view.dtype}


def blocks(x_scale: View | None, w_scale: View, row_step: int = 1, up_row: int = 0) -> dict[str, Any]:
    """A Blocks, from views shaped [groups, rows, blocks of K]."""

    def scales(view: View) -> dict[str, Any]:
        strides = dict(zip(("group_stride", "row_stride", "block_stride"), view.strides, strict=True))
        return {"data": view.address, **strides}

    return {"x": x_scale and scales(x_scale), "w": scales(w_scale), "row_step": row_step, "up_row": up_row}


def counts(view: View | None, cumulative: bool = False) -> dict[str, Any] | None:
    if view is None:
        return None
    stride = view.strides[0] if view.shape else 0
    return {"data": view.address, "stride": stride, "type": view.dtype, "cumulative": cumulative}


def operand(view: View) -> dict[str, Any]:
    """An Operand, from a view shaped [groups, rows, k]. A single group serves every index."""
    group_bytes = view.byte_stride(0) if view.shape[0] > 1 else 0
    return {"data": view.address, "row_bytes": view.byte_stride(1), "group_bytes": group_bytes}


def prefetch(w: View, most_bytes: int, blocks: int) -> dict[str, Any] | None:
    """A Prefetch, from weights shaped [groups, n, k]. There is none if the rows have gaps, which need not be memory."""
    row_bytes = w.shape[2] * w.dtype.itemsize
    if not w.runs_along(2) or w.byte_stride(1) != row_bytes:
        return None
    size = min(w.shape[1] * row_bytes, most_bytes) // ALIGNMENT * ALIGNMENT
    share = round_up(ceil_div(size, blocks), LINE_BYTES)
    return {"data": w.address, "group_bytes": operand(w)["group_bytes"], "bytes": size, "share": share}


def output(view: View) -> dict[str, Any]:
    """An Output, from a view shaped [groups, rows, columns]."""
    strides = dict(zip(("group_stride", "row_stride", "col_stride"), view.strides, strict=True))
    return {"data": view.address, "type": view.dtype, **strides}


@dataclass(frozen=True)
class Packing:
    """What a uint8 view of packed weights does not say."""

    name: str  # pi4, pi8 or pe4m3
    k: int
    group_size: int  # 0 for one group a row
    pairs: View  # [groups, n, groups of k]: a scale and an offset in each int32
    dtype: torch.dtype  # of those, and of x

    def blocks(self, row_step: int = 1, up_row: int = 0) -> dict[str, Any]:
        shift = self.group_size.bit_length() - 1 if self.group_size else 31
        return blocks(None, self.pairs, row_step, up_row) | {"group_shift": shift}


@dataclass
class Product:
    """out = (x @ w.mT) * x_scale * w_scale + bias. Whatever all groups share has a first dimension of one."""

    layout: str  # of the groups: dense, stacked, padded or k_grouped
    groups: int
    x: View  # [groups, m, k]
    w: View  # [groups, n, k], or the bytes of each row if packed
    out: View  # [groups, m, n]
    x_scale: View | None = None  # [groups, m], or [groups, m, blocks of k]
    w_scale: View | None = None  # [groups, n], or [groups, blocks of n, blocks of k]
    bias: View | None = None  # [groups, n]
    counts: View | None = None  # [groups]
    cumulative: bool = False
    accumulate: bool = False
    zero_rest: bool = False
    follows: bool = False  # a kernel of the same call comes just before
    early_weights: bool = False  # and w and the counts are final when that lets this one start
    up: View | None = None  # like w, for a gated activation
    extra: dict[str, Any] = field(default_factory=dict)  # further parameters of an expert's GEMMs
    packing: Packing | None = None

    @property
    def m(self) -> int:
        return self.out.shape[1]

    @property
    def n(self) -> int:
        return self.w.shape[1]

    @property
    def k(self) -> int:
        return self.packing.k if self.packing else self.w.shape[2]

    @property
    def blockwise(self) -> bool:
        return self.w_scale is not None and len(self.w_scale.shape) == 3

    @property
    def block_params(self) -> dict[str, Any] | None:
        if self.packing:
            return self.packing.blocks()
        return blocks(self.x_scale, self.w_scale) if self.w_scale and self.blockwise else None

    @property
    def aligned_output(self) -> bool:
        return self.out.runs_along(2) and self.out.shape[2] * self.out.dtype.itemsize % ALIGNMENT == 0

    @property
    def tma_store(self) -> bool:
        """16-bit kernels are built to round only to their own type."""
        rounds = self.out.dtype.itemsize == 2 if self.x.dtype.itemsize == 1 else self.out.dtype == self.x.dtype
        return rounds and self.aligned_output and self.out.byte_stride(1) < MAX_CLIPPED_PITCH

    def query(self, fast_accum: bool, max_sms: int | None, activation: str = "none") -> Query:
        return Query(
            groups=self.layout,
            group_count=self.groups,
            m=self.m,
            n=self.n,
            k=self.k,
            dtype=TYPE_NAMES[self.x.dtype],
            w_dtype=self.packing.name if self.packing else TYPE_NAMES[self.w.dtype],
            layout=self.operand_layout,
            fast_accum=fast_accum,
            tma_store=self.tma_store,
            max_sms=max_sms,
            activation=activation,
            gated=self.up is not None,
            follows=self.follows,
            blockwise=self.blockwise,
        )

    @property
    def operand_layout(self) -> str:
        """As BLAS names it, with "?" for an operand that has no aligned, contiguous dimension."""
        if self.layout == "k_grouped":
            x_fits, w_fits = (v.runs_along(1) and v.byte_stride(2) < MAX_CLIPPED_PITCH for v in (self.x, self.w))
            return ("t" if x_fits else "?") + ("n" if w_fits else "?")
        x = "n" if self.x.runs_along(2) else "t" if self.x.runs_along(1) else "?"
        return x + ("t" if self.w.runs_along(2) else "n" if self.w.runs_along(1) else "?")

    def params(self) -> dict[str, Any]:
        """A Problem of templates/common/params.h."""
        return {
            "m": self.m,
            "n": self.n,
            "k": self.k,
            "groups": self.groups,
            "counts": counts(self.counts, self.cumulative),
            "x_scale": None if self.blockwise else vector(self.x_scale),
            "w_scale": None if self.blockwise else vector(self.w_scale),
            "bias": vector(self.bias),
            "out": output(self.out)
            | {"accumulate": self.accumulate, "aligned": self.aligned_output, "zero_rest": self.zero_rest},
        }
