"""Plans an expert layer for a few tokens with templates/decode."""

from typing import Any

from .._core.device import Device
from .._core.manifest import TYPE_NAMES, Instance
from .._core.plan import Builder, Launch
from .._core.view import ALIGNMENT, View, ceil_div
from .._select.query import PACKED
from .layer import Layer, Projection
from .product import counts, operand, output, prefetch, vector
from .rows import built

ROWS = 16
MAX_WARPS = 16
MAX_GRID_ROWS = 65535
PREFETCH_BYTES = 6_000_000  # what memory can bring between the two kernels
MAX_TRIPS, MAX_PACKED_TRIPS = 4, 14


def serves(layer: Layer) -> bool:
    if layer.gate_up.input_scale or layer.down.input_scale:
        return False  # it never quantizes
    return max(layer.hidden, 2 * layer.inner) <= ROWS * MAX_GRID_ROWS and all(
        each.w.runs_along(2) and each.k * each.input_dtype.itemsize % ALIGNMENT == 0
        for each in (layer.gate_up, layer.down)
    )


def _instance(device: Device, stage: str, x: View, projection: Projection) -> Instance:
    wanted = (stage, TYPE_NAMES[x.dtype], projection.w_dtype, projection.blockwise)
    return built(
        device, "decode", lambda each: (each.stage, each.dtype, each.w_dtype, each.blockwise) == wanted, str(wanted)
    )[0]


def _parts(device: Device, instance: Instance, dots: int, k: int, most: int) -> int:
    """How many warps share one dot product: enough to fill the card, and to leave each only a few trips to memory."""
    steps, parts = ceil_div(k, instance.tile_k), 1
    trips = MAX_PACKED_TRIPS if instance.w_dtype in PACKED else MAX_TRIPS
    while 2 * parts <= min(most, steps) and (
        2 * parts * dots <= device.sms * instance.resident_warps or steps > trips * parts
    ):
        parts *= 2
    return parts


def _params(layer: Layer, x: View, projection: Projection, out: View, weighted: bool) -> dict[str, Any]:
    expert_map = layer.expert_map
    return {
        "choices": {
            "ids": vector(layer.ids),
            "weights": vector(layer.weights) if weighted else None,
            "valid": counts(layer.valid_tokens),
            "expert_map": vector(expert_map and expert_map.with_leading()),
            "map_size": expert_map and expert_map.numel,
            "first_expert": layer.first_expert,
            "experts": layer.experts,
            "tokens": layer.ids.shape[0],
            "top_k": layer.ids.shape[1],
        },
        "x": operand(x.with_leading()),
        "w": operand(projection.w),
        "n": projection.w.shape[1],
        "k": projection.k,
        "w_scale": vector(projection.row_scale),
        "blocks": projection.blocks(None),
        "bias": vector(projection.bias),
        "out": output(out.with_leading()) | {"zero_rest": layer.zero_rest},
    }


def plan(builder: Builder, layer: Layer) -> None:
    device, (tokens, top_k) = builder.device, layer.ids.shape
    hidden = builder.scratch((tokens * top_k, layer.inner), layer.between)
    if hidden.numel and layer.experts:
        instance, gate, up = _instance(device, "up", layer.x, layer.gate_up), layer.gate, layer.up
        grid = (tokens * top_k, ceil_div(layer.gate_up.w.shape[1], ROWS), 1)
        params = _params(layer, layer.x, gate, hidden, layer.weight_input) | {
            "up_bytes": up.w.address - gate.w.address if up else 0,
            "gated": layer.gated,
            "activation": device.manifest.enumerator("Activation", layer.activation),
            "clamp": layer.clamp,
            "gating": layer.gating,
            "blocks": layer.gate_up_blocks(None),
        }
        warps = _parts(device, instance, grid[0] * grid[1], layer.hidden, MAX_WARPS)
        last_wave = min(max(device.sms * instance.resident_warps // (warps * grid[0]), 1), grid[1])
        params["prefetch"] = prefetch(layer.down.w, PREFETCH_BYTES // grid[0], last_wave)
        builder.launches.append(Launch(instance, grid, device.warp * warps, 0, params))

    instance, grid = _instance(device, "down", hidden, layer.down), (tokens, ceil_div(layer.hidden, ROWS), 1)
    slots = min(max(top_k, 1), MAX_WARPS)
    parts = _parts(device, instance, grid[0] * grid[1] * slots, layer.inner, MAX_WARPS // slots)
    params = _params(layer, hidden, layer.down, layer.out, not layer.weight_input) | {"parts": parts}
    builder.launches.append(Launch(instance, grid, device.warp * slots * parts, 0, params, dependent=True))
