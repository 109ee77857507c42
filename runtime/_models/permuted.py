"""The linear layer of GPTQ's activation order, whose groups of weights belong to inputs that lie apart."""

import torch
from torch import Tensor

from .._core import checks
from .._core.public import public
from .._formats.packed_weight import PackedWeight
from .layers import Linear, _in_16_bits


def check_order(name: str, order: Tensor, k: int) -> None:
    if not isinstance(order, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(order).__name__}")
    checks.dtype_in(name, order.dtype, checks.INTEGERS)
    if order.shape != (k,) or not (order.is_meta or order.sort().values.tolist() == list(range(k))):
        raise ValueError(f"{name} must hold each number from 0 to {k - 1} once")


@public("gemmsmith.nn")
class PermutedLinear(Linear):
    """Multiplies `input[..., input_order]` by packed weights, whose columns are in that order."""

    input_order: Tensor

    def __init__(self, weight: PackedWeight, input_order: Tensor, bias: Tensor | None = None) -> None:
        if not isinstance(weight, PackedWeight):
            raise TypeError(f"weight must be a PackedWeight, not {type(weight).__name__}")
        super().__init__(weight, bias=bias)
        check_order("input_order", input_order, self.in_features)
        self.register_buffer("input_order", input_order)

    def forward(self, input: Tensor) -> Tensor:
        if input.dtype == torch.float32:
            return _in_16_bits(self.forward, input, self._stored_weight())
        if input.shape[-1:] != (self.in_features,):  # which indexing would hide
            raise ValueError(f"input must be shaped [..., {self.in_features}], not {list(input.shape)}")
        return super().forward(input.index_select(-1, self.input_order))

    def _dequantized(self) -> Tensor:
        return super()._dequantized().index_select(0 if self._replaced_transposed else 1, self.input_order.argsort())
