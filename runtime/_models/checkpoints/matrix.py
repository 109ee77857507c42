"""One stored matrix, or a stack of them, with its scales and bias under the names that each format gives them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..._core import checks
from ..expert_modules import is_quantized
from .files import Stored
from .schemes import Scheme, refuse


@dataclass(frozen=True)
class Matrix:
    name: str  # as the checkpoint spells it
    weight: Tensor  # [..., N, K], still a view of the file
    scale: Tensor | None  # [..., N], or [..., blocks of N, blocks of K]; None unless the weight is quantized
    bias: Tensor | None  # [..., N]
    input_scale: Tensor | None  # flat: one, or one for each matrix

    @property
    def blockwise(self) -> bool:
        return checks.is_blockwise(self.scale, self.weight)


def _factors(stored: Stored, name: str) -> Tensor:
    factors = stored.take(name)
    if factors.dtype not in checks.FLOATS:
        refuse(f"{factors.dtype} scales ({stored.spelled(name)})")
    if not factors.isfinite().all():
        raise ValueError(f"{stored.spelled(name)} must be finite, but holds NaN or infinity")
    return factors.float()


def _for_each_row(name: str, scale: Tensor, shape: tuple[int, ...], halves: int, interleaved: bool) -> Tensor:
    """Repeating a tensor's scale lets gate and up keep their own, where one for both would mean requantizing."""
    *stack, n, k = shape
    if scale.numel() == 1:
        return scale.reshape(()).expand(*stack, n)
    if list(scale.shape[: len(stack)]) == stack:
        own = list(scale.shape[len(stack) :])
        if own in ([n], [n, 1]) or (stack and own == [1, n]):
            if interleaved:
                raise ValueError(
                    f"{name} has a scale for each row of interleaved gate and up weights, and writers differ on their "
                    "order: use a checkpoint with a gate_proj and an up_proj for each expert"
                )
            return scale.reshape(*stack, n)
        if stack and own in ([], [1], [1, 1], [halves], [halves, 1]):
            each = scale.reshape(*stack, own[0] if own else 1)
            repeats = n // each.shape[-1]
            return each.repeat(1, repeats) if interleaved else each.repeat_interleave(repeats, -1)
        if len(own) == 2 and 0 < own[0] < n and 0 < own[1] <= k:
            refuse(
                f"block FP8 of an undeclared or other size ({name} is {list(scale.shape)} for weights of {list(shape)})"
            )
    raise ValueError(f"{name} must have a scale for each row or tensor of {list(shape)}, but is {list(scale.shape)}")


def read(
    stored: Stored,
    scheme: Scheme,
    name: str,
    shape: tuple[int, ...],
    has_bias: bool,
    *,
    transposed: bool = False,
    halves: int = 1,
    interleaved: bool = False,
) -> Matrix:
    """`name` is the weight's: a linear layer's `x.weight` has `x.bias`, and a stack `x` has `x_bias`."""
    stem = name.removesuffix("weight") if len(shape) == 2 else f"{name}_"
    weight = stored.take(name, (*shape[:-2], shape[-1], shape[-2]) if transposed else shape)
    weight = weight.mT if transposed else weight
    bias = stored.take(f"{stem}bias", shape[:-1]) if has_bias else None
    if bias is not None:
        checks.dtype_in(stored.spelled(f"{stem}bias"), bias.dtype, checks.FLOATS)
    if not is_quantized(weight):
        return Matrix(stored.spelled(name), weight, None, bias, None)
    if weight.dtype not in (checks.QUANTIZED if scheme.own else checks.E4M3S):
        refuse(f"{weight.dtype} weights ({stored.spelled(name)})")

    key = stored.first([f"{name}_scale", f"{name}_scale_inv"]) or f"{name}_scale"
    scale = _factors(stored, key)
    blocks = scale.mT if transposed and scale.dim() == 3 else scale
    if scheme.blocks and checks.is_blockwise(blocks, weight):
        scale = blocks
    else:
        scale = _for_each_row(stored.spelled(key), scale, shape, halves, interleaved)
    for key in (f"{name}_zero_point", f"{stem}input_zero_point"):
        if stored.peek(key) is not None and stored.take(key).float().any():
            refuse(f"asymmetric quantization ({stored.spelled(key)} is not zero)")

    input_scale = None
    if (found := stored.first([f"{stem}input_scale", f"{stem}activation_scale"])) or scheme.static:
        key = found or f"{stem}input_scale"
        if checks.is_blockwise(scale, weight):
            refuse(f"a static input scale beside block scales ({stored.spelled(key)})")
        input_scale = _factors(stored, key).flatten()
        if input_scale.numel() not in ((1,) if len(shape) == 2 else (1, shape[0], halves * shape[0])):
            raise ValueError(f"{stored.spelled(key)} must hold one scale for each matrix, not {input_scale.numel()}")
    return Matrix(stored.spelled(name), weight, scale, bias, input_scale)


def shared_input_scale(matrices: list[Matrix]) -> Tensor | None:
    """Tokens are quantized once for all experts. The largest scale saturates nothing that an expert's own would not."""
    scales = [each.input_scale for each in matrices if each.input_scale is not None]
    if not scales:
        return None
    if lacking := next((each for each in matrices if each.input_scale is None), None):
        raise ValueError(f"the checkpoint lacks the input_scale of {lacking.name}, though other experts have one")
    largest = torch.cat(scales).max().reshape(1)
    if largest <= 0:
        raise ValueError(f"the input_scale of {matrices[0].name} must be above zero, not {largest.item()}")
    return largest
