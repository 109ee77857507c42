"""Connects an operator's backward formula to autograd. A gradient that the formula does not give raises."""

from collections.abc import Callable, Collection, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from .namespace import define

# Takes the arguments by name, the names that need a gradient, and the gradient of each result. Beside the arguments
# is `transposed`, which says for each of those names whether its last two dimensions lie swapped in memory.
Formula = Callable[..., Mapping[str, Tensor | None]]


def _refuse(upstream: Tensor, shape: Sequence[int], dtype: torch.dtype, message: str) -> Tensor:
    raise RuntimeError(message)


# An operator, because torch.compile traces the backward pass even of a model that is never trained.
_no_gradient = define(
    "no_gradient(Tensor upstream, SymInt[] shape, ScalarType dtype, str message) -> Tensor",
    _refuse,
    lambda upstream, shape, dtype, _: upstream.new_empty(shape, dtype=dtype),
)


def _is_transposed(tensor: Tensor) -> bool:
    strides = tensor.stride()[-2:]
    return len(strides) == 2 and isinstance(strides[0], int) and strides[0] == 1  # asking a symbol would add a guard


class Gradient:
    def __init__(self, operator: str, names: Sequence[str], tensors: int, compute: Callable[..., Any]) -> None:
        """`names` are those of all arguments, of which the first `tensors` are tensors or None."""
        self._operator, self._names, self._tensors = operator, names, tensors
        self.define(lambda *_: {}, saved_for=dict.fromkeys(names, ()))

        def forward(ctx: Any, *arguments: Any) -> Any:
            result = compute(*arguments)
            self._save(ctx, arguments, result)
            return tuple(result) if isinstance(result, list) else result

        # Eager training skips the dispatcher, which costs more than most kernels and rewords wrong arguments.
        members = {"forward": staticmethod(forward), "backward": staticmethod(self._backward)}
        self.apply = type(f"gemmsmith_{operator}_", (torch.autograd.Function,), members).apply  # type: ignore[attr-defined]

    def define(
        self,
        formula: Formula,
        saved_for: Mapping[str, Collection[str]] | None = None,
        results: Mapping[str, int] | None = None,
    ) -> None:
        """An input in `saved_for` is kept only if one of those gradients is needed. `results` are kept by place."""
        self._formula, self._saved_for, self._results = formula, saved_for or {}, results or {}

    def register(self, op: Any) -> None:
        def save(ctx: Any, inputs: Sequence[Any], keyword_only_inputs: Mapping[str, Any], output: Any) -> None:
            self._save(ctx, (*inputs, *(keyword_only_inputs[name] for name in self._names[self._tensors :])), output)

        torch.library.register_autograd(op, self._backward, setup_context=save)

    def _save(self, ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        tensors = dict(zip(self._names, inputs[: self._tensors], strict=False))
        ctx.options = dict(zip(self._names[self._tensors :], inputs[self._tensors :], strict=True))
        ctx.needs = {
            name: (tensor.shape, tensor.dtype)
            for name, tensor in tensors.items()
            if tensor is not None and tensor.requires_grad
        }
        ctx.transposed = {name: _is_transposed(tensors[name]) for name in ctx.needs}
        for name, users in self._saved_for.items():
            if name in tensors and ctx.needs.keys().isdisjoint(users):
                tensors[name] = None
        tensors |= {name: output[place] for name, place in self._results.items()}
        ctx.saved_names = list(tensors)
        ctx.save_for_backward(*tensors.values())

    def _backward(self, ctx: Any, *upstream: Any) -> tuple[Tensor | None, ...]:
        if isinstance(upstream[0], list):
            upstream = tuple(upstream[0])
        saved = dict(zip(ctx.saved_names, ctx.saved_tensors, strict=True))
        arguments = SimpleNamespace(**saved, **ctx.options, transposed=ctx.transposed)
        found = dict(self._formula(arguments, ctx.needs.keys(), *upstream))
        for name, (shape, dtype) in ctx.needs.items():
            if name not in found:
                message = (
                    f"{self._operator} has no gradient for {name}: gradients need bfloat16 or float16 operands, and "
                    "do not pass through quantization or a PackedWeight, or reach their scales. "
                    f"Detach {name} or use torch.no_grad()"
                )
                found[name] = _no_gradient(upstream[0], shape, dtype, message)
        return tuple(found[name] if name in ctx.needs else None for name in self._names[: len(ctx.needs_input_grad)])
