"""Replaces a router's GEMM and its top-k with one call of `route_tokens`, where that computes the same."""

from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.linear import UnquantizedLinearMethod

from ... import moe
from ..coverage import Declined
from . import hooks

# Most models hand their gate to the runner. These call it themselves, and only pass its result on.
BLOCKS_THAT_CALL_THE_GATE = {"gpt_oss.MLPBlock", "llama4.Llama4MoE"}


class DeferredGate:
    """Stands in for a gate and returns the tokens in place of their logits, so that they reach the router."""

    def __init__(self, gate: Any) -> None:
        self.gate, self.return_bias = gate, gate.return_bias

    def __call__(self, x: Tensor) -> Any:
        return (x, None) if self.return_bias else x

    def __getattr__(self, name: str) -> Any:
        return getattr(self.gate, name)


def gate_of(block: Any, runner: Any) -> Any:
    if runner.gate is not None:
        return runner.gate
    name = f"{type(block).__module__.rpartition('.')[2]}.{type(block).__name__}"
    return block.router if name in BLOCKS_THAT_CALL_THE_GATE else None


def take_over(block: nn.Module, runner: Any, dtype: torch.dtype) -> None:
    gate, router, config = gate_of(block, runner), runner.router, runner.moe_config
    if gate is None or runner.shared_expert_gate is not None or runner.routed_input_transform is not None:
        raise Declined("the model computes the logits itself")
    if config.dp_size > 1 or config.pcp_size > 1 or config.is_sequence_parallel:
        raise Declined("the ranks exchange tokens")
    plain = type(gate).__name__ in ("ReplicatedLinear", "GateLinear") and not gate.skip_bias_add
    if not plain or not isinstance(gate.quant_method, UnquantizedLinearMethod) or gate.weight.dtype != dtype:
        raise Declined("the gate is not a plain 16-bit layer")
    options = _options(router)
    try:
        moe.route(torch.empty(0, len(gate.weight), device="cpu"), router.top_k, **options)
    except ValueError as error:
        raise Declined(str(error)) from None
    options["logits_dtype"] = getattr(gate, "out_dtype", None) or dtype  # rounded as vLLM's are, for the same choices

    def route(x: Tensor) -> tuple[Tensor, Tensor]:
        bias = getattr(router, "e_score_correction_bias", None)
        return moe.route_tokens(x, gate.weight, router.top_k, logit_bias=gate.bias, bias=bias, **options)

    hooks.replace_routing(router, route)
    # An instance's own attribute hides the submodule from its caller alone, so weights still load by their names.
    caller, name = (block, "router") if runner.gate is None else (runner, "gate")
    vars(caller)[name] = DeferredGate(gate)


def _options(router: Any) -> dict[str, Any]:
    """The keywords of `route`, apart from the bias."""
    kind, scoring = type(router).__name__, getattr(router, "scoring_func", None)
    if getattr(router, "bias_vl", None) is not None or getattr(router, "num_fused_shared_experts", None):
        raise Declined("the router treats some tokens or experts apart")
    if kind == "FusedTopKRouter" and scoring in ("softmax", "sigmoid"):
        return {"method": scoring, "renormalize": bool(router.renormalize)}
    if kind == "CustomRoutingRouter" and router.routing_method_type.name == "Llama4":
        return {"method": "sigmoid", "renormalize": False}
    biased = scoring == "sigmoid" and getattr(router, "e_score_correction_bias", None) is not None
    if biased and kind in ("GroupedTopKRouter", "FusedTopKBiasRouter") and not hooks.routes_by_hash(router):
        options = {"renormalize": bool(router.renormalize), "scale": float(router.routed_scaling_factor)}
        if getattr(router, "num_expert_group", 1) > 1:
            options |= {"groups": router.num_expert_group, "top_groups": router.topk_group}
        return {"method": "grouped_sigmoid", **options}
    raise Declined(f"gemmsmith has no routing method like {kind}" + (f" with {scoring}" if scoring else ""))
