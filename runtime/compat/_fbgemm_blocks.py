"""MSLK's FP8 with a scale for each block: the quantizers and the products."""

import torch
from torch import Tensor

from .._core import checks
from .._core.public import public
from .._core.view import ceil_div
from .._core.vocabulary import BLOCK
from .._ops.quantize import quantize_blockwise, quantize_rowwise
from . import _checks
from ._fbgemm_quantize import EPS, on_device
from ._products import gemm, grouped_gemm
from ._runs import clamped_ends


def _quantize(x: Tensor, height: int, width: int, scale_ub: Tensor | None) -> tuple[Tensor, Tensor]:
    """The rows of all of x's matrices count as those of one."""
    _checks.tensor("x", x)
    rows = torch.atleast_2d(x).flatten(0, -2)
    if scale_ub is None and height in (1, BLOCK) and width == BLOCK:
        q, scale = quantize_blockwise(rows, block=(height, width), min_amax=EPS)
        return q.view(x.shape), scale
    # Any other block is laid out as one row.
    m, k = rows.shape
    down, across = ceil_div(m, height), ceil_div(k, width)
    padded = torch.nn.functional.pad(rows, (0, -k % width, 0, -m % height))
    blocks = padded.reshape(down, height, across, width).transpose(1, 2)
    q, scale = quantize_rowwise(blocks.flatten(2), scale_ub=scale_ub, min_amax=EPS)
    q = q.view(blocks.shape).transpose(1, 2).reshape(padded.shape)
    return q[:m, :k].contiguous().view(x.shape), scale


def _grouped_places(name: str, sizes: Tensor, rows: int, blocks: int) -> Tensor:
    """Where each of `[rows, blocks]` scales lies if each group's are transposed. Unused rows form a last group."""
    _checks.counts(name, sizes, "[G]")
    ends = clamped_ends(sizes, rows)
    bounds = torch.cat((ends.new_zeros(1), ends, ends.new_full((1,), rows)))
    row, block = torch.arange(rows, device=sizes.device)[:, None], torch.arange(blocks, device=sizes.device)
    group = torch.searchsorted(ends, row, right=True)
    start, end = bounds[group], bounds[group + 1]
    return start * blocks + block * (end - start) + row - start


@public("gemmsmith.compat.fbgemm")
def quantize_fp8_block(
    x: Tensor,
    block_m: int = 256,
    block_k: int = 256,
    scale_ub: Tensor | None = None,
    use_triton: bool = True,
    output_device: torch.device | None = None,
    k_major: bool = True,
) -> tuple[Tensor, Tensor]:
    """Returns `q` and scales shaped `[M / block_m, K / block_k]`, or their transpose without `k_major`."""
    checks.whole("block_m", block_m, 1)
    checks.whole("block_k", block_k, 1)
    q, scale = _quantize(x, block_m, block_k, scale_ub)
    return on_device(q, scale if k_major else scale.T.contiguous(), output_device)


@public("gemmsmith.compat.fbgemm")
def quantize_fp8_group(
    x: Tensor,
    group_size: int = 128,
    scale_ub: Tensor | None = None,
    m_sizes: Tensor | None = None,
    k_major: bool = True,
    use_triton: bool = True,
    output_device: torch.device | None = None,
) -> tuple[Tensor, Tensor]:
    """`quantize_fp8_block` with blocks of one row. `m_sizes` orders the scales for `f8f8bf16_groupwise_grouped`."""
    checks.whole("group_size", group_size, 1)
    q, scale = _quantize(x, 1, group_size, scale_ub)
    rows, blocks = scale.shape
    if m_sizes is not None:
        places = _grouped_places("m_sizes", m_sizes, rows, blocks)
        scale = scale.flatten().index_put((places,), scale).view((rows, blocks) if k_major else (blocks, rows))
    elif not k_major:
        scale = scale.T.contiguous()
    return on_device(q, scale, output_device)


def _spread(name: str, scale: Tensor, rows: int, k: int, block: tuple[int, int], own_height: int) -> Tensor:
    """Scales of large blocks, repeated for each of the kernels' blocks of `own_height` x 128 within them."""
    _checks.shaped(name, scale, (ceil_div(rows, block[0]), ceil_div(k, block[1])))
    for dim, repeats in enumerate((block[0] // own_height, block[1] // BLOCK)):
        scale = scale if repeats == 1 else scale.repeat_interleave(repeats, dim)
    return scale[: ceil_div(rows, own_height), : ceil_div(k, BLOCK)]


def _blockwise(operands: dict[str, Tensor], blocks: dict[str, int], out_dtype: torch.dtype | None) -> Tensor:
    """Takes x, w and their scales, and the blocks' sizes along M, N and K, under the caller's names."""
    (x_name, x), (w_name, w), x_scale, w_scale = operands.items()
    _checks.tensor(x_name, x)
    _checks.tensor(w_name, w, "[N, K]")
    checks.dtype_in(w_name, w.dtype, checks.E4M3S)
    for (name, size), step in zip(blocks.items(), (1, BLOCK, BLOCK), strict=True):
        checks.whole(name, size, 1)
        if size % step:
            raise ValueError(f"{name} must be a multiple of {step}, not {size}")
    block_m, block_n, block_k = blocks.values()
    rows, (n, k) = torch.atleast_2d(x).flatten(0, -2), w.shape
    x_scales = _spread(*x_scale, rows.shape[0], rows.shape[1], (block_m, block_k), 1)
    w_scales = _spread(*w_scale, n, k, (block_n, block_k), BLOCK)
    return gemm(rows, w, x_scales, w_scales, out_dtype=out_dtype, fast_accum=False).view(*x.shape[:-1], n)


@public("gemmsmith.compat.fbgemm")
def f8f8bf16_blockwise(
    XQ: Tensor, WQ: Tensor, x_scale: Tensor, w_scale: Tensor, block_m: int = 128, block_n: int = 128, block_k: int = 128
) -> Tensor:
    """`[..., K]` and `[N, K]`, each with the scales of `quantize_fp8_block`, give `[..., N]`."""
    operands = {"XQ": XQ, "WQ": WQ, "x_scale": x_scale, "w_scale": w_scale}
    return _blockwise(operands, {"block_m": block_m, "block_n": block_n, "block_k": block_k}, None)


@public("gemmsmith.compat.fbgemm")
def matmul_fp8_block(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    scale_block_m: int = 256,
    scale_block_n: int = 256,
    scale_block_k: int = 256,
    dot_out_dtype: torch.dtype | None = None,
    allow_tf32: bool = True,
    fp8_fast_accum: bool = True,
) -> Tensor:
    """`f8f8bf16_blockwise` with a result in `dot_out_dtype`. It sums in float32 whatever the last two permit."""
    blocks = {"scale_block_m": scale_block_m, "scale_block_n": scale_block_n, "scale_block_k": scale_block_k}
    return _blockwise({"a": a, "b": b, "a_scale": a_scale, "b_scale": b_scale}, blocks, dot_out_dtype)


def _from_k_first(w_scale: Tensor, WQ: Tensor) -> Tensor:
    *groups, down, across = checks.block_shape(WQ.shape, BLOCK)
    _checks.shaped("w_scale", w_scale, (*groups, across, down))
    return w_scale.mT


@public("gemmsmith.compat.fbgemm")
def f8f8bf16_groupwise(XQ: Tensor, WQ: Tensor, x_scale: Tensor, w_scale: Tensor) -> Tensor:
    """`[..., K]` and `[N, K]` give `[..., N]`. The scales are `[K / 128, M]` and `[K / 128, N / 128]`."""
    _checks.tensor("WQ", WQ, "[N, K]")
    _checks.tensor("x_scale", x_scale, "[K / 128, M]")
    operands = {"XQ": XQ, "WQ": WQ, "x_scale transposed": x_scale.T, "w_scale": _from_k_first(w_scale, WQ)}
    return _blockwise(operands, {"block_m": 1, "block_n": BLOCK, "block_k": BLOCK}, None)


@public("gemmsmith.compat.fbgemm")
def f8f8bf16_groupwise_grouped(XQ: Tensor, WQ: Tensor, x_scale: Tensor, w_scale: Tensor, M_sizes: Tensor) -> Tensor:
    """`[M, K]` and `[G, N, K]` give `[M, N]`.

    `x_scale` comes from `quantize_fp8_group` with the same sizes, and `w_scale` is `[G, K / 128, N / 128]`.
    """
    _checks.tensor("XQ", XQ, "[M, K]")
    _checks.tensor("WQ", WQ, "[G, N, K]")
    _checks.tensor("x_scale", x_scale)
    rows, blocks = checks.block_shape(XQ.shape, 1)
    if x_scale.numel() != rows * blocks:
        raise ValueError(f"x_scale must hold {blocks} scales for each of {rows} rows, not {list(x_scale.shape)}")
    x_scale = x_scale.flatten()[_grouped_places("M_sizes", M_sizes, rows, blocks)]
    return grouped_gemm(XQ, WQ, x_scale, _from_k_first(w_scale, WQ), group_sizes=M_sizes, fast_accum=False)
