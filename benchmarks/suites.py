"""Every suite: its problems and who contends. A new suite is one entry here."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic

import torch

from .cases import Cases
from .contenders import fp8_training as in_fp8
from .contenders import humming, mslk, ours, pytorch, sonicmoe, vllm
from .problems import dense, four_bit, fp8_training, grouped, int4, moe, padding, quantize, router, stages, train
from .problems.base import BF16, FP8, Inputs, Problem
from .timing import Call

Adapter = Callable[[Inputs], Call]


@dataclass(frozen=True)
class Suite(Generic[Inputs]):
    problems: Callable[[Cases], Iterator[Problem[Inputs]]]
    ours: Adapter[Inputs]
    peers: Mapping[str, Adapter[Inputs]]


def two_steps(quantizer: Adapter[torch.Tensor], multiplier: Adapter[dense.Gemm]) -> Adapter[dense.Linear]:
    """A linear layer from one peer's quantizer and another's GEMM."""

    def adapter(p: dense.Linear) -> Call:
        quantized = quantizer(p.x)

        def call() -> Any:
            q, scale = quantized()
            return multiplier(dense.Gemm(q, scale.flatten(), p.w, p.w_scale))()

        return call

    return adapter


def four_bit_gemm(format: four_bit.Format, **peers: Adapter[Any]) -> Suite[Any]:
    return Suite(partial(four_bit.gemm, format=format), ours.four_bit_gemm, {"humming": humming.gemm, **peers})


def four_bit_layer(format: four_bit.Format, **peers: Adapter[Any]) -> Suite[Any]:
    return Suite(partial(four_bit.layer, format=format), ours.four_bit_moe, {**HUMMING_LAYERS, **peers})


HUMMING_LAYERS = {"humming": humming.indexed_moe, "humming-grouped": humming.grouped_moe}
GROUPED_16_BIT = {"torch": pytorch.grouped, "mslk": mslk.grouped}
GROUPED_FP8 = {**GROUPED_16_BIT, "vllm": vllm.grouped}

SUITES: dict[str, Suite[Any]] = {
    "dense": Suite(dense.gemm, ours.gemm, {"torch": pytorch.gemm, "mslk": mslk.gemm, "vllm": vllm.gemm}),
    "dense-accurate": Suite(
        dense.accurate_gemm,
        partial(ours.gemm, fast_accum=False),
        {"torch": partial(pytorch.gemm, fast_accum=False), "mslk": partial(mslk.gemm, fast_accum=False)},
    ),
    "dense-bf16": Suite(dense.plain_gemm, ours.plain_gemm, {"torch": pytorch.plain_gemm}),
    "linear": Suite(
        dense.linear,
        ours.linear,
        {
            "torch": two_steps(vllm.quantize, pytorch.gemm),  # torch has no quantizer of its own
            "mslk": two_steps(mslk.quantize, mslk.gemm),
            "vllm+mslk": two_steps(vllm.quantize, mslk.gemm),
            "vllm": two_steps(vllm.quantize, vllm.gemm),
        },
    ),
    "block": Suite(dense.block_gemm, ours.gemm, {"deepgemm": vllm.deep_gemm, "vllm": vllm.block_gemm}),
    "int8": Suite(partial(dense.gemm, dtype=torch.int8), ours.gemm, {"vllm": vllm.gemm}),
    "int4": Suite(int4.gemm, ours.int4_gemm, {"mslk": mslk.int4_gemm, "mslk-shuffled": mslk.shuffled_int4_gemm}),
    "dense-int4g128": four_bit_gemm(four_bit.INT4_G128, machete=vllm.machete),
    "dense-int4g32": four_bit_gemm(four_bit.INT4_G32),  # Machete has no groups of 32
    "dense-mxfp4": four_bit_gemm(four_bit.MXFP4),
    "dense-nvfp4": four_bit_gemm(four_bit.NVFP4),
    "quantize": Suite(quantize.rowwise, ours.quantize, {"mslk": mslk.quantize, "vllm": vllm.quantize}),
    "grouped": Suite(partial(grouped.forward, dtype=FP8), ours.grouped, GROUPED_FP8),
    "grouped-bf16": Suite(partial(grouped.forward, dtype=BF16), ours.grouped, GROUPED_16_BIT),
    "grouped-skew": Suite(grouped.skewed, ours.grouped, GROUPED_FP8),
    "grouped-dgrad": Suite(grouped.dgrad, ours.grouped, {"torch": pytorch.grouped, "mslk": mslk.dgrad}),
    "grouped-wgrad": Suite(grouped.wgrad, ours.wgrad, {"torch": pytorch.wgrad, "mslk": mslk.wgrad}),
    "moe": Suite(
        partial(moe.layer, dtype=FP8), ours.moe, {"vllm-triton": vllm.triton_moe, "vllm-cutlass": vllm.cutlass_moe}
    ),
    "moe-bf16": Suite(partial(moe.layer, dtype=BF16), ours.moe, {"vllm-triton": vllm.triton_moe}),
    "moe-block": Suite(
        partial(moe.layer, dtype=FP8, blocks=True),
        ours.moe,
        {"vllm-triton": vllm.triton_moe, "deepgemm": vllm.deep_gemm_moe, **HUMMING_LAYERS},
    ),
    "moe-int4": Suite(int4.layer, ours.int4_moe, {"vllm": vllm.int4_moe}),
    "moe-int4g128": four_bit_layer(four_bit.INT4_G128),
    "moe-int4g32": four_bit_layer(four_bit.INT4_G32),
    "moe-mxfp4": four_bit_layer(four_bit.MXFP4, triton_kernels=vllm.triton_kernels_moe),
    "moe-nvfp4": four_bit_layer(four_bit.NVFP4),
    "train": Suite(train.steps, ours.train, {"torch": pytorch.train, "sonicmoe": sonicmoe.train}),
    "train-fp8": Suite(fp8_training.expert_steps, in_fp8.experts, {"bfloat16": ours.train}),
    "train-fp8-unchanged": Suite(
        fp8_training.expert_steps, partial(in_fp8.experts, new_weights=False), {"bfloat16": ours.train}
    ),
    "train-fp8-dense": Suite(
        fp8_training.dense_steps,
        in_fp8.dense,
        {"cublas-bf16": in_fp8.cublas}
        | {f"torchao-{recipe}": partial(in_fp8.torchao, recipe=recipe) for recipe in ("tensorwise", "rowwise")},
    ),
    "wgrad-fp8": Suite(fp8_training.weight_gradients, in_fp8.wgrad, {"deepgemm": in_fp8.deep_gemm_wgrad}),
    "router": Suite(router.problems, ours.router, {"torch+route": pytorch.router, "vllm": vllm.router}),
    "sort": Suite(partial(stages.problems, make=stages.scores, section="sort"), ours.sort, {"mslk": mslk.sort}),
    "gather": Suite(partial(stages.problems, make=stages.gather), ours.gather, {"mslk": mslk.gather}),
    "gather-fp8": Suite(
        partial(stages.problems, make=stages.gather, fp8=True),
        partial(ours.gather, out_dtype=FP8),
        {"mslk": partial(mslk.gather, fp8=True)},
    ),
    "activate": Suite(partial(stages.problems, make=stages.gated), ours.activate, {"mslk": mslk.activate}),
    "activate-fp8": Suite(
        partial(stages.problems, make=stages.gated, fp8=True),
        partial(ours.activate, out_dtype=FP8),
        {"mslk": partial(mslk.activate, fp8=True)},
    ),
    "combine": Suite(partial(stages.problems, make=stages.scatter), ours.combine, {"mslk": mslk.scatter_add}),
    "scatter-add": Suite(partial(stages.problems, make=stages.scatter), ours.scatter_add, {"mslk": mslk.scatter_add}),
    "padding": Suite(padding.problems, ours.padding, {"unpadded": partial(ours.padding, padded=False)}),
}
