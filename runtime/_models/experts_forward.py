"""Runs one of transformers' expert modules on its own 16-bit weights."""

from typing import Any

import torch
from torch import Tensor

from .._core import checks
from .._ops.gemm import grouped_gemm
from .._ops.moe.experts import experts
from .._ops.moe.sort_pairs import sort_pairs
from . import transformers_experts
from .layers import autocast_dtype


def forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    x, tensors = hidden_states, transformers_experts.tensors(module)
    precision = getattr(module, transformers_experts.PRECISION, None)
    if (dtype := tensors["down"].dtype) in checks.HALVES:
        x = x if x.dtype == dtype else x.to(dtype)  # as transformers' own do, whatever autocast's type is
    elif autocast := autocast_dtype(x):
        x = x.to(autocast)
    elif precision is None:
        raise TypeError(
            f"gemmsmith runs the experts of a model in torch.bfloat16 or torch.float16, not {dtype}: "
            "load it with dtype=torch.bfloat16, or run it under torch.autocast"
        )
    options = transformers_experts.options(module)
    if options is None:
        y = _around_own_gate(module, x, top_k_index, top_k_weights, tensors, precision)
    else:
        y = experts(x, top_k_index, top_k_weights, **tensors, **options, precision=precision)  # type: ignore[arg-type]
    return y if y.dtype == hidden_states.dtype else y.to(hidden_states.dtype)


def _around_own_gate(
    module: Any, x: Tensor, ids: Tensor, weights: Tensor, tensors: dict[str, Tensor], precision: str | None
) -> Tensor:
    """Our two grouped products, with the module's code between and after them."""
    pairs = sort_pairs(ids, tensors["down"].shape[0])

    def project(rows: Tensor, name: str) -> Tensor:
        bias = tensors.get(f"{name}_bias")
        return grouped_gemm(rows, tensors[name], group_sizes=pairs.sizes, bias=bias, precision=precision)

    gate = module._apply_gate if module.has_gate else module.act_fn
    rows = project(gate(project(x[pairs.tokens], "gate_up")).to(x.dtype), "down")
    if getattr(module, "has_post_expert_norm", False):
        rows = module._apply_post_expert_norm(rows, pairs.experts.long().clamp(0, len(tensors["down"]) - 1))
    weighted = rows[pairs.positions].float() * weights[..., None]
    return torch.where(pairs.positions[..., None] >= 0, weighted, 0).sum(1).to(x.dtype)
