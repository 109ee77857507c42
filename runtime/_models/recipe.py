"""Makes the quantized layer that replaces a linear layer or experts."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import Module

from .._core import checks
from .._core.device import own_e4m3
from .._core.view import View
from .._core.vocabulary import BLOCK, TYPE_NAMES
from .._formats.packed_weight import PackedWeight
from .._formats.weights import FORMATS, WEIGHT_ONLY, WeightFormat, WeightOnly, format_named, format_of
from .._ops.quantize import quantize_blockwise, quantize_rowwise
from . import transformers_experts
from .expert_modules import is_experts, options_of, tensors_of
from .layers import Linear, QuantizedExperts, is_conv1d

SCHEMES = (FORMATS["fp8_rowwise"], FORMATS["fp8_block"], FORMATS["int8"], *WEIGHT_ONLY.values())
WEIGHTS = ("weight", "gate_up", "down")


@dataclass(frozen=True)
class Recipe:
    """How layers are quantized."""

    format: WeightFormat
    group_size: int | None = None  # None for the format's usual one
    fast_accum: bool = True

    @classmethod
    def checked(cls, scheme: Any, group_size: Any = None, fast_accum: Any = True) -> Self:
        recipe = cls(format_named("scheme", scheme, SCHEMES), group_size, fast_accum)
        checks.flag("fast_accum", fast_accum)
        if group_size is not None:
            if not isinstance(recipe.format, WeightOnly):
                takers = ", ".join(each.name for each in WEIGHT_ONLY.values())
                raise ValueError(f"group_size applies to {takers}, and not to {recipe.format.name}")
            recipe.quantize(torch.empty(1, BLOCK, device="meta"), torch.device("meta"))  # refuses a wrong size
        return recipe

    def check(self, layer: Module, name: str, on_meta: bool = True) -> None:
        """Raises if the layer cannot be quantized. `on_meta` allows one whose values come later."""
        label = name or "model"
        if is_experts(layer):
            options_of(layer, name)
        for key, tensor in _tensors(layer).items():
            if type(tensor) not in (Tensor, torch.nn.Parameter):
                raise TypeError(f"{label} must hold plain tensors, but its {key} is a {type(tensor).__name__}")
            if tensor.device.type not in ("cpu", "cuda") and not (on_meta and tensor.is_meta):
                raise ValueError(f"{label} must be on a CPU or CUDA device, not {tensor.device}")
            if key != "expert_map":
                checks.dtype_in(f"{key} of {label}", tensor.dtype, checks.FLOATS)
            if self.format.w_dtype == "i8" and key in WEIGHTS:
                checks.summable(f"{key} of {label}", replace(View.of(tensor, 1), dtype=torch.int8))
            if key.endswith("scale") and (isinstance(self.format, WeightOnly) or self.format.blockwise):
                raise ValueError(
                    f"{label} has a {key}, which {self.format.name} cannot keep; multiply its weights by it first"
                )

    def quantize(self, weights: Tensor, device: torch.device) -> tuple[Any, Any]:
        """`[N, K]` or `[E, N, K]` as codes and their scale, or as a `PackedWeight` and None."""
        if isinstance(self.format, WeightOnly):
            keywords = dict(self.format.usual)
            if self.group_size is not None:
                keywords["group_size"] = self.group_size
            return PackedWeight.quantize(weights.to(device), self.format.name, **keywords), None
        dtype = {"i8": torch.int8, "e4m3": own_e4m3(device)}[self.format.w_dtype]
        scale_shape = checks.block_shape(weights.shape, BLOCK) if self.format.blockwise else weights.shape[:-1]
        q = torch.empty(weights.shape, dtype=dtype, device=device)
        scale = torch.empty(scale_shape, dtype=torch.float32, device=device)
        if device.type == "meta":
            return q, scale
        # An expert at a time, which bounds the copies made of transposed weights and on the CPU.
        for matrix, *out in [(weights, q, scale)] if weights.dim() == 2 else zip(weights, q, scale, strict=True):
            if self.format.blockwise:
                quantize_blockwise(matrix.to(device), block=(BLOCK, BLOCK), out=(out[0], out[1]))
            else:
                quantize_rowwise(matrix.to(device), out=(out[0], out[1]))
        return q, scale

    @torch.no_grad()
    def layer(
        self, old: Module, device: torch.device | None = None, tensors: Mapping[str, Tensor] | None = None
    ) -> Linear | QuantizedExperts:
        """The replacement of `old`. `tensors` stand for its own, under its names for them and in its layout."""
        source = _tensors(old, tensors)
        if "weight" in source:
            q, scale = self.quantize(source["weight"].detach(), device or source["weight"].device)
            bias = source.get("bias")
            bias = bias if bias is None or bias.device == q.device else bias.to(q.device)
            return Linear(q, scale, bias, fast_accum=self.fast_accum)
        device = device or source["down"].device
        new: dict[str, Any] = {name: each.detach().to(device) for name, each in source.items() if name not in WEIGHTS}
        for name in ("gate_up", "down"):
            new[name], scale = self.quantize(source[name].detach(), device)
            if (earlier := new.get(f"{name}_scale")) is not None:
                scale *= earlier.reshape(len(scale) if earlier.numel() > 1 else 1, -1)
            new[f"{name}_scale"] = scale
        new.update(options_of(old), fast_accum=self.fast_accum)
        return QuantizedExperts(**new)


def _tensors(layer: Any, given: Mapping[str, Tensor] | None = None) -> dict[str, Tensor]:
    """Under our names and in our layout."""
    if transformers_experts.is_experts(layer):
        return transformers_experts.tensors(layer, given)
    if is_experts(layer):
        return tensors_of(layer) | dict(given or {})
    found = dict(layer.named_parameters()) | dict(given or {})
    return found | {"weight": found["weight"].T} if is_conv1d(layer) else found


def format_of_layer(layer: Module) -> WeightFormat | None:
    """The format of a layer that is quantized already."""
    if not isinstance(layer, Linear | QuantizedExperts):
        return None
    names = ["weight"] if isinstance(layer, Linear) else ["gate_up", "down"]
    weight = getattr(layer, names[-1])
    if isinstance(weight, PackedWeight):
        return weight._scheme.format
    pairs = [(getattr(layer, f"{name}_scale"), getattr(layer, name)) for name in names]
    # Operators take the scale of a single block for that of a tensor, but its shape still tells.
    blockwise = weight.dtype in checks.E4M3S and all(s.shape == checks.block_shape(w.shape, BLOCK) for s, w in pairs)
    return format_of(TYPE_NAMES[weight.dtype], blockwise)
