"""SonicMoE, without its router. It tunes its kernels in the first call of each shape."""

from functools import partial

import torch
from torch import Tensor

from ..problems.train import Step
from ..timing import Call
from . import load


def train(p: Step) -> Call:
    """It is given the interleaved weights that it prefers."""
    functional, swiglu = load("sonicmoe.functional"), load("sonicmoe.enums").ActivationType.SWIGLU
    (tokens, top_k), pairs, experts = p.ids.shape, p.ids.numel(), len(p.down)

    def layer(x: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
        sizes, starts = p.ids.new_empty(experts), p.ids.new_empty(experts + 1)
        orders = [p.ids.new_empty(pairs) for _ in range(3)]
        functional.TC_topk_router_metadata_triton(p.ids, experts, sizes, starts, *orders)
        shared = (top_k, *orders, None, False, swiglu)
        first, second = gate_up.permute(1, 2, 0), down.permute(1, 2, 0)
        hidden, both = functional._UpProjection.apply(x, first, None, starts, pairs, *shared, False, False)
        y: Tensor = functional._DownProjection.apply(hidden, both, second, None, weights, starts, tokens, *shared)
        return y

    interleaved = torch.stack(p.gate_up.chunk(2, 1), 2).flatten(1, 2)
    return partial(p._replace(gate_up=interleaved).through, layer, interleaved=True)
