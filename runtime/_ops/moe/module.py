"""The expert layer as a module."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..._core import checks
from ..._core.buffers import register_unsaved
from ..._core.plan import views_of
from ..._core.public import public
from ..._formats.packed_weight import PackedWeight
from .experts import check_unquantized, experts, packed_arguments
from .experts_plan import OPTIONS, Options, check_packing, check_weights
from .fp8_experts import checked_as

TENSORS = (
    "gate_up",
    "down",
    "gate_up_scale",
    "down_scale",
    "gate_up_bias",
    "down_bias",
    "gate_up_input_scale",
    "down_input_scale",
    "expert_map",
)
ARGUMENTS = (*TENSORS, *OPTIONS, "recompute", "precision")


def _check(tensors: dict[str, Any], options: Options, precision: Any) -> None:
    projections, packings = {name: tensors[name] for name in ("gate_up", "down")}, []
    scales = [tensors[name + part] for part in ("_scale", "_input_scale") for name in projections]
    if precision is not None:
        check_unquantized(precision, *projections.values(), *scales)
    if is_packed := any(isinstance(each, PackedWeight) for each in projections.values()):
        packed_arguments(None, *projections.values(), *scales)
        for name, weight in projections.items():
            tensors = tensors | dict(zip((name, f"{name}_pairs", f"{name}_scale"), weight._operands(None), strict=True))
    views = dict(zip(tensors, views_of(list(tensors), list(tensors.values()), ("cpu", "cuda", "meta")), strict=True))
    if is_packed:
        packings = [
            check_packing(name, views[name], views.pop(f"{name}_pairs"), views[f"{name}_scale"], *weight._options)
            for name, weight in projections.items()
        ]
    elif precision is not None:
        views |= {name: checked_as(torch.bfloat16, name, views[name]) for name in projections}
    elif all(isinstance(w, torch.nn.Parameter) and w.dtype == torch.float32 for w in projections.values()):
        views |= {name: replace(views[name], dtype=torch.bfloat16) for name in projections}  # as autocast will
    check_weights(options, packings=(packings[0], packings[1]) if packings else None, **views)


class CheckedLoading(torch.nn.Module):
    """Int8 and FP8 layers have the same names and shapes, so loading would cast one's codes to the other's."""

    def _load_from_state_dict(
        self, state: Any, prefix: str, metadata: Any, strict: bool, missing: Any, unexpected: Any, errors: Any
    ) -> None:
        copies = not metadata.get("assign_to_params_buffers")
        for name in ("weight", "gate_up", "down"):
            own, given = getattr(self, name, None), state.get(prefix + name)
            if not (copies and isinstance(own, Tensor) and isinstance(given, Tensor)):
                continue
            if (own.dtype == torch.int8) != (given.dtype == torch.int8):
                errors.append(f"{prefix}{name} is {given.dtype}, but the layer holds {own.dtype}")
                return
        super()._load_from_state_dict(state, prefix, metadata, strict, missing, unexpected, errors)


@public("gemmsmith", formerly="_ops.module")
class Experts(CheckedLoading):
    """A mixture-of-experts layer. `gemmsmith.moe.experts` describes the arguments.

    It aliases the tensors and never changes or repacks them, so writing to them, as `load_state_dict` does, takes
    effect at once, in captured graphs too. Parameters stay parameters and other tensors become buffers.
    Parameters may be float32, for calls under `torch.autocast`.
    """

    # Older pickles lack these.
    recompute = False
    precision: str | None = None

    def __init__(
        self,
        gate_up: Tensor | PackedWeight,
        down: Tensor | PackedWeight,
        gate_up_scale: Tensor | None = None,
        down_scale: Tensor | None = None,
        *,
        activation: str = "silu",
        gate_up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
        gate_up_input_scale: Tensor | None = None,
        down_input_scale: Tensor | None = None,
        interleaved: bool = False,
        weight_input: bool = False,
        alpha: float | None = None,
        limit: float | None = None,
        expert_map: Tensor | None = None,
        first_expert: int = 0,
        fast_accum: bool = True,
        recompute: bool = False,
        precision: str | None = None,
    ) -> None:
        super().__init__()
        input_scales = (gate_up_input_scale, down_input_scale)
        tensors = (gate_up, down, gate_up_scale, down_scale, gate_up_bias, down_bias, *input_scales, expert_map)
        options = Options(activation, interleaved, weight_input, alpha, limit, first_expert, fast_accum)
        checks.flag("recompute", recompute)
        _check(dict(zip(TENSORS, tensors, strict=True)), options, precision)
        for name, tensor in zip(TENSORS, tensors, strict=True):
            if isinstance(tensor, torch.nn.Parameter):
                self.register_parameter(name, tensor)
            elif isinstance(tensor, PackedWeight):
                self.register_module(name, tensor)
            elif name == "expert_map":  # which says where a layer runs, not what it has learnt
                register_unsaved(self, name, tensor)
            else:
                self.register_buffer(name, tensor)
        for name, option in zip(OPTIONS, options, strict=True):
            setattr(self, name, option)
        self.recompute, self.precision = recompute, precision

    def forward(
        self,
        x: Tensor,
        ids: Tensor,
        weights: Tensor,
        *,
        valid_tokens: Tensor | None = None,
        out: Tensor | None = None,
        x_scale: Tensor | None = None,
        out_dtype: torch.dtype | None = None,
    ) -> Tensor:
        stored = {name: getattr(self, name) for name in ARGUMENTS}
        return experts(
            x, ids, weights, **stored, valid_tokens=valid_tokens, out=out, x_scale=x_scale, out_dtype=out_dtype
        )

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "expert_map" and name in self._buffers:
            register_unsaved(self, name, value)

    def extra_repr(self) -> str:
        down: Any = self.down
        count, hidden, inner = down.shape
        text = f"experts={count}, hidden={hidden}, inner={inner}, dtype={down.dtype}, activation={self.activation}"
        return text if self.precision is None else f"{text}, precision={self.precision}"
