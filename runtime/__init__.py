"""Generated GPU kernels for the matrix products of large language models."""

from ._ops.gemm import gemm, grouped_gemm, grouped_gemm_wgrad
from ._ops.linear import linear
from ._ops.quantize import quantize_rowwise
from ._select.explain import explain

__all__ = ["explain", "gemm", "grouped_gemm", "grouped_gemm_wgrad", "linear", "quantize_rowwise"]
