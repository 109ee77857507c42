"""Runs an SGLang expert layer in place of its Triton runner, whose weights have our layout."""

import dataclasses
from collections.abc import Collection
from typing import Any

import torch
from sglang.srt.distributed.device_communicators.pynccl_allocator import use_symmetric_memory
from sglang.srt.layers.dp_attention import is_allocation_symmetric
from sglang.srt.layers.moe.moe_runner.triton import fused_experts_none_to_triton
from sglang.srt.layers.moe.token_dispatcher.standard import StandardCombineInput, StandardDispatchOutput
from sglang.srt.layers.moe.topk import StandardTopKOutput
from sglang.srt.layers.moe.utils import get_moe_a2a_backend
from sglang.srt.runtime_context import get_parallel
from torch import Tensor

from ... import moe
from ..coverage import Declined, require_known_blocks, scheme_of
from .checks import require_readable_in_place, trial

# The fields of MoeRunnerConfig and of TritonMoeQuantInfo that `run` honours, or that have no bearing on the result.
# Any other must have its default.
CONFIG_FIELDS = {
    *("activation", "is_gated", "gemm1_alpha", "gemm1_clamp_limit", "swiglu_limit", "gate_up_interleaved"),
    *("apply_router_weight_on_input", "inplace", "routed_scaling_factor"),
    *("num_experts", "num_local_experts", "num_fused_shared_experts", "top_k", "routing_method_type"),
    *("hidden_size", "intermediate_size_per_partition", "params_dtype", "layer", "layer_id", "runner_backend"),
}
WEIGHT_FIELDS = {
    *("w13_weight", "w13_scale", "a13_scale", "b13", "w2_weight", "w2_scale", "a2_scale", "b2"),
    *("use_fp8_w8a8", "use_int8_w8a8", "per_channel_quant", "block_shape", "fuse_swiglu_interleaved"),
}
PLAIN_ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "relu", "relu2")  # whose names mean the same to both


def take_over(layer: Any) -> None:
    """Takes a `FusedMoE`. SGLang still routes, maps the ids to this rank's experts, and reduces the result."""
    scheme = scheme_of(layer)
    if (runner := vars(scheme).get("runner")) is None:
        raise Declined(f"{type(scheme).__name__} has no MoE runner")
    if not (exchange := get_moe_a2a_backend()).is_none():
        raise Declined(f"tokens are exchanged by {exchange.value}")
    if runner.fused_func is not fused_experts_none_to_triton:
        raise Declined(f"the MoE runner is {runner.runner_backend.value}, and only the fused triton one is replaced")

    # Each method names its tensors differently, and only a call shows what it gives the runner.
    calls = []

    def record(tokens: Any, quant: Any, config: Any) -> Any:
        calls.append((tokens, quant, config))
        return StandardCombineInput(tokens.hidden_states)

    with trial():
        runner.fused_func = record
        try:
            layer.quant_method.apply(layer=layer, dispatch_output=_one_token(layer, runner.config))
        finally:
            runner.fused_func = fused_experts_none_to_triton
        if not calls:
            raise Declined(f"{type(scheme).__name__} bypasses its MoE runner")
        for tokens, quant, config in calls:
            _check(quant, config)
            run(tokens, quant, config)
    runner.fused_func = run


def _one_token(layer: Any, config: Any) -> Any:
    device = next(layer.parameters()).device
    x = torch.zeros(1, config.hidden_size, dtype=config.params_dtype, device=device)
    ids = torch.zeros(1, 1, dtype=torch.int32, device=device)
    return StandardDispatchOutput(x, None, StandardTopKOutput(ids.float(), ids, None))


def _check(quant: Any, config: Any) -> None:
    _require_defaults(config, CONFIG_FIELDS)
    _require_defaults(quant, WEIGHT_FIELDS)
    require_known_blocks(quant.block_shape)
    if quant.block_shape and quant.use_int8_w8a8:
        raise Declined("the int8 weights have block scales")
    if config.apply_router_weight_on_input and quant.b13 is not None:
        raise Declined("the router's weight also scales the first bias")
    require_readable_in_place(quant.w13_weight)
    require_readable_in_place(quant.w2_weight)


def _require_defaults(options: Any, known: Collection[str]) -> None:
    for field in dataclasses.fields(options):
        if field.name not in known and getattr(options, field.name) is not field.default:
            raise Declined(f"the option {field.name} is set")


def _activation(config: Any, quant: Any) -> dict[str, Any]:
    name, alpha, limit = config.activation, config.gemm1_alpha, config.gemm1_clamp_limit
    interleaved = getattr(quant, "fuse_swiglu_interleaved", False)
    swiglu = name == "silu" and config.is_gated
    if name not in PLAIN_ACTIVATIONS:
        raise Declined(f"the activation {name} is unknown")
    if swiglu and alpha is not None and limit is not None:
        interleaved = interleaved or config.gate_up_interleaved  # which SGLang reads for no other activation
        return {"activation": "swiglu_clamped", "alpha": alpha, "limit": limit, "interleaved": interleaved}
    if alpha is None and limit is None:  # a limit alone clamps after the SiLU, and ours before it
        if config.swiglu_limit is None:
            return {"activation": name, "interleaved": interleaved}
        if swiglu:
            return {"activation": "silu_clamped", "limit": config.swiglu_limit, "interleaved": interleaved}
    raise Declined(f"this clamped form of {name} is unknown")


def _plain(tensor: Tensor | None) -> Any:
    """SGLang's subclasses of Parameter would send each call through torch's dispatcher."""
    return None if tensor is None else tensor.data


def _result_for(x: Tensor, config: Any) -> Tensor:
    if config.inplace:
        return x  # every path has read the tokens before its last kernel writes
    # The all-reduce that follows may want NCCL's own memory.
    with use_symmetric_memory(get_parallel().tp_group, disabled=not is_allocation_symmetric()):
        return torch.empty_like(x)


def run(tokens: Any, quant: Any, config: Any) -> Any:
    """Takes a `StandardDispatchOutput`, a `TritonMoeQuantInfo` and a `MoeRunnerConfig`. Other ranks' ids are -1."""
    x, x_scale = tokens.hidden_states, None
    out = _result_for(x, config)
    if quantized := getattr(tokens, "hidden_states_pre_quant", None):  # then x may be a mere placeholder
        x, x_scale = (padded[: len(out)] for padded in quantized)

    weights, factor = tokens.topk_output.topk_weights, config.routed_scaling_factor
    scaled, weight_input = factor not in (None, 1), config.apply_router_weight_on_input
    static = quant.use_fp8_w8a8 and quant.block_shape is None
    moe.experts(
        x,
        tokens.topk_output.topk_ids,
        weights * factor if scaled and not weight_input else weights,
        *map(_plain, (quant.w13_weight, quant.w2_weight, quant.w13_scale, quant.w2_scale)),
        gate_up_bias=_plain(quant.b13),
        down_bias=_plain(quant.b2),
        gate_up_input_scale=_plain(quant.a13_scale) if static else None,
        down_input_scale=_plain(quant.a2_scale) if static else None,
        x_scale=x_scale,
        weight_input=weight_input,
        out=out,
        **_activation(config, quant),
    )
    return StandardCombineInput(out.mul_(factor) if scaled and weight_input else out)
