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
    obstacle = _obstacle(model, config)

    def refuse(*_: Any) -> None:
        raise Declined(obstacle)

    def attempt(kind: str, take: Callable[..., None], *arguments: Any) -> bool:
        return coverage.attempt(kind, refuse if obstacle else take, *arguments)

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


def _has_kernels_of_its_own(module: nn.Module) -> bool:
    """Unlike vLLM's common models, these may read a layer's weights in the layout of vLLM's back end."""
    home = type(module).__module__
    return home.startswith("vllm.models.") and not home.startswith(("vllm.models.deepseek_v4.", "vllm.models.common."))


def _obstacle(model: nn.Module, config: Any) -> str | None:
    """What keeps every layer on vLLM's kernels, if anything does."""
    for part in model.modules():  # a multimodal model may wrap such a language model
        if _has_kernels_of_its_own(part):
            return f"{type(part).__name__} has kernels of its own"
    if config.lora_config is not None:
        return "LoRA is enabled"
    if config.parallel_config.enable_elastic_ep:  # a change of size would rebuild the layers' kernels
        return "expert parallelism is elastic"
    if config.offload_config.uva.cpu_offload_gb or config.offload_config.prefetch.offload_group_size:
        return "weights are offloaded to the host"
    if config.load_config.load_format in SHARING_LOADERS:
        return "another process has arranged the weights"
    if torch.version.hip:
        return "the plug-in has not been tested on AMD GPUs"
    if config.model_config.dtype not in (torch.bfloat16, torch.float16):
        return f"the model's type is {config.model_config.dtype}"
    return None
