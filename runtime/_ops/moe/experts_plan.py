"""Checks and plans an expert layer."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._core import checks
from ..._core.device import Device
from ..._core.layer import Layer, Projection
from ..._core.plan import Builder, Copies, Plan, Request, aligned_copy, on_cpu
from ..._core.product import Packing
from ..._core.view import View
from ..._families import decode
from ..._formats import operands
from ..._formats.activations import checked_activation
from ..._formats.availability import require_kernels
from ..._select.paths import DECODE, SORTED, decode_pays
from ..gemm.launch import float32_scales
from ..results import deliver, used_rows
from . import sorted_path
from .arguments import check_local_experts
from .experts_reference import run_experts

MAX_EXPERTS = 4096
MAX_ROW_BYTES = 2**32  # of x, for the gathering loader
PATHS = {DECODE: decode.add_launches, SORTED: sorted_path.add_launches}


class Options(NamedTuple):
    """The layer's arguments that are no tensors, as yet unchecked."""

    activation: Any
    interleaved: Any
    weight_input: Any
    alpha: Any
    limit: Any
    first_expert: Any
    fast_accum: Any


OPTIONS = Options._fields
OPTIONS_SCHEMA = (
    'str activation="silu", bool interleaved=False, bool weight_input=False, float? alpha=None, '
    "float? limit=None, int first_expert=0, bool fast_accum=True"
)
DIMENSIONS = {"gate_up": "[E, 2I, H]", "down": "[E, H, I]"}


def check_packing(
    name: str,
    codes: View,
    pairs: View,
    row_scale: View | None,
    packing: Any,
    k: Any,
    group_size: Any,
    x: View | None = None,
) -> Packing:
    """`name` is that of the projection."""
    return operands.check(name, DIMENSIONS[name], codes, pairs, row_scale, packing, k, group_size, x)


def check_weights(
    options: Options,
    *,
    gate_up: View,
    down: View,
    gate_up_scale: View | None,
    down_scale: View | None,
    gate_up_bias: View | None,
    down_bias: View | None,
    expert_map: View | None,
    gate_up_input_scale: View | None = None,
    down_input_scale: View | None = None,
    packings: tuple[Packing, Packing] | None = None,
) -> dict[str, Any]:
    """Checks all that does not depend on the tokens, and returns those fields of a Layer."""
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
    flags = {name: getattr(options, name) for name in ("interleaved", "weight_input", "fast_accum")}
    for name, value in flags.items():
        checks.flag(name, value)
    if options.interleaved and not gated:
        raise ValueError(f"interleaved needs gate and up rows, but gate_up {list(first)} has only one kind")
    activation = checked_activation(options.activation, options.alpha, options.limit)
    check_local_experts(expert_map, options.first_expert)

    def projection(name: str, w: View, scale: View | None, bias: View | None, input_scale: View | None) -> Projection:
        checks.input_scale(f"{name}_input_scale", input_scale, w, scale)
        checks.floats(f"{name}_bias", bias, w.shape[:2])
        packing = packings[name == "down"] if packings else None
        return Projection(w, checks.weight_scale(f"{name}_scale", scale, w), bias, input_scale, packing)

    return {
        "gate_up": projection("gate_up", gate_up, gate_up_scale, gate_up_bias, gate_up_input_scale),
        "down": projection("down", down, down_scale, down_bias, down_input_scale),
        "expert_map": expert_map,
        "first_expert": options.first_expert,
        "activation": activation,
        "gated": gated,
        **flags,
    }


def default_dtype(x_dtype: torch.dtype) -> torch.dtype:
    """Of the result."""
    return torch.bfloat16 if x_dtype.itemsize == 1 else x_dtype


def _check_tokens(x: View, x_scale: View | None, gate_up: Projection) -> View | None:
    """Returns the scales of quantized tokens, shaped [T] or [T, blocks]."""
    w = gate_up.w
    codes = (w.dtype,) if w.dtype in checks.QUANTIZED else ()
    checks.required("x", x, (*checks.HALVES, *codes) if w.dtype.itemsize == 1 else (w.dtype,), "[T, H]")
    checks.shaped("x", x, (x.shape[0], gate_up.k))
    if x.dtype not in codes:
        if x_scale:
            raise ValueError(f"x_scale is for tokens that are already quantized, but x is {x.dtype}")
        return None
    if x_scale is None:
        raise TypeError(f"x is {x.dtype}, so it needs x_scale; without one, x must be bfloat16 or float16")
    return checks.x_scale(x_scale, x, gate_up.blockwise, "gate_up_scale")


def _copies(layer: Layer) -> Copies:
    """The inputs that no kernel can read as they lie. 16-bit weights may be transposed; narrower ones may not."""
    unfit = [
        w
        for w in (layer.gate_up.w, layer.down.w)
        if not (w.runs_along(2) or (w.dtype.itemsize == 2 and w.runs_along(1)))
    ]
    if not layer.x.runs_along(1) or layer.x.byte_stride(0) >= MAX_ROW_BYTES:
        unfit.append(layer.x)
    block_scales = [each.scale for each in (layer.gate_up, layer.down) if each.blockwise]
    return {view.index: aligned_copy for view in unfit} | float32_scales(layer.x_scale, *block_scales)


def _path(layer: Layer, device: Device) -> str:
    if not layer.ids.numel or not layer.experts:
        return DECODE  # it writes the zeros without reading any weights
    if layer.x_scale:
        return SORTED  # the decode kernels read 16-bit tokens
    return DECODE if decode.serves(layer) and decode_pays(layer, device) else SORTED


def plan(
    request: Request,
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
    x_scale: View | None,
    out: View | None,
    activation: Any,
    interleaved: Any,
    weight_input: Any,
    alpha: Any,
    limit: Any,
    first_expert: Any,
    fast_accum: Any,
    out_dtype: Any,
    path: str | None = None,
) -> Plan:
    """`path`, which the operator lacks, lets tests and sweeps force one of the `PATHS`."""
    fields = check_weights(
        Options(activation, interleaved, weight_input, alpha, limit, first_expert, fast_accum),
        gate_up=gate_up,
        down=down,
        gate_up_scale=gate_up_scale,
        down_scale=down_scale,
        gate_up_bias=gate_up_bias,
        down_bias=down_bias,
        expert_map=expert_map,
        gate_up_input_scale=gate_up_input_scale,
        down_input_scale=down_input_scale,
    )
    return _plan(request, x, x_scale, ids, weights, valid_tokens, out, out_dtype, fields, path)


def plan_packed(
    request: Request,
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
    activation: Any,
    interleaved: Any,
    weight_input: Any,
    alpha: Any,
    limit: Any,
    first_expert: Any,
    fast_accum: Any,
    gate_up_packing: Any,
    gate_up_k: Any,
    gate_up_group_size: Any,
    down_packing: Any,
    down_k: Any,
    down_group_size: Any,
    out_dtype: Any,
    path: str | None = None,
) -> Plan:
    packings = (
        check_packing(
            "gate_up", gate_up, gate_up_pairs, gate_up_row_scale, gate_up_packing, gate_up_k, gate_up_group_size, x
        ),
        check_packing("down", down, down_pairs, down_row_scale, down_packing, down_k, down_group_size, x),
    )
    fields = check_weights(
        Options(activation, interleaved, weight_input, alpha, limit, first_expert, fast_accum),
        gate_up=gate_up,
        down=down,
        gate_up_scale=gate_up_row_scale,
        down_scale=down_row_scale,
        gate_up_bias=gate_up_bias,
        down_bias=down_bias,
        expert_map=expert_map,
        packings=packings,
    )
    return _plan(request, x, None, ids, weights, valid_tokens, out, out_dtype, fields, path)


def checked_layer(
    x: View,
    x_scale: View | None,
    ids: View,
    weights: View,
    valid_tokens: View | None,
    out: View | None,
    out_dtype: Any,
    fields: dict[str, Any],
) -> tuple[Layer, torch.dtype]:
    """The layer and the type of its result. `fields` are those of `check_weights`. Without `out`, x stands for it."""
    projections = {name: fields[name] for name in ("gate_up", "down")}
    x_scale = _check_tokens(x, x_scale, fields["gate_up"])
    for name, projection in projections.items():
        if projection.packing:
            operands.check_activations(x, name, projection.packing)
    checks.required("ids", ids, checks.INTEGERS, "[T, k]")
    checks.shaped("ids", ids, (x.shape[0], ids.shape[1]))
    checks.within_limit("ids", ids.numel, x.shape[0])
    checks.shaped("weights", checks.required("weights", weights, checks.FLOATS, "[T, k]"), ids.shape)
    checks.one_count("valid_tokens", valid_tokens)
    dtype = checks.result_dtype(out, out_dtype, x.shape, default_dtype(x.dtype))
    layer = Layer(
        x, ids, weights, out=out or x, zero_rest=out is None, valid_tokens=valid_tokens, x_scale=x_scale, **fields
    )
    return layer, dtype


def _plan(
    request: Request,
    x: View,
    x_scale: View | None,
    ids: View,
    weights: View,
    valid_tokens: View | None,
    out: View | None,
    out_dtype: Any,
    fields: dict[str, Any],
    path: str | None,
) -> Plan:
    layer, dtype = checked_layer(x, x_scale, ids, weights, valid_tokens, out, out_dtype, fields)
    if x.device.type == "cpu":

        def compute(*tensors: Any) -> Tensor:
            used = used_rows(x.shape[0], tensors[valid_tokens.index] if valid_tokens else None)
            return deliver(run_experts(layer, tensors), used, tensors[-1], dtype)

        return on_cpu(compute)

    builder = Builder(request)
    return gpu_plan(request, builder, replace(layer, out=out or builder.allocate(x.shape, dtype)), path)


def gpu_plan(request: Request, builder: Builder, layer: Layer, path: str | None = None) -> Plan:
    for name, projection in (("gate_up", layer.gate_up), ("down", layer.down)):
        require_kernels(builder.device, name, projection.w_dtype, projection.blockwise)
    if layer.x.numel:
        if copies := _copies(layer):
            return request.after_copying(copies)
        path = path or _path(layer, builder.device)
        PATHS[path](builder, layer)
    if layer.kept and path != SORTED:
        sorted_path.add_kept_alone(builder, layer, layer.kept)
    return builder.finish(layer.out, *layer.kept or ())
