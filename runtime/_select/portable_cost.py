"""Predicts an instance's time on every GPU but Hopper, from the work that it gives an SM and from the GPU's profile.

The constants are fitted to the portable CUDA kernels on an H100. They count clocks, so that they carry over to other
GPUs well enough to rank instances; there the times are estimates that nothing has checked.
"""

from typing import Any

import numpy as np

from .._core.device import Device
from .._core.manifest import Instance
from .query import Query
from .ways import Array, Tiling, Ways, megabytes

LAUNCH_MICROS = 2.4
MEMORY_SHARE = 0.87  # of the peak, that a kernel gets
SHARPNESS = 2.7  # of a soft maximum of limits
SHARED_BYTES = 128  # that an SM moves through shared memory in a clock
L2_BYTES = 64  # and fetches from L2

# The rest are clocks.
SEARCH = 670  # to find a group
WIDEN = 0.016  # for each FP8 value that a warp widens without an instruction for it
SCALE = 1 / 128**2  # for each sum and K, to apply block scales
TRIP = 800  # to memory and back
FILL = 1800  # for which memory idles while the first tiles fill their stages and the last are stored
STEP = 22  # lost at each stage's barrier
TURN = 310  # for each 16 rows of a warp in the epilogue
STORE = 0.23  # for each element of the result
PASS = 740  # of a direct warp's loads
BYTE = 0.18  # and for each byte of them
FINISH = 1700  # of a direct block
WARP = 0.13  # for each of a direct warp's sums
LOAD = 0.0068  # for each byte that a direct warp loads


def _speedup(instance: Instance, device: Device) -> int:
    """Of the instruction that multiplies 8-bit operands as they are, or 0 if none does."""
    arch = device.arch.partition("@")[0]
    if instance.dtype == "i8":
        return 1 if arch == "gfx90a" else 2
    scaled = instance.family == "tiled" and getattr(instance, "blockwise", False) and arch in ("sm_89", "sm_120")
    native = getattr(instance, "fast", False) or scaled or arch in ("gfx942", "gfx950")
    return device.like.fp8_speedup if native and instance.dtype in ("e4m3", "e5m2") else 0


def _widening(instance: Instance, device: Device) -> float:
    """Clocks for each narrow value. FP8 takes a third of the time where an instruction converts it."""
    if instance.w_dtype in ("bf16", "f16") or _speedup(instance, device):
        return 0
    converts = instance.w_dtype == "e4m3" and device.arch.partition("@")[0] not in ("sm_80", "sm_86", "gfx90a")
    return WIDEN / 3 if converts else WIDEN


def _soft_max(*limits: Any) -> Any:
    first, *others = (limit**SHARPNESS for limit in limits)
    return sum(others, first) ** (1 / SHARPNESS)


class Model:
    """Both families' formulas run on all ways, and each way keeps its own family's result."""

    def __init__(self, ways: Ways) -> None:
        self.ways, device = ways, ways.device
        tile_m, tile_n, tile_k, x_bytes, w_bytes = ways.tile_m, ways.tile_n, ways.tile_k, ways.x_bytes, ways.w_bytes
        warps_m, warps_n = ways.column("warps", (1, 1)).T
        speedup, widening = np.array([(_speedup(each, device), _widening(each, device)) for each, _ in ways.each]).T

        # Clocks for one step of a tiled block, or one pass of a direct warp.
        multiplying = tile_m * tile_n / (device.like.products * np.maximum(speedup, 1))
        widened = tile_m * warps_n * (x_bytes == 1) + tile_n * warps_m
        scaling = ways.column("blockwise", False) * SCALE * tile_m * tile_n
        computing = tile_k * (multiplying + widened * widening + scaling)
        shared = tile_k * (tile_m * (1 + warps_n) * x_bytes + tile_n * (1 + warps_m) * w_bytes) / SHARED_BYTES
        self._step = _soft_max(computing, shared)
        self._pass = ways.splits * (computing + LOAD * tile_k * (tile_m * x_bytes + tile_n * w_bytes))
        self._x_row, self._w_rows = tile_k * x_bytes, tile_k * tile_n * w_bytes

        searches = (ways.column("groups", "") != "dense") * 1.0 + (ways.column("activation", "none") != "none")
        self._trip = TRIP / (1 if device.is_amd else np.maximum(ways.column("stages", 1) - 1, 1))
        self._ends = SEARCH * searches + np.where(ways.direct, FINISH, TRIP + TURN * tile_m / warps_m / 16)
        self._storing = tile_m * np.where(ways.direct, WARP * ways.splits * tile_n, STORE * ways.column("tile_cols", 1))
        fitting = np.minimum(ways.column("min_blocks", 1), device.shared_bytes // ways.column("shared_bytes", 1))
        direct_fitting = ways.column("resident_warps", 1) // ways.splits
        self._resident = np.maximum(np.where(ways.direct, direct_fitting, fitting * (ways.sms == device.sms)), 1)
        self._start = LAUNCH_MICROS + FILL * ~ways.direct / device.like.gigahertz / 1e3

    def _tiled(self, tiling: Tiling, loaded: Array, rounds: Array) -> Any:
        step = _soft_max(self._step, loaded / L2_BYTES)
        waits = tiling.steps * (_soft_max(step + STEP, self._trip) - step) + self._ends
        # Blocks that share an SM fill each other's waits.
        waits *= (np.ceil(rounds) + rounds) / 2 / np.sqrt(np.minimum(tiling.waves, self._resident))
        return tiling.waves * (tiling.steps * step + self._storing) + waits

    def _direct(self, tiling: Tiling, loaded: Array, rounds: Array, k: int) -> Any:
        work = tiling.waves * (tiling.steps * self._pass + self._storing)
        fetching = tiling.waves * loaded * (k / L2_BYTES) / self.ways.tile_k
        waits = (np.maximum(rounds, 1) + np.ceil(rounds)) / 2 * (tiling.steps * (PASS + BYTE * loaded) + self._ends)
        return _soft_max(work, fetching, waits)

    def predict(self, query: Query) -> tuple[Array, Array]:
        """Microseconds, and which ways are sensible."""
        ways, like, tiling = self.ways, self.ways.device.like, self.ways.tiling(query)
        loaded = np.minimum(ways.tile_m, query.rows_per_group) * self._x_row + self._w_rows  # bytes, in one step
        rounds = tiling.waves / self._resident
        direct, tiled = self._direct(tiling, loaded, rounds, query.k), self._tiled(tiling, loaded, rounds)
        memory = sum(megabytes(query)) / (MEMORY_SHARE * like.terabytes * ways.device.sms / like.sms)
        busy = np.where(ways.direct, direct, tiled) / (like.gigahertz * 1e3)
        return self._start + _soft_max(busy, memory), tiling.sensible
