"""Who trains in FP8: gemmsmith, torchao and DeepGEMM, with bfloat16 beside them."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

import gemmsmith as gs
from gemmsmith._ops.gemm.fp8_products import weight_gradient
from gemmsmith._ops.gemm.fp8_wgrad import in_blocks
from gemmsmith._ops.quantize import row_blocks

from ..problems.base import BLOCK
from ..problems.fp8_training import DenseStep, Wgrad
from ..problems.train import Step
from ..timing import Call
from . import load


def _as_after_an_optimizer_step(call: Call, *weights: Tensor) -> Call:
    """Flips the last bit of one weight in every tile, so that each call has to quantize all weights again."""
    corners = [w.detach().view(torch.int16)[..., ::BLOCK, ::BLOCK] for w in weights]

    def step() -> Any:
        for corner in corners:
            corner.bitwise_xor_(1)
        return call()

    return step


def experts(p: Step, new_weights: bool = True) -> Call:
    call = partial(p.through, lambda x, *trained: gs.moe.experts(x, p.ids, *trained, precision="fp8"))
    return _as_after_an_optimizer_step(call, p.gate_up, p.down) if new_weights else call


def _linear(p: DenseStep) -> torch.nn.Linear:
    layer = torch.nn.Linear(p.w.shape[1], p.w.shape[0], bias=False, device="meta")
    layer.weight = torch.nn.Parameter(p.w)
    return layer


def dense(p: DenseStep) -> Call:
    layer = gs.convert(_linear(p), precision="fp8", progress=False)
    return _as_after_an_optimizer_step(partial(p.through, layer, layer.weight), p.w)


def cublas(p: DenseStep) -> Call:
    layer = _linear(p)
    return partial(p.through, layer, layer.weight)


def torchao(p: DenseStep, recipe: str) -> Call:
    """Compiled, as its manual asks. The eager form casts in many passes."""
    library = load("torchao.float8")
    layer = library.convert_to_float8_training(_linear(p), config=library.Float8LinearConfig.from_recipe_name(recipe))
    with torch._dynamo.config.patch(recompile_limit=1000):
        call = partial(p.through, torch.compile(layer, dynamic=False), layer.weight)
        call()
    return call


def wgrad(p: Wgrad) -> Call:
    out, sizes = p.new_gradient(), torch.tensor(p.sizes, device=p.x.device)
    blocks = row_blocks.cut(len(p.x), sizes)
    dy, x = (in_blocks(*each, blocks, len(sizes)) for each in ((p.dy, p.dy_scale), (p.x, p.x_scale)))
    multiply = partial(weight_gradient, dy, x, blocks, out.shape, out.dtype, shared_scales=False, accumulate=True)
    return lambda: multiply(out=out.zero_())


def deep_gemm_wgrad(p: Wgrad) -> Call:
    """It takes each group's transposed operand after that of the group before."""
    library, out = load("vllm.third_party.deep_gemm"), p.new_gradient()
    dy, x = (
        (torch.cat([codes[rows].view(torch.uint8).T.flatten() for rows in p.spans]).view(codes.dtype), scale.T)
        for codes, scale in ((p.dy, p.dy_scale), (p.x, p.x_scale))
    )
    sizes = torch.tensor(p.sizes, dtype=torch.int32, device=out.device)

    def call() -> Tensor:
        out.zero_()
        if len(p.sizes) > 1:
            library.k_grouped_fp8_gemm_nt_contiguous(dy, x, out, p.sizes, sizes, out)
        else:
            left, right = ((codes.view(len(scale), -1), scale) for codes, scale in (dy, x))
            library.fp8_gemm_nt(left, right, out[0], c=out[0], recipe=(1, 1, BLOCK), disable_ue8m0_cast=True)
        return out

    return call
