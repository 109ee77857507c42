"""The dense and grouped matrix products, and the linear layer."""

from . import gradient  # noqa: F401 (it attaches the gradients)
from .functions import gemm, grouped_gemm, grouped_gemm_wgrad

__all__ = ["gemm", "grouped_gemm", "grouped_gemm_wgrad"]
