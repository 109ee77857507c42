"""Provisional."""

import math

from .._core.device import Device
from .._core.manifest import Instance
from .._core.view import ceil_div
from .query import Query


def _direct(i: Instance, splits: int, q: Query, d: Device) -> float:
    strips = q.active_groups * math.ceil(q.rows_per_group / i.tile[0])
    blocks = strips * ceil_div(q.n, i.tile[1])
    kb = q.k * q.w_bytes
    passes = math.ceil(q.k / i.tile_k / splits)
    waves = math.ceil(blocks * splits / (d.sms * i.resident_warps))
    return (
        2
        + max(
            q.active_groups * q.n * kb / 3e6,
            waves * passes * 0.7,
            math.ceil(blocks / d.sms) * kb * (i.tile[1] + min(i.tile[0], q.rows_per_group)) / 6e4,
        )
        + 0.05 * waves
    )


def _wgmma(i: Instance, splits: int, q: Query, d: Device) -> float:
    rows = q.rows_per_group
    k = q.k / q.count if q.groups == "k_grouped" else q.k
    per = math.ceil(rows * (1.3 if q.groups == "stacked" else 1) / (i.tile[0] * i.cluster[0]))
    width = min(i.tile[0], math.ceil(rows / per / i.cluster[0] / i.row_step) * i.row_step)
    units = q.active_groups * per * ceil_div(q.n, i.tile_cols * i.cluster[1])
    size = splits * i.cluster[0] * i.cluster[1]
    waves = math.ceil(units / max(1, q.resident_clusters(d, size)))
    block = (
        max(
            width * i.tile[1] / 32 * (1.1 if i.promote else 1),
            (width / i.cluster[1] ** 0.3 + i.tile[1] / i.cluster[0] ** 0.3) * 128 / 45,
        )
        / 1600
    )
    epilogue = width * i.tile[1] / 32768 * (0.2 if i.schedule == "pingpong" else 3 if i.schedule == "split_k" else 1)
    busy = waves * (math.ceil(k / i.tile_k / splits) * block + epilogue + 0.1)
    memory = (q.active_groups * q.n * k + q.m * q.k) * q.w_bytes / 3e6
    return 2.6 + (busy**6 + memory**6) ** (1 / 6) + 0.4 * (splits > 1)


MODELS = {"direct": _direct, "wgmma": _wgmma}


def predict(instance: Instance, splits: int, query: Query, device: Device) -> float:
    return MODELS[instance.family](instance, splits, query, device)


def quantize_micros(m: int, k: int) -> float:
    return 1.0 + 3 * m * k / 3e6
