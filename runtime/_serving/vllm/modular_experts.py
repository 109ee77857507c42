"""gemmsmith's experts behind vLLM's modular interface, between its exchanges of tokens."""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEActivationFormat, FusedMoEExpertsModular
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import (
    TopKWeightAndReduceDelegate,
    TopKWeightAndReduceNoOP,
)

from ... import moe
from ..._formats.packed_weight import PackedWeight
from ..._ops.gemm import grouped_gemm
from ..._ops.quantize import quantize_blockwise, quantize_rowwise
from ..coverage import Declined

Weights = Tensor | PackedWeight


def activation_options(config: Any) -> dict[str, Any]:
    """The keywords of `moe.experts` for a FusedMoEConfig. Whether there is a gate follows from the weights' shapes."""
    name, limit = config.activation.value, config.swiglu_limit
    if name == "swigluoai":  # vLLM fixes its constants, which are our defaults
        return {"activation": "swiglu_clamped", "interleaved": True}
    if name == "swigluoai_uninterleave" and limit is not None and config.swiglu_beta == 1:
        return {"activation": "swiglu_clamped", "alpha": float(config.swiglu_alpha or 1), "limit": float(limit)}
    if config.swiglu_alpha in (None, 1) and not config.swiglu_beta:
        if name == "silu" and limit is not None:
            return {"activation": "silu_clamped", "limit": float(limit)}
        if limit is None and (plain := name.removesuffix("_no_mul")) in ("silu", "gelu", "gelu_tanh", "relu2"):
            return {"activation": plain}
    raise Declined(f"gemmsmith lacks the activation {name}" + ("" if limit is None else " with these constants"))


class Experts(FusedMoEExpertsModular):  # type: ignore[misc]
    """For tokens that arrive as `[T, H]` with their routing."""

    def __init__(self, moe_config: Any, quant_config: Any, **padding: int) -> None:
        super().__init__(moe_config, quant_config, **padding)
        self.options = activation_options(moe_config)

    # vLLM's oracles ask these of the classes on their own lists. The plug-in has decided before it installs this one.
    _supports_current_device = _supports_no_act_and_mul = _supports_quant_scheme = staticmethod(lambda *_: True)
    _supports_activation = _supports_parallel_config = _supports_batch_invariance = staticmethod(lambda *_: True)

    @staticmethod
    def activation_format() -> Any:
        return FusedMoEActivationFormat.Standard

    @property
    def expects_unquantized_inputs(self) -> bool:
        """Tokens with scales of their own cross the network in 8 bits."""
        return not (self.per_act_token_quant or self.block_shape)

    def finalize_weight_and_reduce_impl(self) -> Any:
        return TopKWeightAndReduceNoOP()

    def workspace_shapes(self, M: int, N: int, K: int, *_: Any, **__: Any) -> tuple[tuple[int, ...], ...]:
        return (0,), (0,), (M, K)

    def run(self, x: Tensor, ids: Tensor, weights: Tensor, gate_up: Weights, down: Weights, **options: Any) -> Tensor:
        quant = self.quant_config
        return moe.experts(
            x,
            ids,
            weights,
            gate_up,
            down,
            quant.w1_scale,
            quant.w2_scale,
            gate_up_bias=quant.w1_bias,
            down_bias=quant.w2_bias,
            gate_up_input_scale=quant.a1_scale,
            down_input_scale=quant.a2_scale,
            **self.options,
            **options,
        )

    def apply(
        self,
        output: Tensor,
        hidden_states: Tensor,
        w1: Weights,
        w2: Weights,
        topk_weights: Tensor,
        topk_ids: Tensor,
        expert_map: Tensor | None,
        a1q_scale: Tensor | None,
        apply_router_weight_on_input: bool,
        **_: Any,
    ) -> None:
        if apply_router_weight_on_input:  # vLLM has done so before the exchange
            topk_weights = torch.ones_like(topk_weights)
        self.run(hidden_states, topk_ids, topk_weights, w1, w2, expert_map=expert_map, x_scale=a1q_scale, out=output)


class PaddedExperts(Experts):
    """For rows that arrive as `[E, M, H]` with a count for each expert, as from DeepEP's low-latency mode and NIXL."""

    @staticmethod
    def activation_format() -> Any:
        return FusedMoEActivationFormat.BatchedExperts

    @property
    def expects_unquantized_inputs(self) -> bool:
        return False  # these exchanges cannot leave the quantizing to us

    def finalize_weight_and_reduce_impl(self) -> Any:
        return TopKWeightAndReduceDelegate()

    def workspace_shapes(
        self, M: int, N: int, K: int, topk: int, global_num_experts: int, local_num_experts: int, *_: Any
    ) -> tuple[tuple[int, ...], ...]:
        return (0,), (local_num_experts, M, N), (local_num_experts, M, K)

    def apply(  # type: ignore[override]
        self,
        output: Tensor,
        hidden_states: Tensor,
        w1: Weights,
        w2: Weights,
        a1q_scale: Tensor | None,
        workspace2: Tensor,
        expert_tokens_meta: Any,
        **_: Any,
    ) -> None:
        sizes, (experts, rows, _hidden) = expert_tokens_meta.expert_num_tokens, hidden_states.shape

        def multiply(x: Tensor, x_scale: Tensor | None, w: Weights, w_scale: Tensor, bias: Tensor, out: Tensor) -> None:
            if x_scale is None and isinstance(w, Tensor) and w.itemsize == 1:
                if self.block_shape:
                    x, x_scale = quantize_blockwise(x)
                else:
                    x, x_scale = quantize_rowwise(x, dtype=w.dtype, valid_rows=sizes)
            grouped_gemm(x, w, x_scale, w_scale, group_sizes=sizes, bias=bias, out=out)

        if a1q_scale is not None and not self.block_shape:  # one for each row, for each expert, or in all
            a1q_scale = a1q_scale.expand(experts, rows, 1)[..., 0]
        multiply(hidden_states, a1q_scale, w1, self.w1_scale, self.w1_bias, workspace2)

        first, options = workspace2.flatten(0, 1), dict(self.options)
        if options.pop("interleaved", False):
            halves: Any = (first[:, 0::2], first[:, 1::2])
        else:
            halves = first.chunk(2, dim=1) if self.moe_config.is_act_and_mul else (first,)
        inner = moe.activate(*halves, **options).unflatten(0, (experts, rows))
        multiply(inner, None, w2, self.w2_scale, self.w2_bias, output)
