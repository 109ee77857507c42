"""gemmsmith, through its public API."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import gemmsmith as gs

from ..problems.dense import Gemm, Linear, Plain
from ..problems.four_bit import MXFP4, NVFP4, FourBit, FourBitGemm, FourBitMoe
from ..problems.grouped import Grouped, Wgrad
from ..problems.int4 import GROUP, Int4, Int4Gemm, Int4Moe
from ..problems.moe import Moe
from ..problems.padding import FACTOR, Padded
from ..problems.router import Router
from ..problems.stages import Gated, Gather, Scatter, Scores
from ..problems.train import Step
from ..timing import Call


def quantize(x: torch.Tensor) -> Call:
    return partial(gs.quantize_rowwise, x)


def gemm(p: Gemm, fast_accum: bool = True) -> Call:
    return partial(gs.gemm, p.x, p.w, p.x_scale, p.w_scale, fast_accum=fast_accum)


def plain_gemm(p: Plain) -> Call:
    return partial(gs.gemm, p.x, p.w)


def linear(p: Linear) -> Call:
    return partial(gs.linear, p.x, p.w, p.w_scale)


def grouped(p: Grouped) -> Call:
    return partial(gs.grouped_gemm, p.x, p.w, p.x_scale, p.w_scale, group_sizes=p.sizes)


def wgrad(p: Wgrad) -> Call:
    return partial(gs.grouped_gemm_wgrad, p.dy, p.x, group_sizes=p.sizes)


def moe(p: Moe) -> Call:
    experts = gs.Experts(p.gate_up, p.down, p.gate_up_scale, p.down_scale, activation="silu")
    return partial(experts, p.x, p.ids, p.weights)


def train(p: Step, recompute: bool = False) -> Call:
    return partial(p.through, lambda x, *trained: gs.moe.experts(x, p.ids, *trained, recompute=recompute))


def _packed(w: Int4) -> gs.PackedWeight:
    return gs.PackedWeight.from_fbgemm(w.codes, w.scale, w.zero, group_size=GROUP)


def int4_gemm(p: Int4Gemm) -> Call:
    return partial(gs.gemm, p.x, p.w.prepared(_packed))


def int4_moe(p: Int4Moe) -> Call:
    return partial(gs.Experts(p.gate_up.prepared(_packed), p.down.prepared(_packed)), p.x, p.ids, p.weights)


def _from_checkpoint(w: FourBit) -> gs.PackedWeight:
    if w.format == MXFP4:
        return gs.PackedWeight.from_mxfp4(w.codes, w.stored_scale())
    if w.format == NVFP4:
        return gs.PackedWeight.from_nvfp4(w.codes, w.stored_scale(), w.global_scale)
    return gs.PackedWeight(w.nibbles().view(torch.int8).sub_(8), w.scale, format="int4", group_size=w.format.group)


def four_bit_gemm(p: FourBitGemm) -> Call:
    return partial(gs.linear, p.x, p.w.prepared(_from_checkpoint))


def four_bit_moe(p: FourBitMoe) -> Call:
    gate_up, down = p.gate_up.prepared(_from_checkpoint), p.down.prepared(_from_checkpoint)
    experts = gs.Experts(gate_up, down, activation="swiglu_clamped" if p.gpt_oss else "silu", interleaved=p.gpt_oss)
    return partial(experts, p.x, p.ids, p.weights)


def router(p: Router) -> Call:
    return lambda: gs.moe.route_tokens(*p)[1]


def sort(p: Scores) -> Call:
    return lambda: gs.moe.sort_pairs(gs.route(p.logits, p.top_k)[0], p.logits.shape[1]).sizes


def gather(p: Gather, out_dtype: torch.dtype | None = None) -> Call:
    return partial(gs.moe.gather, p.x, p.tokens, p.weights, out_dtype=out_dtype)


def activate(p: Gated, out_dtype: torch.dtype | None = None) -> Call:
    return partial(gs.moe.activate, *p.gate_up.chunk(2, 1), out_dtype=out_dtype)


def combine(p: Scatter) -> Call:
    return partial(gs.moe.combine, p.y, p.positions)


def scatter_add(p: Scatter) -> Call:
    return lambda: gs.moe.scatter_add(p.y, p.tokens, out=p.zeros(), deterministic=False)


# For each stage: its call, the name of its count, and the field whose length the count is.
COUNTED: dict[str, tuple[Callable[[Any], Any], str, str]] = {
    "layer": (moe, "valid_tokens", "x"),
    "route": (lambda p: partial(gs.route, *p), "valid_tokens", "logits"),
    "sort": (lambda p: partial(gs.moe.sort_pairs, *p), "valid_tokens", "ids"),
    "gather": (gather, "valid_rows", "tokens"),
    "activate": (activate, "valid_rows", "gate_up"),
    "combine": (combine, "valid_tokens", "positions"),
    "scatter-add": (lambda p: partial(gs.moe.scatter_add, p.y, p.tokens, out=p.zeros()), "valid_rows", "tokens"),
}


def padding(p: Padded, padded: bool = True) -> Call:
    """The stage with `out=`, on the padded inputs with their count or on the exact ones with none."""
    adapter, keyword, field = COUNTED[p.stage]
    stage, counted = adapter(p.padded if padded else p.exact), getattr(p.exact, field)
    count = {keyword: torch.tensor([len(counted)], device=counted.device)} if padded else {}
    out = stage()
    checked = out.sizes if p.stage == "sort" else out[1] if p.stage == "route" else out
    if padded and p.stage != "sort":
        checked = checked[: len(checked) // FACTOR]

    def call() -> Any:
        if p.stage == "scatter-add":
            checked.zero_()
        stage(out=out, **count)
        return checked

    return call
