"""Makes the real call that a shape stands for, with operands that are cold in the cache, and its right answer."""

import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..._core.vocabulary import ACTIVATIONS
from ..._ops.gemm import gemm, grouped_gemm, grouped_gemm_wgrad
from ..._ops.gemm.linear import linear
from ..._ops.moe import reference
from ..._ops.moe.experts import experts
from .. import timing
from ..names import DTYPES, WEIGHTS
from .operands import Operand, activations, weights
from .shape import Shape

# Relative errors. The narrow accumulator stays under the first, and quantizing between an expert's GEMMs the second.
TOLERANCE, REQUANTIZED_TOLERANCE = 0.01, 0.06


@dataclass
class Workload:
    calls: list[timing.Call]  # which take turns; all write to `out`
    out: Tensor
    solve: Callable[[], Tensor]  # what the first call should give, in plain float32 PyTorch
    flops: float
    moved_bytes: float
    tolerance: float = TOLERANCE

    @functools.cached_property
    def answer(self) -> Tensor:
        return self.solve()

    def fault(self) -> str | None:
        """Makes the first call, and says what is wrong with its result."""
        self.out.fill_(math.nan)
        self.calls[0]()
        difference = self.out - self.answer
        overall = float(difference.norm() / self.answer.norm().clamp(min=1e-20))
        # A norm would hide one wrong element among millions.
        worst = float(difference.abs().max() / self.answer.abs().max().clamp(min=1e-20))
        if overall < self.tolerance and worst < 2 * self.tolerance:
            return None
        return f"its relative error is {overall:.3g} overall and {worst:.3g} at worst"


def _popularity(rows: int, groups: int, place: torch.device) -> Tensor:
    """Scores whose largest are a trained router's choices: mildly skewed."""
    return 0.5 * torch.randn(groups, device=place) - torch.empty(rows, groups, device=place).exponential_().log()


def _sizes(rows: int, groups: int, place: torch.device) -> Tensor:
    few = 4 * rows <= groups  # one token's choices are all different
    chosen = _popularity(1, groups, place)[0].topk(rows).indices if few else _popularity(rows, groups, place).argmax(1)
    return chosen.bincount(minlength=groups)


def _turns(stored: list[Operand], share: float, cold_bytes: float) -> list[list[Operand]]:
    """The weights of each call. One that reads only a `share` of them finds others cold in the same copy."""
    size = sum(each.nbytes for each in stored)
    copies = [stored, *([each.copy() for each in stored] for _ in range(timing.cold_copies(size, cold_bytes) - 1))]
    return list(itertools.islice(itertools.cycle(copies), timing.cold_copies(size * share, cold_bytes)))


def _result(s: Shape, shape: tuple[int, ...], place: torch.device) -> Tensor:
    name = s.out_dtype or (s.dtype if DTYPES[s.dtype].itemsize == 2 else "bf16")
    return torch.empty(shape, dtype=DTYPES.get(name, torch.float32), device=place)


def _product(s: Shape, place: torch.device, cold_bytes: float) -> Workload:
    groups = (s.groups,) if s.groups else ()
    rows = (*groups, s.m) if s.operator == "padded" else (s.m,)
    x, w, out = activations(s, rows, place), weights(s, (*groups, s.n, s.k), place), _result(s, (*rows, s.n), place)
    share = min(s.m / s.groups, 1) if s.groups and s.operator == "grouped" else 1
    turns = [own for (own,) in _turns([w], share, cold_bytes)]
    sizes = [_sizes(s.m, s.groups, place) if s.groups and s.operator == "grouped" else None for _ in turns]
    options: dict[str, Any] = {"out": out, "fast_accum": s.fast_accum}

    def call(w: Operand, sizes: Tensor | None) -> Tensor:
        if s.operator == "linear":
            return linear(x.values, w.values, w.scale, **options)
        multiply = functools.partial(grouped_gemm, group_sizes=sizes) if groups else gemm
        return multiply(x.values, w.values, x.scale, w.scale, max_sms=s.max_sms, **options)

    def solve() -> Tensor:
        if not groups:
            return x.exact() @ w.exact().T
        parts = x.exact().unbind() if sizes[0] is None else x.exact().split(sizes[0].tolist())
        return torch.cat([part @ w.exact(group).T for group, part in enumerate(parts) if len(part)]).view(out.shape)

    calls: list[timing.Call] = [functools.partial(call, *each) for each in zip(turns, sizes, strict=True)]
    return Workload(calls, out, solve, 2 * out.numel() * s.k, share * w.nbytes + x.nbytes + out.nbytes)


def _weight_gradient(s: Shape, place: torch.device, cold_bytes: float) -> Workload:
    assert s.groups
    dy, x = (Operand(torch.randn(s.m, width, dtype=DTYPES[s.dtype], device=place)) for width in (s.n, s.k))
    out, sizes = _result(s, (s.groups, s.n, s.k), place), _sizes(s.m, s.groups, place)
    calls: list[timing.Call] = [
        functools.partial(grouped_gemm_wgrad, a.values, b.values, group_sizes=sizes, out=out, max_sms=s.max_sms)
        for a, b in _turns([dy, x], 1, cold_bytes)
    ]

    def solve() -> Tensor:
        parts = (each.exact().split(sizes.tolist()) for each in (dy, x))
        return torch.stack([left.T @ right for left, right in zip(*parts, strict=True)])

    return Workload(calls, out, solve, 2 * s.m * s.n * s.k, dy.nbytes + x.nbytes + out.nbytes)


def _layer(s: Shape, place: torch.device, cold_bytes: float) -> Workload:
    assert s.groups and s.top_k
    gated, activation = s.gated is not False, s.activation or "silu"
    first, down = (weights(s, (s.groups, *each), place) for each in ((s.n * (1 + gated), s.k), (s.k, s.n)))
    x, out, share = activations(s, (s.m,), place), _result(s, (s.m, s.k), place), min(s.m * s.top_k / s.groups, 1)
    turns, shares = _turns([first, down], share, cold_bytes), torch.rand(s.m, s.top_k, device=place).softmax(1)
    ids = [_popularity(s.m, s.groups, place).topk(s.top_k).indices.int() for _ in turns]
    run = functools.partial(
        experts, activation=activation, interleaved=bool(s.interleaved), fast_accum=s.fast_accum, out=out
    )
    calls: list[timing.Call] = [
        functools.partial(run, x.values, own, shares, a.values, b.values, a.scale, b.scale)
        for (a, b), own in zip(turns, ids, strict=True)
    ]

    def solve() -> Tensor:
        answer, rows = torch.zeros(out.shape, device=place), x.exact()
        for expert in ids[0].unique().tolist():
            token, slot = (ids[0] == expert).nonzero(as_tuple=True)
            both = rows[token] @ first.exact(expert).T
            gate, up = (both[:, ::2], both[:, 1::2]) if s.interleaved else (both[:, : s.n], both[:, s.n :])
            hidden = reference.activate(gate, up if gated else None, ACTIVATIONS[activation])
            answer.index_add_(0, token, hidden @ down.exact(expert).T * shares[token, slot, None])
        return answer

    tolerance = REQUANTIZED_TOLERANCE if WEIGHTS[s.weights].quantizes_inputs else TOLERANCE
    flops = 2 * s.m * s.top_k * s.n * s.k * (2 + gated)
    return Workload(calls, out, solve, flops, share * (first.nbytes + down.nbytes), tolerance)


def workload(shape: Shape, place: torch.device, cold_bytes: float = timing.COLD_BYTES) -> Workload:
    return {"experts": _layer, "wgrad": _weight_gradient}.get(shape.operator, _product)(shape, place, cold_bytes)
