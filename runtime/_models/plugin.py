"""Our entries in transformers' registries."""

from functools import cache
from typing import Any, NoReturn

import transformers
from packaging.version import Version

from . import experts_forward, parameter_count, transformers_experts, tree
from .expert_modules import options_of
from .metadata import METHOD

OLDEST = "5.7"  # earlier releases accept only their own implementations


def _refuse_fp8_experts(*_: Any, **__: Any) -> NoReturn:
    raise ValueError(
        "experts_implementation='gemmsmith' cannot run transformers' own FP8 experts: load the checkpoint with "
        "gemmsmith.transformers.from_pretrained"
    )


@cache
def register() -> None:
    if Version(transformers.__version__) < Version(OLDEST):
        raise ImportError(f"gemmsmith needs transformers {OLDEST} or later, not {transformers.__version__}")
    from transformers.integrations.finegrained_fp8 import ALL_FP8_EXPERTS_FUNCTIONS
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS
    from transformers.quantizers.auto import register_quantization_config, register_quantizer

    from .quantizer.config import GemmsmithConfig
    from .quantizer.quantizer import _Quantizer

    ALL_EXPERTS_FUNCTIONS.register(METHOD, experts_forward.forward)
    # A name in either registry passes for both, and would fail in the other as an unknown key.
    ALL_FP8_EXPERTS_FUNCTIONS.register(METHOD, _refuse_fp8_experts)
    register_quantization_config(METHOD)(GemmsmithConfig)
    register_quantizer(METHOD)(_Quantizer)
    parameter_count.install()


def switch_experts(model: Any) -> None:
    """Moves all of transformers' own expert modules to our kernels, on the weights that they have."""
    register()
    for name, module in list(model.named_modules()):
        if transformers_experts.is_llama4(module):
            options_of(module, name)  # refuses an activation that we lack
            tree.route_llama4(model, name)
        elif transformers_experts.is_experts(module):
            module.config._experts_implementation = METHOD
