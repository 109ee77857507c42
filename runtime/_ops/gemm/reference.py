"""The matrix products in plain PyTorch, for CPU tensors.

Arguments have been checked. `precision` is the type that the sums are formed in.
"""

import math

import torch
from torch import Tensor

from ..._core.checks import is_blockwise
from ..._core.vocabulary import BLOCK
from ..quantize.row_blocks import spans


def _dequantized(values: Tensor, scale: Tensor, block_rows: int, precision: torch.dtype) -> Tensor:
    if block_rows > 1:
        scale = scale.repeat_interleave(block_rows, -2)[..., : values.shape[-2], :]
    return values.to(precision) * scale.repeat_interleave(BLOCK, -1)[..., : values.shape[-1]]


def per_row(scale: Tensor | None, rows: tuple[int, ...]) -> Tensor | None:
    if scale is None:
        return None
    if scale.numel() == 1:
        return scale.reshape(()).expand(rows)
    return scale.reshape(rows) if scale.numel() == math.prod(rows) else scale.reshape(rows[0], 1).expand(rows)


def dequantized_weights(w: Tensor, scale: Tensor | None) -> Tensor:
    """In float32."""
    if scale is not None and is_blockwise(scale, w):
        return _dequantized(w, scale, BLOCK, torch.float32)
    scale = per_row(scale, w.shape[:-1])
    return w.float() if scale is None else w.float() * scale[..., None]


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


def blocked_wgrad(a: Tensor, a_scales: Tensor, b: Tensor, b_scales: Tensor, padded_sizes: Tensor | None) -> Tensor:
    """From operands in blocks of rows, as blocked.py describes them."""
    dy, x = ((codes.float() * scales[..., None]).mT.flatten(0, 1) for codes, scales in ((a, a_scales), (b, b_scales)))
    return grouped_gemm_wgrad(dy, x, torch.tensor([len(x)]) if padded_sizes is None else padded_sizes, None)
