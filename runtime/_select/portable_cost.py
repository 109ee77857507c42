"""Predicts an instance's time on every GPU but Hopper, from the work that it gives an SM and from the GPU's profile.

The constants come from the portable CUDA kernels on an H100. They count clocks, so that they carry over to other GPUs
well enough to rank instances; there the times are estimates that nothing has checked.
"""

import math

from .._core.device import Device
from .._core.manifest import Instance
from .._core.profiles import PROFILES
from .._core.view import ceil_div
from . import cost
from .query import Query

LAUNCH_MICROS = 2.0
MEMORY_SHARE = 0.9  # of the peak, that a kernel gets
SHARED_BYTES = 128  # that an SM moves in a clock through shared memory
L2_BYTES = 36  # and from L2
TRIP = 1100  # clocks, to memory and back
STEP = 60  # that a block loses at each stage's barrier
TURN = 250  # for each 16 rows of a warp in the epilogue
STORE = 0.12  # for each element of the result
WIDEN = 0.03  # for each FP8 value that a warp widens
SHARPNESS = 3.0


def _soft_max(*values: float) -> float:
    return float(sum(value**SHARPNESS for value in values) ** (1 / SHARPNESS))


def _megabytes(query: Query) -> float:
    """That must come from memory or go there."""
    batch = query.group_count if query.groups == "padded" else 1
    weights = 1 if query.groups == "k_grouped" else query.active_groups * (1 + query.gated)
    results = query.group_count if query.groups == "k_grouped" else batch
    return ((batch * query.m + weights * query.n) * query.k * query.w_bytes + 2 * results * query.m * query.n) / 1e6


def _memory_micros(query: Query, device: Device) -> float:
    return _megabytes(query) / (MEMORY_SHARE * device.like.terabytes * device.sms / device.like.sms)


def _widens(query: Query, device: Device) -> bool:
    return query.w_bytes == 1 and device.arch.partition("@")[0] in ("sm_80", "sm_86", "gfx90a")


def _products(query: Query, device: Device) -> int:
    return device.like.products * (device.like.fp8_speedup if query.dtype in ("e4m3", "e5m2") else 1)


def _tiled(instance: Instance, query: Query, device: Device) -> float:
    (tile_m, tile_n), (warps_m, warps_n) = instance.tile, instance.warps
    strips, doubt = cost.strips(query, tile_m)
    columns, sms = ceil_div(query.n, instance.tile_cols), min(query.max_sms or device.sms, device.sms)
    tiles = sum(max(math.ceil((strips + doubt * z) * columns / sms - 1e-9), 1) for z in (-1, 0, 1)) / 3  # of one SM
    resident = min(instance.min_blocks, device.shared_bytes // instance.shared_bytes) if sms == device.sms else 1
    steps = (
        query.k / query.group_count / instance.tile_k + 0.5
        if query.groups == "k_grouped"
        else ceil_div(query.k, instance.tile_k)
    )

    fetched, read = tile_m + tile_n, tile_m * warps_n + tile_n * warps_m  # rows, in one step
    step = _soft_max(
        tile_m * tile_n * instance.tile_k / _products(query, device)
        + WIDEN * read * instance.tile_k * _widens(query, device),
        (fetched + read) * instance.row_bytes / SHARED_BYTES,
        fetched * instance.row_bytes / L2_BYTES,
    )
    in_flight = 1 if device.is_amd else instance.stages - 1
    ends = TRIP * (1 + (query.groups != "dense") + (query.activation != "none")) + TURN * tile_m / warps_m / 16
    work = steps * step + STORE * tile_m * instance.tile_cols
    alone = steps * _soft_max(step + STEP, TRIP / in_flight) + STORE * tile_m * instance.tile_cols + ends
    # Blocks that share an SM fill each other's waits.
    rounds = math.ceil(tiles / resident - 1e-9)
    clocks = tiles * work + (rounds + tiles / resident) / 2 * (alone - work) / min(tiles, resident) ** 0.5
    return LAUNCH_MICROS + _soft_max(clocks / device.like.gigahertz / 1e3, _memory_micros(query, device))


def _direct(instance: Instance, warps: int, query: Query, device: Device) -> float:
    """Hopper's fitted model of the same kernel, corrected for the clock, the memory and the multipliers."""
    twin = Instance(**vars(instance) | {"name": instance.name.replace(instance.platform, "sm90", 1)})
    h100 = PROFILES["h100"]
    on_hopper = cost.predict(twin, warps, query._replace(follows=False), device)
    floor = _megabytes(query) / (MEMORY_SHARE * h100.terabytes)
    rest = max(on_hopper - floor - LAUNCH_MICROS, 0) * h100.gigahertz / device.like.gigahertz
    tile_m, tile_n = instance.tile
    values = cost.strips(query, tile_m)[0] * ceil_div(query.n, tile_n) * query.k / device.sms
    widened = (tile_n + tile_m * (query.dtype == query.w_dtype)) * _widens(query, device)
    clocks = values * (tile_m * tile_n / device.like.products + WIDEN * widened)
    return LAUNCH_MICROS + _soft_max(rest + _memory_micros(query, device), clocks / device.like.gigahertz / 1e3)


def predict(instance: Instance, splits: int, query: Query, device: Device) -> float:
    """Microseconds."""
    return _direct(instance, splits, query, device) if instance.family == "direct" else _tiled(instance, query, device)
