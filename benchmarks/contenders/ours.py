"""gemmsmith, through its public API."""

from functools import partial

import torch

import gemmsmith as gs

from ..problems.dense import Gemm, Linear
from ..problems.grouped import Grouped, Wgrad
from ..problems.moe import Moe
from ..timing import Call


def quantize(x: torch.Tensor) -> Call:
    return partial(gs.quantize_rowwise, x)


def gemm(p: Gemm, fast_accum: bool = True) -> Call:
    return partial(gs.gemm, p.x, p.w, p.x_scale, p.w_scale, fast_accum=fast_accum)


def linear(p: Linear) -> Call:
    return partial(gs.linear, p.x, p.w, p.w_scale)


def grouped(p: Grouped) -> Call:
    return partial(gs.grouped_gemm, p.x, p.w, p.x_scale, p.w_scale, group_sizes=p.sizes)


def wgrad(p: Wgrad) -> Call:
    return partial(gs.grouped_gemm_wgrad, p.dy, p.x, group_sizes=p.sizes)


def moe(p: Moe) -> Call:
    experts = gs.Experts(p.gate_up, p.down, p.gate_up_scale, p.down_scale, activation="silu")
    return partial(experts, p.x, p.ids, p.weights)
