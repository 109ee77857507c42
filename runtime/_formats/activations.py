"""The activations and their gradients in PyTorch. Each is a row of codegen/vocabulary.py and a class here."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from .._core import checks
from .._core.vocabulary import ACTIVATIONS, Activation

Gradients = tuple[Tensor, Tensor | None]  # of gate and of up


class Formula(ABC):
    """`f(gate) * up`, or `f(gate)` where there is no up projection."""

    def __init__(self, activation: Activation) -> None:
        self.activation = activation

    @abstractmethod
    def apply(self, gate: Tensor, up: Tensor | None) -> Tensor:
        """Takes and returns float32."""

    @abstractmethod
    def gradients(self, gate: Tensor, up: Tensor | None, dy: Tensor, kernel: Callable[..., Tensor]) -> Gradients:
        """The gradients of gate and up, in their type. `kernel(gate, up)` runs the activation itself, in one pass."""


class _Unclamped(Formula):
    """Its elementwise steps round as they do in torch's own backward pass."""

    @abstractmethod
    def function(self, gate: Tensor) -> Tensor: ...

    @abstractmethod
    def backward(self, dy: Tensor, gate: Tensor) -> Any: ...

    def apply(self, gate: Tensor, up: Tensor | None) -> Tensor:
        return self.function(gate) if up is None else self.function(gate) * up

    def gradients(self, gate: Tensor, up: Tensor | None, dy: Tensor, kernel: Callable[..., Tensor]) -> Gradients:
        if up is None:
            return self.backward(dy, gate), None
        return self.backward(dy * up, gate), kernel(gate, dy)


class Silu(_Unclamped):
    def function(self, gate: Tensor) -> Tensor:
        return functional.silu(gate)

    def backward(self, dy: Tensor, gate: Tensor) -> Any:
        return torch.ops.aten.silu_backward(dy, gate)


class Gelu(_Unclamped):
    approximate = "none"

    def function(self, gate: Tensor) -> Tensor:
        return functional.gelu(gate, approximate=self.approximate)

    def backward(self, dy: Tensor, gate: Tensor) -> Any:
        return torch.ops.aten.gelu_backward(dy, gate, approximate=self.approximate)


class GeluTanh(Gelu):
    approximate = "tanh"


class Relu(_Unclamped):
    def function(self, gate: Tensor) -> Tensor:
        return gate.relu()

    def backward(self, dy: Tensor, gate: Tensor) -> Any:
        return torch.ops.aten.threshold_backward(dy, gate, 0)


class Relu2(_Unclamped):
    def function(self, gate: Tensor) -> Tensor:
        return gate.relu().square()

    def backward(self, dy: Tensor, gate: Tensor) -> Any:
        return torch.ops.aten.threshold_backward(dy * gate * 2, gate, 0)


class _Clamped(Formula):
    """`g * sigmoid(alpha * g) * (clamp(up, -limit, limit) + up_offset)`, with `g = min(gate, limit)`."""

    up_offset: ClassVar[int]

    def __init__(self, activation: Activation) -> None:
        assert activation.limit is not None
        self.alpha, self.limit = 1 if activation.alpha is None else activation.alpha, activation.limit

    def _up_factor(self, up: Tensor) -> Tensor:
        return up.clamp(-self.limit, self.limit) + self.up_offset

    def apply(self, gate: Tensor, up: Tensor | None) -> Tensor:
        capped = gate.clamp(max=self.limit)
        result = capped * (self.alpha * capped).sigmoid()
        return result if up is None else result * self._up_factor(up)

    def gradients(self, gate: Tensor, up: Tensor | None, dy: Tensor, kernel: Callable[..., Tensor]) -> Gradients:
        dtype, gate = gate.dtype, gate.float()
        capped = gate.clamp(max=self.limit)
        sigmoid = (self.alpha * capped).sigmoid()
        d_gate = (dy * sigmoid * (1 + self.alpha * capped * (1 - sigmoid))).where(gate <= self.limit, 0)
        if up is None:
            return d_gate.to(dtype), None
        up = up.float()
        d_up = (dy * capped * sigmoid).where(up.abs() <= self.limit, 0)
        return (d_gate * self._up_factor(up)).to(dtype), d_up.to(dtype)


class SwigluClamped(_Clamped):
    """The activation of gpt-oss."""

    up_offset = 1


class SiluClamped(_Clamped):
    """The activation of DeepSeek-V4."""

    up_offset = 0


def formula_of(activation: Activation) -> Formula:
    return _FORMULAS[activation.name](activation)


def checked_activation(name: Any, alpha: Any = None, limit: Any = None) -> Activation:
    """The activation that a caller's arguments describe, with the defaults of the constants that they leave out."""
    checks.choice("activation", name, ACTIVATIONS)
    given: dict[str, Any] = {}
    for constant, value in (("alpha", alpha), ("limit", limit)):
        if value is not None:
            takers = [each.name for each in ACTIVATIONS.values() if getattr(each, constant) is not None]
            checks.only_for(takers, name, **{constant: value})
            given[constant] = checks.number(constant, value)
    if limit is not None and limit <= 0:
        raise ValueError(f"limit must be above zero, not {limit}")
    return ACTIVATIONS[name]._replace(**given)


# "gelu_tanh" is the class GeluTanh, as it is in C++. A row without its class fails here, on import.
_FORMULAS: dict[str, type[Formula]] = {name: globals()[name.title().replace("_", "")] for name in ACTIVATIONS}
