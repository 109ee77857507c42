"""Calls that run a query with any instance, on operands that are views of one pool."""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch

import gemmsmith
from gemmsmith._core.checks import block_shape
from gemmsmith._core.layer import Layer, Projection
from gemmsmith._core.plan import Builder, Plan, Request, call
from gemmsmith._core.query import Query
from gemmsmith._core.view import View
from gemmsmith._core.vocabulary import BLOCK, DTYPES, PACKED
from gemmsmith._formats import operands
from gemmsmith._formats.layout import Arranged, Scheme
from gemmsmith._formats.weights import WEIGHT_ONLY
from gemmsmith._ops.gemm import linear
from gemmsmith._ops.gemm.fp8_products import weight_gradient
from gemmsmith._ops.moe import sorted_path
from gemmsmith._ops.quantize.row_blocks import RowBlocks
from gemmsmith._ops.quantize.two_layouts import Quantized

PLACE = "cuda"
POOL_BYTES = 2**32
GROUP_SIZE = 128

Call = Callable[..., Any]  # takes `instance=`


@cache
def pool(name: str) -> torch.Tensor:
    """Normal values, as the power that a kernel draws depends on them."""
    dtype = DTYPES[name]
    spread, most = (30, 127) if name == "i8" else (100, 448) if dtype.itemsize == 1 else (1, 448)
    part = torch.randn(POOL_BYTES // 64, device=PLACE).mul_(spread).clamp_(-most, most).to(dtype)
    return part.view(torch.uint8).repeat(POOL_BYTES // part.nbytes).view(dtype)


@cache
def _ones() -> torch.Tensor:
    return torch.ones(POOL_BYTES // 128, device=PLACE)


@cache
def _results() -> torch.Tensor:
    return torch.empty(POOL_BYTES // 4, dtype=torch.int16, device=PLACE)


def _operand(shape: tuple[int, ...], dtype: str, turn: int, k_major: bool = True) -> torch.Tensor:
    """Each turn gets other memory, as far as the pool goes."""
    size = math.prod(shape)
    step = size + -size % 256
    flat = pool(dtype)[turn % (len(pool(dtype)) // step) * step :][:size]
    return flat.view(shape) if k_major else flat.view(*shape[:-2], shape[-1], shape[-2]).mT


def _group_size(w_dtype: str) -> int:
    return WEIGHT_ONLY[w_dtype].group_size or GROUP_SIZE


def _weights(q: Query, rows: tuple[int, ...], turn: int) -> Any:
    if q.w_dtype not in PACKED:
        return _operand((*rows, q.k), q.w_dtype, turn, q.layout[1] == "t")
    scheme = Scheme(WEIGHT_ONLY[q.w_dtype], q.k, _group_size(q.w_dtype))
    codes = _operand((*rows, scheme.row_bytes), "e4m3", turn).view(torch.uint8)
    pairs, row_scale = _operand((*rows[:-1], scheme.words, 2 * rows[-1]), q.dtype, turn), None
    if q.w_dtype == "pi4":  # small scales and no offsets, as in most checkpoints; kernels are faster on those
        pairs = (pairs.view(torch.int32) & 0x807F | 0x3C00).view(pairs.dtype)
    if scheme.has_row_scale:  # bytes of scales near the top, where those of real weights are held
        pairs, row_scale = pairs.view(torch.uint8) & 3 | 0xF8, _scale(q, rows, BLOCK)
    return gemmsmith.PackedWeight._blank()._register(Arranged(codes, pairs, row_scale), scheme, DTYPES[q.dtype])


def _scale(q: Query, rows: tuple[int, ...], block_rows: int) -> torch.Tensor:
    shape = block_shape((*rows, q.k), block_rows) if q.blockwise else rows
    return _ones()[: math.prod(shape)].view(shape)


def _sizes(rows: int, groups: int) -> torch.Tensor:
    """Mildly skewed, as a trained router's are."""
    popularity = (0.5 * torch.randn(groups)).softmax(0)
    if rows <= groups // 4:
        return torch.multinomial(popularity, rows).bincount(minlength=groups).to(PLACE)
    return torch.multinomial(popularity.to(PLACE), rows, replacement=True).bincount(minlength=groups)


def _plan_first_gemm(
    request: Request,
    x: View,
    x_scale: View | None,
    w: View,
    w_scale: View | None,
    pairs: View | None,
    sizes: View,
    tokens: View,
    out: View,
    w_dtype: str,
    instance: str,
) -> Plan:
    """An expert's first GEMM is no operator, so it is planned here, alone."""
    builder, k = Builder(request), x.shape[1]
    packing = (
        operands.check("w", "[E, N, K]", w, pairs, w_scale, w_dtype, k, _group_size(w_dtype), x) if pairs else None
    )
    down = Projection(w.reshaped((w.shape[0], k, out.shape[1]), w.strides), None, None)
    layer = Layer(x, tokens, tokens, Projection(w, w_scale, None, packing=packing), down, out)
    sorted_path.first_gemm(builder, layer, (x, x_scale), sizes, tokens, None, out, instance)
    return builder.finish(out)


def _first_gemms(q: Query, launches: int, out: torch.Tensor) -> list[Call]:
    x, rows = _operand((max(q.m // 4, 1), q.k), q.dtype, -1), (q.group_count, 2 * q.n)
    x_scale, w_scale = (_scale(q, (len(x),), 1), _scale(q, rows, BLOCK)) if q.x_bytes == 1 else (None, None)
    tokens = torch.randint(len(x), (q.m,), dtype=torch.int32, device=PLACE)

    def run(w: Any, sizes: torch.Tensor, instance: str) -> Any:
        w, pairs, scale = w._operands(x) if q.w_dtype in PACKED else (w, None, w_scale)
        return call(_plan_first_gemm, (x, x_scale, w, scale, pairs, sizes, tokens, out), (q.w_dtype, instance))

    return [partial(run, _weights(q, rows, turn), _sizes(q.m, q.group_count)) for turn in range(launches)]


def _fp8_weight_gradients(q: Query, launches: int, out: torch.Tensor) -> list[Call]:
    """All scales are equal, so the tiles that need them to be shared have that."""
    blocks = q.k // BLOCK
    dy, x = (
        Quantized(_operand((blocks, width, BLOCK), q.dtype, -1 - i), _ones()[: blocks * width].view(blocks, width))
        for i, width in enumerate((q.m, q.n))
    )
    cuts = (RowBlocks(padded_sizes=BLOCK * _sizes(blocks, q.group_count)) for _ in range(launches))
    if not q.tma_store:
        out = _results().view(torch.float32)[: out.numel()].view(out.shape)
    multiply = partial(weight_gradient, shape=out.shape, dtype=out.dtype, out=out, accumulate=not q.tma_store)
    return [partial(multiply, dy, x, cut) for cut in cuts]


def calls(q: Query, launches: int) -> list[Call]:
    """Each is on other weights and counts. A product that follows a kernel is run as a whole linear layer."""
    batch = (q.group_count,) if q.groups in ("padded", "k_grouped") else ()
    out = _results()[: math.prod(batch) * q.m * q.n].view(*batch, q.m, q.n)
    out = out.view(torch.bfloat16 if q.x_bytes == 1 else DTYPES[q.dtype])
    if q.groups == "k_grouped" and q.blockwise:
        return _fp8_weight_gradients(q, launches, out)
    if q.groups == "k_grouped":
        dy, x = (_operand((q.k, width), q.dtype, -1 - i) for i, width in enumerate((q.m, q.n)))
        wgrad = partial(gemmsmith.grouped_gemm_wgrad, dy, x, out=out)
        return [partial(wgrad, group_sizes=_sizes(q.k, q.group_count)) for _ in range(launches)]
    if q.gather:
        return _first_gemms(q, launches, out)

    x = _operand((*batch, q.m, q.k), "bf16" if q.follows else q.dtype, -1, q.layout[0] == "n")
    rows = (q.n,) if q.groups == "dense" else (q.group_count, q.n)
    weights = [_weights(q, rows, turn) for turn in range(launches)]
    plain = q.w_bytes == 2 or q.w_dtype in PACKED
    scales = (None, None) if plain else (_scale(q, (*batch, q.m), 1), _scale(q, rows, BLOCK))
    if x.itemsize == 2 and not plain:

        def layer(w: torch.Tensor, instance: str) -> Any:
            return call(linear.plan, (x, w, scales[1], None, None, None, out), (None, True, instance))

        return [partial(layer, w) for w in weights]
    if q.groups == "dense":
        return [partial(gemmsmith.gemm, x, w, *scales, out=out) for w in weights]
    grouped = partial(gemmsmith.grouped_gemm, x, out=out)
    return [partial(grouped, w, *scales, group_sizes=None if batch else _sizes(q.m, q.group_count)) for w in weights]
