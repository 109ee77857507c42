"""The plug-in for SGLang. It waits until a model is loaded, and then takes over each layer that it covers."""

import logging
from typing import Any

import torch
from torch import nn

from ..._tools.configure import configure
from ..coverage import Coverage, Declined, require_tested

# Whole versions, because SGLang's layers change from one patch release to the next.
TESTED = ("0.5.16", "1.0.1")
logger = logging.getLogger("sglang.gemmsmith")


def register() -> None:
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    # SGLang sets the root logger to INFO, at which selection would report its choice for each new batch size.
    if (selection := logging.getLogger("gemmsmith")).level == logging.NOTSET:
        selection.setLevel(logging.WARNING)

    # By then the weights have their final layout and LoRA has wrapped its layers, but no graph is captured yet.
    target = "sglang.srt.model_executor.model_runner.ModelRunner.initialize"
    HookRegistry.register(target, _after_loading, HookType.AFTER)


def _after_loading(_: None, runner: Any) -> None:
    from sglang import __version__

    try:
        require_tested("SGLang", __version__, TESTED)
        if runner.device != "cuda" or torch.version.hip:  # elsewhere SGLang rearranges weights in ways of its own
            raise Declined("the model is not on an NVIDIA GPU")
        if getattr(runner, "lora_manager", None) is not None:
            raise Declined("LoRA is enabled")
    except Declined as reason:
        logger.warning("gemmsmith runs no layers; all stay on SGLang's kernels: %s", reason)
    else:
        logger.info("%s", take_over(runner.model).line())


def take_over(model: nn.Module) -> Coverage:
    """Only for a tested version: the imports here may fail with any other."""
    from sglang.srt.batch_invariant_ops import is_batch_invariant_mode_enabled
    from sglang.srt.layers.linear import LinearBase
    from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE

    from . import experts, linear

    if is_batch_invariant_mode_enabled():
        configure(batch_invariant=True)
    coverage = Coverage("SGLang")
    for layer in model.modules():
        if isinstance(layer, FusedMoE):
            coverage.attempt("expert", experts.take_over, layer)
        elif isinstance(layer, LinearBase):
            coverage.attempt("linear", linear.take_over, layer)
    return coverage
