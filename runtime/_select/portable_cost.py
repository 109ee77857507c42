"""Predicts an instance's time on every GPU but Hopper, from the work that it gives an SM and from the GPU's profile.

The constants are fitted to the portable CUDA kernels on an H100. They count clocks, so that they carry over to other
GPUs well enough to rank instances; there the times are estimates that nothing has checked.
"""

import math

from .._core.device import Device
from .._core.manifest import Instance
from .._core.view import ceil_div
from .cost import _memory, _rounds, _soft_max, strips
from .query import PACKED, Query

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


def _widening(instance: Instance, query: Query, device: Device) -> float:
    """Clocks for each value of w. Conversion instructions take a third of the time, and FP8 multipliers need none."""
    if query.w_bytes == 2 or _speedup(instance, query, device):
        return 0
    if query.w_dtype in PACKED or query.w_dtype == "i8":
        return WIDEN
    return WIDEN if device.arch.partition("@")[0] in ("sm_80", "sm_86", "gfx90a") else WIDEN / 3


def _speedup(instance: Instance, query: Query, device: Device) -> int | None:
    """Of the instruction that multiplies 8-bit operands as they are, where one does."""
    if query.dtype == "i8":
        return 2 if device.arch != "gfx90a" else 1
    native = query.x_bytes == 1 and (getattr(instance, "fast", False) or device.arch in ("gfx942", "gfx950"))
    return device.like.fp8_speedup if native else None


def _multiplying(instance: Instance, query: Query, device: Device) -> float:
    """Clocks for one K of a tile."""
    speedup = _speedup(instance, query, device) or 1
    return float(instance.tile[0] * instance.tile[1] / (device.like.products * speedup))


def _tiled(instance: Instance, _: int, query: Query, device: Device) -> float:
    (tile_m, tile_n), (warps_m, warps_n) = instance.tile, instance.warps
    count, doubt = strips(query, tile_m)
    columns, sms = ceil_div(query.n, instance.tile_cols), min(query.max_sms or device.sms, device.sms)
    tiles = _rounds(count * columns, doubt * columns, sms)  # of the busiest SM
    resident = min(instance.min_blocks, device.shared_bytes // instance.shared_bytes) if sms == device.sms else 1
    if query.groups == "k_grouped":
        steps = query.k / query.group_count / instance.tile_k + 0.5
    else:
        steps = ceil_div(query.k, instance.tile_k)

    x_row, w_row = instance.tile_k * query.x_bytes, instance.tile_k * query.w_bytes  # bytes, in one step
    widened = tile_m * warps_n * (query.x_bytes == 1) + tile_n * warps_m
    scaling = query.blockwise * SCALE * tile_m * tile_n
    step = _soft_max(
        SHARPNESS,
        instance.tile_k
        * (_multiplying(instance, query, device) + widened * _widening(instance, query, device) + scaling),
        (tile_m * (1 + warps_n) * x_row + tile_n * (1 + warps_m) * w_row) / SHARED_BYTES,
        (min(tile_m, query.rows_per_group) * x_row + tile_n * w_row) / L2_BYTES,
    )
    in_flight = 1 if device.is_amd else instance.stages - 1
    searches = (query.groups != "dense") + (query.activation != "none")
    ends = TRIP + SEARCH * searches + TURN * tile_m / warps_m / 16
    waits = steps * (_soft_max(SHARPNESS, step + STEP, TRIP / in_flight) - step) + ends
    # Blocks that share an SM fill each other's waits.
    rounds = (math.ceil(tiles / resident - 1e-9) + tiles / resident) / 2
    return float(
        tiles * (steps * step + STORE * tile_m * instance.tile_cols) + rounds * waits / min(tiles, resident) ** 0.5
    )


def _direct(instance: Instance, warps: int, query: Query, device: Device) -> float:
    tile_m, tile_n = instance.tile
    count, doubt = strips(query, tile_m)
    columns, x_bytes = ceil_div(query.n, tile_n), query.x_bytes
    blocks = _rounds(count * columns, doubt * columns, device.sms)  # of the busiest SM
    rounds = max(blocks / max(instance.resident_warps // warps, 1), 1)
    passes = ceil_div(ceil_div(query.k, instance.tile_k), warps)
    loaded = tile_n * query.w_bytes + min(tile_m, query.rows_per_group) * x_bytes  # bytes, for one K
    widening = (tile_n + tile_m * (x_bytes == 1)) * _widening(instance, query, device)
    loading = LOAD * (tile_n * query.w_bytes + tile_m * x_bytes)
    work = (
        passes * instance.tile_k * (_multiplying(instance, query, device) + widening + loading) + WARP * tile_m * tile_n
    )
    waits = (
        (rounds + math.ceil(rounds))
        / 2
        * (passes * (PASS + BYTE * instance.tile_k * loaded) + FINISH + SEARCH * (query.groups != "dense"))
    )
    return float(_soft_max(SHARPNESS, blocks * warps * work, blocks * query.k * loaded / L2_BYTES, waits))


def predict(instance: Instance, splits: int, query: Query, device: Device) -> float:
    """Microseconds."""
    like, clocks = device.like, (_direct if instance.family == "direct" else _tiled)(instance, splits, query, device)
    memory = sum(_memory(query)) / (MEMORY_SHARE * like.terabytes * device.sms / like.sms)
    filling = FILL * (instance.family == "tiled") / like.gigahertz / 1e3
    return float(LAUNCH_MICROS + filling + _soft_max(SHARPNESS, clocks / like.gigahertz / 1e3, memory))
