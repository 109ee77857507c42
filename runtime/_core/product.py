"""A checked matrix product, in the one form that all GEMM families take."""

from dataclasses import dataclass

import torch

from .query import Query
from .view import ALIGNMENT, View
from .vocabulary import NO_ACTIVATION, TYPE_NAMES, Activation

MAX_CLIPPED_PITCH = 2**34  # bytes from row to row; see templates/wgmma/tma.cuh


@dataclass(frozen=True)
class Packing:
    """What a uint8 view of packed weights does not say."""

    w_dtype: str  # the element type of its weight-only format
    k: int
    group_size: int  # 0 for one group a row
    pairs: View  # [groups, n, words]: in each int32 a scale and an offset, or four scales of one byte
    dtype: torch.dtype  # of x
    groups_per_word: int = 1


@dataclass(frozen=True)
class Gating:
    """Where the up projection lies, counted from the gate projection, which is the product's `w`."""

    up: View | None = None  # shaped like w; None without gating
    row_step: int = 1  # column c of the result comes from row c * row_step of the stored weights,
    up_row: int = 0  # and from the row this far on
    w_scale_offset: int = 0  # in elements
    bias_offset: int = 0


@dataclass(frozen=True)
class Gather:
    """Row r of the product's input is row `tokens[r]` of x, times `weights[r]` if given.

    Where groups divide K, the tokens pick along K instead, and there are no weights.
    """

    tokens: View
    weights: View | None = None
    of_w: bool = False  # along K, it is w that they pick from


@dataclass(frozen=True)
class ResultScales:
    """The result is FP8, and has a scale for every 128 columns of each row."""

    scales: View  # [m, blocks of n]
    min_amax: float


@dataclass(frozen=True)
class HiddenRows:
    """The product is the gradient of an expert's hidden rows, and `out` receives those rows times their weights."""

    preactivation: View  # [m, rows of gate_up]
    weights: View | None  # [m], contiguous float32
    d_preactivation: View  # with the same strides
    d_weights: View  # [columns of tiles, m], whose sum is the gradient of the weights
    activation: Activation
    interleaved: bool


@dataclass(frozen=True)
class Scatter:
    """Row r of the product goes to row `tokens[r]` of the result, times `weights[r]` if given."""

    tokens: View
    weights: View | None
    positions: View  # each token's row, or -1 for a token that gets none and is cleared
    valid_tokens: View | None


@dataclass(frozen=True)
class Product:
    """out = activation((x @ w.mT) * x_scale * w_scale + bias). What all groups share has a first dimension of one.

    FP8 operands whose groups divide K are *blocked*: x is [blocks of k, m, 128], and w likewise.
    """

    groups: str  # dense, stacked, padded or k_grouped
    group_count: int
    x: View  # [groups, m, k]
    w: View  # [groups, n, k], or the bytes of each row if packed
    out: View  # [groups, m, n]
    x_scale: View | None = None  # [groups, m], or [groups, m, blocks of k]
    w_scale: View | None = None  # [groups, n], or [groups, blocks of n, blocks of k]
    bias: View | None = None  # [groups, n]
    counts: View | None = None  # [groups]
    cumulative: bool = False  # the counts are running totals
    accumulate: bool = False  # adds to what `out` holds
    weighted: bool = False  # x_scale multiplies the bias too; only for stacked float16 rows
    zero_rest: bool = False  # clears the rows that are in no group
    follows: bool = False  # a kernel of the same call comes just before
    early_weights: bool = False  # and w and the counts are final when that lets this one start
    packing: Packing | None = None
    activation: Activation = NO_ACTIVATION
    gating: Gating = Gating()
    kept: View | None = None  # [1, m, rows of the stored weights], for what the activation takes
    gather: Gather | None = None
    scatter: Scatter | None = None
    quantized: ResultScales | None = None
    hidden_rows: HiddenRows | None = None
    drawn_units: View | None = None  # a zero, if the schedule is to be dynamic
    prefetch: View | None = None  # weights to ask L2 for while the kernel waits for the one before

    @property
    def m(self) -> int:
        return self.out.shape[1]

    @property
    def n(self) -> int:
        return self.w.shape[1]

    @property
    def k(self) -> int:
        if self.groups == "k_grouped" and self.gather:
            return self.gather.tokens.shape[0]
        if self.blocked:
            return self.w.shape[0] * self.w.shape[2]
        return self.packing.k if self.packing else self.w.shape[2]

    @property
    def blocked(self) -> bool:
        return self.groups == "k_grouped" and self.blockwise

    @property
    def blockwise(self) -> bool:
        return self.w_scale is not None and len(self.w_scale.shape) == 3

    @property
    def aligned_output(self) -> bool:
        return self.out.runs_along(2) and self.out.shape[2] * self.out.dtype.itemsize % ALIGNMENT == 0

    @property
    def tma_store(self) -> bool:
        """Whether TMA can store the result. 16-bit kernels are built to round only to their own type."""
        rounds = self.out.dtype.itemsize == 2 if self.x.dtype.itemsize == 1 else self.out.dtype == self.x.dtype
        return rounds and self.aligned_output and self.out.byte_stride(1) < MAX_CLIPPED_PITCH

    @property
    def tma_store_floats(self) -> bool:
        """Whether the result is float32, and lies so that a plain tensor map can describe it."""
        groups, rows, _ = self.out.shape
        nested = groups == 1 or rows == 1 or self.out.strides[0] >= rows * self.out.strides[1]
        return self.out.dtype == torch.float32 and self.aligned_output and nested

    @property
    def layout(self) -> str:
        """The layout as BLAS names it, with "?" for an operand that has no aligned, contiguous dimension."""
        if self.groups == "k_grouped" and not self.blocked:
            x_fits, w_fits = (v.runs_along(1) and v.byte_stride(2) < MAX_CLIPPED_PITCH for v in (self.x, self.w))
            return ("t" if x_fits else "?") + ("n" if w_fits else "?")
        x = "n" if self.x.runs_along(2) else "t" if self.x.runs_along(1) else "?"
        return x + ("t" if self.w.runs_along(2) else "n" if self.w.runs_along(1) else "?")

    def query(self, fast_accum: bool, max_sms: int | None = None) -> Query:
        return Query(
            groups=self.groups,
            group_count=self.group_count,
            m=self.m,
            n=self.n,
            k=self.k,
            dtype=TYPE_NAMES[self.x.dtype],
            w_dtype=self.packing.w_dtype if self.packing else TYPE_NAMES[self.w.dtype],
            layout=self.layout,
            fast_accum=fast_accum,
            tma_store=self.tma_store or self.quantized is not None,
            max_sms=max_sms,
            activation=self.activation.name,
            gated=self.gating.up is not None,
            follows=self.follows,
            blockwise=self.blockwise,
            gather=self.gather is not None,
            gather_w=self.gather is not None and self.gather.of_w,
            epilogue="quantize" if self.quantized else "hidden_gradient" if self.hidden_rows else "store",
        )
