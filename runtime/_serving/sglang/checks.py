"""What expert layers and linear layers are both checked for before gemmsmith takes them."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from ..coverage import Declined

ROW_ALIGNMENT = 16  # bytes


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
