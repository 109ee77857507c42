"""What a direct instance costs."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from .._core.device import Device
from .._core.query import Query
from .._core.vocabulary import BYTES
from . import clocks
from .gemm import Array, Limits

if TYPE_CHECKING:
    from .direct import Direct

HOPPER_LIMITS: Limits = {
    "fixed": {"start": 1.6, "splits": 0.05, "grouped": 1.1, "late": 2.0, "quantized": 2.0},
    "latency": {
        "speed rounds steps": 0.4,
        "speed waves steps / resident": 0.4,
        "speed rounds steps blockwise": 0.1,
        "speed rounds steps x_row tile_m": 0.005,
        "speed rounds": 0.25,
        "rounds rows tile_n / splits": 0.003,
        "most_strips columns grouped windows sm_share / resident": 1e-3,
    },
    "issue": {
        "waves steps splits w_row tile_n": 1.5e-3,
        "waves steps splits x_row tile_m": 1e-3,
        "waves steps splits x_row tile_n widens": 5e-4,
        "most_strips columns splits sm_share": 7e-5,
        "most_strips columns splits grouped sm_share": 1.4e-4,
    },
    "fill": {
        "waves steps splits w_row tile_n": 1.8e-3,
        "waves steps splits x_row rows": 2.7e-4,
        "waves steps splits w_row tile_n w_straddles": 5e-4,
    },
    "l2": {"w strips / groups": 0.12, "x columns": 0.01},
    "memory": {
        "x": 0.3,
        "w": 0.3,
        "out": 0.3,
        "w / splits splits w_row w_row": 0.06,  # memory likes long runs of a row
        "idle steps / resident": 0.1,
        "steps later_rounds / rounds": 0.03,
    },
}

# Warps that an SM takes of the direct kernels that need fewer registers than their launch bounds allow, by nvcc 13.
RESIDENT_WARPS = {
    "sm90_dense_e4m3_nt_t16x16x128_direct": 28,
    "sm90_dense_e4m3_nt_t8x16x128_direct_blockwise": 28,
    "sm90_dense_e4m3_nt_t8x16x256_direct": 24,
    "sm90_dense_bf16_nt_t16x16x64_direct": 28,
    "sm90_dense_bf16_e4m3_nt_t16x16x128_direct": 20,
    "sm90_dense_bf16_e4m3_nt_t8x16x128_direct_blockwise": 20,
    "sm90_stacked_e4m3_nt_t8x16x128_direct_blockwise": 20,
    "sm90_stacked_e4m3_nt_t8x16x256_direct": 20,
    "sm90_stacked_bf16_nt_t8x16x128_direct": 20,
}

# Clocks, on every GPU but Hopper.
PASS = 740  # of a warp's loads
BYTE = 0.18  # and for each byte of them
FINISH = 1700  # of a block
REDUCE = 0.13  # for each accumulator of each warp
LOAD = 0.0068  # for each byte that a warp loads


def _pass(instance: "Direct", device: Device) -> float:
    """Clocks for one warp's step along K."""
    row_bytes = instance.tile[0] * BYTES[instance.dtype] + instance.tile[1] * BYTES[instance.w_dtype]
    return clocks.multiplying(instance, device) + LOAD * instance.tile_k * row_bytes


class Portable:
    start_clocks: float = 0

    def __init__(self, candidates: Sequence[tuple["Direct", int]], device: Device) -> None:
        self._step_bytes = clocks.StepBytes([each for each, _ in candidates])
        self._tile_k = np.array([each.tile_k for each, _ in candidates], float)
        self._pass = np.array([warps * _pass(each, device) for each, warps in candidates])
        self._ends = np.array([clocks.searching(each) + FINISH for each, _ in candidates], float)
        self._storing = np.array([each.tile[0] * (REDUCE * warps * each.tile[1]) for each, warps in candidates])
        self._resident = np.array([max(each.resident_warps // warps, 1) for each, warps in candidates], float)

    def busy_clocks(self, query: Query, waves: Array, steps: Array) -> Array:
        loaded, rounds = self._step_bytes(query), waves / self._resident
        computing = waves * (steps * self._pass + self._storing)
        fetching = waves * loaded * (query.k / clocks.L2_BYTES) / self._tile_k
        waiting = (np.maximum(rounds, 1) + np.ceil(rounds)) / 2 * (steps * (PASS + BYTE * loaded) + self._ends)
        busy: Array = clocks.soft_max(computing, fetching, waiting)
        return busy
