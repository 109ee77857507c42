"""Moves a layer of routed experts to gemmsmith, by changing its quantization method."""

from typing import Any

from torch import Tensor
from vllm.model_executor.layers.fused_moe.all2all_utils import maybe_make_prepare_finalize
from vllm.model_executor.layers.fused_moe.config import FusedMoEQuantConfig
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEKernel
from vllm.model_executor.layers.fused_moe.prepare_finalize.no_dp_ep import MoEPrepareAndFinalizeNoDPEPModular

from ..._core.vocabulary import TYPE_NAMES
from .. import coverage
from ..coverage import Declined
from . import hooks, weight_only
from .modular_experts import Experts, PaddedExperts, Weights, activation_options

# The methods whose weights gemmsmith reads as they are, each with the attribute that names its back end.
PLAIN_METHODS = {
    "UnquantizedFusedMoEMethod": ("unquantized_backend", None),
    "Fp8MoEMethod": ("fp8_backend", "e4m3"),
    "Fp8PerTensorOnlineMoEMethod": ("fp8_backend", "e4m3"),
    "CompressedTensorsW8A8Fp8MoEMethod": ("fp8_backend", "e4m3"),
    "ModelOptFp8MoEMethod": ("fp8_backend", "e4m3"),
    "CompressedTensorsW8A8Int8MoEMethod": ("int8_backend", "i8"),
}

# By --all2all-backend. The others pad the tokens or arrange the weights in ways of their own.
EXCHANGES = {
    "allgather_reducescatter": Experts,
    "deepep_high_throughput": Experts,
    "deepep_low_latency": PaddedExperts,
    "nixl_ep": PaddedExperts,
}


class ExpertsMethod:
    """Mixed into a quantization method, which still creates the weights and builds the modular kernel."""

    moe_kernel: Any
    is_monolithic = skip_forward_padding = has_unpadded_output = False

    def weights(self, layer: Any) -> tuple[Weights, Weights]:
        return layer.w13_weight, layer.w2_weight

    def apply(self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **shared_experts: Any) -> Any:
        kernel, weight_input = self.moe_kernel, layer.apply_router_weight_on_input
        if type(kernel.prepare_finalize) is MoEPrepareAndFinalizeNoDPEPModular:
            # Nothing is exchanged. Going round vLLM's steps saves a copy, and lets a few tokens stay unquantized.
            return kernel.fused_experts.run(
                x, topk_ids, topk_weights, *self.weights(layer), expert_map=layer.expert_map, weight_input=weight_input
            )
        return kernel.apply(
            x,
            *self.weights(layer),
            topk_weights,
            topk_ids,
            activation=layer.activation,
            global_num_experts=layer.global_num_experts,
            expert_map=layer.expert_map,
            apply_router_weight_on_input=weight_input,
            **shared_experts,
        )


class PackedExpertsMethod(ExpertsMethod):
    """Mixed into a weight-only method, which then only creates the parameters that the checkpoint is loaded into."""

    moe: Any
    experts_cls: type[Experts]
    read: weight_only.Reader

    def weights(self, layer: Any) -> tuple[Weights, Weights]:
        return self.packed

    def get_fused_moe_quant_config(self, layer: Any) -> Any:
        """To vLLM the layer is unquantized, so that it exchanges tokens in 16 bits."""
        biases = (getattr(layer, name, None) for name in ("w13_bias", "w2_bias"))
        return FusedMoEQuantConfig.make(**dict(zip(("w1_bias", "w2_bias"), biases, strict=True)))

    def process_weights_after_loading(self, layer: Any) -> None:
        sources = (weight_only.Projection(layer, prefix) for prefix in ("w13_", "w2_"))
        gate_up, down = (source.replace_with(self.read(source, self.moe.in_dtype)) for source in sources)
        self.packed = gate_up, down
        if self.moe_kernel is not None:  # a reload, after which vLLM puts the first biases back
            return
        self.moe_quant_config = quant = self.get_fused_moe_quant_config(layer)
        exchange = maybe_make_prepare_finalize(self.moe, quant, hooks.routing_tables(layer), allow_new_interface=True)
        padding = {}
        if self.experts_cls is PaddedExperts:
            padding = {
                "max_num_tokens": exchange.max_num_tokens_per_rank(),
                "num_dispatchers": exchange.num_dispatchers(),
            }
        self.moe_kernel = FusedMoEKernel(exchange, self.experts_cls(self.moe, quant, **padding))


def take_over(runner: Any) -> None:
    layer, config = runner.routed_experts, runner.moe_config
    method = layer.quant_method
    name = type(method).__name__
    if config.moe_backend != "auto":
        raise Declined(f"--moe-backend is {config.moe_backend}")
    if type(runner).__name__ not in ("MoERunner", "TransformersMoERunner") or hooks.wants_unsummed_rows(config):
        raise Declined("the model runs its experts in a way of its own")
    activation_options(config)
    experts_class = _experts_class(config.moe_parallel_config)

    # 0.26 leaves the activations of int8 experts in 16 bits, and the plug-in is to be no less accurate.
    widened = name == "CompressedTensorsW8A8Int8MoEMethod" and not method.get_fused_moe_quant_config(layer).quant_dtype
    if name in PLAIN_METHODS and not widened:
        backend, w_dtype = PLAIN_METHODS[name]
        # 0.36 divides the checkpoint's blocks if a rank's slice would end inside one.
        block = getattr(method, "moe_block_shape", None) or getattr(method, "weight_block_size", None)
        coverage.require_known_blocks(block)
        if config.intermediate_size_per_partition != config.intermediate_size_per_partition_unpadded:
            raise Declined("the weights have padding that only vLLM's back end clears")
        coverage.require_gpu_kernels(w_dtype or TYPE_NAMES[config.in_dtype], bool(block))
        # vLLM arranges the weights for its back end, and leaves them alone for Triton.
        setattr(method, backend, type(getattr(method, backend)).TRITON)
        hooks.mix_in(method, ExpertsMethod)
    else:
        method.read = weight_only.reader_for(method)
        hooks.mix_in(method, PackedExpertsMethod)
    method.experts_cls = experts_class


def _experts_class(parallel: Any) -> type[Experts]:
    if not parallel.use_all2all_kernels:
        return Experts
    if parallel.all2all_backend not in EXCHANGES:
        raise Declined(f"gemmsmith cannot take tokens from {parallel.all2all_backend}")
    return EXCHANGES[parallel.all2all_backend]
