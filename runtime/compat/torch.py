"""`torch._scaled_mm`, `_grouped_mm` and `_scaled_grouped_mm`, with their arguments. See docs/compat.md."""

from typing import Any

import torch
from torch import Tensor

from .._core import checks
from .._models.twins import constant_when_compiled
from .._ops.gemm import grouped_gemm_wgrad
from .._ops.gemm.fp8_products import has_kernels
from . import _checks
from ._products import gemm, grouped_gemm

__all__ = ["grouped_mm", "scaled_grouped_mm", "scaled_mm"]


def scaled_mm(
    input: Tensor,
    mat2: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    scale_result: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """`(input * scale_a) @ (mat2 * scale_b) + bias` for FP8 `[M, K]` and `[K, N]`, by default in input's type.

    Scales hold one element, or are `[M, 1]` and `[1, N]`, or `[M, K / 128]` and `[K / 128, N / 128]`.
    As in torch, `scale_result` multiplies only an FP8 result.
    """
    _checks.tensor("input", input, "[M, K]")
    _checks.tensor("mat2", mat2, "[K, N]")
    _checks.tensor("scale_a", scale_a)
    _checks.tensor("scale_b", scale_b)
    dtype = out_dtype or (input.dtype if out is None else out.dtype)
    w, w_scale = mat2.T, scale_b.T if scale_b.dim() == 2 else scale_b
    swapped = w.dtype in checks.E5M2S and input.dtype not in checks.E5M2S  # the kernels take e5m2 only on the left
    if dtype.itemsize > 1 and not swapped:
        return gemm(input, w, scale_a, w_scale, bias=bias, out=out, out_dtype=dtype, fast_accum=use_fast_accum)

    shape, keywords = (input.shape[0], w.shape[0]), {"out_dtype": torch.float32, "fast_accum": use_fast_accum}
    checks.dtype_in("out_dtype", dtype, (*checks.FLOATS, *checks.E4M3S, *checks.E5M2S))
    if out is not None and (out.shape != shape or out.dtype != dtype):
        raise ValueError(f"out must be {list(shape)} in {dtype}, not {list(out.shape)} in {out.dtype}")
    if swapped:
        if bias is not None and bias.shape != shape[1:]:
            raise ValueError(f"bias must be shaped {list(shape[1:])}, not {list(bias.shape)}")
        result = gemm(w, input, w_scale, scale_a, **keywords).T
        result = result if bias is None else result + bias
    else:
        result = gemm(input, w, scale_a, w_scale, bias=bias, **keywords)
    if dtype.itemsize == 1:
        if scale_result is not None:
            if scale_result.numel() != 1:
                raise ValueError(f"scale_result must hold one element, not {list(scale_result.shape)}")
            result = result * scale_result.reshape(())
        result = result.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max)
    return result.to(dtype).contiguous() if out is None else out.copy_(result)


def _grouped(a: Tensor, b: Tensor, scales: tuple[Tensor, ...], offs: Tensor | None, **keywords: Any) -> Tensor:
    """Every form but the one that splits K."""
    if a.dim() == 3 and b.dim() == 2:  # N is split, which is the stacked form transposed
        return grouped_gemm(b.T, a, *scales[::-1], group_ends=offs, **keywords).T.contiguous()
    return grouped_gemm(a, b.mT, *scales, group_ends=offs, **keywords)


def _splits_k(input: Tensor, mat2: Tensor, offs: Tensor | None) -> bool:
    _checks.tensor("input", input, "[M, K]", "[G, M, K]")
    _checks.tensor("mat2", mat2, "[K, N]", "[G, K, N]")
    if input.shape[-1] != mat2.shape[-2]:
        raise ValueError(f"input {list(input.shape)} and mat2 {list(mat2.shape)} must have the same K")
    if (offs is None) != (input.dim() == mat2.dim() == 3):
        raise ValueError("offs is needed if input or mat2 has two dimensions, and must be None if not")
    return input.dim() == mat2.dim() == 2


def grouped_mm(
    input: Tensor,
    mat2: Tensor,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    *,
    precision: str | None = None,
) -> Tensor:
    """`input @ mat2` for each group. `offs` holds the groups' ends along the dimension that a matrix has to split.

    `precision`, which torch lacks, is that of `gemmsmith.grouped_gemm`.
    """
    _checks.absent("grouped_mm", bias=bias)
    if _splits_k(input, mat2, offs):
        return grouped_gemm_wgrad(input.T, mat2, group_ends=offs, out_dtype=out_dtype, precision=precision)
    return _grouped(input, mat2, (), offs, out_dtype=out_dtype, precision=precision)


def scaled_grouped_mm(
    input: Tensor,
    mat2: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    scale_result: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
) -> Tensor:
    """`grouped_mm` for FP8, with a scale for each row of `input` and each column of `mat2`, in each group."""
    _checks.absent("scaled_grouped_mm", bias=bias, scale_result=scale_result)
    _checks.tensor("scale_a", scale_a)
    _checks.tensor("scale_b", scale_b)
    for name, scale in (("scale_a", scale_a), ("scale_b", scale_b)):
        if scale.dim() > 2:
            raise ValueError(
                f"{name} must hold a scale for each row or column, not blocks of them: {list(scale.shape)}"
            )
    if not _splits_k(input, mat2, offs):
        return _grouped(input, mat2, (scale_a, scale_b), offs, out_dtype=out_dtype, fast_accum=use_fast_accum)

    dtype, groups, (m, n) = out_dtype or torch.bfloat16, _groups(offs), (input.shape[0], mat2.shape[1])
    checks.dtype_in("out_dtype", dtype, checks.FLOATS)
    for name, scale, count in (("scale_a", scale_a, groups * m), ("scale_b", scale_b, groups * n)):
        checks.dtype_in(name, scale.dtype, checks.FLOATS)
        if scale.numel() != count:
            raise ValueError(f"{name} must hold {count} elements for {groups} groups, not {list(scale.shape)}")
    is_trained = torch.is_grad_enabled() and any([each.requires_grad for each in (input, mat2, scale_a, scale_b)])  # noqa: C419 (for dynamo)
    if input.dtype == mat2.dtype == checks.E4M3 and not is_trained and _splits_k_in_fp8(input.device):
        scales = scale_a.reshape(groups, 1, m), scale_b.reshape(groups, 1, n)
        return grouped_gemm_wgrad(input.T, mat2, *scales, group_ends=offs, out_dtype=dtype)
    # The other kernels that split K take 16 bits, which hold every FP8 value exactly. This way also has gradients.
    result = grouped_gemm_wgrad(input.T.bfloat16(), mat2.bfloat16(), group_ends=offs, out_dtype=torch.float32)
    return (result * scale_a.reshape(groups, m, 1) * scale_b.reshape(groups, 1, n)).to(dtype)


def _groups(offs: Any) -> int:
    _checks.tensor("offs", offs, "[G]")
    groups: int = offs.shape[0]
    return groups


@constant_when_compiled
def _splits_k_in_fp8(place: torch.device) -> bool:
    return has_kernels(place)
