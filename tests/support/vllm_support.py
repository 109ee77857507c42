"""What the tests of the vLLM plug-in do to a model, on the CPU and on a GPU alike."""

import json
from pathlib import Path


def register_class(name):
    """Hands vLLM a model's class. Given only its name, vLLM would start another process to inspect it."""
    from vllm import ModelRegistry

    ModelRegistry.register_model(name, ModelRegistry.models[name].load_model_cls())


def register_model(folder):
    register_class(*json.loads((Path(folder) / "config.json").read_text())["architectures"])


def expert_layers(model):
    return [module.routed_experts for module in model.modules() if hasattr(module, "routed_experts")]


def erase_projections(model):
    for name, parameter in model.named_parameters():
        if "proj" in name or "experts.w" in name:
            parameter.data.zero_()


def pretend_an_exchange(model, mode, tokens):
    """Has one rank take the steps of several: vLLM quantizes the tokens, and in the mode "padded" sorts them."""
    from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEKernel
    from vllm.model_executor.layers.fused_moe.prepare_finalize.batched import BatchedPrepareAndFinalize

    from gemmsmith._serving.vllm.modular_experts import PaddedExperts

    for layer in expert_layers(model):
        method = layer.quant_method
        if mode == "padded":
            exchange = BatchedPrepareAndFinalize(tokens, layer.local_num_experts, num_dispatchers=1, rank=0)
            experts = PaddedExperts(method.moe, method.moe_quant_config, max_num_tokens=tokens, num_dispatchers=1)
        else:
            exchange = type("Exchange", (type(method.moe_kernel.prepare_finalize),), {})()
            experts = method.moe_kernel.fused_experts
        method.moe_kernel = FusedMoEKernel(exchange, experts)
