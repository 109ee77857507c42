"""Generated GPU kernels for the matrix products of large language models."""

from . import _old_paths, fp8, moe, nn  # noqa: F401 (old pickles need _old_paths; nn would hide torch's in *)
from ._formats.packed_weight import PackedWeight
from ._models.convert import convert
from ._ops.gemm import gemm, grouped_gemm, grouped_gemm_wgrad
from ._ops.gemm.linear import linear
from ._ops.moe.module import Experts
from ._ops.moe.route import route
from ._ops.quantize import quantize_blockwise, quantize_rowwise
from ._tools.configure import configure
from ._tools.explain import Explanation, explain

__version__ = "0.1.0"

__all__ = [
    "Experts",
    "Explanation",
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
