"""Checks and plans an expert layer."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from .._core.device import Device, card
from .._core.plan import Builder, Plan, Planner, after_copying, aligned_copy, on_cpu
from .._core.view import View
from .._kernels import chain, decode
from .._kernels.layer import Layer, Projection
from .._kernels.product import Packing
from .._select.paths import decode_pays
from . import checks, moe_checks, moe_reference, packed, reference
from .experts_reference import run_experts
from .kinds import require_kernels
from .product import Copies, widened

MAX_EXPERTS = 4096
MAX_ROW_BYTES = 2**32  # of x, for the gathering loader
OPTIONS = ("activation", "interleaved", "weight_input", "alpha", "limit", "first_expert", "fast_accum")

Packings = tuple[Packing, Packing] | None


def check_packings(stored: Sequence[Any], options: Sequence[Any]) -> tuple[Packings, tuple[Any, ...]]:
    """Takes three views and three options of each projection. Also returns the weights and scales among the views."""
    gate_up = packed.check("gate_up", "[E, 2I, H]", *stored[:3], *options[:3])
    down = packed.check("down", "[E, H, I]", *stored[3:6], *options[3:6])
    return (gate_up, down), (stored[0], stored[3], stored[2], stored[5])


def check_weights(
    packings: Packings,
    gate_up: View,
    down: View,
    gate_up_scale: View | None,
    down_scale: View | None,
    gate_up_bias: View | None,
    down_bias: View | None,
    gate_up_input_scale: View | None,
    down_input_scale: View | None,
    expert_map: View | None,
    *options: Any,
) -> dict[str, Any]:
    """Checks all that does not depend on the tokens, and returns those fields of a Layer."""
    activation, interleaved, weight_input, alpha, limit, first_expert, fast_accum = options
    if packings:
        first, second = ((*w.shape[:2], each.k) for w, each in zip((gate_up, down), packings, strict=True))
    else:
        checks.summable(
            "gate_up", checks.required("gate_up", gate_up, (*checks.QUANTIZED, *checks.HALVES), "[E, 2I, H]")
        )
        checks.summable("down", checks.required("down", down, (gate_up.dtype,), "[E, H, I]"))
        first, second = gate_up.shape, down.shape
    count, hidden, inner = second
    if first not in ((count, 2 * inner, hidden), (count, inner, hidden)):
        raise ValueError(
            f"down is {list(second)}, so gate_up must be {[count, 2 * inner, hidden]}, or "
            f"{[count, inner, hidden]} without gating, not {list(first)}"
        )
    if count > MAX_EXPERTS:
        raise ValueError(f"gate_up has {count} experts, and the limit is {MAX_EXPERTS}")
    checks.within_limit("gate_up", 2 * hidden, 2 * inner)
    gated = gate_up.shape[1] == 2 * inner
    for name, value in (("interleaved", interleaved), ("weight_input", weight_input), ("fast_accum", fast_accum)):
        checks.flag(name, value)
    if interleaved and not gated:
        raise ValueError(f"interleaved needs gate and up rows, but gate_up {list(first)} has only one kind")
    alpha, limit = moe_checks.activation(activation, alpha, limit)
    moe_checks.local_experts(expert_map, first_expert)

    def projection(name: str, w: View, scale: View | None, bias: View | None, input_scale: View | None) -> Projection:
        checks.input_scale(f"{name}_input_scale", input_scale, w, scale)
        checks.floats(f"{name}_bias", bias, w.shape[:2])
        packing = packings[name == "down"] if packings else None
        return Projection(w, checks.weight_scale(f"{name}_scale", scale, w), bias, input_scale, packing)

    return {
        "gate_up": projection("gate_up", gate_up, gate_up_scale, gate_up_bias, gate_up_input_scale),
        "down": projection("down", down, down_scale, down_bias, down_input_scale),
        "expert_map": expert_map,
        "first_expert": first_expert,
        "activation": activation,
        "clamp": {"alpha": alpha, "limit": limit},
        "gated": gated,
        "interleaved": interleaved,
        "weight_input": weight_input,
        "fast_accum": fast_accum,
    }


def _copies(layer: Layer) -> Copies:
    """The inputs that no kernel can read as they lie. 16-bit weights may be transposed; narrower ones may not."""
    unfit = [
        w
        for w in (layer.gate_up.w, layer.down.w)
        if not (w.runs_along(2) or (w.dtype.itemsize == 2 and w.runs_along(1)))
    ]
    if not layer.x.runs_along(1) or layer.x.byte_stride(0) >= MAX_ROW_BYTES:
        unfit.append(layer.x)
    block_scales = (each.scale for each in (layer.gate_up, layer.down) if each.blockwise)
    return {view.index: aligned_copy for view in unfit} | widened(*block_scales)


def _decodes(layer: Layer, device: Device) -> bool:
    if not layer.ids.numel or not layer.experts:
        return True  # it writes the zeros without reading any weights
    return decode.serves(layer) and decode_pays(layer, device)


def plan(
    x: View,
    ids: View,
    weights: View,
    gate_up: View,
    down: View,
    gate_up_scale: View | None,
    down_scale: View | None,
    gate_up_bias: View | None,
    down_bias: View | None,
    gate_up_input_scale: View | None,
    down_input_scale: View | None,
    expert_map: View | None,
    valid_tokens: View | None,
    out: View | None,
    *options: Any,
) -> Plan:
    """One more option than the operator has, for tests and sweeps, may force the "decode" or the "chain" path."""
    input_scales = (gate_up_input_scale, down_input_scale)
    stored = (gate_up, down, gate_up_scale, down_scale, gate_up_bias, down_bias, *input_scales, expert_map)
    fields = check_weights(None, *stored, *options[: len(OPTIONS)])
    return _plan(plan, (x, ids, weights, *stored, valid_tokens, out), options, fields, (*options, None)[len(OPTIONS)])


def plan_packed(
    x: View,
    ids: View,
    weights: View,
    gate_up: View,
    gate_up_pairs: View,
    gate_up_row_scale: View | None,
    down: View,
    down_pairs: View,
    down_row_scale: View | None,
    gate_up_bias: View | None,
    down_bias: View | None,
    expert_map: View | None,
    valid_tokens: View | None,
    out: View | None,
    *options: Any,
) -> Plan:
    """It takes a path as `plan` does."""
    stored = (gate_up, gate_up_pairs, gate_up_row_scale, down, down_pairs, down_row_scale, gate_up_bias, down_bias)
    packings, plain = check_packings(stored, options[len(OPTIONS) :])
    fields = check_weights(packings, *plain, gate_up_bias, down_bias, None, None, expert_map, *options[: len(OPTIONS)])
    views = (x, ids, weights, *stored, expert_map, valid_tokens, out)
    return _plan(plan_packed, views, options, fields, (*options, None)[len(OPTIONS) + 6])


def _plan(planner: Planner, views: Sequence[Any], options: tuple[Any, ...], fields: dict[str, Any], path: Any) -> Plan:
    x, ids, weights, *_, valid_tokens, out = views
    projections, down = {name: fields[name] for name in ("gate_up", "down")}, fields["down"].w
    checks.required("x", x, checks.HALVES if down.dtype.itemsize == 1 else (down.dtype,), "[T, H]")
    for name, projection in projections.items():
        if projection.packing:
            packed.check_activations(x, name, projection.packing)
    checks.shaped("x", x, (x.shape[0], down.shape[1]))
    checks.required("ids", ids, checks.INTEGERS, "[T, k]")
    checks.shaped("ids", ids, (x.shape[0], ids.shape[1]))
    checks.within_limit("ids", ids.numel, x.shape[0])
    checks.shaped("weights", checks.required("weights", weights, checks.FLOATS, "[T, k]"), ids.shape)
    checks.one_count("valid_tokens", valid_tokens)
    dtype = checks.result_dtype(out, None, x.shape, x.dtype)
    layer = Layer(x, ids, weights, out=out or x, zero_rest=out is None, valid_tokens=valid_tokens, **fields)

    if x.device.type == "cpu":

        def compute(*tensors: Any) -> Tensor:
            used = moe_reference.used_rows(x.shape[0], tensors[-2])
            return reference.deliver(run_experts(layer, tensors), used, tensors[-1], dtype)

        return on_cpu(compute)

    builder = Builder(card(x.device.index), views, planner, options)
    layer = replace(layer, out=out or builder.allocate(x.shape, dtype))
    for name, projection in projections.items():
        require_kernels(builder.device, name, projection.w_dtype, projection.blockwise)
    if x.numel:
        if copies := _copies(layer):
            return after_copying(planner, options, copies)
        decodes = _decodes(layer, builder.device) if path is None else path == "decode"
        (decode if decodes else chain).plan(builder, layer)
    return builder.finish(layer.out)
