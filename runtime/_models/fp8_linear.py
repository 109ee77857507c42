"""The linear layer of a model that trains in FP8."""

import torch
from torch import Tensor

from .._core.public import public
from .._ops.gemm import gemm


@public("gemmsmith.nn")
class FP8Linear(torch.nn.Linear):
    """A `torch.nn.Linear` whose three products run in FP8. Its parameters and their gradients are as they were."""

    def forward(self, input: Tensor) -> Tensor:
        return gemm(input, self.weight, bias=self.bias, precision="fp8")
