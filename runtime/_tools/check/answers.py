"""Float64 answers for the products, and the formula of quantization. They share no code with the operators."""

import itertools
import math
from typing import Any

import torch
from torch import Tensor

E4M3 = torch.float8_e4m3fn


def dequantize(values: Tensor, scale: Tensor | None = None) -> Tensor:
    values = values.float().double()
    if scale is None:
        return values
    if scale.dim() == values.dim() and scale.numel() > 1 and scale.shape != (*values.shape[:-1], 1):  # of blocks
        rows = scale if scale.shape[-2] == values.shape[-2] else scale.repeat_interleave(128, -2)
        return values * rows.repeat_interleave(128, -1)[..., : values.shape[-2], : values.shape[-1]].double()
    return values * scale.double().reshape(() if scale.numel() == 1 else (*values.shape[:-1], 1))


def expected_gemm(
    x: Tensor, w: Tensor, x_scale: Tensor | None = None, w_scale: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    product = dequantize(x, x_scale) @ dequantize(w, w_scale).T
    return product if bias is None else product + bias.double()


def group_spans(rows: int, group_sizes: Any = None, group_ends: Any = None) -> list[tuple[int, int]]:
    """Each group's first row and end, after clamping."""
    if group_sizes is not None:
        ends = itertools.accumulate(max(size, 0) for size in group_sizes.tolist())
    else:
        ends = itertools.accumulate((max(end, 0) for end in group_ends.tolist()), max)
    return list(itertools.pairwise([0, *(min(end, rows) for end in ends)]))


def expected_grouped(
    x: Tensor,
    w: Tensor,
    x_scale: Tensor | None = None,
    w_scale: Tensor | None = None,
    *,
    group_sizes: Tensor | None = None,
    group_ends: Tensor | None = None,
    bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The product of a stacked or padded x, zero in the rows of no group, and a mask of the rows of some group."""
    rows = x.shape[-2]
    if x.dim() == 2:
        parts: list[Any] = [slice(*span) for span in group_spans(rows, group_sizes, group_ends)]
    else:
        valid = [rows] * len(w) if group_sizes is None else group_sizes.tolist()
        parts = [(group, slice(0, min(max(size, 0), rows))) for group, size in enumerate(valid)]
    x = dequantize(x, x_scale)
    answer = x.new_zeros(*x.shape[:-1], w.shape[1])
    used = torch.zeros(x.shape[:-1], dtype=torch.bool, device=x.device)
    for group, part in enumerate(parts):
        if isinstance(part, tuple) or part.start < part.stop:
            own = [None if tensor is None else tensor[group] for tensor in (w_scale, bias)]
            answer[part] = expected_gemm(x[part], w[group], None, *own)
            used[part] = True
    return answer, used


def expected_wgrad(
    dy: Tensor, x: Tensor, *, group_sizes: Tensor | None = None, group_ends: Tensor | None = None
) -> Tensor:
    spans = group_spans(len(x), group_sizes, group_ends)
    dy, x = dy.double(), x.double()
    answer = x.new_zeros(len(spans), dy.shape[1], x.shape[1])
    for group, (start, end) in enumerate(spans):
        if start < end:
            answer[group] = dy[start:end].T @ x[start:end]
    return answer


def expected_quantized(
    x: Tensor, dtype: torch.dtype = E4M3, scale_ub: Tensor | float = math.inf, min_amax: float = 1 / 512
) -> tuple[Tensor, Tensor]:
    """The documented formula. It runs on the CPU, where a division is never a product with a reciprocal."""
    values, largest = x.cpu().float(), 127 if dtype == torch.int8 else torch.finfo(dtype).max
    amax = values.abs().amax(-1) if x.shape[-1] else values.new_zeros(x.shape[:-1])
    scale = (amax.clamp(max=float(scale_ub)).clamp(min=min_amax) / torch.full_like(amax, largest)).clamp(min=2**-126)
    q = (values / scale[..., None]).clamp(-largest, largest)
    return (q.round().nan_to_num(0) if dtype == torch.int8 else q).to(dtype).to(x.device), scale.to(x.device)


def expected_blocks(
    x: Tensor, rows: int, dtype: torch.dtype = E4M3, min_amax: float = 1 / 512
) -> tuple[Tensor, Tensor]:
    """The same formula for each block of `rows` x 128."""
    *leading, height, width = x.shape
    values = x.cpu()
    q, scale = torch.empty(x.shape, dtype=dtype), torch.empty(*leading, -(-height // rows), -(-width // 128))
    for band in [slice(None)] if rows == 1 else range(scale.shape[-2]):
        for block in range(scale.shape[-1]):
            down = band if isinstance(band, slice) else slice(rows * band, rows * (band + 1))
            part = (..., down, slice(128 * block, 128 * (block + 1)))
            own = values[part]
            codes, scale[..., band, block] = expected_quantized(
                own if rows == 1 else own.flatten(-2), dtype, min_amax=min_amax
            )
            q[part] = codes.view(own.shape)
    return q.to(x.device), scale.to(x.device)
