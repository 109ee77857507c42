"""How a call reaches its operator's plan: directly, through autograd, or through torch's dispatcher."""

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch._C import (
    _are_functorch_transforms_active,
    _is_any_autocast_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
    is_grad_enabled,
)
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling, is_exporting
from torch.utils.flop_counter import register_flop_formula

from .._core.plan import Planner, Tensors, argument_names, call, listed, require_dense
from .dtensor import Arguments, Dimensions, is_dtensor, run_sharded
from .fake import check_on_stand_ins
from .gradient import Formula, Gradient
from .namespace import PLAIN, by_name, define

Layout = tuple[tuple[int, ...], torch.dtype]
# Stands in for an operator in a call that needs a gradient. It takes the inputs and the options, and may return None.
Training = Callable[[Tensors, tuple[Any, ...]], Any]


def _is_exporting() -> bool:
    return is_exporting()


# Dynamo in torch 2.11 traces `is_exporting` as true in every compilation, so it must call this instead. The mark is
# that of torch.compiler.assume_constant_result, which would import all of Dynamo.
vars(_is_exporting)["_dynamo_marked_constant"] = True


class Operator:
    """Registers `gemmsmith::<name>`, which returns new tensors, and `<name>_out`, which writes to the caller's.

    Exported programs hold the tensors by position and the options by name. So a new input goes last, and every new
    argument has a default.

    Args:
        planner: takes the inputs, the outputs and the options, in that order and under the schema's names.
        inputs, options: those parts of the schema.
        outputs: the names of the tensors to write to. Without any there is no `<name>_out`.
        results: gives each result's shape and type from the checked arguments. None if the operator only writes.
        returns: that part of the schema. `Tensor[]` is for results whose number depends on the arguments.
        reverse: the registered form returns its results last first. opcheck cannot differentiate an operator whose
            first result holds integers.
        operands: the inputs that autocast narrows if they are float32.
    """

    def __init__(
        self,
        name: str,
        planner: Planner,
        *,
        inputs: str,
        options: str = "",
        outputs: Sequence[str] = ("out",),
        results: Callable[[Any], Sequence[Layout]] | None,
        returns: str = "Tensor",
        reverse: bool = False,
        operands: Sequence[str] = (),
    ) -> None:
        self.name, self.planner, self._results, self._returns = name, planner, results, returns
        self._inputs, self._outputs, self._step = inputs.count(",") + 1, len(outputs), -1 if reverse else 1
        self._no_outs = (None,) * self._outputs
        arguments = f"{inputs}, *, {options}" if options else inputs
        self._names = [argument.name for argument in torch._C.parse_schema(f"{name}({arguments}) -> ()").arguments]
        declared = [*self._names[: self._inputs], *outputs, *self._names[self._inputs :]]
        if argument_names(planner)[: len(declared)] != declared:
            raise TypeError(f"the planner of {name} must take {', '.join(declared)}")
        self._tensor_names = declared[: self._inputs + self._outputs]
        self._operands = tuple(map(self._names.index, operands))
        self._dimensions: Callable[[Any], Dimensions] | None = None
        self._gradient = Gradient(name, self._names, self._inputs, self._compute_directly)
        if outputs:
            written = ", ".join(f"Tensor(a{i}!){'?' if i else ''} {each}" for i, each in enumerate(outputs))
            self._writing = define(
                f"{name}_out({written}, {arguments}) -> ()", self._write, self._fake_write, self._write_directly
            )
        if results:
            self._pure = define(
                f"{name}({arguments}) -> {returns}", self._compute, self._fake_compute, self._compute_directly
            )
            self._gradient.register(self._pure)

    def differentiate(self, formula: Formula, **saving: Any) -> None:
        self._gradient.define(formula, **saving)

    def describe(
        self, dimensions: Callable[[Any], Dimensions] | None = None, flops: Callable[[Any], int] | None = None
    ) -> None:
        """Both take the arguments by name. `dimensions` serves DTensors, and `flops` torch's FlopCounterMode."""
        self._dimensions = dimensions
        if flops:
            for op in (self._pure, self._writing) if self._outputs else (self._pure,):
                register_flop_formula(op.overloadpacket, get_raw=True)(by_name(op, flops))

    def run(self, tensors: Tensors, options: tuple[Any, ...], training: Training | None = None) -> Any:
        """Every eager call passes here, so rare cases that planning refuses anyway are told apart only after it."""
        if is_dynamo_compiling() or _len_torch_dispatch_stack() or _is_tracing() or forward_ad._current_level >= 0:
            return self._through_torch(tensors, options, training, eager=False)
        recording, recorded = is_grad_enabled(), False
        for tensor in tensors:
            if tensor is not None:
                if type(tensor) not in PLAIN:
                    return self._through_torch(tensors, options, training, eager=self._has_memory(tensors))
                if recording and tensor.requires_grad:
                    recorded = True
        if recorded:
            if self._is_usual(tensors):
                return self._record(tensors[: self._inputs], options, training)
            return self._through_torch(tensors, options, training, eager=self._has_memory(tensors))
        try:
            return call(self.planner, tensors, options)
        except (TypeError, ValueError, RuntimeError):
            if self._has_memory(tensors) and not self._to_narrow(tensors):
                raise
        return self._through_torch(tensors, options, training, eager=self._has_memory(tensors))

    def _is_usual(self, tensors: Tensors) -> bool:
        """Whether plain tensors can go to autograd as they are."""
        return not (
            tensors[0] is None
            or tensors[0].is_meta
            or (self._outputs and tensors[self._inputs] is not None)
            or _are_functorch_transforms_active()
            or (_is_any_autocast_enabled() and self._to_narrow(tensors))
        )

    def _record(self, inputs: Tensors, options: tuple[Any, ...], training: Training | None) -> Any:
        if training and (result := training(inputs, options)) is not None:
            return result
        return self._returned(self._gradient.apply(*inputs, options))

    def _returned(self, declared: Any) -> Any:
        """From the results of the registered form to those of `run`."""
        if isinstance(declared, Tensor):
            return declared
        return declared[0] if len(declared) == 1 else tuple(declared[:: self._step])

    def _has_memory(self, tensors: Tensors) -> bool:
        """What is no tensor at all counts as having it, so that planning names the argument."""
        given = [tensor for tensor in tensors if isinstance(tensor, Tensor)]
        return not given or not (
            _are_functorch_transforms_active()
            or any(type(tensor) not in PLAIN for tensor in given)
            or all(tensor.is_meta for tensor in given)
        )

    def _to_narrow(self, tensors: Tensors) -> list[int]:
        return [
            i
            for i in self._operands
            if isinstance(tensors[i], Tensor)
            and tensors[i].dtype == torch.float32
            and tensors[i].device.type in ("cpu", "cuda")
            and torch.is_autocast_enabled(tensors[i].device.type)
        ]

    def _through_torch(self, tensors: Tensors, options: tuple[Any, ...], training: Training | None, eager: bool) -> Any:
        tensors = list(tensors)
        if not eager and self._dimensions and any(map(is_dtensor, tensors)):
            return self._on_shards(tensors, options, training, self._dimensions)
        for name, tensor in zip(self._tensor_names, tensors, strict=True):
            if isinstance(tensor, Tensor):
                require_dense(name, tensor)
        for i in self._to_narrow(tensors):
            tensors[i] = tensors[i].to(torch.get_autocast_dtype(tensors[i].device.type))
        given = [tensor for tensor in tensors if isinstance(tensor, Tensor)]
        if forward_ad._current_level >= 0 and any(forward_ad.unpack_dual(each).tangent is not None for each in given):
            raise RuntimeError(f"{self.name} has no forward-mode derivative")
        inputs, outs = tensors[: self._inputs], tensors[self._inputs :]
        recorded = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in given)
        writes = self._results is None or (self._outputs > 0 and outs[0] is not None)
        if recorded and writes:
            raise RuntimeError(
                f"{self.name} has no gradient when it writes to out, but an argument requires one; "
                "call it under torch.no_grad(), or use a form that returns a new tensor"
            )
        if eager:
            return self._record(inputs, options, training) if recorded else call(self.planner, tensors, options)
        # A program that is saved must not depend on whether its parameters required gradients.
        trains = recorded and not (_is_exporting() or torch.jit.is_tracing())  # type: ignore[attr-defined]
        if trains and training and (result := training(inputs, options)) is not None:
            return result
        keywords = dict(zip(self._names[self._inputs :], options, strict=True))
        if not writes:
            return self._returned(self._pure(*inputs, **keywords))
        self._writing(*outs, *inputs, **keywords)
        results = [out for out in outs if out is not None]
        return results[0] if len(results) == 1 else tuple(results)

    def _on_shards(
        self, tensors: Tensors, options: tuple[Any, ...], training: Training | None, rule: Callable[[Any], Dimensions]
    ) -> Any:
        named = list(zip(self._tensor_names, tensors, strict=True))
        inputs, outs = dict(named[: self._inputs]), dict(named[self._inputs :])
        keywords = dict(zip(self._names[self._inputs :], options, strict=True))
        arguments = Arguments({**inputs, **outs, **keywords})
        return run_sharded(
            self.name,
            inputs,
            outs,
            keywords,
            lambda: rule(arguments),
            lambda: [shape for shape, _ in self._results(arguments)] if self._results else [],
            lambda shards, own_options: self.run(shards, own_options, training),
        )

    def _split(self, outs: Tensors, arguments: Tensors) -> tuple[Tensors, tuple[Any, ...]]:
        return (*arguments[: self._inputs], *outs), tuple(arguments[self._inputs :])

    def _check(self, outs: Tensors, arguments: Tensors) -> None:
        """Whether a named instance suits depends on the card and on addresses, which only the real call knows."""
        arguments = [None if name == "instance" else each for name, each in zip(self._names, arguments, strict=True)]
        check_on_stand_ins(self.planner, *self._split(outs, arguments))

    def _write(self, *arguments: Any) -> None:
        self._write_directly(arguments[: self._outputs + self._inputs], arguments[self._outputs + self._inputs :])

    def _write_directly(self, tensors: tuple[Any, ...], options: tuple[Any, ...]) -> None:
        call(self.planner, tensors[self._outputs :] + tensors[: self._outputs], options)

    def _fake_write(self, *arguments: Any) -> None:
        self._check(arguments[: self._outputs], arguments[self._outputs :])

    def _compute(self, *arguments: Any) -> Any:
        return self._compute_directly(arguments[: self._inputs], arguments[self._inputs :])

    def _compute_directly(self, inputs: tuple[Any, ...], options: tuple[Any, ...]) -> Any:
        result = call(self.planner, inputs + self._no_outs, options)
        if self._returns == "Tensor":
            return result
        return self._as_declared(listed(result))

    def _fake_compute(self, *arguments: Any) -> Any:
        assert self._results
        self._check(self._no_outs, arguments)
        layouts = self._results(SimpleNamespace(**dict(zip(self._names, arguments, strict=True))))
        return self._as_declared([arguments[0].new_empty(shape, dtype=dtype) for shape, dtype in layouts])

    def _as_declared(self, results: Sequence[Tensor]) -> Any:
        if self._returns == "Tensor":
            return results[0]
        return (list if self._returns == "Tensor[]" else tuple)(results[:: self._step])
