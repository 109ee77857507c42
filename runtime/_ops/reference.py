"""What the operators compute, in plain PyTorch. CPU tensors run it, and the GPU tests compare with it.

Arguments have been checked. `precision` is the type that the sums are formed in.
"""

import itertools
import math

import torch
from torch import Tensor

from .._kernels.product import BLOCK
from .checks import BITS, block_shape, is_blockwise

MIN_AMAX = 1 / 512


def valid_mask(rows: tuple[int, ...], valid: Tensor) -> Tensor:
    """Which of `rows` count: the first of them all, or the first of each matrix."""
    if valid.numel() == 1:
        return torch.arange(math.prod(rows), device=valid.device).view(rows) < valid.reshape(())
    return torch.arange(rows[-1], device=valid.device) < valid[..., None]


def deliver(result: Tensor, used: Tensor | None, out: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Rounds once. Rows that are not `used` are zero in a new result, and keep their bits in `out`."""
    result = result.to(dtype).contiguous()
    if used is not None:
        bits = BITS[dtype.itemsize]
        used = used.reshape(*used.shape, *[1] * (result.dim() - used.dim()))
        result = torch.where(used, result.view(bits), 0 if out is None else out.view(bits)).view(dtype)
    return result if out is None else out.copy_(result)


def _largest(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).max if dtype.is_floating_point else 127


def _saturated(values: Tensor, dtype: torch.dtype) -> Tensor:
    values = values.clamp(-_largest(dtype), _largest(dtype))
    return (values if dtype.is_floating_point else values.round_().nan_to_num_(0)).to(dtype)


def quantize_rowwise(x: Tensor, dtype: torch.dtype, scale_ub: Tensor | float | None = None) -> tuple[Tensor, Tensor]:
    values = x.float()
    amax = values.abs().amax(-1) if x.shape[-1] else values.new_zeros(x.shape[:-1])
    if scale_ub is not None:
        limit = torch.as_tensor(scale_ub, dtype=torch.float32, device=x.device).reshape(())
        amax = torch.where(amax > limit, limit, amax)
    # Divided by a tensor, because CUDA turns a division by a number into a product with its reciprocal.
    scale = amax.clamp(min=MIN_AMAX) / torch.full_like(amax, _largest(dtype))
    return _saturated(values / scale[..., None], dtype), scale


def quantize_blockwise(
    x: Tensor, dtype: torch.dtype, block_rows: int = 1, scale_ub: Tensor | float | None = None
) -> tuple[Tensor, Tensor]:
    matrices = x[..., None, :] if block_rows == 1 else x
    rows, k = matrices.shape[-2:]
    padded = torch.nn.functional.pad(matrices.float(), (0, -k % BLOCK, 0, -rows % block_rows))
    down, across = padded.shape[-2] // block_rows, padded.shape[-1] // BLOCK
    blocks = padded.unflatten(-1, (across, BLOCK)).unflatten(-3, (down, block_rows)).transpose(-2, -3)
    q, scale = quantize_rowwise(blocks.flatten(-2), dtype, scale_ub)
    q = q.view(blocks.shape).transpose(-2, -3).reshape(padded.shape)[..., :rows, :k]
    return q.reshape(x.shape), scale.view(block_shape(x.shape, block_rows))


def _dequantized(values: Tensor, scale: Tensor, block_rows: int, precision: torch.dtype) -> Tensor:
    if block_rows > 1:
        scale = scale.repeat_interleave(block_rows, -2)[..., : values.shape[-2], :]
    return values.to(precision) * scale.repeat_interleave(BLOCK, -1)[..., : values.shape[-1]]


def quantize_input(
    x: Tensor, dtype: torch.dtype, blockwise: bool, static_scale: Tensor | None, scale_ub: Tensor | float | None = None
) -> tuple[Tensor, Tensor]:
    if blockwise:
        return quantize_blockwise(x, dtype, 1, scale_ub)
    if static_scale is None:
        return quantize_rowwise(x, dtype, scale_ub)
    scale = static_scale.float().reshape(1)
    return _saturated(x.float() / scale, dtype), scale


def per_row(scale: Tensor | None, rows: tuple[int, ...]) -> Tensor | None:
    if scale is None:
        return None
    if scale.numel() == 1:
        return scale.reshape(()).expand(rows)
    return scale.reshape(rows) if scale.numel() == math.prod(rows) else scale.reshape(rows[0], 1).expand(rows)


def gemm(
    x: Tensor,
    w: Tensor,
    x_scale: Tensor | None = None,
    w_scale: Tensor | None = None,
    bias: Tensor | None = None,
    precision: torch.dtype = torch.float32,
) -> Tensor:
    if x_scale is not None and w_scale is not None and is_blockwise(w_scale, w):
        x, w = _dequantized(x, x_scale, 1, precision), _dequantized(w, w_scale, BLOCK, precision)
        x_scale = w_scale = None
    sums = torch.float64 if w.dtype == torch.int8 else precision  # which holds any int32
    result = (x.to(sums) @ w.to(sums).T).to(precision)
    if (x_scale := per_row(x_scale, x.shape[:-1])) is not None:
        result *= x_scale[..., None]
    if (w_scale := per_row(w_scale, w.shape[:-1])) is not None:
        result *= w_scale
    return result if bias is None else result + bias


def spans(rows: int, sizes: Tensor | None, ends: Tensor | None) -> list[slice]:
    """The rows of each stacked group, whatever the counts hold."""
    if sizes is not None:
        stops = itertools.accumulate(sizes.clamp(min=0).tolist())
    else:
        assert ends is not None
        stops = itertools.accumulate(ends.clamp(min=0).tolist(), max)
    return [slice(*span) for span in itertools.pairwise([0, *(min(stop, rows) for stop in stops)])]


def grouped_gemm(
    x: Tensor,
    w: Tensor,
    x_scale: Tensor | None = None,
    w_scale: Tensor | None = None,
    bias: Tensor | None = None,
    sizes: Tensor | None = None,
    ends: Tensor | None = None,
    precision: torch.dtype = torch.float32,
) -> tuple[Tensor, Tensor]:
    """The product, and which of its rows belong to a group."""
    rows = x.shape[-2]
    parts: list[tuple[int | slice, ...]]
    if x.dim() == 2:
        parts = [(span,) for span in spans(rows, sizes, ends)]
    else:
        valid = [rows] * len(w) if sizes is None else sizes.clamp(0, rows).tolist()
        parts = [(group, slice(size)) for group, size in enumerate(valid)]
    if not is_blockwise(w_scale, w):
        x_scale, w_scale = per_row(x_scale, x.shape[:-1]), per_row(w_scale, w.shape[:-1])
    result = torch.zeros(*x.shape[:-1], w.shape[1], dtype=precision, device=x.device)
    used = torch.zeros(x.shape[:-1], dtype=torch.bool, device=x.device)
    for group, part in enumerate(parts):
        if len(x[part]):
            scale, offset = (None if tensor is None else tensor[group] for tensor in (w_scale, bias))
            result[part] = gemm(x[part], w[group], None if x_scale is None else x_scale[part], scale, offset, precision)
            used[part] = True
    return result, used


def grouped_gemm_wgrad(
    dy: Tensor, x: Tensor, sizes: Tensor | None, ends: Tensor | None, precision: torch.dtype = torch.float32
) -> Tensor:
    parts = spans(len(x), sizes, ends)
    result = torch.zeros(len(parts), dy.shape[1], x.shape[1], dtype=precision, device=x.device)
    for group, part in enumerate(parts):
        if part.start < part.stop:
            result[group] = dy[part].T.to(precision) @ x[part].to(precision)
    return result
