"""The quantized layers of a converted model."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from .._core import checks
from .._core.device import own_e4m3
from .._core.plan import views_of
from .._core.public import public
from .._formats import operands
from .._formats.e4m3 import to_fnuz
from .._formats.packed_weight import PackedWeight
from .._ops.gemm.linear import linear
from .._ops.moe.module import CheckedLoading, Experts


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    kind = "cuda" if x.is_cuda else "cpu"
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None


def _in_16_bits(layer: Callable[[Tensor], Tensor], x: Tensor, weight: Any) -> Tensor:
    """Rounding to 16 bits loses little beside such weights. The result has the type that torch's layers would give."""
    dtype, own = autocast_dtype(x), weight.dtype if isinstance(weight, PackedWeight) else torch.bfloat16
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
class Linear(_Quantized):
    """A linear layer with FP8, int8 or packed weights. `gemmsmith.linear` describes the arguments, which it aliases.

    `gemmsmith.convert` makes one from a `torch.nn.Linear`. Casting the module changes only the type of the bias.
    """

    weight: Tensor | PackedWeight
    weight_scale: Tensor | None
    bias: Tensor | None
    input_scale: Tensor | None
    _input_scales: ClassVar = {"weight": "input_scale"}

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
        super().__init__()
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

    def forward(self, input: Tensor) -> Tensor:
        if input.dtype == torch.float32:
            return _in_16_bits(self.forward, input, self.weight)
        return linear(
            input,
            self.weight,
            self.weight_scale,
            bias=self.bias,
            scale_ub=self.scale_ub,
            input_scale=self.input_scale,
            fast_accum=self.fast_accum,
        )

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
