"""What the families' cost formulas share on every GPU but Hopper.

The constants are fitted to the portable CUDA kernels on an H100. They count clocks, so that they carry over to other
GPUs well enough to rank instances; there the times are estimates that nothing has checked.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .._core.device import Device
from .._core.query import Query
from .._core.vocabulary import BYTES, FP8
from .gemm import Array, GemmInstance

SHARPNESS = 2.7  # of a soft maximum of limits
L2_BYTES = 64  # that an SM fetches from L2 in a clock

# The rest are clocks.
SEARCH = 670  # to find a group
WIDEN = 0.016  # for each FP8 value that a warp widens without an instruction for it
SCALE = 1 / 128**2  # for each accumulator and K, to apply block scales


def soft_max(*limits: Any) -> Any:
    first, *others = (limit**SHARPNESS for limit in limits)
    return sum(others, first) ** (1 / SHARPNESS)


def _speedup(instance: GemmInstance, device: Device, fp8_mma: bool) -> int:
    """The speed-up of the instruction that multiplies 8-bit operands as they are, or 0 if none does."""
    if instance.dtype == "i8":
        return 1 if device.source_arch == "gfx90a" else 2
    native = fp8_mma or device.source_arch in ("gfx942", "gfx950")
    return device.like.fp8_speedup if native and instance.dtype in FP8 else 0


def _widening(instance: GemmInstance, device: Device) -> float:
    """Clocks for each narrow value. FP8 takes a third of the time where an instruction converts it."""
    if BYTES[instance.w_dtype] == 2:
        return 0
    converts = instance.w_dtype == "e4m3" and device.source_arch not in ("sm_80", "sm_86", "gfx90a")
    return WIDEN / 3 if converts else WIDEN


def multiplying(instance: GemmInstance, device: Device, warps: Sequence[int] = (1, 1), fp8_mma: bool = False) -> float:
    """Clocks to widen, multiply and scale one step of a tile. `fp8_mma` says that it uses NVIDIA's FP8 instruction."""
    (tile_m, tile_n), speedup = instance.tile, _speedup(instance, device, fp8_mma)
    products = tile_m * tile_n / (device.like.products * max(speedup, 1))
    widened = tile_m * warps[1] * (BYTES[instance.dtype] == 1) + tile_n * warps[0]
    widening = 0 if speedup else widened * _widening(instance, device)
    return instance.tile_k * (products + widening + instance.blockwise * SCALE * tile_m * tile_n)


def searching(instance: GemmInstance) -> float:
    """Clocks before a tile's first load: to find its group, and then its tokens."""
    return SEARCH * ((instance.groups != "dense") + instance.gather)


class StepBytes:
    """The bytes that each of some instances loads in one step along K."""

    def __init__(self, instances: Sequence[GemmInstance]) -> None:
        self._tile_m = np.array([each.tile[0] for each in instances], float)
        self._x_row = np.array([each.tile_k * BYTES[each.dtype] for each in instances])
        self._w_rows = np.array([each.tile_k * each.tile[1] * BYTES[each.w_dtype] for each in instances])

    def __call__(self, query: Query) -> Array:
        loaded: Array = np.minimum(self._tile_m, query.rows_per_group) * self._x_row + self._w_rows
        return loaded
