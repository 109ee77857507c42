"""The dense and grouped matrix products, and the linear layer."""

from . import dimensions, fp8_gradient, gradient  # noqa: F401 (they attach themselves to the operators)
from .functions import gemm, grouped_gemm, grouped_gemm_wgrad

__all__ = ["gemm", "grouped_gemm", "grouped_gemm_wgrad"]
