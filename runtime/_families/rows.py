"""The kernels that pass over each row once, to quantize, gather or activate it: templates/rows."""

import math
from typing import Any

from .._core import settings
from .._core.checks import MIN_AMAX
from .._core.device import Device
from .._core.instance import Instance
from .._core.plan import Launch
from .._core.view import View, ceil_div, round_up
from .._core.vocabulary import TYPE_NAMES, Activation
from . import rows_lean
from .params import counts, matrix, run_time_activation, vector

PACK = 8  # elements that a thread moves at once
ROWS_PER_BLOCK = 4  # where a warp takes a row
MANY_BLOCKS = 8192


class Rows(Instance, family="rows"):
    source: str  # quantize, gather, activate or tiles
    dtype: str
    out_dtype: str
    packs: int  # that a thread holds
    aligned: bool
    blockwise: bool
    lean: bool


def is_aligned(*views: View) -> bool:
    """Whether these [rows, width] views can be moved a whole pack at a time."""
    return all(view.shape[1] % PACK == 0 and view.runs_along(1, min(16, PACK * view.dtype.itemsize)) for view in views)


def scaling(static_scale: View | None) -> dict[str, Any]:
    """The parameters that quantize with this one scale, or with each row's own."""
    if static_scale is None:
        return {"amax_limit": math.inf}
    return {"amax_limit_tensor": {"data": static_scale.address, "type": static_scale.dtype}, "limit_is_scale": True}


def _scales(scale: View) -> dict[str, Any]:
    """`scale` is [rows], or [rows, blocks]."""
    return {"scale": scale.address, "scale_stride": scale.strides[0], "scale_block_stride": scale.strides[-1]}


def _has(instance: Rows, axes: dict[str, Any]) -> bool:
    return all(getattr(instance, axis) == value for axis, value in axes.items())


def _having(device: Device, axes: dict[str, Any]) -> list[Rows]:
    return device.built(Rows, lambda each: _has(each, {"lean": False, **axes}), str(axes))


def _lean(device: Device, x: View, out: View, axes: dict[str, Any], params: dict[str, Any]) -> list[Rows]:
    """The lean instances that can serve the call, unless `check` prefers another."""
    if not rows_lean.is_usual(x, out, params):
        return []
    wanted, preferred = {**axes, "dtype": TYPE_NAMES[x.dtype], "lean": True}, settings.active().preferred
    found = [each for each in device.instances if isinstance(each, Rows) and _has(each, wanted)]
    if isinstance(device.manifest.instances.get(preferred or ""), Rows):
        found = [each for each in found if each.name == preferred]
    return [each for each in found if rows_lean.holds(each, out.shape[1], device)]


def _threads(device: Device, instance: Rows, width: int) -> int:
    return min(round_up(ceil_div(max(width, 1), PACK * instance.packs), device.warp), instance.threads)


def choose(device: Device, count: int, width: int, *, loops: bool = False, **axes: Any) -> Rows:
    """Few rows are done soonest by many threads. Many rows need small blocks with many loads in flight.

    Where a block `loops` over rows, a team of one warp also spares it a barrier for each. Where rows are very many,
    it saves blocks, which start only so fast.
    """
    found = sorted(_having(device, axes), key=lambda each: each.packs)
    many = count * width > device.sms * 1024 * PACK
    threads = 64 if many else 128
    if many and (loops or count >= MANY_BLOCKS) and found[-1].packs * device.warp * PACK >= width:
        threads = device.warp
    return next((each for each in found if each.packs * threads * PACK >= width), found[-1])


def launch(device: Device, instance: Rows, out: View, params: dict[str, Any], follows: bool = False) -> Launch:
    count, width = out.shape
    threads = _threads(device, instance, width)
    warp_per_row = threads == device.warp
    per_block = min(ROWS_PER_BLOCK, ceil_div(count, device.sms)) if warp_per_row else 1
    blocks = min(ceil_div(count, per_block), device.max_blocks)
    if params.get("valid") and not params.get("zero_rest"):
        # Blocks loop over the rows, so that none is started just to find that its row is padding.
        blocks = min(blocks, device.sms * min(2048 // (threads * per_block), 16))
    unbounded = params.get("amax_limit") == math.inf and not params.get("amax_limit_tensor")
    held = count <= device.max_blocks and threads * instance.packs * PACK >= width
    params = {"min_amax": MIN_AMAX, **params, "out": matrix(out), "rows": count, "width": width}
    params |= {"warp_per_row": warp_per_row, "plain": unbounded and held and not params.get("valid")}
    return Launch(instance, (blocks, 1, 1), threads * per_block, 0, params, dependent=follows)


def quantize(
    device: Device,
    x: View,
    q: View,
    scale: View,
    params: dict[str, Any],
    follows: bool = False,
) -> Launch:
    """`x` and `q` are [rows, width]; `params` adds the limit and the valid counts."""
    axes = {
        "source": "quantize",
        "dtype": TYPE_NAMES[x.dtype],
        "out_dtype": TYPE_NAMES[q.dtype],
        "aligned": is_aligned(x, q),
        "blockwise": len(scale.shape) == 2,
    }
    params = {"in": matrix(x), **_scales(scale), **params}
    loops = bool(params.get("valid")) and not params.get("zero_rest")
    instance = choose(device, x.shape[0], x.shape[1], loops=loops, **axes)
    return launch(device, instance, q, params, follows)


def quantize_tiles(device: Device, x: View, q: View, scale: View, height: int, min_amax: float) -> Launch:
    """`x` and `q` hold matrices of `height` rows, one after another."""
    instance = _having(device, {"source": "tiles"})[0]
    params = {"in": matrix(x), "in_type": x.dtype, "out": matrix(q), **_scales(scale), **scaling(None)}
    params |= {"rows": x.shape[0], "width": x.shape[1], "rows_per_count": height, "min_amax": min_amax}
    return Launch(instance, (min(scale.numel, device.max_blocks), 1, 1), instance.threads, 0, params)


def _computed(
    device: Device,
    source: str,
    inputs: list[View],
    out: View,
    out_scale: View | None,
    params: dict[str, Any],
    follows: bool,
) -> Launch:
    aligned = inputs[0].dtype.itemsize == 2 and is_aligned(*inputs, out)
    out_dtype = TYPE_NAMES[out.dtype] if out_scale else "any"
    blockwise = out_scale is not None and len(out_scale.shape) == 2
    axes: dict[str, Any] = {"source": source, "out_dtype": out_dtype, "aligned": aligned, "blockwise": blockwise}
    params = {"in": matrix(inputs[0]), "in_type": inputs[0].dtype, "out_type": out.dtype, **params}
    if out_scale:
        params = {**_scales(out_scale), **scaling(None), **params}
    silu = device.manifest.enumerator("Activation", "silu")
    known = source == "gather" or (params["up"] and params["activation"] == silu)
    if known and not follows and not params["valid"] and (lean := _lean(device, inputs[0], out, axes, params)):
        return rows_lean.launch(device, lean, out.shape[0], out, params)
    return launch(device, choose(device, *out.shape, **axes), out, params, follows)


def gather(
    device: Device,
    x: View,
    index: View,
    out: View,
    out_scale: View | None = None,
    *,
    factor: View | None = None,
    limit: dict[str, Any] | None = None,
    valid_rows: View | None = None,
    zero_rest: bool = False,
    follows: bool = False,
) -> Launch:
    """out[i] = x[index[i]] * factor[i], for at least one row. An FP8 `out` comes with `out_scale`."""
    params = {
        "index": vector(index.with_leading()),
        "factor": vector(factor and factor.with_leading()),
        "in_rows": x.shape[0],
        "valid": counts(valid_rows),
        "zero_rest": zero_rest,
        **(limit or {}),
    }
    return _computed(device, "gather", [x], out, out_scale, params, follows)


def activate(
    device: Device,
    gate: View,
    up: View | None,
    out: View,
    out_scale: View | None = None,
    *,
    activation: Activation,
    limit: dict[str, Any] | None = None,
    valid_rows: View | None = None,
    zero_rest: bool = False,
    follows: bool = False,
) -> Launch:
    """out = activation(gate) * up, for at least one row."""
    params = {
        "up": up and matrix(up),
        **run_time_activation(activation, device),
        "valid": counts(valid_rows),
        "zero_rest": zero_rest,
        **(limit or {}),
    }
    return _computed(device, "activate", [gate, up] if up else [gate], out, out_scale, params, follows)


def scatter(
    device: Device, y: View, index: View, factor: View | None, valid_rows: View | None, out: View
) -> Launch | None:
    """out[index[i]] += y[i] * factor[i] by atomic additions, or None if no kernel takes such rows."""
    params = {
        "in": matrix(y),
        "in_type": y.dtype,
        "index": vector(index.with_leading()),
        "factor": vector(factor and factor.with_leading()),
        "in_rows": out.shape[0],
        "valid": counts(valid_rows),
    }
    lean = _lean(device, y, out, {"source": "scatter", "aligned": is_aligned(y, out)}, params)
    return rows_lean.launch(device, lean, y.shape[0], out, params) if lean else None
