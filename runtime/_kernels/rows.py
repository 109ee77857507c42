"""Chooses and launches templates/rows and templates/combine."""

import math
from collections.abc import Callable
from typing import Any

from .._core.device import Device
from .._core.manifest import TYPE_NAMES, Instance
from .._core.plan import Launch
from .._core.view import View, ceil_div, round_up
from .product import counts, vector

PACK = 8
ROWS_PER_BLOCK = 4  # where a warp takes a row


def is_aligned(*views: View) -> bool:
    """Whether these [rows, width] views can be moved a whole pack at a time."""
    return all(view.shape[1] % PACK == 0 and view.runs_along(1, min(16, PACK * view.dtype.itemsize)) for view in views)


def rows(view: View) -> dict[str, Any]:
    return {"data": view.address, "row_stride": view.strides[0], "col_stride": view.strides[1]}


def output(view: View) -> dict[str, Any]:
    return {**rows(view), "type": view.dtype}


def scaling(static_scale: View | None) -> dict[str, Any]:
    """The parameters that quantize with this one scale, or with each row's own."""
    if static_scale is None:
        return {"amax_limit": math.inf}
    return {"amax_limit_tensor": {"data": static_scale.address, "type": static_scale.dtype}, "limit_is_scale": True}


def _scales(scale: View) -> dict[str, Any]:
    """`scale` is [rows], or [rows, blocks]."""
    return {"scale": scale.address, "scale_stride": scale.strides[0], "scale_block_stride": scale.strides[-1]}


def built(device: Device, family: str, suits: Callable[[Instance], bool], purpose: str) -> list[Instance]:
    found = [instance for instance in device.instances if instance.family == family and suits(instance)]
    if not found:
        raise RuntimeError(f"this build has no {family} kernel for {purpose}; a full build has one")
    return found


def _having(device: Device, family: str, axes: dict[str, Any]) -> list[Instance]:
    return built(device, family, lambda each: all(getattr(each, axis) == axes[axis] for axis in axes), str(axes))


def _threads(device: Device, instance: Instance, width: int) -> int:
    return min(round_up(ceil_div(max(width, 1), PACK * instance.packs), device.warp), int(instance.threads))


def choose(device: Device, count: int, width: int, **axes: Any) -> Instance:
    """Few rows are done soonest by many threads. Many rows need small blocks with many loads in flight."""
    found = sorted(_having(device, "rows", axes), key=lambda each: each.packs)
    threads = 64 if count * width > device.sms * 1024 * PACK else 128
    return next((each for each in found if each.packs * threads * PACK >= width), found[-1])


def launch(device: Device, instance: Instance, out: View, params: dict[str, Any], follows: bool = False) -> Launch:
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
    params = {**params, "out": rows(out), "rows": count, "width": width, "warp_per_row": warp_per_row}
    params["plain"] = unbounded and held and not params.get("valid")
    return Launch(instance, (blocks, 1, 1), threads * per_block, 0, params, dependent=follows)


def quantize(
    device: Device,
    x: View,
    q: View,
    scale: View,
    params: dict[str, Any],
    follows: bool = False,
    name: str | None = None,
) -> Launch:
    """`x` and `q` are [rows, width]; `params` adds the limit and the valid counts."""
    axes = {
        "dtype": TYPE_NAMES[x.dtype],
        "out_dtype": TYPE_NAMES[q.dtype],
        "aligned": is_aligned(x, q),
        "blockwise": len(scale.shape) == 2,
    }
    instance = choose(device, x.shape[0], x.shape[1], **axes | ({"name": name} if name else {}))
    params = {"in": rows(x), **_scales(scale), **params}
    return launch(device, instance, q, params, follows)


def quantize_tiles(device: Device, x: View, q: View, scale: View, height: int) -> Launch:
    """`x` and `q` hold matrices of `height` rows, one after another."""
    instance = _having(device, "rows", {"source": "tiles"})[0]
    params = {"in": rows(x), "in_type": x.dtype, "out": rows(q), **_scales(scale), **scaling(None)}
    params |= {"rows": x.shape[0], "width": x.shape[1], "rows_per_count": height}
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
    instance = choose(device, *out.shape, source=source, out_dtype=out_dtype, aligned=aligned, blockwise=blockwise)
    params = {"in": rows(inputs[0]), "in_type": inputs[0].dtype, "out_type": out.dtype, **params}
    if out_scale:
        params = {**_scales(out_scale), **scaling(None), **params}
    return launch(device, instance, out, params, follows)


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
    activation: str,
    alpha: float = 0.0,
    clamp: float = 0.0,
    limit: dict[str, Any] | None = None,
    valid_rows: View | None = None,
    zero_rest: bool = False,
    follows: bool = False,
) -> Launch:
    """out = activation(gate) * up, for at least one row. `alpha` and `clamp` are the constants of swiglu_clamped."""
    params = {
        "up": up and rows(up),
        "activation": device.manifest.enumerator("Activation", activation),
        "clamp": {"alpha": alpha, "limit": clamp},
        "valid": counts(valid_rows),
        "zero_rest": zero_rest,
        **(limit or {}),
    }
    return _computed(device, "activate", [gate, up] if up else [gate], out, out_scale, params, follows)


def _sum_rows(device: Device, y: View, out: View, terms: int, params: dict[str, Any], follows: bool) -> Launch:
    """`terms` is how many rows of y a row of out is expected to receive."""
    scatter, (count, width) = "sizes" in params, out.shape
    found = _having(device, "combine", {"scatter": scatter, "aligned": is_aligned(y, out)})
    instance = min(found, key=lambda each: (ceil_div(terms, each.slots), each.slots))
    pieces = ceil_div(width, instance.packs * device.warp * PACK)
    warps = min(instance.threads // device.warp, ceil_div(count * pieces, device.sms))
    blocks = min(ceil_div(count * pieces, warps), device.max_blocks)
    if scatter or (params["valid"] and not params["out"]["zero_rest"]):
        # Blocks loop over the pieces, so that none is started just to find that it has nothing to do.
        blocks = min(blocks, device.sms * instance.min_blocks)
    params = {"y": vector(y), "y_rows": y.shape[0], "rows": count, "width": width, "pieces": pieces, **params}
    return Launch(instance, (blocks, 1, 1), warps * device.warp, 0, params, dependent=follows)


def combine(
    device: Device,
    y: View,
    positions: View,
    weights: View | None,
    out: View,
    *,
    valid_tokens: View | None = None,
    zero_rest: bool = False,
    follows: bool = False,
) -> Launch:
    """out[t] = the sum over j of weights[t, j] * y[positions[t, j]]. `out` must not be empty.

    With `follows` it awaits only y, so the rest must be final when the kernel before lets it start.
    """
    params = {
        "positions": vector(positions),
        "weights": vector(weights),
        "top_k": positions.shape[1],
        "valid": counts(valid_tokens),
        "out": {**output(out), "zero_rest": zero_rest},
    }
    return _sum_rows(device, y, out, positions.shape[1], params, follows)


def add_runs(
    device: Device, y: View, order: View, weights: View | None, starts: View, sizes: View, out: View
) -> Launch:
    """Adds to out[t] the sizes[t] rows of y that `order` lists from starts[t]. It follows the sort that wrote them."""
    params = {
        "positions": vector(order.with_leading()),
        "weights": vector(weights and weights.with_leading()),
        "starts": starts.address,
        "sizes": sizes.address,
        "out": output(out),
    }
    return _sum_rows(device, y, out, ceil_div(y.shape[0], out.shape[0]), params, follows=True)
