"""Every private name of vLLM that the plug-in uses, and every change that it makes to vLLM's modules.

The public hooks do not suffice. `register_linear_kernel` appends to a list in which the first match wins,
`register_oot` admits one plug-in for each class, and neither can tell when a model is complete.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from vllm import envs
from vllm.config import set_current_vllm_config
from vllm.model_executor.kernels import linear
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.fused_moe.router.base_router import BaseRouter
from vllm.model_executor.model_loader import base_loader

NEEDED = [
    (base_loader, "initialize_model"),
    (envs, "environment_variables"),
    (BaseRouter, "_compute_routing"),
    (RoutedExperts, "_expert_routing_tables"),
]

# 0.36 renamed it.
CutlassFp8Kernel: Any = getattr(linear, "CutlassFp8LinearKernel", None) or linear.CutlassFP8ScaledMMLinearKernel


def check() -> None:
    """Raises AttributeError, before anything is changed, if a hook is gone."""
    for owner, name in NEEDED:
        getattr(owner, name)


def after_building_a_model(visit: Callable[[nn.Module, Any], None]) -> None:
    """`visit` gets the model and its VllmConfig. The weights then still have the checkpoint's layout, and no values."""
    build = base_loader.initialize_model
    if hasattr(build, "visited_by_gemmsmith"):  # vLLM may load a plug-in twice
        return

    @functools.wraps(build)
    def initialize_model(vllm_config: Any, **options: Any) -> nn.Module:
        model: nn.Module = build(vllm_config=vllm_config, **options)
        with set_current_vllm_config(vllm_config):
            visit(model, vllm_config)
        return model

    vars(initialize_model)["visited_by_gemmsmith"] = True
    base_loader.initialize_model = initialize_model


def key_compile_cache(text: str) -> None:
    """vLLM's key ignores plug-ins, so a graph compiled without ours would bypass it. This table is in the key."""
    envs.environment_variables["GEMMSMITH_SERVE"] = lambda: text


def reload_through_new_tensors() -> None:
    """0.36 prefers to reload into the tensors that it first loaded into, which packing frees."""
    if hasattr(envs, "VLLM_RELOAD_MODE"):
        envs.VLLM_RELOAD_MODE = "layerwise"


def mix_in(instance: Any, mixin: type) -> None:
    """Overrides methods of one object. Its class keeps its name, which vLLM's weight loaders go by."""
    instance.__class__ = _mixed(instance.__class__, mixin)


@functools.cache
def _mixed(own: Any, mixin: type) -> Any:
    """An object can take only a class of the same layout, so the mixin's members are copied and not inherited."""
    members = {name: value for base in mixin.__mro__[-2::-1] for name, value in vars(base).items() if name[:2] != "__"}
    return type(own)(own.__name__, (own,), members | {"__module__": mixin.__module__})


def replace_routing(router: Any, route: Callable[[Tensor], tuple[Tensor, Tensor]]) -> None:
    """`route` turns what the gate returned into ids and weights. vLLM still records the ids and balances the load."""

    def compute(hidden_states: Tensor, router_logits: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        ids, weights = route(router_logits)
        return weights, ids

    router._compute_routing = compute


def routing_tables(layer: Any) -> Any:
    return layer._expert_routing_tables()


def wants_unsummed_rows(moe_config: Any) -> bool:
    """In 0.36 a model may ask for each pair's row, or for a part of the layer, to finish in a kernel of its own."""
    return any(getattr(moe_config, name, False) for name in ("_defer_moe_finalize", "require_partial_expert_execution"))


def routes_by_hash(router: Any) -> bool:
    return getattr(router, "_hash_indices_table", None) is not None


def takes_quantized_inputs(layer: Any) -> bool:
    return any(getattr(layer, name, None) is not None for name in ("input_quant_key", "_input_quant_key"))
