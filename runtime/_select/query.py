"""All that the choice of a GEMM instance may depend on. The host knows it without reading the device."""

import math
from typing import NamedTuple

from .._core.device import Device
from .._core.view import ceil_div

PACKED = ("pi4", "pi8", "pe4m3")  # the weight-only formats
BYTES = {"bf16": 2, "f16": 2, "e4m3": 1, "e5m2": 1, "i8": 1, "pi4": 0.5, "pi8": 1, "pe4m3": 1}


class Query(NamedTuple):
    groups: str  # dense, stacked, padded or k_grouped
    group_count: int
    m: int  # stacked: of all groups together
    n: int
    k: int  # k_grouped: of all groups together
    dtype: str
    w_dtype: str
    layout: str = "nt"
    fast_accum: bool = True
    tma_store: bool = True
    max_sms: int | None = None
    activation: str = "none"
    gated: bool = False
    follows: bool = False  # another kernel of the same call comes just before
    blockwise: bool = False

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

    def most_strips(self, rows: int) -> int:
        """How many runs of up to `rows` rows the groups can make, whatever the counts."""
        if self.groups != "stacked":
            return self.group_count * ceil_div(self.m, rows)
        groups = min(self.group_count, self.m)
        return groups + (self.m - groups) // rows

    def resident_clusters(self, device: Device, size: int) -> int:
        return min(device.clusters[size], (self.max_sms or device.sms) // size)
