"""MSLK's products of int8 operands, and of int4 weights."""

import math

import torch
from torch import Tensor

from .._core import checks
from .._core.public import public
from .._formats import layout
from .._formats.weights import weight_only_named
from .._ops.gemm import gemm
from .._ops.gemm.functions import PACKED_DENSE, PACKED_GROUPED
from . import _checks

INT4 = weight_only_named("format", "int4")


@public("gemmsmith.compat.fbgemm")
def i8i8bf16_dynamic(XQ: Tensor, WQ: Tensor, scale: Tensor, split_k: int = 1) -> Tensor:
    """`[..., K]` and `[N, K]` give `[..., N]`, times one scale. The sums are exact, so `split_k` changes nothing."""
    _checks.tensor("WQ", WQ)
    checks.dtype_in("WQ", WQ.dtype, (torch.int8,))
    _checks.tensor("scale", scale)
    if scale.numel() != 1:
        raise ValueError(f"scale must hold one element, not {list(scale.shape)}")
    return gemm(XQ, WQ, None, scale.reshape(1))


@public("gemmsmith.compat.fbgemm")
def i8i8bf16(XQ: Tensor, WQ: Tensor, scale: float, split_k: int = 1) -> Tensor:
    """`i8i8bf16_dynamic` with a scale that the host knows."""
    _checks.tensor("XQ", XQ)
    return i8i8bf16_dynamic(XQ, WQ, XQ.new_full((1,), checks.number("scale", scale), dtype=torch.float32))


def _int4_operands(x: Tensor, w: Tensor, **factors: Tensor) -> tuple[tuple[Tensor, ...], tuple[str, int, int]]:
    """x, codes and pairs, and the options of a packed product. `factors` are the scales and the zeros.

    Kernels expect each piece of a row in an order of their own. The weights stay as they are, and x takes the order
    that the kernels then see in them, so nothing as large as the weights is copied.
    """
    checks.dtype_in("X", x.dtype, checks.HALVES)
    checks.dtype_in("the weights", w.dtype, (torch.int8, torch.uint8))
    k, n = 2 * w.shape[-1], w.shape[-2]
    if x.shape[-1] != k:
        raise ValueError(f"X has K = {x.shape[-1]}, but the weights {list(w.shape)} hold {k} codes in a row")
    groups = next(iter(factors.values())).shape[-2]
    size = k // groups if groups else layout.GROUP_SIZES[-1]
    for name, each in factors.items():
        checks.dtype_in(name, each.dtype, checks.FLOATS)
        _checks.shaped(name, each, (*w.shape[:-2], groups, n))
        if not size or size * groups != k or size % layout.GROUP_SIZES[0]:
            raise ValueError(f"{name} must cut K = {k} into groups of a multiple of 32, not into {groups} groups")
    own_size = math.gcd(size, layout.GROUP_SIZES[-1])
    pairs = torch.stack([each.to(x.dtype) for each in factors.values()], -1).flatten(-2)
    pairs = pairs if size == own_size else pairs.repeat_interleave(size // own_size, -2)
    return (layout.as_read(x, INT4.bits), w.view(torch.uint8), pairs), (INT4.w_dtype, k, own_size)


@public("gemmsmith.compat.fbgemm")
def bf16i4bf16_rowwise(X: Tensor, W: Tensor, w_scale_group: Tensor, w_zero_group: Tensor) -> Tensor:
    """`[..., K]` and `[N, K / 2]` give `[..., N]`. A weight is `code * scale + zero`, and those are `[groups, N]`."""
    _checks.tensor("X", X)
    _checks.tensor("W", W, "[N, K / 2]")
    _checks.tensor("w_scale_group", w_scale_group, "[groups, N]")
    _checks.tensor("w_zero_group", w_zero_group)
    tensors, packing = _int4_operands(X, W, w_scale_group=w_scale_group, w_zero_group=w_zero_group)
    result: Tensor = PACKED_DENSE.run((*tensors, None, None, None), (None, True, None, None, *packing))
    return result


@public("gemmsmith.compat.fbgemm")
def bf16i4bf16_rowwise_batched(X: Tensor, WQ: Tensor, w_scale: Tensor, w_zp: Tensor) -> Tensor:
    """`[B, M, K]` and `[B, N, K / 2]` give `[B, M, N]`. The factors are `[B, groups, N]` or `[B * groups, N]`."""
    _checks.tensor("X", X, "[B, M, K]")
    _checks.tensor("WQ", WQ, "[B, N, K / 2]")
    batch, factors = WQ.shape[0], {"w_scale": w_scale, "w_zp": w_zp}
    for name, each in factors.items():
        _checks.tensor(name, each, "[B, groups, N]", "[B * groups, N]")
        if each.dim() == 2 and batch and each.shape[0] % batch == 0:
            factors[name] = each.unflatten(0, (batch, each.shape[0] // batch))
    tensors, packing = _int4_operands(X, WQ, **factors)
    result: Tensor = PACKED_GROUPED.run((*tensors, None, None, None, None, None), (None, True, None, None, *packing))
    return result
