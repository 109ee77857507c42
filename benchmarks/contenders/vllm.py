"""vLLM 0.26: its CUTLASS kernels, its Triton layer with its tuned tables, Machete, DeepGEMM and triton_kernels."""

import os
from functools import partial
from types import ModuleType
from typing import Any

import torch

from ..problems.base import BF16, BLOCK, FP8
from ..problems.dense import Gemm
from ..problems.four_bit import FourBit, FourBitGemm, FourBitMoe
from ..problems.grouped import Grouped
from ..problems.int4 import GROUP, Int4, Int4Moe
from ..problems.moe import Moe
from ..problems.router import Router
from ..timing import Call
from . import load

SWAPPED_ROWS = 64  # up to here the grouped kernel swaps its operands, and expects N before M in its table


def _module(name: str) -> ModuleType:
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    os.environ.setdefault("VLLM_USE_DEEP_GEMM_E8M0", "0")  # block scales stay as they are given
    return load(f"vllm.{name}")


def moe_module(name: str) -> ModuleType:
    return _module(f"model_executor.layers.fused_moe.{name}")


def activation(gpt_oss: bool = False) -> Any:
    kinds = moe_module("activation").MoEActivation
    return kinds.SWIGLUOAI if gpt_oss else kinds.SILU


def _column(scale: torch.Tensor | None) -> torch.Tensor | None:
    return None if scale is None else scale[..., None]


def quantize(x: torch.Tensor) -> Call:
    return partial(_module("_custom_ops").scaled_fp8_quant, x, use_per_token_if_dynamic=True)


def gemm(p: Gemm) -> Call:
    return partial(_module("_custom_ops").cutlass_scaled_mm, p.x, p.w.T, p.x_scale[:, None], p.w_scale[None], BF16)


def block_gemm(p: Gemm) -> Call:
    return partial(_module("_custom_ops").cutlass_scaled_mm, p.x, p.w.T, p.x_scale, p.w_scale.T, BF16)


def deep_gemm(p: Gemm) -> Call:
    """Its scales and its output are made beforehand."""
    library = _module("third_party.deep_gemm")
    x, out = (p.x, library.get_mn_major_tma_aligned_tensor(p.x_scale)), p.x.new_empty(len(p.x), len(p.w), dtype=BF16)

    def call() -> torch.Tensor:
        library.fp8_gemm_nt(x, (p.w, p.w_scale), out, disable_ue8m0_cast=True)
        return out

    return call


def grouped(p: Grouped) -> Call:
    """Its table of problems and its output are made beforehand, which favours it."""
    multiply, (_, n, k) = _module("_custom_ops").cutlass_moe_mm, p.w.shape
    all_n, all_k = torch.full_like(p.sizes, n), torch.full_like(p.sizes, k)
    outer = [all_n, p.sizes] if len(p.x) <= SWAPPED_ROWS else [p.sizes, all_n]
    table, starts = torch.stack([*outer, all_k], dim=1).int(), p.ends.long() - p.sizes
    out, x_scale = p.x.new_empty(len(p.x), n, dtype=BF16), _column(p.x_scale)

    def call() -> torch.Tensor:
        multiply(out, p.x, p.w, x_scale, p.w_scale, starts, table, all_k, all_k, all_n, True, True)
        return out

    return call


def router(p: Router) -> Call:
    """As its layer does for 16-bit logits."""
    top_k, shape = _module("_custom_ops").topk_softmax, (len(p.x), p.top_k)

    def call() -> torch.Tensor:
        weights, ids, sources = (p.x.new_empty(shape, dtype=each) for each in (torch.float32, torch.int32, torch.int32))
        top_k(weights, ids, sources, torch.nn.functional.linear(p.x, p.w), renormalize=True)
        return weights

    return call


def triton_moe(p: Moe) -> Call:
    config, fp8_config = None, moe_module("config").fp8_w8a8_moe_quant_config
    if p.gate_up_scale is not None and p.gate_up_scale.dim() == 3:
        config = fp8_config(p.gate_up_scale, p.down_scale, block_shape=[BLOCK, BLOCK])
    elif p.gate_up_scale is not None:
        config = fp8_config(
            _column(p.gate_up_scale), _column(p.down_scale), per_act_token_quant=True, per_out_ch_quant=True
        )
    layer = moe_module("fused_moe").fused_experts
    return partial(layer, p.x, p.gate_up, p.down, p.weights, p.ids, quant_config=config)


def _unsigned(w: Int4) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Codes, scales and zero points. The last are packed along N."""
    points = (8 - w.zero / w.scale).round().to(torch.uint8).mT
    return (
        w.codes.view(torch.uint8) ^ 0x88,
        w.scale.mT.contiguous(),
        (points[:, ::2] | points[:, 1::2] << 4).contiguous(),
    )


def int4_moe(p: Int4Moe) -> Call:
    """Up to six pairs an expert it runs a CUDA kernel, and Triton beyond."""
    codes, scales, points = zip(p.gate_up.prepared(_unsigned), p.down.prepared(_unsigned), strict=True)
    config = moe_module("config").int4_w4a16_moe_quant_config(
        w1_scale=scales[0], w2_scale=scales[1], w1_zp=points[0], w2_zp=points[1], block_shape=[0, GROUP]
    )
    return partial(moe_module("fused_moe").fused_experts, p.x, *codes, p.weights, p.ids, quant_config=config)


def cutlass_moe(p: Moe) -> Call:
    experts, hidden, inner = p.down.shape

    def strides(size: int) -> torch.Tensor:
        return torch.full((experts,), size, dtype=torch.int64, device=p.x.device)

    layer = partial(
        moe_module("experts.cutlass_moe").run_cutlass_moe_fp8,
        w1=p.gate_up,
        w2=p.down,
        topk_ids=p.ids,
        topk_weights=p.weights,
        activation=activation(),
        global_num_experts=experts,
        expert_map=None,
        w1_scale=_column(p.gate_up_scale),
        w2_scale=_column(p.down_scale),
        a2_scale=None,
        ab_strides1=strides(hidden),
        ab_strides2=strides(inner),
        c_strides1=strides(2 * inner),
        c_strides2=strides(hidden),
        expert_num_tokens=None,
        out_dtype=BF16,
        per_act_token=True,
        per_out_ch=True,
        use_batched_format=False,
        permute_scratch=None,
    )
    quantized, scratch_shape = quantize(p.x), (p.ids.numel(), max(2 * inner, hidden))

    def call() -> torch.Tensor:
        out, first, second = torch.empty_like(p.x), p.x.new_empty(scratch_shape), p.x.new_empty(scratch_shape)
        q, scale = quantized()
        layer(output=out, hidden_states=q, a1q_scale=scale, workspace13=first, workspace2=second)
        return out

    return call


def deep_gemm_moe(p: Moe) -> Call:
    """DeepGemmExperts at every size, though vLLM would take Triton for few tokens and for narrow experts."""
    config = moe_module("config").fp8_w8a8_moe_quant_config(p.gate_up_scale, p.down_scale, block_shape=[BLOCK, BLOCK])
    layer, silu = moe_module("experts.deep_gemm_moe").DeepGemmExperts(None, config), activation()
    quantize_groups = _module("model_executor.layers.quantization.utils.fp8_utils").per_token_group_quant_fp8
    experts, n, k = p.gate_up.shape
    shapes = layer.workspace_shapes(len(p.x), n, k, p.ids.shape[1], experts, experts, None, silu)

    def call() -> torch.Tensor:
        first, second, out = (p.x.new_empty(shape) for shape in shapes)
        x, scale = quantize_groups(p.x, BLOCK, dtype=FP8)
        routed = (p.gate_up, p.down, p.weights, p.ids, silu, experts)
        layer.apply(out, x, *routed, None, scale, None, first, second, None, False)
        return out

    return call


def _for_machete(w: FourBit) -> tuple[torch.Tensor, Any, torch.Tensor]:
    """The codes, their type and the scales."""
    kind = _module("scalar_type").scalar_types.uint4b8
    codes = _module("_custom_ops").machete_prepack_B(w.codes.view(torch.int32).T, BF16, kind, BF16)
    return codes, kind, w.scale.T.contiguous()


def machete(p: FourBitGemm) -> Call:
    codes, kind, scale = p.w.prepared(_for_machete)
    multiply = _module("_custom_ops").machete_mm
    return partial(multiply, p.x, codes, kind, b_group_scales=scale, b_group_size=p.w.format.group)


def _for_triton_kernels(w: FourBit) -> tuple[Any, Any]:
    """The codes, and a configuration that holds the scales."""
    swizzle = _module("model_executor.layers.quantization.utils.mxfp4_utils")._swizzle_mxfp4
    codes, flex, scale = swizzle(w.codes, w.stored_scale().view(torch.uint8))
    library = load("triton_kernels.matmul_ogs")  # the call above has given vLLM's copy this name
    return codes, library.PrecisionConfig(weight_scale=scale, flex_ctx=library.FlexCtx(rhs_data=flex))


def triton_kernels_moe(p: FourBitMoe) -> Call:
    """As OAITritonExperts, which starts from the top-k choices."""
    if not p.gpt_oss:
        raise ValueError("vLLM gives it only gpt-oss's activation")
    codes, precisions = zip(p.gate_up.prepared(_for_triton_kernels), p.down.prepared(_for_triton_kernels), strict=True)
    config = moe_module("config").mxfp4_w4a16_moe_quant_config(*precisions)
    layer = moe_module("experts.gpt_oss_triton_kernels_moe")

    def call() -> Any:
        routing, out = layer.make_routing_data(p.ids, p.weights, len(p.down.codes)), torch.empty_like(p.x)
        return layer.triton_kernel_fused_experts(out, p.x, *codes, *routing, p.ids.shape[1], quant_config=config)

    return call
