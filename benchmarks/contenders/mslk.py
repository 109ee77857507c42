"""MSLK 1.1, the successor of FBGEMM's gen_ai operators."""

from functools import partial
from typing import Any

import torch

from ..problems.dense import Gemm
from ..problems.grouped import Grouped, Wgrad
from ..problems.int4 import Int4, Int4Gemm
from ..problems.stages import Gated, Gather, Scatter, Scores
from ..timing import Call
from . import load


def _operators() -> Any:
    load("mslk")
    return torch.ops.mslk


def quantize(x: torch.Tensor) -> Call:
    return partial(load("mslk.quantize.triton.fp8_quantize").quantize_fp8_row, x)


def gemm(p: Gemm, fast_accum: bool = True) -> Call:
    return partial(_operators().f8f8bf16_rowwise, p.x, p.w, p.x_scale, p.w_scale, None, fast_accum)


def int4_gemm(p: Int4Gemm) -> Call:
    return partial(_operators().bf16i4bf16_rowwise, p.x, p.w.codes, p.w.scale, p.w.zero)


def _shuffled(w: Int4) -> Any:
    return _operators().preshuffle_i4(w.codes.clone(), w.scale.clone())  # it shuffles in place


def shuffled_int4_gemm(p: Int4Gemm) -> Call:
    return partial(_operators().bf16i4bf16_shuffled, p.x, *p.w.prepared(_shuffled), p.w.zero)


def grouped(p: Grouped) -> Call:
    if p.w_scale is None:
        return partial(_operators().bf16bf16bf16_grouped_stacked, p.x, p.w, p.sizes)
    return partial(_operators().f8f8bf16_rowwise_grouped_stacked, p.x, p.w, p.x_scale, p.w_scale, p.sizes)


def dgrad(p: Grouped) -> Call:
    return partial(_operators().bf16bf16bf16_grouped_grad, p.x, p.w, p.sizes)


def wgrad(p: Wgrad) -> Call:
    return partial(_operators().bf16bf16bf16_grouped_wgrad, p.dy, p.x, p.sizes)


def sort(p: Scores) -> Call:
    shuffle, experts = load("mslk.moe").index_shuffling, p.logits.shape[1]
    return lambda: shuffle(p.logits, None, None, None, p.top_k)[0][:experts]


def gather(p: Gather, fp8: bool = False) -> Call:
    module = load("mslk.moe")
    function = module.gather_scale_quant_dense_tokens if fp8 else module.gather_scale_dense_tokens
    return partial(function, p.x, p.tokens, p.experts, p.scores)


def activate(p: Gated, fp8: bool = False) -> Call:
    module = load("mslk.moe")
    return partial(module.silu_mul_quant if fp8 else module.silu_mul, *p.gate_up.chunk(2, 1))


def scatter_add(p: Scatter) -> Call:
    add = load("mslk.moe").scatter_add_dense_tokens

    def call() -> torch.Tensor:
        out = p.zeros()
        add(out, p.y, p.tokens)
        return out

    return call
