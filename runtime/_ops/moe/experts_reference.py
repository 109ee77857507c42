"""The expert layer in plain PyTorch, for CPU tensors."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._core.layer import Layer, Projection
from ..._core.view import View
from ..._formats import operands
from ..gemm.reference import gemm, per_row
from ..quantize.reference import quantize_input
from . import reference


def _tensor(view: View | None, tensors: Sequence[Any]) -> Any:
    return None if view is None else tensors[view.index]


def _project(x: Tensor, x_scale: Tensor | None, expert: int, projection: Projection, tensors: Sequence[Any]) -> Tensor:
    views = (projection.w, projection.scale, projection.bias, projection.input_scale)
    w, scale, bias, input_scale = (_tensor(view, tensors) for view in views)
    matrix = w[expert]
    if packing := projection.packing:
        matrix = operands.widened(matrix, _tensor(packing.pairs, tensors)[expert], packing)
    elif w.dtype.itemsize == 1 and x_scale is None:
        x, x_scale = quantize_input(x, w.dtype, projection.blockwise, input_scale)
    scale = scale if projection.blockwise else per_row(scale, w.shape[:2])
    factors = (None if each is None else each[expert] for each in (scale, bias))
    return gemm(x, matrix, x_scale, next(factors), next(factors))


def run_experts(layer: Layer, tensors: Sequence[Any]) -> Tensor:
    """`tensors` are those of the call, which the layer's views stand for."""
    views = (layer.x, layer.ids, layer.weights, layer.expert_map, layer.valid_tokens)
    x, ids, weights, expert_map, valid_tokens = (_tensor(view, tensors) for view in views)
    local = reference.local_ids(ids, layer.experts, expert_map, layer.first_expert, valid_tokens)
    x_scale = _tensor(layer.x_scale, tensors)
    if x_scale is not None and not layer.gate_up.blockwise:
        x_scale = x_scale.reshape(-1, 1).expand(len(x), 1)
    result = torch.zeros(x.shape, dtype=torch.float32, device=x.device)
    for expert in local[local < layer.experts].unique().tolist():
        token, slot = (local == expert).nonzero(as_tuple=True)
        rows, weight = x.index_select(0, token).float(), weights[token, slot, None].float()
        scales = None if x_scale is None else x_scale[token].float()
        if layer.weight_input:
            rows, scales = (rows * weight, None) if scales is None else (rows, scales * weight)
        both = _project(rows, scales, expert, layer.gate_up, tensors)
        gate, up = (both[:, start::step][:, :count] for start, count, step in map(layer.half, (False, True)))
        hidden = reference.activate(gate, up if layer.gated else None, layer.activation)
        y = _project(hidden, None, expert, layer.down, tensors)
        result.index_add_(0, token, y if layer.weight_input else y * weight)
    return result
