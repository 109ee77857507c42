"""What expert layers and linear layers are both checked for before gemmsmith takes them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from ..._core.vocabulary import BLOCK
from ..coverage import Declined

ROW_ALIGNMENT = 16  # bytes


def scheme_of(layer: Any) -> Any:
    """The object that runs a layer. The methods of compressed-tensors and Quark pass each call on to a scheme."""
    return getattr(layer, "scheme", None) or layer.quant_method


def require_known_blocks(shape: Sequence[int] | None) -> None:
    if shape is not None and tuple(shape) != (BLOCK, BLOCK):
        raise Declined(f"the scales are for blocks of {' x '.join(map(str, shape))}")


def require_readable_in_place(w: Tensor) -> None:
    """The operators would accept any other weights too, but copy them on every call."""
    starts = (w.data_ptr(), *(stride * w.itemsize for stride in w.stride()[:-1]))
    if w.stride(-1) != 1 or any(start % ROW_ALIGNMENT for start in starts):
        raise Declined(f"the weights' rows are not contiguous and aligned to {ROW_ALIGNMENT} bytes")


@contextmanager
def trial() -> Iterator[None]:
    """For a first call at start-up, so that whatever it raises is a reason and never a failed request."""
    try:
        with torch.no_grad():
            yield
    except Exception as error:
        raise Declined(str(error) or f"a first call raised {type(error).__name__}") from None
