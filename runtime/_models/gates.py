"""Finds out which of our activations an expert module computes between its projections, by running it on numbers.

The probe runs on a twin of the module that has its class and its settings but no tensors. So it works on the meta
device, its result can be cached by value, and `torch.compile` guards on the settings and not on the module.
"""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn import Module

from .._core.vocabulary import ACTIVATIONS, Activation
from .._formats.activations import formula_of
from .twins import Description, Snapshot, constant_when_compiled, describe, twin_of

Function = Callable[[Tensor, Tensor], Tensor]  # of the gate and the up projection

FAR = 2.0**16  # past any value that float16 holds, and so past any limit that matters
NEAR = 0.25  # below any limit
SAMPLES = 4096
TOLERANCE = 2e-5  # above float32's rounding, and below the 5e-4 by which the two GELUs differ


class Gate(NamedTuple):
    activation: str
    interleaved: bool
    alpha: float | None
    limit: float | None


def gate_of(module: Module, method: str, gated: bool, inner: int) -> Gate | None:
    """None if our layer lacks what `module.<method>` computes, or if that needs a tensor of the module's."""
    if method == "_apply_gate" and method in module.__dict__:
        return None  # a replacement that is bound to this very module
    question = (method, gated, inner)
    if torch.compiler.is_dynamo_compiling():
        found = _constant_gate(describe(module), *question)
        return None if found is None else Gate(*found)
    last = _LAST.get(module)
    if last is None or last[0] != question or not last[1].fits(module):
        description = describe(module)
        last = _LAST[module] = question, Snapshot(module, description), _cached_gate(description, *question)
    return last[2]


_LAST: WeakKeyDictionary[Module, tuple[tuple[str, bool, int], Snapshot, Gate | None]] = WeakKeyDictionary()


@constant_when_compiled
def _constant_gate(description: Description, method: str, gated: bool, inner: int) -> tuple[Any, ...] | None:
    found = _cached_gate(description, method, gated, inner)
    return None if found is None else tuple(found)


@lru_cache(maxsize=1024)
def _cached_gate(description: Description, method: str, gated: bool, inner: int) -> Gate | None:
    # A new thread is free of the caller's fake tensors, default device, autocast and tracers.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(_identify, description, method, gated, inner).result()


def _identify(description: Description, method: str, gated: bool, inner: int) -> Gate | None:
    gate, up = _samples(max(inner, 1))
    for interleaved in (False, True)[: 1 + gated]:

        def function(gate: Tensor, up: Tensor, interleaved: bool = interleaved) -> Tensor:
            both = torch.stack((gate, up), -1 if interleaved else -2).flatten(1) if gated else gate.clone()
            result: Tensor = getattr(twin_of(description), method)(both)
            return result.double()

        try:
            actual, constants = function(gate, up), _constants(function, gate[:1], gated)
        except (AttributeError, IndexError, RuntimeError, TypeError, ValueError):
            return None  # it needs more than the twin has
        for activation in _candidates(*constants):
            expected = formula_of(activation).apply(gate, up if gated else None)
            # Errors of the activation grow with the factor that the up projection gives it.
            slack = TOLERANCE * (expected.abs() + (up.abs().clamp(max=activation.limit or FAR) + 1 if gated else 1))
            if actual.shape == expected.shape and bool(((actual - expected).abs() <= slack).all()):
                return Gate(activation.name, interleaved, activation.alpha, activation.limit)
    return None


def _samples(inner: int) -> tuple[Tensor, Tensor]:
    """Pairs of both signs, with sizes from 1 / FAR to FAR and many near 1, where activations bend."""
    shape = (2, math.ceil(SAMPLES / inner), inner)
    normal, exponent = torch.randn((2, *shape), generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    values = (normal * torch.exp2(5 * exponent)).clamp(-FAR, FAR)
    values[0].view(-1)[:4] = torch.tensor([FAR, FAR, -FAR, -FAR])
    values[1].view(-1)[:4] = torch.tensor([FAR, -FAR, FAR, -FAR])
    return values[0], values[1]


def _constants(function: Function, row: Tensor, gated: bool) -> tuple[float, float]:
    """The alpha and the limit that the function has if it is a clamped activation."""

    def at(gate: float, up: float = 0) -> Tensor:
        return function(torch.full_like(row, gate), torch.full_like(row, up)).flatten()[0]

    if gated:  # it is linear in the up projection as far as the limit
        slope = (at(NEAR, NEAR) - at(NEAR, -NEAR)) / (2 * NEAR)
        alpha, limit = (slope / NEAR).logit() / NEAR, (at(NEAR, FAR) - at(NEAR, -FAR)) / (2 * slope)
    else:
        alpha, limit = (at(NEAR) / NEAR).logit() / NEAR, (top := at(FAR))
        for _ in range(32):  # solves limit * sigmoid(alpha * limit) = top
            limit = top / (alpha * limit).sigmoid()
    return float(f"{alpha.item():.6g}"), float(f"{limit.item():.6g}")


def _candidates(alpha: float, limit: float) -> list[Activation]:
    """The plain activations come first, since a clamped one with a vast limit is the same."""
    plain = [each for each in ACTIVATIONS.values() if each.limit is None]
    if not (math.isfinite(alpha) and 0 < limit < math.inf):
        return plain
    clamped = (each for each in ACTIVATIONS.values() if each.limit is not None)
    return plain + [each._replace(alpha=None if each.alpha is None else alpha, limit=limit) for each in clamped]
