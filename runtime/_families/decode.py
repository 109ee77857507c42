"""An expert layer for a few tokens, in two kernels that need no sort: templates/decode."""

from .._core.device import Device
from .._core.instance import Instance
from .._core.layer import Layer, Projection
from .._core.plan import Builder, Launch
from .._core.product import Gating
from .._core.view import ALIGNMENT, View, ceil_div
from .._core.vocabulary import PACKED, TYPE_NAMES
from . import params
from .params import counts, operand, output, vector

ROWS = 16
MAX_WARPS = 16
MAX_GRID_ROWS = 65535
PREFETCH_BYTES = 3_000_000  # of FP8 or int8 weights; more would delay the second kernel's own loads
MAX_TRIPS, MAX_PACKED_TRIPS = 4, 14


class Decode(Instance, family="decode"):
    stage: str  # up or down
    dtype: str  # of its input
    w_dtype: str
    blockwise: bool
    tile_k: int
    resident_warps: int  # that an SM holds


def serves(layer: Layer) -> bool:
    if layer.gate_up.input_scale or layer.down.input_scale:
        return False  # it never quantizes
    return max(layer.hidden, 2 * layer.inner) <= ROWS * MAX_GRID_ROWS and all(
        each.w.runs_along(2) and each.k * each.input_dtype.itemsize % ALIGNMENT == 0
        for each in (layer.gate_up, layer.down)
    )


def _instance(device: Device, stage: str, x: View, projection: Projection, blocks: int) -> Decode:
    """Longer passes take fewer trips to memory but more registers, which are free while a block has an SM to itself."""
    wanted = (stage, TYPE_NAMES[x.dtype], projection.w_dtype, projection.blockwise)
    found = device.built(
        Decode, lambda each: (each.stage, each.dtype, each.w_dtype, each.blockwise) == wanted, str(wanted)
    )
    return (max if blocks <= device.sms else min)(found, key=lambda each: each.tile_k)


def _parts(device: Device, instance: Decode, dots: int, k: int, most: int) -> int:
    """How many warps share one dot product: enough to fill the card, and to leave each only a few trips to memory."""
    steps, parts = ceil_div(k, instance.tile_k), 1
    trips = MAX_PACKED_TRIPS if instance.w_dtype in PACKED else MAX_TRIPS
    while 2 * parts <= min(most, steps) and (
        2 * parts * dots <= device.sms * instance.resident_warps or steps > trips * parts
    ):
        parts *= 2
    return parts


def _fields(layer: Layer, x: View, projection: Projection, gating: Gating, out: View, weighted: bool) -> params.Struct:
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
        "blocks": params.blocks(None, projection.scale, projection.packing, gating),
        "bias": vector(projection.bias),
        "out": output(out.with_leading()) | {"zero_rest": layer.zero_rest},
    }


def add_launches(builder: Builder, layer: Layer) -> None:
    device, (tokens, top_k) = builder.device, layer.ids.shape
    hidden = builder.scratch((tokens * top_k, layer.inner), layer.intermediate_dtype)
    if hidden.numel and layer.experts:
        grid, gate, gating = (tokens * top_k, ceil_div(layer.gate_up.w.shape[1], ROWS), 1), layer.gate, layer.gating
        instance = _instance(device, "up", layer.x, layer.gate_up, grid[0] * grid[1])
        fields = _fields(layer, layer.x, gate, gating, hidden, layer.weight_input) | {
            "up_bytes": params.up_bytes(gate.w, gating),
            "gated": layer.gated,
            "gating": params.gating(gating),
            **params.run_time_activation(layer.activation, device),
        }
        warps = _parts(device, instance, grid[0] * grid[1], layer.hidden, MAX_WARPS)
        last_wave = min(max(device.sms * instance.resident_warps // (warps * grid[0]), 1), grid[1])
        ahead = PREFETCH_BYTES if layer.down.input_dtype.itemsize == 1 else params.PREFETCH_BYTES
        fields["prefetch"] = params.prefetch(layer.down.w, ahead // grid[0], last_wave)
        builder.launches.append(Launch(instance, grid, device.warp * warps, 0, fields, waits_first=True))

    grid = (tokens, ceil_div(layer.hidden, ROWS), 1)
    instance = _instance(device, "down", hidden, layer.down, grid[0] * grid[1])
    slots = min(max(top_k, 1), MAX_WARPS)
    parts = _parts(device, instance, grid[0] * grid[1] * slots, layer.inner, MAX_WARPS // slots)
    fields = _fields(layer, hidden, layer.down, Gating(), layer.out, not layer.weight_input) | {"parts": parts}
    builder.launches.append(Launch(instance, grid, device.warp * slots * parts, 0, fields, dependent=True))
