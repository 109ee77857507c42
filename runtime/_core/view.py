"""A tensor as a plan sees it: everything but its data."""

import math
from dataclasses import dataclass, replace

import torch

# An address is symbolic until a call supplies its tensors: the slot of a tensor, shifted, plus an offset in bytes.
SLOT_SHIFT = 48
ALIGNMENT = 16


def round_up(value: int, step: int) -> int:
    return value + -value % step


def ceil_div(value: int, step: int) -> int:
    return -(-value // step)


@dataclass(frozen=True, slots=True)
class View:
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    misalignment: int = 0  # of the slot's real address, in bytes

    @staticmethod
    def of(tensor: torch.Tensor, slot: int) -> "View":
        return View(
            slot << SLOT_SHIFT,
            tuple(tensor.shape),
            tensor.stride(),
            tensor.dtype,
            tensor.device,
            tensor.data_ptr() % ALIGNMENT,
        )

    @staticmethod
    def contiguous(address: int, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> "View":
        return View(address, shape, tuple(max(math.prod(shape[i + 1 :]), 1) for i in range(len(shape))), dtype, device)

    @property
    def index(self) -> int:
        """Its place among the tensors of the call."""
        return (self.address >> SLOT_SHIFT) - 1

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def span_bytes(self) -> int:
        """From its first byte to past its last."""
        last = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return (last + 1) * self.dtype.itemsize if self.numel else 0

    @property
    def overlaps_itself(self) -> bool:
        reach = 0
        for stride, size in sorted(zip(self.strides, self.shape, strict=True)):
            if size > 1 and stride <= reach and self.numel:
                return True
            reach += (size - 1) * stride
        return False

    def reshaped(self, shape: tuple[int, ...], strides: tuple[int, ...]) -> "View":
        return View(self.address, shape, strides, self.dtype, self.device, self.misalignment)

    def permuted(self, *order: int) -> "View":
        return self.reshaped(tuple(self.shape[i] for i in order), tuple(self.strides[i] for i in order))

    def with_leading(self, size: int = 1) -> "View":
        """Repeated along a new first dimension."""
        return self.reshaped((size, *self.shape), (0, *self.strides))

    def sliced(self, dim: int, start: int, size: int, step: int = 1) -> "View":
        shape, strides = list(self.shape), list(self.strides)
        shape[dim], strides[dim] = size, strides[dim] * step
        address = self.address + start * self.strides[dim] * self.dtype.itemsize
        return replace(self, address=address, shape=tuple(shape), strides=tuple(strides))

    def flattened(self, dims: int) -> "View | None":
        """With its first `dims` dimensions as one, or None if no single stride serves them."""
        size, step = 1, 0
        for extent, stride in zip(self.shape[:dims][::-1], self.strides[:dims][::-1], strict=True):
            if size == 1:
                step = stride
            elif extent != 1 and stride != size * step and self.numel:
                return None
            size *= extent
        return self.reshaped((size, *self.shape[dims:]), (step, *self.strides[dims:]))

    def byte_stride(self, dim: int) -> int:
        """A dimension of one element has any stride, so it is given one that suits every kernel."""
        return self.strides[dim] * self.dtype.itemsize if self.shape[dim] > 1 else ALIGNMENT

    def runs_along(self, dim: int, alignment: int = ALIGNMENT) -> bool:
        """Whether `dim` is contiguous and every such run starts on an aligned address."""
        dim %= len(self.shape)
        others = (self.byte_stride(other) for other in range(len(self.shape)) if other != dim)
        return not self.numel or (
            (self.shape[dim] == 1 or self.strides[dim] == 1)
            and (self.address + self.misalignment) % alignment == 0
            and all(stride and stride % alignment == 0 for stride in others)
        )
