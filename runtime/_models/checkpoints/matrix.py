"""One stored matrix, or a stack of them, and the parts that every format finds in the same way."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._core import checks
from .files import Stored
from .schemes import Rule, Scheme, refuse


class Place(NamedTuple):
    """Where the model needs a matrix."""

    name: str  # the weight's: a linear layer's `x.weight` has `x.bias`, and a stack `x` has `x_bias`
    shape: tuple[int, ...]  # [..., N, K]
    has_bias: bool = False
    transposed: bool = False  # it is stored as [..., K, N]
    halves: int = 1  # 2 if its rows are those of gate and up
    interleaved: bool = False

    @property
    def stem(self) -> str:
        return self.name.removesuffix("weight") if len(self.shape) == 2 else f"{self.name}_"

    def take(self, stored: Stored, key: str, columns: int) -> Tensor:
        """A tensor with a row for each output."""
        *stack, n, _ = self.shape
        return stored.take(key, (*stack, columns, n)).mT if self.transposed else stored.take(key, (*stack, n, columns))


@dataclass(frozen=True)
class Matrix:
    """Checked, but not yet read. The tensors of `rows` start with `[..., N]`, so that experts' can be joined."""

    name: str  # as the checkpoint spells it
    kind: str  # the matrices of a stack must agree in it
    nbytes: int  # in a layer
    rows: Callable[[torch.device], tuple[Tensor, ...]]  # on that device, or still views of the file
    # From those tensors and the activations' type, a layer's weight and its scale.
    finish: Callable[[Any, torch.dtype | None], tuple[Any, Tensor | None]] = lambda rows, _: (rows[0], rows[1])
    packed: bool = False  # that weight is a PackedWeight
    blockwise: bool = False
    bias: Tensor | None = None  # [..., N]
    input_scale: Tensor | None = None  # flat: one, or one for each matrix
    input_order: Tensor | None = None


def rules_for(stored: Stored, scheme: Scheme, key: str, codes: Collection[str]) -> list[Rule]:
    """Those that may apply to the weights under `key`; at least one."""
    spelled = stored.spelled(key)
    if rules := scheme.rules_for(spelled.rpartition(".")[0], codes):
        return rules
    raise ValueError(f"{spelled} holds {' or '.join(codes)} codes, which the quantization_config does not declare")


def scale_key(stored: Stored, place: Place) -> str:
    """Its names in compressed-tensors, `fp8`, ModelOpt's stacks and DeepSeek-V4."""
    names = [f"{place.name}_scale", f"{place.name}_scale_inv", f"{place.stem}weight_scale", f"{place.stem}scale"]
    return stored.first(names) or names[0]


def factors(stored: Stored, key: str) -> Tensor:
    """Scales in float32, which holds every e8m0 value."""
    found = stored.take(key)
    if found.dtype not in (*checks.FLOATS, torch.float8_e8m0fnu, torch.uint8):
        refuse(f"{found.dtype} scales ({stored.spelled(key)})")
    values = (found.view(torch.float8_e8m0fnu) if found.dtype == torch.uint8 else found).float()
    if not values.isfinite().all():
        raise ValueError(f"{stored.spelled(key)} must be finite, but holds NaN or infinity")
    return values


def for_each_row(name: str, scale: Tensor, place: Place) -> Tensor:
    """Repeating a tensor's scale lets gate and up keep their own, where one for both would mean requantizing."""
    (*stack, n, k), halves = place.shape, place.halves
    if scale.numel() == 1:
        return scale.reshape(()).expand(*stack, n)
    if list(scale.shape[: len(stack)]) == stack:
        own = list(scale.shape[len(stack) :])
        if own in ([n], [n, 1]) or (stack and own == [1, n]):
            if place.interleaved:
                raise ValueError(
                    f"{name} has a scale for each row of interleaved gate and up weights, and writers differ on their "
                    "order: use a checkpoint with a gate_proj and an up_proj for each expert"
                )
            return scale.reshape(*stack, n)
        if stack and own in ([], [1], [1, 1], [halves], [halves, 1]):
            each = scale.reshape(*stack, own[0] if own else 1)
            repeats = n // each.shape[-1]
            return each.repeat(1, repeats) if place.interleaved else each.repeat_interleave(repeats, -1)
        if len(own) == 2 and 0 < own[0] < n and 0 < own[1] <= k:
            shapes = f"{list(scale.shape)} for weights of {list(place.shape)}"
            refuse(f"block FP8 of an undeclared or other size ({name} is {shapes})")
    raise ValueError(
        f"{name} must have a scale for each row or tensor of {list(place.shape)}, but is {list(scale.shape)}"
    )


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
