"""vLLM 0.26: its CUTLASS kernels, and its Triton layer with the tuned tables that it ships."""

import os
from functools import partial
from types import ModuleType

import torch

from ..problems.base import BF16, BLOCK
from ..problems.dense import Gemm
from ..problems.grouped import Grouped
from ..problems.int4 import GROUP, Int4, Int4Moe
from ..problems.moe import Moe
from ..problems.router import Router
from ..timing import Call
from . import load

FUSED_MOE = "model_executor.layers.fused_moe"
SWAPPED_ROWS = 64  # up to here the grouped kernel swaps its operands, and expects N before M in its table


def _module(name: str) -> ModuleType:
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    return load(f"vllm.{name}")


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
    config, fp8_config = None, _module(f"{FUSED_MOE}.config").fp8_w8a8_moe_quant_config
    if p.gate_up_scale is not None and p.gate_up_scale.dim() == 3:
        config = fp8_config(p.gate_up_scale, p.down_scale, block_shape=[BLOCK, BLOCK])
    elif p.gate_up_scale is not None:
        config = fp8_config(
            _column(p.gate_up_scale), _column(p.down_scale), per_act_token_quant=True, per_out_ch_quant=True
        )
    layer = _module(f"{FUSED_MOE}.fused_moe").fused_experts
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
    config = _module(f"{FUSED_MOE}.config").int4_w4a16_moe_quant_config(
        w1_scale=scales[0], w2_scale=scales[1], w1_zp=points[0], w2_zp=points[1], block_shape=[0, GROUP]
    )
    return partial(_module(f"{FUSED_MOE}.fused_moe").fused_experts, p.x, *codes, p.weights, p.ids, quant_config=config)


def cutlass_moe(p: Moe) -> Call:
    experts, hidden, inner = p.down.shape
    silu = _module(f"{FUSED_MOE}.activation").MoEActivation.SILU

    def strides(size: int) -> torch.Tensor:
        return torch.full((experts,), size, dtype=torch.int64, device=p.x.device)

    layer = partial(
        _module(f"{FUSED_MOE}.experts.cutlass_moe").run_cutlass_moe_fp8,
        w1=p.gate_up,
        w2=p.down,
        topk_ids=p.ids,
        topk_weights=p.weights,
        activation=silu,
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
