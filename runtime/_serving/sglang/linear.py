"""Runs an SGLang linear layer that has FP8 weights."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._core.checks import HALVES
from ..._core.vocabulary import BLOCK
from ..._ops.gemm.functions import gemm
from ..._ops.gemm.linear import linear
from ..coverage import Declined, require_known_blocks, scheme_of
from .checks import require_readable_in_place, trial

# They hold block-scaled weights as [N, K], and the others as [K, N] views. A subclass might not, so names must match.
SCHEMES = ("Fp8LinearMethod", "W8A8Fp8LinearMethod", "ModelOptFp8LinearMethod", "CompressedTensorsW8A8Fp8")


def take_over(layer: Any) -> None:
    """Takes a `LinearBase`. Its method keeps its class, because models ask for that."""
    scheme = scheme_of(layer)
    name = type(scheme).__name__
    if name == "UnquantizedLinearMethod":
        raise Declined("the weights are not quantized")
    if name not in SCHEMES:
        raise Declined(f"the method {name} is unknown")
    for option in ("use_marlin", "use_mxfp8"):
        if getattr(scheme, option, False):
            raise Declined(f"the option {option} is set")
    blocks = getattr(scheme, "weight_block_size", None)
    require_known_blocks(blocks)

    apply = Apply(layer, layer.quant_method.apply, blockwise=blocks is not None)
    w = apply.weights()[0]
    require_readable_in_place(w)
    with trial():
        linear(w.new_zeros(1, w.shape[1], dtype=layer.params_dtype), *apply.weights(), input_scale=apply.input_scale())
    layer.quant_method.apply = apply


class Apply:
    """Stands in for a method's `apply`. It keeps no tensor, since reloading weights may replace them."""

    def __init__(self, layer: Any, stock: Callable[..., Tensor], blockwise: bool) -> None:
        self.layer, self.stock, self.blockwise = layer, stock, blockwise
        self.scale_name = "weight_scale_inv" if blockwise and hasattr(layer, "weight_scale_inv") else "weight_scale"

    def weights(self) -> tuple[Tensor, Tensor]:
        w, scale = self.layer.weight.data, getattr(self.layer, self.scale_name).data
        return (w, scale) if self.blockwise else (w.t(), scale.flatten())

    def input_scale(self) -> Tensor | None:
        return None if self.blockwise else getattr(self.layer, "input_scale", None)

    def __call__(self, layer: Any, x: Any, bias: Tensor | None = None) -> Tensor:
        if layer is self.layer:
            if isinstance(x, Tensor) and x.dtype in HALVES:
                return linear(x, *self.weights(), bias=bias, input_scale=self.input_scale())
            if type(x) is tuple and self._is_plainly_quantized(*x[:2]):
                w, w_scale = self.weights()
                return gemm(x[0], w, x[1], w_scale, bias=bias, out_dtype=x[2] if len(x) > 2 else None)
        return self.stock(layer, x, bias)

    def _is_plainly_quantized(self, q: Tensor, scale: Tensor) -> bool:
        """A fused norm or activation gives such a pair. Some give scales that are packed for one kernel of SGLang's."""
        if q.dtype != torch.float8_e4m3fn or q.ndim != 2 or scale.dtype != torch.float32:
            return False
        m, k = q.shape
        return scale.shape == (m, k // BLOCK) if self.blockwise else scale.numel() == 1 or scale.shape in ((m,), (m, 1))
