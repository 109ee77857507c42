"""All that the choice of a GEMM instance may depend on. The host knows it without reading the device."""

import math
from typing import NamedTuple

from .device import Device
from .view import ceil_div
from .vocabulary import BYTES


class Kind(NamedTuple):
    """The properties of a product that an instance is compiled for."""

    groups: str
    dtype: str
    w_dtype: str
    layout: str
    blockwise: bool
    activation: str
    gated: bool
    gather: bool
    gather_w: bool = False
    epilogue: str = "store"


class Query(NamedTuple):
    groups: str  # dense, stacked, padded or k_grouped
    group_count: int
    m: int  # stacked: of all groups together
    n: int
    k: int  # k_grouped: of all groups together
    dtype: str  # of x
    w_dtype: str
    layout: str = "nt"
    fast_accum: bool = True
    tma_store: bool = True
    max_sms: int | None = None
    activation: str = "none"
    gated: bool = False
    follows: bool = False  # another kernel of the same call comes just before
    blockwise: bool = False
    gather: bool = False  # an index picks the rows of x, or its K if the groups divide that
    gather_w: bool = False  # it picks the K of w instead
    epilogue: str = "store"  # or quantize, or hidden_gradient
    shared_scales: bool | None = (
        None  # of an FP8 weight gradient: most tiles of w have one scale; None if either will do
    )

    @property
    def kind(self) -> Kind:
        operands = (self.groups, self.dtype, self.w_dtype, self.layout, self.blockwise)
        return Kind(*operands, self.activation, self.gated, self.gather, self.gather_w, self.epilogue)

    @property
    def x_bytes(self) -> float:
        return BYTES[self.dtype]

    @property
    def w_bytes(self) -> float:
        return BYTES[self.w_dtype]

    @property
    def active_groups(self) -> float:
        """How many groups to expect rows in. A token's few choices are all different; many fall at random."""
        if self.groups != "stacked":
            return self.group_count
        if 4 * self.m <= self.group_count:
            return self.m
        return self.group_count * (1 - math.pow(1 - 1 / self.group_count, 0.9 * self.m + 0.1))

    @property
    def rows_per_group(self) -> float:
        return self.m / self.active_groups if self.groups == "stacked" else self.m

    @property
    def megabytes(self) -> tuple[float, float, float]:
        """The sizes of x, of the weights that are read, and of the result."""
        copies = self.group_count if self.groups in ("padded", "k_grouped") else 1
        weights = 1 if self.groups == "k_grouped" else self.active_groups * (1 + self.gated)
        x_rows = self.m * (self.group_count if self.groups == "padded" else 1)
        return (
            x_rows * self.k * self.x_bytes / 1e6,
            weights * self.n * self.k * self.w_bytes / 1e6,
            copies * self.m * self.n * 2 / 1e6,
        )

    def most_strips(self, rows: int) -> int:
        """How many strips of up to `rows` rows the groups can make, whatever the counts."""
        if self.groups != "stacked":
            return self.group_count * ceil_div(self.m, rows)
        groups = min(self.group_count, self.m)
        return groups + (self.m - groups) // rows

    def limits_sms(self, device: Device) -> bool:
        return (self.max_sms or device.sms) < device.sms

    def resident_clusters(self, device: Device, size: int) -> int:
        return min(device.clusters[size], (self.max_sms or device.sms) // size)
