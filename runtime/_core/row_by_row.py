"""Makes the CPU references batch-invariant."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

# BLAS picks its order of summation by the shape, and the end of a vectorised loop has other code than the rest.
SHAPE_DEPENDENT = frozenset({"matmul", "__matmul__", "sigmoid", "silu", "gelu", "exp", "softmax"})


class RowByRow(TorchFunctionMode):
    """Hands torch each row alone, at an aligned address. The functions must act along the last dimension."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        keywords = kwargs or {}
        if getattr(func, "__name__", "") not in SHAPE_DEPENDENT or not args[0].numel():
            return func(*args, **keywords)
        first, *others = args
        rows = first.reshape(-1, first.shape[-1])
        results = [func(row.clone(memory_format=torch.contiguous_format), *others, **keywords) for row in rows]
        return torch.stack(results).view(*first.shape[:-1], *results[0].shape)
