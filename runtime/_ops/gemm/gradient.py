"""Gradients of the matrix products."""

import math
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from ..._core.checks import HALVES
from . import reference
from .dequantized import DEQUANTIZED, Frozen, dequantized_gemm
from .functions import (
    DENSE,
    FP8_WGRAD,
    GROUPED,
    PACKED_DENSE,
    PACKED_GROUPED,
    WGRAD,
    gemm,
    grouped_gemm,
    grouped_gemm_wgrad,
)
from .linear import LINEAR


def group_sums(rows: Tensor, sizes: Tensor | None, ends: Tensor | None = None, factors: Tensor | None = None) -> Tensor:
    """The sum of each group's rows, each times its factor: `[G, N]` in float32."""
    columns = rows.new_ones(rows.shape[0], 8)  # the narrowest aligned operand
    if factors is not None:
        columns = columns * factors.to(rows.dtype)[:, None]
    return grouped_gemm_wgrad(rows, columns, group_sizes=sizes, group_ends=ends, out_dtype=torch.float32)[..., 0]


def _flat(values: Tensor) -> Tensor:
    return values.reshape(math.prod(values.shape[:-1]), values.shape[-1])


def _has_halves(a: Any) -> bool:
    """An operand is kept only if the other one needs a gradient."""
    return any(kept is not None and kept.dtype in HALVES for kept in (a.x, a.w))


def bias_gradient(a: Any, needs: Collection[str], dy: Tensor) -> dict[str, Tensor]:
    return {"bias": _flat(dy).sum(0, dtype=torch.float32)} if "bias" in needs else {}


def _dense(a: Any, needs: Collection[str], dy: Tensor) -> dict[str, Tensor]:
    found = bias_gradient(a, needs, dy)
    if not _has_halves(a):
        return found
    x_scale, w_scale = reference.per_row(a.x_scale, dy.shape[:-1]), reference.per_row(a.w_scale, dy.shape[-1:])
    if "x" in needs:
        left = dy if w_scale is None else dy * w_scale
        found["x"] = gemm(left.to(a.w.dtype), a.w.T, x_scale, max_sms=a.max_sms)
    if "w" in needs:
        left = _flat(dy if x_scale is None else dy * x_scale[..., None]).to(a.x.dtype)
        keywords = {"out_dtype": a.wanted["w"].out_dtype, "max_sms": a.max_sms}
        if a.wanted["w"].transposed:
            found["w"] = gemm(_flat(a.x).T, left.T, None, w_scale, **keywords).T
        else:
            found["w"] = gemm(left.T, _flat(a.x).T, w_scale, **keywords)
    return found


def _row_groups(rows: int, sizes: Tensor | None, ends: Tensor | None) -> Tensor:
    """Each stacked row's group. A row in none gets the last."""
    if sizes is not None:
        stops = sizes.clamp(0, rows).cumsum(0)
    else:
        assert ends is not None
        stops = ends.long().cummax(0).values
    return torch.searchsorted(stops[:-1], torch.arange(rows, device=stops.device), right=True)


def _cleared(padded: Tensor, sizes: Tensor | None) -> Tensor:
    """With zeros in the rows past each group's size."""
    if sizes is None:
        return padded
    return padded.where(torch.arange(padded.shape[1], device=padded.device)[:, None] < sizes[:, None, None], 0)


def grouped_bias_gradient(a: Any, needs: Collection[str], dy: Tensor) -> dict[str, Tensor]:
    if "bias" not in needs:
        return {}
    if dy.dim() == 2:
        return {"bias": group_sums(dy if dy.dtype in HALVES else dy.bfloat16(), a.group_sizes, a.group_ends)}
    return {"bias": _cleared(dy, a.group_sizes).sum(1, dtype=torch.float32)}


def _grouped(a: Any, needs: Collection[str], dy: Tensor) -> dict[str, Tensor]:
    found, stacked, rows = grouped_bias_gradient(a, needs, dy), dy.dim() == 2, dy.shape[-2]
    counts = {"group_sizes": a.group_sizes, "group_ends": a.group_ends}
    groups = (a.group_ends if a.group_sizes is None else a.group_sizes).shape[0] if stacked else dy.shape[0]
    if not _has_halves(a):
        return found
    x_scale = reference.per_row(a.x_scale, dy.shape[:-1])
    w_scale = reference.per_row(a.w_scale, (groups, dy.shape[-1]))
    if "x" in needs:
        left = dy
        if w_scale is not None and groups:
            left = dy * (w_scale[_row_groups(rows, a.group_sizes, a.group_ends)] if stacked else w_scale[:, None])
        found["x"] = grouped_gemm(left.to(a.w.dtype), a.w.mT, x_scale, **counts, max_sms=a.max_sms)
    if "w" in needs:
        left = (dy if x_scale is None else dy * x_scale[..., None]).to(a.x.dtype)
        transposed, keywords = a.wanted["w"].transposed, {"out_dtype": a.wanted["w"].out_dtype, "max_sms": a.max_sms}
        first, second = (a.x, left) if transposed else (left, a.x)
        if stacked:
            dw = grouped_gemm_wgrad(first, second, **counts, **keywords)
        else:
            dw = grouped_gemm(_cleared(first, a.group_sizes).mT, _cleared(second, a.group_sizes).mT, **keywords)
        dw = dw.mT if transposed else dw
        found["w"] = dw if w_scale is None else dw * w_scale[..., None]
    return found


def _wgrad(a: Any, needs: Collection[str], upstream: Tensor) -> dict[str, Tensor]:
    found, keywords = {}, {"group_sizes": a.group_sizes, "group_ends": a.group_ends, "max_sms": a.max_sms}
    if "dy" in needs:
        found["dy"] = grouped_gemm(a.x, upstream.to(a.x.dtype), **keywords)
    if "x" in needs:
        found["x"] = grouped_gemm(a.dy, upstream.to(a.dy.dtype).mT, **keywords)
    return found


def _fp8_wgrad(a: Any, needs: Collection[str], upstream: Tensor) -> dict[str, Tensor]:
    return _wgrad(a, needs, upstream) if a.x.dtype in HALVES else {}


def _through(
    a: Any, needs: Collection[str], dy: Tensor, weights: Frozen, over_rows: bool = True, **keywords: Any
) -> dict[str, Tensor]:
    """The gradient of x beside quantized weights. It passes straight through any quantization of x."""
    if "x" not in needs:
        return {}
    return {"x": dequantized_gemm(dy.to(a.wanted["x"].dtype), weights, over_rows=over_rows, **keywords)}


def _packed(a: Any) -> Frozen:
    return Frozen(a.w, a.row_scale, a.pairs, a.packing, a.k, a.group_size)


def _linear(a: Any, needs: Collection[str], dy: Tensor) -> dict[str, Tensor]:
    return bias_gradient(a, needs, dy) | _through(a, needs, dy, Frozen(a.w, a.w_scale))


def _packed_dense(a: Any, needs: Collection[str], dy: Tensor) -> dict[str, Tensor]:
    return bias_gradient(a, needs, dy) | _through(a, needs, dy, _packed(a), max_sms=a.max_sms)


def _packed_grouped(a: Any, needs: Collection[str], dy: Tensor) -> dict[str, Tensor]:
    keywords = {"group_sizes": a.group_sizes, "group_ends": a.group_ends, "max_sms": a.max_sms}
    return grouped_bias_gradient(a, needs, dy) | _through(a, needs, dy, _packed(a), **keywords)


def _dequantized(a: Any, needs: Collection[str], dy: Tensor) -> dict[str, Tensor]:
    keywords = {"group_sizes": a.group_sizes, "group_ends": a.group_ends, "max_sms": a.max_sms}
    weights = Frozen(a.w, a.scale, a.pairs, a.packing, a.k, a.group_size)
    return _through(a, needs, dy, weights, over_rows=not a.over_rows, **keywords)


_FOR_X = {"x": [], "bias": [], "w": ["x"], "w_scale": ["x"], "pairs": ["x"], "row_scale": ["x"]}
DENSE.differentiate(_dense, saved_for={"x": ["w"], "w": ["x"], "bias": []})
GROUPED.differentiate(_grouped, saved_for={"x": ["w"], "w": ["x"], "bias": []})
WGRAD.differentiate(_wgrad, saved_for={"x": ["dy"], "dy": ["x"]})
FP8_WGRAD.differentiate(_fp8_wgrad)
PACKED_DENSE.differentiate(_packed_dense, saved_for=_FOR_X)
PACKED_GROUPED.differentiate(_packed_grouped, saved_for=_FOR_X)
LINEAR.differentiate(_linear, saved_for=_FOR_X)
DEQUANTIZED.differentiate(_dequantized, saved_for=_FOR_X)
