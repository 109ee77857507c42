"""The GEMM for a few rows: templates/direct. Each split of K is a warp of one block."""

from collections.abc import Sequence
from typing import Self

from .._core.device import Device
from .._core.plan import Launch
from .._core.product import Product
from .._core.query import Query
from .._core.view import ALIGNMENT, ceil_div
from .._core.vocabulary import PACKED
from . import direct_cost, params
from .gemm import NOT_PERSISTENT, Choice, GemmInstance, HopperTraits, PortableCost

MAX_GRID_ROWS = 65534
MAX_K = 1 << 29
PREFETCH_BYTES, PREFETCH_ROWS = 3_000_000, 8


def _prefetch(product: Product, query: Query, blocks: int) -> params.Struct | None:
    """Memory starts sooner on a few large requests. With more rows, or more of the weights, they only compete."""
    pays = query.groups == "dense" and product.m <= PREFETCH_ROWS and product.w.span_bytes > 2 * PREFETCH_BYTES
    return params.prefetch(product.w, PREFETCH_BYTES, blocks) if pays and not product.packing else None


class Direct(GemmInstance, family="direct"):
    warp_shared_bytes: int
    resident_warps: int  # that an SM holds, by the kernel's launch bounds

    hopper_limits = direct_cost.HOPPER_LIMITS

    def objection(self, query: Query, device: Device) -> str | None:
        operand, size = ("x", query.x_bytes) if query.w_dtype in PACKED else ("w", query.w_bytes)
        if query.k * size % ALIGNMENT or query.k > MAX_K:
            return f"it needs rows of {operand} that are whole multiples of {ALIGNMENT} bytes"
        if query.most_strips(self.tile[0]) > MAX_GRID_ROWS or query.n > self.tile[1] * device.max_blocks:
            return "there are too many rows for its grid"
        return NOT_PERSISTENT if query.limits_sms(device) else None

    @property
    def is_accurate(self) -> bool:
        return True

    @property
    def split_options(self) -> Sequence[int]:
        return (1, 2, 4, 8, 16)

    def steps_to_exceed(self, splits: int) -> int:
        return splits // 2

    def launch(self, product: Product, query: Query, choice: Choice, device: Device) -> Launch:
        (rows, cols), warps = self.tile, choice.splits
        return Launch(
            self,
            grid=(ceil_div(product.n, cols), query.most_strips(rows) + product.zero_rest, 1),
            threads=device.warp * warps,
            shared_bytes=warps * self.warp_shared_bytes,
            params={
                "x": params.operand(product.x),
                "w": params.operand(product.w),
                **params.product_fields(product),
                "prefetch": _prefetch(product, query, min(ceil_div(product.n, cols), device.sms)),
            },
            waits_first=True,
        )

    def hopper_traits(self) -> HopperTraits:
        return HopperTraits(resident_warps=direct_cost.RESIDENT_WARPS.get(self.calibration_name, self.resident_warps))

    @classmethod
    def portable_cost(cls, candidates: Sequence[tuple[Self, int]], device: Device, sms: int) -> PortableCost:
        return direct_cost.Portable(candidates, device)
