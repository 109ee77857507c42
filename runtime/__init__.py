"""Generated GPU kernels for the matrix products of large language models."""

from . import _autograd, fp8, moe, nn  # noqa: F401 (_autograd attaches the gradients; nn would hide torch's in *)
from ._core.settings import configure
from ._models.convert import convert
from ._ops.gemm import gemm, grouped_gemm, grouped_gemm_wgrad
from ._ops.linear import linear
from ._ops.module import Experts
from ._ops.quantize import quantize_rowwise
from ._ops.quantize_blocks import quantize_blockwise
from ._ops.route import route
from ._packed.weight import PackedWeight
from ._select.explain import explain

__all__ = [
    "Experts",
    "PackedWeight",
    "configure",
    "convert",
    "explain",
    "fp8",
    "gemm",
    "grouped_gemm",
    "grouped_gemm_wgrad",
    "linear",
    "moe",
    "quantize_blockwise",
    "quantize_rowwise",
    "route",
]
