"""The two e4m3 formats: an MI300 reads e4m3fnuz, and every other GPU e4m3fn."""

import torch
from torch import Tensor

from ._core import checks
from ._core.device import own_e4m3
from ._core.plan import require_dense
from ._formats.e4m3 import to_fnuz

__all__ = ["convert"]


def convert(
    w: Tensor, scale: Tensor | None = None, *, dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor | None]:
    """Returns e4m3 weights and their scale in the format of w's device. Call it once, after loading.

    From e4m3fn to e4m3fnuz it is exact: the values halve and the scale doubles. Weights that already have the format
    are returned as they are.

    Args:
        w: of any shape, in `torch.float8_e4m3fn` or `torch.float8_e4m3fnuz`. It is not changed.
        scale: of any shape; None means one.
        dtype: the format to convert to, for weights that are not yet on their device.
    """
    for name, tensor, allowed in (("w", w, checks.E4M3S), ("scale", scale, checks.FLOATS)):
        if isinstance(tensor, Tensor):
            require_dense(name, tensor)
            checks.dtype_in(name, tensor.dtype, allowed)
        elif tensor is not None or name == "w":
            raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
    dtype = own_e4m3(w.device) if dtype is None else dtype
    checks.dtype_in("dtype", dtype, checks.E4M3S)
    if w.dtype == dtype:
        return w, scale
    if dtype == torch.float8_e4m3fn:
        raise TypeError(
            f"w is {w.dtype}, whose largest values {dtype} cannot hold; quantize the original weights again"
        )

    return to_fnuz(w, scale)
