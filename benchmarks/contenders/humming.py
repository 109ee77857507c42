"""humming 0.1.21, called as vLLM calls it. Its expert layers take their other stages from vLLM."""

import json
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from ..problems.base import BF16, BLOCK
from ..problems.four_bit import INT4_G32, INT4_G128, MXFP4, NVFP4, FourBit, FourBitGemm, FourBitMoe
from ..problems.moe import Moe
from ..timing import Call
from . import load, vllm

SCHEMAS: dict[Any, dict[str, Any]] = {
    INT4_G128: {"dtype": "int4"},
    INT4_G32: {"dtype": "int4"},
    MXFP4: {"dtype": "float4e2m1", "scale_dtype": "float8e8m0"},
    NVFP4: {"dtype": "float4e2m1", "scale_dtype": "float8e4m3", "scale_2_type": "tensor"},
}
FP8_GROUPS = {"dtype": "float8e4m3", "group_size": BLOCK}
PADDING = {"pad_n_to_multiple": 256, "pad_k_to_multiple": 128}
LEAST_GROUPED_TOKENS = 1024  # below which the grouped form is not tried, as every size compiles kernels of its own

Layer = Any  # a HummingLayer
Multiply = Callable[..., Tensor]

_BLOCK_LAYERS = WeakTensorKeyDictionary()  # by their FP8 weights


def _layer(codes: Tensor, scale: Tensor, k: int, schema: Any, inputs: Any = None, global_scale: float = 1) -> Layer:
    experts = len(codes) if codes.dim() == 3 else None
    with codes.device:
        layer = load("humming.layer").HummingLayer(
            codes.shape[-2], k, schema, inputs, num_experts=experts, torch_dtype=BF16, **PADDING
        )
    layer.weight.copy_(codes.view(torch.int32))
    layer.weight_scale.copy_(scale.to(layer.weight_scale.dtype))
    if "scale_2_type" in schema:
        layer.weight_scale_2.fill_(global_scale)
    layer.transform()
    return layer


def _four_bit_layer(w: FourBit) -> Layer:
    schema = SCHEMAS[w.format] | {"group_size": w.format.group}
    return _layer(w.codes, w.scale, 2 * w.codes.shape[-1], schema, global_scale=w.global_scale)


def _in_whole_groups(w: FourBit, rows_per_column: int) -> Layer:
    """It takes no partial group, so both sizes of an expert are padded. That suits only interleaved gate and up."""
    n, k, group = w.codes.shape[-2], 2 * w.codes.shape[-1], w.format.group
    sizes = n + -n % (group * rows_per_column), k + -k % group
    return _four_bit_layer(w if sizes == (n, k) else w.padded(*sizes))


_gate_up_layer, _down_layer = (partial(_in_whole_groups, rows_per_column=rows) for rows in (2, 1))


def _block_layer(w: Tensor, scale: Any) -> Layer:
    if w not in _BLOCK_LAYERS:
        _BLOCK_LAYERS[w] = _layer(w, scale, w.shape[-1], FP8_GROUPS | {"group_size_n": BLOCK}, dict(FP8_GROUPS))
    return _BLOCK_LAYERS[w]


def _multiplier(layer: Layer, rows: int, form: str) -> tuple[Multiply, int]:
    """The kernel that its heuristics choose, and the rows of its tile. Else it would compile those of all sizes."""
    tuning = load("humming.tune").get_heuristics_config(layer.humming_config, shape_m=rows, gemm_type=form)
    configs = {"compute_config": json.dumps({"gemm_type": form}), "tuning_config": json.dumps(tuning)}
    return partial(layer, valid_shape_m=0 if form == "dense" else rows, **configs), tuning["block_shape"][0]


def gemm(p: FourBitGemm) -> Call:
    multiply, _ = _multiplier(p.w.prepared(_four_bit_layer), len(p.x), "dense")
    return partial(multiply, p.x)


class _Experts:
    """What both forms share. Padding the tokens is not timed, which favours it."""

    def __init__(self, p: Moe | FourBitMoe, form: str) -> None:
        if isinstance(p, Moe):
            self._gate_up, self._down = _block_layer(p.gate_up, p.gate_up_scale), _block_layer(p.down, p.down_scale)
        else:
            self._gate_up, self._down = p.gate_up.prepared(_gate_up_layer), p.down.prepared(_down_layer)
        self._ids, self._activation = p.ids, vllm.activation(isinstance(p, FourBitMoe) and p.gpt_oss)
        self._activate = vllm.moe_module("activation").apply_moe_activation
        self._first, self.first_tile = _multiplier(self._gate_up, p.ids.numel(), form)
        self._second, self.second_tile = _multiplier(self._down, p.ids.numel(), form)
        self.count, self.x = self._down.num_experts, F.pad(p.x, (0, self._down.shape_n - p.x.shape[1]))

    def run(self, x: Tensor, first: dict[str, Any], second: dict[str, Any]) -> Tensor:
        """A row for each token's choice. The two GEMMs learn from `first` and `second` how their rows are grouped."""
        new = partial(x.new_empty, self._ids.numel())
        both = self._first(x, new(self._gate_up.shape_n), **first)
        hidden = self._activate(self._activation, new(self._down.shape_k), both)
        return self._second(hidden, new(self._down.shape_n), **second).view(*self._ids.shape, -1)


def indexed_moe(p: Moe | FourBitMoe) -> Call:
    """As vLLM's HummingIndexedExperts, which is its default."""
    experts, combine = _Experts(p, "indexed"), vllm.moe_module("moe_fused_mul_sum").moe_fused_mul_sum
    align = vllm.moe_module("moe_align_block_size").moe_align_block_size

    def tiles(rows: int) -> dict[str, Any]:
        lists = align(p.ids, rows, num_experts=experts.count, ignore_invalid_experts=True)
        return dict(zip(("sorted_ids", "expert_ids", "num_tokens_padded"), lists, strict=True))

    def call() -> Any:
        first = tiles(experts.first_tile)
        second = first if experts.second_tile == experts.first_tile else tiles(experts.second_tile)
        rows = experts.run(experts.x, first | {"top_k": p.ids.shape[1]}, second)
        return combine(rows, p.weights, topk_ids=p.ids)[:, : p.x.shape[1]]

    return call


def grouped_moe(p: Moe | FourBitMoe) -> Call:
    """As vLLM's HummingGroupedExperts."""
    if len(p.x) < LEAST_GROUPED_TOKENS:
        raise ValueError(f"it is tried only from {LEAST_GROUPED_TOKENS} tokens on")
    experts, stages = _Experts(p, "grouped_contiguous"), vllm.moe_module("moe_permute_unpermute")

    def call() -> Tensor:
        rows, _, offsets, positions, _ = stages.moe_permute(experts.x, None, p.ids, experts.count)
        out, layout = torch.empty_like(experts.x), {"expert_layout": offsets}
        stages.moe_unpermute(out, experts.run(rows, layout, layout), p.weights, positions, offsets)
        return out[:, : p.x.shape[1]]

    return call
