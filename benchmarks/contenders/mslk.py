"""MSLK 1.1, the successor of FBGEMM's gen_ai operators."""

from functools import partial
from typing import Any

import torch

from ..problems.dense import Gemm
from ..problems.grouped import Grouped, Wgrad
from ..timing import Call
from . import load


def _operators() -> Any:
    load("mslk")
    return torch.ops.mslk


def quantize(x: torch.Tensor) -> Call:
    return partial(load("mslk.quantize.triton.fp8_quantize").quantize_fp8_row, x)


def gemm(p: Gemm, fast_accum: bool = True) -> Call:
    return partial(_operators().f8f8bf16_rowwise, p.x, p.w, p.x_scale, p.w_scale, None, fast_accum)


def grouped(p: Grouped) -> Call:
    if p.w_scale is None:
        return partial(_operators().bf16bf16bf16_grouped_stacked, p.x, p.w, p.sizes)
    return partial(_operators().f8f8bf16_rowwise_grouped_stacked, p.x, p.w, p.x_scale, p.w_scale, p.sizes)


def dgrad(p: Grouped) -> Call:
    return partial(_operators().bf16bf16bf16_grouped_grad, p.x, p.w, p.sizes)


def wgrad(p: Wgrad) -> Call:
    return partial(_operators().bf16bf16bf16_grouped_wgrad, p.dy, p.x, p.sizes)
