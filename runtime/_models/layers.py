"""The quantized layers of a converted model."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar, Self

import torch
from torch import Tensor
from torch.nn import Module

from .._core import checks
from .._core.device import own_e4m3
from .._core.plan import views_of
from .._core.public import public
from .._core.vocabulary import BLOCK
from .._formats import operands
from .._formats.e4m3 import to_fnuz
from .._formats.packed_weight import PackedWeight
from .._ops.gemm.linear import linear
from .._ops.moe.module import CheckedLoading, Experts
from .fp8_linear import FP8Linear
from .weight_view import WeightView, read_by_a_model, read_by_peft


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    kind = "cuda" if x.is_cuda else "cpu"
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None


def is_conv1d(module: Module) -> bool:
    """GPT-2's linear layer, whose weight is `[K, N]`."""
    return type(module).__name__ == "Conv1D" and type(module).__module__.startswith("transformers.")


def is_linear(module: Module) -> bool:
    """Whether a `Linear` can replace it. A subclass may compute anything."""
    return type(module) in (torch.nn.Linear, FP8Linear) or is_conv1d(module)


def linear_shape(module: Any) -> tuple[int, int]:
    """N and K."""
    return (module.nf, module.weight.shape[0]) if is_conv1d(module) else (module.out_features, module.in_features)


def _activation_dtype(weight: Any) -> torch.dtype:
    return weight.dtype if isinstance(weight, PackedWeight) else torch.bfloat16


def _in_16_bits(layer: Callable[[Tensor], Tensor], x: Tensor, weight: Any) -> Tensor:
    """Rounding to 16 bits loses little beside such weights. The result has the type that torch's layers would give."""
    dtype, own = autocast_dtype(x), _activation_dtype(weight)
    return layer(x.to(dtype)) if dtype else layer(x.to(own)).float()


class _Quantized(CheckedLoading):
    """Keeps `model.half()` and its like from widening the weights and rounding their scales."""

    _input_scales: ClassVar[dict[str, str]]  # by the name of the weight that reads the input

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        kept = {id(tensor) for name, tensor in self._buffers.items() if not name.endswith("bias")}

        def move(tensor: Tensor) -> Tensor:
            if id(tensor) in kept:
                moved = fn(bits := tensor.view(checks.BITS[tensor.itemsize]))
                # Module.type casts integers too.
                return moved.view(tensor.dtype) if moved.dtype == bits.dtype else tensor.to(moved.device)
            return fn(tensor)

        super()._apply(move, recurse)
        self._follow_device()
        return self

    def _follow_device(self) -> None:
        """Gives e4m3fn weights that have reached an MI300 its format, whose values are half as large."""
        for name, input_scale in self._input_scales.items():
            weight, scale, static = (getattr(self, key) for key in (name, f"{name}_scale", input_scale))
            if weight.dtype == checks.E4M3 != own_e4m3(weight.device):
                weight, scale = to_fnuz(weight, scale)
                self._buffers |= {
                    name: weight,
                    f"{name}_scale": scale,
                    input_scale: None if static is None else 2 * static,
                }


@public("gemmsmith.nn", formerly="_models.layers")
class Linear(_Quantized, torch.nn.Linear):
    """A linear layer with FP8, int8 or packed weights. `gemmsmith.linear` describes the arguments, which it aliases.

    `gemmsmith.convert` makes one from a `torch.nn.Linear`. Casting the module changes only the type of the bias.

    `weight` is what was given. Only a layer that has replaced another shows the model around it the dequantized
    weights instead, because that code was written for them. So does any layer to PEFT, which adapts it as it would
    the `torch.nn.Linear` that it derives from.
    """

    bias: Tensor | None  # type: ignore[assignment]
    input_scale: Tensor | None
    _input_scales: ClassVar = {"weight": "input_scale"}
    # Of the weight that it has replaced, if any. Older pickles lack both.
    _replaced_dtype: torch.dtype | None = None
    _replaced_transposed = False
    _is_hf_initialized = True  # or transformers would initialize it as a torch.nn.Linear, and clear its bias

    def __init__(
        self,
        weight: Tensor | PackedWeight,
        weight_scale: Tensor | None = None,
        bias: Tensor | None = None,
        *,
        input_scale: Tensor | None = None,
        scale_ub: float | None = None,
        fast_accum: bool = True,
    ) -> None:
        Module.__init__(self)  # torch.nn.Linear's would allocate a weight
        tensors = {"weight": weight, "weight_scale": weight_scale, "bias": bias, "input_scale": input_scale}
        if isinstance(weight, PackedWeight):
            operands.refuse(weight_scale=weight_scale, input_scale=input_scale, scale_ub=scale_ub)
            w, scale, offset, static = views_of(
                list(tensors), [weight._codes, None, bias, None], ("cpu", "cuda", "meta")
            )
            checks.required("weight", replace(w, shape=tuple(weight.shape)), (w.dtype,), "[N, K]")
        else:
            w, scale, offset, static = views_of(list(tensors), list(tensors.values()))
            checks.summable("weight", checks.required("weight", w, checks.QUANTIZED, "[N, K]"))
            if checks.weight_scale("weight_scale", scale, w) is None:
                raise TypeError("weight_scale must be a tensor, not None")
        self.out_features, self.in_features = weight.shape
        checks.floats("bias", offset, w.shape[:1])
        checks.input_scale("input_scale", static, w, scale)
        checks.amax_limit(None, scale_ub)
        if static and scale_ub is not None:
            raise ValueError("input_scale fixes the scale, so scale_ub cannot also bound it")
        checks.flag("fast_accum", fast_accum)
        self.scale_ub, self.fast_accum = scale_ub, fast_accum
        for name, tensor in tensors.items():
            if name == "bias" and isinstance(tensor, torch.nn.Parameter):
                self.register_parameter(name, tensor)
            elif isinstance(tensor, PackedWeight):
                self.register_module(name, tensor)
            else:
                self.register_buffer(name, None if tensor is None else tensor.detach())

    def reset_parameters(self) -> None:
        """Does nothing. Code that resets every module which has this method must not draw random codes."""

    def forward(self, input: Tensor) -> Tensor:
        weight = self._stored_weight()
        if input.dtype == torch.float32:
            return _in_16_bits(self.forward, input, weight)
        return linear(
            input,
            weight,
            self._stored("weight_scale"),
            bias=self.bias,
            scale_ub=self.scale_ub,
            input_scale=self.input_scale,
            fast_accum=self.fast_accum,
        )

    @property
    def weight(self) -> Any:  # type: ignore[override]
        if self._replaced_dtype is not None:
            if torch.compiler.is_dynamo_compiling():
                return self._dequantized()  # which the compiler drops if only its type is read
            if read_by_a_model():
                return self._shown_weight()
        elif not torch.compiler.is_dynamo_compiling() and read_by_peft():
            return self._shown_weight()
        return self._stored_weight()

    def _shown_weight(self) -> Tensor:
        if torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack():
            return self._dequantized()  # torch's tracers take no unknown kind of tensor
        shape = (self.out_features, self.in_features)[:: -1 if self._replaced_transposed else 1]
        return WeightView(self, shape, self._shown_dtype(), self._stored_weight().device)

    def _shown_dtype(self) -> torch.dtype:
        return self._replaced_dtype or _activation_dtype(self._stored_weight())

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight" and isinstance(value, WeightView) and value._layer is self:
            return  # PEFT assigns a layer its own weight when it takes an adapter off
        super().__setattr__(name, value)

    @property
    def weight_scale(self) -> Any:
        """Ones wherever `weight` is dequantized, so that their product is always right."""
        scale = self._stored("weight_scale")
        if scale is None or self._replaced_dtype is None:
            return scale
        return torch.ones_like(scale) if torch.compiler.is_dynamo_compiling() or read_by_a_model() else scale

    def _stored(self, name: str) -> Any:
        return self._buffers[name] if name in self._buffers else self.__getattr__(name)

    def _stored_weight(self) -> Any:
        return self._stored("weight")

    def _stand_in_for(self, old: Any) -> None:
        if isinstance(old, Linear):
            self._replaced_dtype, self._replaced_transposed = old._replaced_dtype, old._replaced_transposed
        else:
            dtype = old.weight.dtype
            self._replaced_dtype = dtype if dtype in checks.FLOATS else torch.bfloat16
            self._replaced_transposed = is_conv1d(old)

    def _dequantized(self) -> Tensor:
        """In the type and the layout of the weight that it has replaced."""
        weight, scale = self._stored_weight(), self._stored("weight_scale")
        if isinstance(weight, PackedWeight):
            values = weight.dequantize()
        else:
            assert scale is not None
            if checks.is_blockwise(scale, weight):
                scale = scale.repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)
                values = weight.float() * scale[: self.out_features, : self.in_features]
            else:
                values = weight.float() * scale.reshape(-1, 1)
        return (values.T.contiguous() if self._replaced_transposed else values).to(self._shown_dtype())

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        if self._replaced_dtype is not None:
            self._replaced_dtype = fn(torch.empty(0, dtype=self._replaced_dtype, device="cpu")).dtype
        return super()._apply(fn, recurse)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}, dtype={self.weight.dtype}"


@public("gemmsmith.nn", formerly="_models.layers")
class QuantizedExperts(_Quantized, Experts):
    """Quantized `Experts` that take what a model may hand them: float32 tokens, and casts of the whole model."""

    _input_scales: ClassVar = {"gate_up": "gate_up_input_scale", "down": "down_input_scale"}

    def forward(self, x: Tensor, ids: Tensor, weights: Tensor, **keywords: Any) -> Tensor:
        if x.dtype == torch.float32:
            return _in_16_bits(lambda rounded: self.forward(rounded, ids, weights, **keywords), x, self.down)
        return Experts.forward(self, x, ids, weights, **keywords)
