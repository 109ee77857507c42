"""PyTorch's own operators, which take the second operand as [K, N]."""

from functools import partial

import torch

import gemmsmith as gs

from ..problems.base import BF16, count_ids
from ..problems.dense import Gemm, Plain
from ..problems.grouped import Grouped, Wgrad
from ..problems.router import Router
from ..problems.train import Step
from ..timing import Call


def gemm(p: Gemm, fast_accum: bool = True) -> Call:
    scales = p.x_scale[:, None], p.w_scale[None]
    return partial(torch._scaled_mm, p.x, p.w.T, *scales, out_dtype=BF16, use_fast_accum=fast_accum)


def plain_gemm(p: Plain) -> Call:
    return partial(torch.nn.functional.linear, p.x, p.w)


def grouped(p: Grouped) -> Call:
    if p.x_scale is None or p.w_scale is None:
        return partial(torch._grouped_mm, p.x, p.w.mT, p.ends)
    scales = p.x_scale, p.w_scale
    return partial(torch._scaled_grouped_mm, p.x, p.w.mT, *scales, p.ends, out_dtype=BF16, use_fast_accum=True)


def wgrad(p: Wgrad) -> Call:
    # Sizes must be multiples of 8 only for an operand that is contiguous along the split, and neither is.
    return partial(torch._grouped_mm, p.dy.T, p.x, p.ends)


def router(p: Router) -> Call:
    """With our top-k, since torch needs several kernels for one."""
    return lambda: gs.route(torch.nn.functional.linear(p.x, p.w), p.top_k)[1]


def train(p: Step) -> Call:
    """The layer that transformers builds on `_grouped_mm`."""
    choices, top_k = p.ids.flatten(), p.ids.shape[1]

    def layer(x: torch.Tensor, weights: torch.Tensor, gate_up: torch.Tensor, down: torch.Tensor) -> torch.Tensor:
        order, ends = choices.argsort(), count_ids(choices, len(down)).cumsum(0, dtype=torch.int32)
        gate, up = torch._grouped_mm(x[order // top_k], gate_up.mT, ends).chunk(2, 1)
        rows = torch._grouped_mm(torch.nn.functional.silu(gate) * up, down.mT, ends)
        weighted = rows * weights.flatten()[order, None].to(BF16)
        positions = torch.empty_like(order).index_put_((order,), torch.arange(len(order), device=order.device))
        return torch.unflatten(weighted[positions], 0, (-1, top_k)).sum(1)

    return partial(p.through, layer)
