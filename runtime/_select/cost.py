"""Predicts an instance's time from the work that it gives each part of the chip.

A time is a fixed part plus a soft maximum of the limits: the busiest SM, L2, memory and power. The functions here
count the work; calibration.json holds what a unit of each costs, as `python -m benchmarks.fit` found it. They use
only arithmetic on the rates, so that the fit can run the very same formulas on tensors.
"""

import functools
import json
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from .._core.device import Device
from .._core.manifest import Instance
from .._core.view import ceil_div
from .query import PACKED, Query

CALIBRATION = Path(__file__).with_name("calibration.json")

# A trained router's experts differ in popularity: these are the eighths of a log-normal spread of 0.45 about one.
SPREAD = (0.46, 0.62, 0.73, 0.85, 0.98, 1.14, 1.37, 1.85)
LATE_START_MICROS = 2.0  # lost by a kernel that cannot start while the one before it runs
L2_BYTES = 24e6  # that one operand can count on


@functools.lru_cache(maxsize=256)
def strips(query: Query, rows: int) -> tuple[float, float]:
    """How many runs of up to `rows` rows to expect, and by how much that may vary."""
    if query.groups != "stacked":
        return query.most_strips(rows), 0.0
    active, mean = query.active_groups, query.rows_per_group
    if query.group_count == 1 or mean == 1:
        return active * math.ceil(mean / rows), 0.0
    expected = active * sum(max(mean * share / rows + 0.5, 1) for share in SPREAD) / len(SPREAD)
    return expected, 0.5 * math.sqrt(max(expected - active * active / query.group_count, 0))


def _rounds(work: float, doubt: float, at_once: float) -> float:
    return sum(max(math.ceil((work + doubt * z) / at_once - 1e-9), 1) for z in (-1.2, -0.4, 0.4, 1.2)) / 4


def _memory(query: Query) -> tuple[float, float, float]:
    """The megabytes of x, of w and of the result."""
    padded = query.group_count if query.groups in ("padded", "k_grouped") else 1
    weights = 1 if query.groups == "k_grouped" else query.active_groups * (1 + query.gated)
    x_rows = query.m * (query.group_count if query.groups == "padded" else 1)
    return (
        x_rows * query.k * query.x_bytes / 1e6,
        weights * query.n * query.k * query.w_bytes / 1e6,
        padded * query.m * query.n * 2 / 1e6,
    )


def wgmma_work(instance: Instance, splits: int, query: Query, device: Device) -> dict[str, float]:
    (tile_m, tile_n), (cluster_m, cluster_n) = instance.tile, instance.cluster
    count, doubt = strips(query, tile_m * cluster_m)
    columns = ceil_div(query.n, instance.tile_cols * cluster_n)
    size = splits * cluster_m * cluster_n
    at_once = query.resident_clusters(device, size)
    waves = _rounds(count * columns, doubt * columns, at_once)
    tiles = count * columns * cluster_m * cluster_n

    rows = query.rows_per_group * query.active_groups / (count * cluster_m)  # that a tile really has
    width = float(tile_m)
    if instance.swap:
        step = instance.row_step
        width = min(max(rows + step / 2, step) if query.groups == "stacked" else math.ceil(rows / step) * step, tile_m)
    if query.groups == "k_grouped":
        blocks = query.k / query.group_count / instance.tile_k + 0.5
    else:
        blocks = ceil_div(ceil_div(query.k, instance.tile_k), splits)
    steps, area = waves * blocks, width * tile_n / 32768
    fetched = min(rows, width) if query.groups == "dense" else width
    x_row, w_row = (instance.tile_k * size / 128 for size in (query.x_bytes, query.w_bytes))  # of a stage
    pingpong, split_k = instance.schedule == "pingpong", instance.schedule == "split_k"
    x, w, out = _memory(query)
    # An operand too large for L2 is read again by each wave; a wave covers about a square of the result.
    reread = (
        tiles / (at_once * size) * math.sqrt(at_once * size * width * tile_n) * blocks * 128 * (x_row + w_row) / 1e6
    )
    uneven = (query.groups == "stacked") * min(tile_m * cluster_m / query.rows_per_group, 1)
    shared = x * (1 - 1 / columns) + w * max(1 - query.active_groups / count, 0)
    l2 = tiles * splits * blocks * (fetched * x_row / cluster_n + tile_n * w_row / cluster_m) * 128 / 1e6
    return {
        "steps": steps,
        "promoted_steps": steps
        * instance.promote
        * instance.tile[instance.swap]
        / 64
        / (2 - pingpong) ** (instance.consumers - 1),
        "multiply": steps * area * x_row,
        "widen": steps * tile_n / 128 * (query.w_dtype in PACKED),
        "promote": steps * area * instance.promote * (1 if instance.consumers == 2 and not pingpong else 3),
        "operands": steps * (area + instance.tile[instance.swap] / 512),
        "fill": steps * (fetched * x_row + tile_n * w_row) / 384,
        "fetch": steps / (instance.stages - 1),
        "tiles": waves * (not pingpong),
        "store": (waves - 1) * area * (not pingpong) * (1 if query.tma_store else 5),
        "hidden_store": waves * area * (1 if query.tma_store else 5) * pingpong,
        "last_store": area * (2 / instance.consumers if not pingpong else 2) * (not split_k),
        "reduce": area * split_k,
        "split": math.log2(2 * splits) * split_k,
        "cluster": float(cluster_m * cluster_n > 1),
        "search": float(query.groups != "dense"),
        "gather": steps * x_row * width / 128 * (query.activation != "none"),
        "l2": l2,
        # Neighbouring SMs that ask for the same line are served together, but those of a split-K cluster never do.
        "split_l2": l2 * (splits > 1),
        # Groups make tiles unequal, so those that share an operand drift apart, and long ones no longer meet in L2.
        "drift": shared * uneven * min(blocks * tile_m * tile_n / 32768 / 100, 1.3) ** 2 * (1 - 1 / waves),
        "read": x + w,
        "reread": max(reread - x - w, 0) * min(x / query.active_groups / (L2_BYTES / 1e6), 1),
        "write": out,
        "energy": tiles * splits * blocks * area * x_row / device.sms,
        "tail": max(waves - tiles * splits / (at_once * size), 0) / waves * (x + w),
    }


def wgmma_micros(w: Mapping[str, Any], r: Mapping[str, Any], speed: Any, offset: Any) -> Any:
    def cost(*names: str) -> Any:
        return sum(w[name] * r[name] for name in names)

    loop = _soft_max(
        r["sharp_loop"],
        cost("multiply", "promote"),
        cost("operands", "widen"),
        cost("fill"),
        cost("fetch"),
        cost("gather"),
        cost("steps", "promoted_steps"),
    )
    sm = speed * _soft_max(r["sharp_loop"], loop, cost("hidden_store")) + cost("tiles", "store")
    memory = cost("read", "reread", "drift", "write", "tail")
    # The power cap bites only once a kernel runs long.
    energy = speed * cost("energy") + w["l2"] * r["l2_energy"] + memory * r["memory_energy"]
    power = energy * energy / (energy + r["power_onset"])
    limit = _soft_max(r["sharp"], sm, cost("l2", "split_l2"), memory, power)
    return r["launch"] + offset + cost("last_store", "reduce", "split", "cluster", "search") + limit


def direct_work(instance: Instance, warps: int, query: Query, device: Device) -> dict[str, float]:
    tile_m, tile_n = instance.tile
    count, doubt = strips(query, tile_m)
    columns = ceil_div(query.n, tile_n)
    blocks, rows = count * columns, query.rows_per_group * query.active_groups / count
    per_sm = _rounds(blocks, doubt * columns, device.sms)
    resident = min(max(instance.resident_warps // warps, 1), 32)
    rounds = max(per_sm / resident, 1)
    rounds += 0.5 * (math.ceil(rounds) - rounds)
    passes = ceil_div(ceil_div(query.k, instance.tile_k), warps)
    x, w, out = _memory(query)
    row_bytes = x / query.m / (query.group_count if query.groups == "padded" else 1)
    grouped = query.groups != "dense"
    issued = 1.5 if query.w_dtype in PACKED else query.w_bytes  # widening takes as long as loading so many bytes
    launched = query.most_strips(tile_m) * columns / device.sms
    return {
        "passes": rounds * passes,
        "rounds": rounds * (1 + (rows * tile_n / 32 / warps > 1)),
        "searches": grouped * max(launched / resident, 1) * ceil_div(query.group_count, 256),
        "warps": launched * warps * (1 + 2 * grouped),
        "issue": per_sm * passes * warps * instance.tile_k * issued * (tile_n + tile_m) / 1e6,
        "w_fill": per_sm * tile_n * query.k * query.w_bytes / 1e6,
        "x_fill": per_sm * rows * row_bytes,
        "l2": blocks * tile_n * query.k * query.w_bytes / 1e6,
        "x_l2": blocks * rows * row_bytes,
        "read": x + w + out,
        "short_runs": w * (128 / (warps * instance.tile_k * query.w_bytes)) ** 2,  # memory likes long runs of a row
        "last_block": passes * (per_sm > resident),
        "reduce": math.log2(warps) + 1,
        "search": float(grouped),
    }


def direct_micros(w: Mapping[str, Any], r: Mapping[str, Any], speed: Any, offset: Any) -> Any:
    def cost(*names: str) -> Any:
        return sum(w[name] * r[name] for name in names)

    busy = (speed * cost("passes", "rounds", "searches"), cost("issue", "warps"), cost("w_fill", "x_fill"))
    limit = _soft_max(r["sharp"], *busy, cost("l2", "x_l2"), cost("read", "short_runs"))
    return r["launch"] + offset + cost("last_block", "reduce", "search") + limit


def _soft_max(sharpness: Any, *values: Any) -> Any:
    total = sum(values) + 1e-3
    return total * sum((value / total + 1e-3) ** sharpness for value in values) ** (1 / sharpness)


class Model(NamedTuple):
    work: Callable[[Instance, int, Query, Device], dict[str, float]]
    micros: Callable[[Mapping[str, Any], Mapping[str, Any], Any, Any], Any]


MODELS = {"wgmma": Model(wgmma_work, wgmma_micros), "direct": Model(direct_work, direct_micros)}


@functools.cache
def calibration() -> dict[str, Any]:
    return dict(json.loads(CALIBRATION.read_text()))


def twin(name: str) -> str:
    """Instances that differ only in a type of the same width run alike, and share their calibration."""
    return name.replace("_f16_", "_bf16_").replace("_e5m2_", "_e4m3_").replace("_i8_", "_e4m3_")


def predict(
    instance: Instance, splits: int, query: Query, device: Device, rates: dict[str, Any] | None = None
) -> float:
    """Microseconds. An instance that was never measured is taken to be a little slower than its family."""
    model, fitted = MODELS[instance.family], (rates or calibration())[instance.family]
    speed, offset = fitted["instances"].get(twin(instance.name), (1.02, 0.0))
    if query.follows and instance.family == "direct":
        offset += LATE_START_MICROS
    return float(model.micros(model.work(instance, splits, query, device), fitted["rates"], speed, offset))
