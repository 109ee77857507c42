"""The forward pass of FP8 training on the sorted path, where the first GEMM can gather, activate and quantize."""

from dataclasses import replace
from typing import Any

import torch

from ..._core.layer import Kept
from ..._core.plan import Builder, Plan, Request
from ..._core.view import View
from ..._select.paths import SORTED
from ..quantize.two_layouts import LEAST_AMAX
from . import experts_plan, sorted_path
from .training import kept_layouts


def _declines(*_: Any) -> None:
    return None


def plan(
    request: Request,
    x: View,
    ids: View,
    weights: View,
    gate_up: View,
    gate_up_scale: View,
    down: View,
    down_scale: View,
    gate_up_bias: View | None,
    down_bias: View | None,
    expert_map: View | None,
    valid_tokens: View | None,
    out: View | None,
    options: experts_plan.Options,
    out_dtype: torch.dtype,
) -> Plan:
    """Gives the result and the fields of Kept, or None for a layer that has no such GEMM."""
    # That GEMM weighs its input after it is quantized, which the backward pass could not repeat.
    if x.device.type == "cpu" or options.weight_input or not (ids.numel and down.numel):
        return _declines
    fields = experts_plan.check_weights(
        options._replace(fast_accum=False),
        gate_up=gate_up,
        down=down,
        gate_up_scale=gate_up_scale,
        down_scale=down_scale,
        gate_up_bias=gate_up_bias,
        down_bias=down_bias,
        expert_map=expert_map,
    )
    layer, dtype = experts_plan.checked_layer(x, None, ids, weights, valid_tokens, out, out_dtype, fields)
    builder = Builder(request)
    kept = Kept(*(builder.allocate(*layout) for layout in kept_layouts(ids, gate_up, layer.intermediate_dtype)))
    layer = replace(layer, out=out or builder.allocate(x.shape, dtype), kept=kept, min_amax=LEAST_AMAX)
    if sorted_path.first_epilogue(builder, layer) is None:
        return _declines
    return experts_plan.gpu_plan(request, builder, layer, SORTED)
