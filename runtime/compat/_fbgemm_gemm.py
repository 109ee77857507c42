"""FBGEMM's dense and grouped matrix products."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._core.public import public
from .._ops.gemm import grouped_gemm_wgrad
from . import _checks
from ._checks import as_result, as_rows
from ._products import gemm, grouped_gemm
from .torch import scaled_grouped_mm

Tensors = Sequence[Tensor]


@public("gemmsmith.compat.fbgemm")
def f8f8bf16_rowwise(
    XQ: Tensor, WQ: Tensor, x_scale: Tensor, w_scale: Tensor, bias: Tensor | None = None, use_fast_accum: bool = True
) -> Tensor:
    """`[..., K]` and `[N, K]` give `[..., N]`."""
    return gemm(XQ, WQ, as_rows(x_scale, XQ), as_rows(w_scale, WQ), bias=bias, fast_accum=use_fast_accum)


@public("gemmsmith.compat.fbgemm")
def f8f8bf16_rowwise_out(
    XQ: Tensor,
    WQ: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    output: Tensor,
    bias: Tensor | None = None,
    use_fast_accum: bool = True,
) -> None:
    """`f8f8bf16_rowwise`, written to `output`."""
    _checks.tensor("output", output)
    gemm(XQ, WQ, as_rows(x_scale, XQ), as_rows(w_scale, WQ), bias=bias, out=output, fast_accum=use_fast_accum)


@public("gemmsmith.compat.fbgemm")
def f8f8bf16_rowwise_batched(
    XQ: Tensor,
    WQ: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    bias: Tensor | None = None,
    use_fast_accum: bool = True,
    output: Tensor | None = None,
) -> Tensor:
    """`[B, M, K]` and `[B, N, K]` give `[B, M, N]`."""
    _checks.tensor("XQ", XQ, "[B, M, K]")
    scales = as_rows(x_scale, XQ), as_rows(w_scale, WQ)
    return grouped_gemm(XQ, WQ, *scales, bias=as_rows(bias, WQ), out=output, fast_accum=use_fast_accum)


@public("gemmsmith.compat.fbgemm")
def matmul_fp8_row(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor | None,
    b_scale: Tensor,
    bias: Tensor | None = None,
    dot_out_dtype: torch.dtype | None = None,
    allow_tf32: bool = True,
    fp8_fast_accum: bool = True,
    imprecise_acc: bool = False,
    tma_persistent: bool = True,
    no_use_persistent: bool | None = None,
    use_warp_specialization: bool = False,
) -> Tensor:
    """`f8f8bf16_rowwise` with a result in `dot_out_dtype`. The arguments that pick a Triton kernel have no effect."""
    scales = as_rows(a_scale, a), as_rows(b_scale, b)
    return gemm(a, b, *scales, bias=bias, out_dtype=dot_out_dtype, fast_accum=fp8_fast_accum)


def _groups(**lists: Tensors) -> list[tuple[Tensor, ...]]:
    """The arguments of `gemm` for each group."""
    lengths = {name: len(each) for name, each in lists.items()}
    if len(set(lengths.values())) > 1:
        raise ValueError(f"the lists must have one length, not {lengths}")
    return [(x, w, *map(as_rows, scales, (x, w))) for x, w, *scales in zip(*lists.values(), strict=True)]


def _joined(groups: list[tuple[Tensor, ...]]) -> Tensor:
    for x, w, *_ in groups:
        _checks.tensor("each input", x, "[M, K]")
        _checks.tensor("each weight", w, "[N, K]")
    if not groups or any(w.shape[0] != groups[0][1].shape[0] for _, w, *_ in groups):
        raise ValueError(f"there must be weights, all with one N, not {[list(w.shape) for _, w, *_ in groups]}")
    if torch.is_grad_enabled() and any(each.requires_grad for group in groups for each in group):
        return torch.cat([gemm(*group) for group in groups])
    (x, w, *_), rows = groups[0], [group[0].shape[0] for group in groups]
    result = x.new_empty(sum(rows), w.shape[0], dtype=x.dtype if x.itemsize > 1 else torch.bfloat16)
    for group, out in zip(groups, result.split(rows), strict=True):
        gemm(*group, out=out)
    return result


@public("gemmsmith.compat.fbgemm")
def f8f8bf16_rowwise_grouped(XQ: Tensors, WQ: Tensors, x_scale: Tensors, w_scale: Tensors) -> list[Tensor]:
    """A product for each place in the lists, which may differ in every size."""
    return [gemm(*group) for group in _groups(XQ=XQ, WQ=WQ, x_scale=x_scale, w_scale=w_scale)]


@public("gemmsmith.compat.fbgemm")
def f8f8bf16_rowwise_grouped_cat(XQ: Tensors, WQ: Tensors, x_scale: Tensors, w_scale: Tensors) -> Tensor:
    """The products of `f8f8bf16_rowwise_grouped`, one below another."""
    return _joined(_groups(XQ=XQ, WQ=WQ, x_scale=x_scale, w_scale=w_scale))


@public("gemmsmith.compat.fbgemm")
def f8f8bf16_rowwise_grouped_stacked(
    XQ: Tensor, WQ: Tensor, x_scale: Tensor, w_scale: Tensor, M_sizes: Tensor
) -> Tensor:
    """`[M, K]` and `[G, N, K]` give `[M, N]`."""
    return grouped_gemm(XQ, WQ, as_rows(x_scale, XQ), as_rows(w_scale, WQ), group_sizes=M_sizes)


@public("gemmsmith.compat.fbgemm")
def f8f8bf16_rowwise_grouped_dynamic(
    XQ: Tensor,
    WQ: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    zero_start_index_M: Tensor,
    zeroing_output_tensor: bool = True,
) -> Tensor:
    """`[G, M, K]` and `[G, N, K]` give `[G, M, N]`. Unused rows are zero even where the flag permits anything."""
    _checks.tensor("XQ", XQ, "[G, M, K]")
    return grouped_gemm(XQ, WQ, as_rows(x_scale, XQ), as_rows(w_scale, WQ), group_sizes=zero_start_index_M)


@public("gemmsmith.compat.fbgemm")
def f8f8bf16_rowwise_grouped_mm(
    XQ: Tensor, WQ: Tensor, x_scale: Tensor, w_scale: Tensor, offsets: Tensor | None, output: Tensor
) -> Tensor:
    """The four forms of torch's `_scaled_grouped_mm`, but with `WQ` as `[N, K]` or `[G, N, K]`. Returns `output`."""
    _checks.tensor("XQ", XQ, "[M, K]", "[G, M, K]")
    _checks.tensor("WQ", WQ, "[N, K]", "[G, N, K]")
    _checks.tensor("output", output, "[M, N]" if XQ.dim() != WQ.dim() else "[G, M, N]")
    if (offsets is None) != (XQ.dim() == WQ.dim() == 3):
        raise ValueError("offsets is needed if XQ or WQ has two dimensions, and must be None if not")
    scales = as_rows(x_scale, XQ), as_rows(w_scale, WQ)
    if WQ.dim() == 3:
        grouped_gemm(XQ, WQ, *scales, group_ends=offsets, out=output)
    elif XQ.dim() == 3:  # N is split, which is the stacked form transposed
        grouped_gemm(WQ, XQ, *scales[::-1], group_ends=offsets, out=output.T)
    else:
        result = scaled_grouped_mm(XQ, WQ.T, *scales, offsets, out_dtype=output.dtype)
        _checks.shaped("output", output, result.shape)
        output.copy_(result)
    return output


@public("gemmsmith.compat.fbgemm")
def bf16bf16bf16_grouped(X: Tensors, W: Tensors) -> list[Tensor]:
    """A product for each place in the lists, which may differ in every size."""
    return [gemm(*group) for group in _groups(X=X, W=W)]


@public("gemmsmith.compat.fbgemm")
def bf16bf16bf16_grouped_cat(X: Tensors, W: Tensors) -> Tensor:
    """The products of `bf16bf16bf16_grouped`, one below another."""
    return _joined(_groups(X=X, W=W))


def _stacked(X: Tensor, W: Tensor, M_sizes: Tensor, out: Tensor | None, num_sms: int | None) -> Tensor:
    if out is not None:
        _checks.tensor("X", X)
        _checks.tensor("W", W, "[G, N, K]")
        out = as_result(out, *X.shape[:-1], W.shape[1])
    return grouped_gemm(X, W, group_sizes=M_sizes, out=out, max_sms=num_sms)


@public("gemmsmith.compat.fbgemm")
def bf16bf16bf16_grouped_stacked(
    X: Tensor, W: Tensor, M_sizes: Tensor, out: Tensor | None = None, num_sms: int | None = None
) -> Tensor:
    """`[M, K]` and `[G, N, K]` give `[M, N]`."""
    return _stacked(X, W, M_sizes, out, num_sms)


@public("gemmsmith.compat.fbgemm")
def bf16bf16bf16_grouped_dynamic(X: Tensor, W: Tensor, zero_start_index_M: Tensor) -> Tensor:
    """`[G, M, K]` and `[G, N, K]` give `[G, M, N]`, zero in unused rows."""
    _checks.tensor("X", X, "[G, M, K]")
    return grouped_gemm(X, W, group_sizes=zero_start_index_M)


@public("gemmsmith.compat.fbgemm")
def bf16bf16bf16_grouped_grad(
    X: Tensor, W: Tensor, M_sizes: Tensor, out: Tensor | None = None, num_sms: int | None = None
) -> Tensor:
    """The input's gradient `[M, K]`, from the output's `[M, N]` and the weights' transposed view `[G, K, N]`."""
    return _stacked(X, W, M_sizes, out, num_sms)


@public("gemmsmith.compat.fbgemm")
def bf16bf16bf16_grouped_wgrad(
    X: Tensor,
    W: Tensor,
    M_sizes: Tensor,
    output: Tensor | None = None,
    output_accum: bool = False,
    num_sms: int | None = None,
) -> Tensor:
    """The weights' gradient `[G, N, K]`, from the output's gradient `X` `[M, N]` and the input `W` `[M, K]`."""
    if output is not None:
        _checks.tensor("X", X, "[M, N]")
        _checks.tensor("W", W, "[M, K]")
        _checks.tensor("M_sizes", M_sizes, "[G]")
        output = as_result(output, M_sizes.shape[0], X.shape[1], W.shape[1])
    return grouped_gemm_wgrad(X, W, group_sizes=M_sizes, out=output, accumulate=output_accum, max_sms=num_sms)
