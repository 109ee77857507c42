"""The backward formulas. Their matrix products are the package's own operators; importing this attaches them."""

from . import experts, gemm, route, stages

__all__ = ["experts", "gemm", "route", "stages"]
