"""Goes through a model that vLLM has built, and moves each layer that gemmsmith covers to its kernels."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from vllm import envs
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.layers.linear import LinearBase

from ..._tools.configure import configure
from ..coverage import Coverage, Declined
from . import expert_layers, hooks, linear_layers, routers

SHARING_LOADERS = {"ipc_cache", "model_share", "modelexpress"}


def take_over(model: nn.Module, config: Any) -> str:
    """Returns the line for the log."""
    if envs.VLLM_BATCH_INVARIANT:
        configure(batch_invariant=True)
    coverage = Coverage("vLLM")

    def attempt(kind: str, take: Callable[..., None], *arguments: Any) -> bool:
        try:
            _check_engine(model, config)
            take(*arguments)
        except Declined as reason:
            coverage.add(kind, str(reason))
            return False
        coverage.add(kind)
        return True

    gates = set()  # those that now run as part of a router
    for block in model.modules():
        for runner in block.children():
            if not isinstance(runner, MoERunner) or not attempt("expert", expert_layers.take_over, runner):
                continue
            gate = routers.gate_of(block, runner)
            if attempt("router", routers.take_over, block, runner, config.model_config.dtype):
                gates.add(gate)
    for layer in model.modules():
        if isinstance(layer, LinearBase) and layer not in gates:
            attempt("linear", linear_layers.take_over, layer, config)

    line = coverage.line()
    hooks.key_compile_cache(line)
    return line


def _check_engine(model: nn.Module, config: Any) -> None:
    # Unlike vLLM's common models, these bring kernels that may read a layer's weights in the layout of vLLM's back end.
    if (home := type(model).__module__).startswith("vllm.models.") and not home.startswith("vllm.models.deepseek_v4."):
        raise Declined(f"{type(model).__name__} has kernels of its own")
    if config.lora_config is not None:
        raise Declined("LoRA is enabled")
    if config.offload_config.uva.cpu_offload_gb or config.offload_config.prefetch.offload_group_size:
        raise Declined("weights are offloaded to the host")
    if config.load_config.load_format in SHARING_LOADERS:
        raise Declined("another process has arranged the weights")
    if torch.version.hip:
        raise Declined("the plug-in has not been tested on AMD GPUs")
    if config.model_config.dtype not in (torch.bfloat16, torch.float16):
        raise Declined(f"the model's type is {config.model_config.dtype}")
