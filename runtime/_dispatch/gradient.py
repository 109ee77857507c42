"""Connects an operator's backward formula to autograd. A gradient that the formula does not give raises."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .namespace import define

# Takes the arguments by name, the names that need a gradient, and the gradient of each result. Beside the arguments
# is `wanted`, which has a Wanted for each of those names.
Formula = Callable[..., Mapping[str, Tensor | None]]


class Wanted(NamedTuple):
    """An input that needs a gradient. The input itself may not have been kept."""

    shape: Sequence[int]
    strides: Sequence[int]
    dtype: torch.dtype
    grad_dtype: torch.dtype | None  # that a leaf has asked for

    @property
    def transposed(self) -> bool:
        """Whether its last two dimensions lie swapped in memory. Asking a symbolic stride would add a guard."""
        return len(self.strides) > 1 and isinstance(self.strides[-2], int) and self.strides[-2] == 1

    @property
    def out_dtype(self) -> torch.dtype | None:
        """For the product that gives the gradient, so that one which is summed in float32 is never rounded."""
        return torch.float32 if self.grad_dtype == torch.float32 else None


def _refuse(upstream: Tensor, shape: Sequence[int], dtype: torch.dtype, message: str) -> Tensor:
    raise RuntimeError(message)


# An operator, because torch.compile traces the backward pass even of a model that is never trained.
_no_gradient = define(
    "no_gradient(Tensor upstream, SymInt[] shape, ScalarType dtype, str message) -> Tensor",
    _refuse,
    lambda upstream, shape, dtype, _: upstream.new_empty(shape, dtype=dtype),
)


class Gradient:
    def __init__(self, operator: str, names: Sequence[str], tensors: int, compute: Callable[..., Any]) -> None:
        """`names` are those of all arguments, of which the first `tensors` are tensors or None.

        `compute` takes the tensors and the options as two tuples, and so does `apply`, but with the tensors unpacked.
        """
        self._operator, self._inputs, self._options = operator, names[:tensors], names[tensors:]
        self.define(lambda *_: {}, saved_for=dict.fromkeys(names, ()))

        def forward(ctx: Any, *arguments: Any) -> Any:
            inputs, options = arguments[:-1], arguments[-1]
            result = compute(inputs, options)
            self._save(ctx, inputs, ctx.needs_input_grad, options, result)
            return tuple(result) if type(result) is list else result

        def backward(ctx: Any, *upstream: Any) -> Any:  # compiled autograd takes no method
            return self._backward(ctx, *upstream)

        # Eager training skips the dispatcher, which costs more than most kernels and rewords wrong arguments. It also
        # skips the Python part of Function.apply, which only serves functorch.
        members = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        function = type(f"gemmsmith_{operator}_", (torch.autograd.Function,), members)
        self.apply = super(torch.autograd.Function, function).apply  # type: ignore[misc]

    def define(
        self,
        formula: Formula,
        saved_for: Mapping[str, Collection[str]] | None = None,
        results: Mapping[str, int] | None = None,
        absent_as_zeros: bool = True,
    ) -> None:
        """An input in `saved_for` is kept only if one of those gradients is needed. `results` are kept by place.

        Without `absent_as_zeros`, the gradient of a result that nothing has used is None.
        """
        self._formula, self._saved_for, self._results = formula, saved_for or {}, results or {}
        self._absent_as_zeros, self._places = absent_as_zeros, functools.cache(self._find_places)

    def register(self, op: Any) -> None:
        def save(ctx: Any, inputs: Sequence[Any], keyword_only_inputs: Mapping[str, Any], output: Any) -> None:
            needed = tuple(each is not None and each.requires_grad for each in inputs)
            self._save(ctx, inputs, needed, [keyword_only_inputs[name] for name in self._options], output)

        torch.library.register_autograd(op, self._backward, setup_context=save)

    def _find_places(self, needed: tuple[bool, ...]) -> tuple[list[int], list[int]]:
        """Of the inputs that need a gradient, and of those to keep."""
        needs = {name: place for place, name in enumerate(self._inputs) if needed[place]}
        users = (self._saved_for.get(name, needs) for name in self._inputs)
        return list(needs.values()), [place for place, names in enumerate(users) if not needs.keys().isdisjoint(names)]

    def _save(self, ctx: Any, inputs: Sequence[Any], needed: Any, options: Sequence[Any], output: Any) -> None:
        """Every call that needs a gradient passes here, so names are looked up only in the backward pass."""
        wanted, kept = self._places(needed)
        layouts = {}
        for place in wanted:
            tensor = inputs[place]
            grad_dtype = getattr(tensor, "grad_dtype", None) if tensor.is_leaf else None  # new in torch 2.10
            layouts[place] = (tensor.shape, tensor.stride(), tensor.dtype, grad_dtype)
        for place in kept:
            # Autograd would refuse it at once, though a model that merely runs never has a backward pass.
            if inputs[place] is not None and inputs[place].is_inference():
                ctx.call = (options, layouts, kept, self._inputs[place])
                return
        ctx.call = (options, layouts, kept, None)
        ctx.save_for_backward(*[inputs[place] for place in kept], *[output[place] for place in self._results.values()])
        if not self._absent_as_zeros:
            ctx.set_materialize_grads(False)

    def _backward(self, ctx: Any, *upstream: Any) -> tuple[Tensor | None, ...]:
        if isinstance(upstream[0], list):
            upstream = tuple(upstream[0])
        options, layouts, kept, lost = ctx.call
        wanted = {self._inputs[place]: Wanted(*layout) for place, layout in layouts.items()}
        found: Mapping[str, Tensor | None] = {}
        if lost is None:
            arguments = SimpleNamespace(**dict.fromkeys(self._inputs), wanted=wanted)
            vars(arguments).update(zip(self._options, options, strict=True))
            names = [*(self._inputs[place] for place in kept), *self._results]
            vars(arguments).update(zip(names, ctx.saved_tensors, strict=True))
            if self._results and not torch.compiler.is_compiling():
                ctx.maybe_clear_saved_tensors()  # unless the graph is retained, the formula can now free them early
            found = self._formula(arguments, wanted.keys(), *upstream)
        gradients: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
        for place, (name, each) in zip(layouts, wanted.items(), strict=True):
            gradients[place] = found[name] if name in found else self._missing(name, each, upstream[0], lost)
        return tuple(gradients)

    def _missing(self, name: str, wanted: Wanted, upstream: Tensor, lost: str | None) -> Any:
        """`lost` names an input that could not be kept."""
        if lost:
            reason = f"{lost} was made in inference mode. Clone it, or make it under torch.no_grad() instead"
        else:
            reason = (
                "gradients need bfloat16 or float16 inputs, and do not reach quantized tensors or scales, or pass "
                f"through an operator that only quantizes. Detach {name} or use torch.no_grad()"
            )
        message = f"{self._operator} has no gradient for {name}: {reason}"
        return _no_gradient(upstream, wanted.shape, wanted.dtype, message)
