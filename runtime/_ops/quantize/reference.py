"""Quantization in plain PyTorch, for CPU tensors. Arguments have been checked."""

import torch
from torch import Tensor

from ..._core.checks import MIN_AMAX, block_shape, largest
from ..._core.vocabulary import BLOCK


def _saturated(values: Tensor, dtype: torch.dtype) -> Tensor:
    values = values.clamp(-largest(dtype), largest(dtype))
    return (values if dtype.is_floating_point else values.round_().nan_to_num_(0)).to(dtype)


def quantize_rowwise(
    x: Tensor, dtype: torch.dtype, scale_ub: Tensor | float | None = None, min_amax: float = MIN_AMAX
) -> tuple[Tensor, Tensor]:
    values = x.float()
    amax = values.abs().amax(-1) if x.shape[-1] else values.new_zeros(x.shape[:-1])
    if scale_ub is not None:
        limit = torch.as_tensor(scale_ub, dtype=torch.float32, device=x.device).reshape(())
        amax = torch.where(amax > limit, limit, amax)
    # Divided by a tensor, because CUDA turns a division by a number into a product with its reciprocal.
    scale = amax.clamp(min=min_amax) / torch.full_like(amax, largest(dtype))
    return _saturated(values / scale[..., None], dtype), scale


def quantize_blockwise(
    x: Tensor,
    dtype: torch.dtype,
    block_rows: int = 1,
    scale_ub: Tensor | float | None = None,
    min_amax: float = MIN_AMAX,
) -> tuple[Tensor, Tensor]:
    matrices = x[..., None, :] if block_rows == 1 else x
    rows, k = matrices.shape[-2:]
    # torch 2.8's pad refuses a matrix with no columns.
    padded = x.new_zeros(*matrices.shape[:-2], rows + -rows % block_rows, k + -k % BLOCK, dtype=torch.float32)
    padded[..., :rows, :k] = matrices
    down, across = padded.shape[-2] // block_rows, padded.shape[-1] // BLOCK
    blocks = padded.unflatten(-1, (across, BLOCK)).unflatten(-3, (down, block_rows)).transpose(-2, -3)
    q, scale = quantize_rowwise(blocks.flatten(-2), dtype, scale_ub, min_amax)
    q = q.view(blocks.shape).transpose(-2, -3).reshape(padded.shape)[..., :rows, :k]
    return q.reshape(x.shape), scale.view(block_shape(x.shape, block_rows))


def quantize_input(
    x: Tensor, dtype: torch.dtype, blockwise: bool, static_scale: Tensor | None, scale_ub: Tensor | float | None = None
) -> tuple[Tensor, Tensor]:
    if blockwise:
        return quantize_blockwise(x, dtype, 1, scale_ub)
    if static_scale is None:
        return quantize_rowwise(x, dtype, scale_ub)
    scale = static_scale.float().reshape(1)
    return _saturated(x.float() / scale, dtype), scale
