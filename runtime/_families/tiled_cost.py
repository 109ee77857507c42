"""What a tiled instance costs."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from .._core.device import Device
from .._core.query import Query
from .._core.vocabulary import BYTES
from . import clocks
from .clocks import soft_max
from .gemm import Array

if TYPE_CHECKING:
    from .tiled import Tiled

SHARED_BYTES = 128  # that an SM moves through shared memory in a clock

# The rest are clocks.
TRIP = 800  # to memory and back
FILL = 1800  # for which memory idles while the first tiles fill their stages and the last are stored
BARRIER = 22  # lost at each stage
TURN = 310  # for each 16 rows of a warp in the epilogue
STORE = 0.23  # for each element of the result


def _step(instance: "Tiled", device: Device) -> float:
    """Clocks for one step along K, which either the multipliers or shared memory limit."""
    (tile_m, tile_n), (warps_m, warps_n) = instance.tile, instance.warps
    fp8_mma = instance.fast or (instance.blockwise and device.source_arch in ("sm_89", "sm_120"))
    moved = tile_m * (1 + warps_n) * BYTES[instance.dtype] + tile_n * (1 + warps_m) * BYTES[instance.w_dtype]
    multiplying = clocks.multiplying(instance, device, instance.warps, fp8_mma)
    return float(soft_max(multiplying, instance.tile_k * moved / SHARED_BYTES))


class Portable:
    start_clocks: float = FILL

    def __init__(self, instances: Sequence["Tiled"], device: Device, sms: int) -> None:
        self._step_bytes = clocks.StepBytes(instances)
        self._step = np.array([_step(each, device) for each in instances])
        self._trip = TRIP / np.array([1 if device.is_amd else max(each.stages - 1, 1) for each in instances])
        self._ends = np.array(
            [clocks.searching(each) + (TRIP + TURN * each.tile[0] / each.warps[0] / 16) for each in instances]
        )
        self._storing = np.array([each.tile[0] * (STORE * each.result_cols) for each in instances])
        fitting = np.array([min(each.min_blocks, device.shared_bytes // each.shared_bytes) for each in instances])
        self._resident = np.maximum(fitting * (sms == device.sms), 1)

    def busy_clocks(self, query: Query, waves: Array, steps: Array) -> Array:
        rounds, step = waves / self._resident, soft_max(self._step, self._step_bytes(query) / clocks.L2_BYTES)
        waits = steps * (soft_max(step + BARRIER, self._trip) - step) + self._ends
        # Blocks that share an SM fill each other's waits.
        waits *= (np.ceil(rounds) + rounds) / 2 / np.sqrt(np.minimum(waves, self._resident))
        busy: Array = waves * (steps * step + self._storing) + waits
        return busy
