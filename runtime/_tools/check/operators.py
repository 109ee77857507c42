"""Runs the operators that multiply as a user would, with the kernels that selection chooses, against float64."""

from typing import Any, NamedTuple

import torch

from ..._formats.weights import WeightFormat
from ..._ops.gemm import gemm, grouped_gemm, grouped_gemm_wgrad
from ..._ops.gemm.linear import linear
from ..._ops.moe.experts import experts
from .answers import expected_gemm, expected_grouped, expected_wgrad
from .compare import ACCURATE, FAST, FP8_ERROR, HALF_ERROR, assert_close, assert_error_below
from .experts import STORED, layer_answer, layer_case
from .kinds import dtype_of, operands, weights_for
from .operands import counts, operand, plain

N, K, GROUP_SIZE = 264, 400, 128
ROWS = (3, 300)  # as in decoding and in prefill, which take different kernels


class _Types(NamedTuple):
    dtype: str
    w_dtype: str
    blockwise: bool


def _types(format: WeightFormat) -> _Types:
    return _Types(format.inputs[0], format.w_dtype, format.blockwise)


def _limit(format: WeightFormat) -> float:
    return FAST if format.w_dtype == "e4m3" else ACCURATE


def check_gemm(format: WeightFormat) -> None:
    for m in ROWS:
        x, w, *scales = operands(_types(format), (m, K), (N, K), GROUP_SIZE, whole=False)
        assert_close(gemm(x, w, *scales), expected_gemm(x, plain(w), *scales), _limit(format))


def check_grouped_gemm(format: WeightFormat) -> None:
    for m in ROWS:
        sizes = counts([m // 3, 0, m // 2 + 1], "cuda")
        for leading in ((m,), (3, m)):
            x, w, *scales = operands(_types(format), (*leading, K), (3, N, K), GROUP_SIZE, whole=False)
            answer, _ = expected_grouped(x, plain(w), *scales, group_sizes=sizes)
            assert_close(grouped_gemm(x, w, *scales, group_sizes=sizes), answer, _limit(format))


def check_grouped_gemm_wgrad(format: WeightFormat) -> None:
    dy, x = (operand((300, width), dtype_of(format.w_dtype), "cuda")[0] for width in (N, K))
    sizes = counts([101, 0, 170], "cuda")
    assert_close(grouped_gemm_wgrad(dy, x, group_sizes=sizes), expected_wgrad(dy, x, group_sizes=sizes), ACCURATE)


def check_linear(format: WeightFormat) -> None:
    w, w_scale = weights_for(_types(format), (N, K), GROUP_SIZE)
    for m in ROWS:
        x = operand((m, K), torch.bfloat16, "cuda")[0]
        assert_close(linear(x, w, w_scale), expected_gemm(x, w, None, w_scale), FP8_ERROR)


def check_experts(format: WeightFormat) -> None:
    """With one expert for each token, Hopper's second GEMM stores the layer's result."""
    for tokens, top_k in ((3, 3), (300, 3), (300, 1)):
        x, ids, weights, stored = layer_case(_types(format), tokens, K, 192, GROUP_SIZE, True, top_k, 5)
        named: dict[str, Any] = dict(zip(STORED, stored, strict=True))
        answer = layer_answer(x, ids, weights, stored, False, activation="silu")
        assert_error_below(
            experts(x, ids, weights, **named), answer, FP8_ERROR if format.quantizes_inputs else HALF_ERROR
        )
