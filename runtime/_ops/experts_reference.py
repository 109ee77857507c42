"""The expert layer in plain PyTorch, for CPU tensors."""

import torch
from torch import Tensor

from .._kernels.layer import Layer
from . import moe_reference, reference
from .checks import is_blockwise


def _project(
    x: Tensor, expert: int, w: Tensor, scale: Tensor | None, bias: Tensor | None, input_scale: Tensor | None
) -> Tensor:
    x_scale, blockwise = None, is_blockwise(scale, w)
    if w.dtype.itemsize == 1:
        x, x_scale = reference.quantize_input(x, w.dtype, blockwise, input_scale)
    scale = scale if blockwise else reference.per_row(scale, w.shape[:2])
    factors = (None if each is None else each[expert] for each in (scale, bias))
    return reference.gemm(x, w[expert], x_scale, next(factors), next(factors))


def run_experts(
    layer: Layer,
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    gate_up_scale: Tensor | None,
    down_scale: Tensor | None,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    gate_up_input_scale: Tensor | None,
    down_input_scale: Tensor | None,
    expert_map: Tensor | None,
    valid_tokens: Tensor | None,
) -> Tensor:
    local = moe_reference.local_ids(ids, layer.experts, expert_map, layer.first_expert, valid_tokens)
    result = torch.zeros(x.shape, dtype=torch.float32, device=x.device)
    for expert in local[local < layer.experts].unique().tolist():
        token, slot = (local == expert).nonzero(as_tuple=True)
        rows, weight = x[token].float(), weights[token, slot, None].float()
        rows = rows * weight if layer.weight_input else rows
        both = _project(rows, expert, gate_up, gate_up_scale, gate_up_bias, gate_up_input_scale)
        gate, up = (both[:, start::step][:, :count] for start, count, step in map(layer.half, (False, True)))
        hidden = moe_reference.activate(gate, up if layer.gated else None, layer.activation, *layer.clamp.values())
        y = _project(hidden, expert, down, down_scale, down_bias, down_input_scale)
        result.index_add_(0, token, y if layer.weight_input else y * weight)
    return result
