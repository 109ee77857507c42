"""PyTorch's own operators, which take the second operand as [K, N]."""

from functools import partial

import torch

import gemmsmith as gs

from ..problems.base import BF16
from ..problems.dense import Gemm
from ..problems.grouped import Grouped, Wgrad
from ..problems.router import Router
from ..timing import Call


def gemm(p: Gemm, fast_accum: bool = True) -> Call:
    scales = p.x_scale[:, None], p.w_scale[None]
    return partial(torch._scaled_mm, p.x, p.w.T, *scales, out_dtype=BF16, use_fast_accum=fast_accum)


def grouped(p: Grouped) -> Call:
    if p.x_scale is None or p.w_scale is None:
        return partial(torch._grouped_mm, p.x, p.w.mT, p.ends)
    scales = p.x_scale, p.w_scale
    return partial(torch._scaled_grouped_mm, p.x, p.w.mT, *scales, p.ends, out_dtype=BF16, use_fast_accum=True)


def wgrad(p: Wgrad) -> Call:
    # Sizes must be multiples of 8 only for an operand that is contiguous along the split, and neither is.
    return partial(torch._grouped_mm, p.dy.T, p.x, p.ends)


def router(p: Router) -> Call:
    """With our top-k, since torch needs several kernels for one."""
    return lambda: gs.route(torch.nn.functional.linear(p.x, p.w), p.top_k)[1]
