"""The GEMM for every GPU but Hopper, and for Hopper's weight gradients without clipped maps: templates/tiled."""

from collections.abc import Sequence
from typing import Self

from .._core.device import Device
from .._core.plan import Launch
from .._core.product import Product
from .._core.query import Query
from .._core.view import View, ceil_div
from .._core.vocabulary import FP8
from . import params, tiled_cost
from .gemm import Choice, GemmInstance, PortableCost

BAND_ROWS = 1024  # of x, that stay in L2 while the weights pass


def _operand(view: View, k_major: bool) -> params.Struct:
    return params.operand(view if k_major else view.permuted(0, 2, 1))


class Tiled(GemmInstance, family="tiled"):
    activation: str
    gated: bool
    gather: bool
    min_blocks: int
    warps: Sequence[int]  # along M and along N
    warps_k: int
    stages: int
    fast: bool  # it uses the FP8 mma.sync, whose accumulator is narrow on Ada

    order_follows_tile_k = True  # it takes the last step of K first

    def suits(self, *, clips: bool) -> bool:
        return not clips

    def objection(self, query: Query, device: Device) -> str | None:
        return None

    @property
    def is_accurate(self) -> bool:
        return not self.fast or self.dtype not in FP8

    @property
    def adds_in_order(self) -> bool:
        # Ada's narrow accumulator has no small tiles, and has never been seen to keep a row's bits.
        return self.warps_k == 1 and not self.fast

    def launch(self, product: Product, query: Query, choice: Choice, device: Device) -> Launch:
        rows, gather = self.tile[0], product.gather
        units, strips = query.most_strips(rows) * ceil_div(product.n, self.result_cols), ceil_div(product.m, rows)
        blocks = min(units, query.max_sms if query.max_sms and query.limits_sms(device) else device.max_blocks)
        # With counts, the last units may be empty, and a die that was given those would idle.
        by_die = device.like.die_sms and blocks == units and not (product.counts and product.groups != "k_grouped")
        fields = {
            "x": _operand(product.x, self.layout[0] == "n"),
            "w": _operand(product.w, self.layout[1] == "t"),
            **params.product_fields(product),
            "units": units,
            "band_strips": ceil_div(strips, ceil_div(strips * rows, BAND_ROWS)),
            "dies": ceil_div(device.sms, device.like.die_sms) if by_die else 1,
            "tokens": gather and gather.tokens.address,
            "weights": gather and gather.weights and gather.weights.address,
            "up_bytes": params.up_bytes(product.w, product.gating),
            "gating": params.gating(product.gating),
            **params.run_time_activation(product.activation, device),
        }
        if product.kept:
            step = product.gating.row_step
            fields["kept"] = params.output(product.kept.sliced(2, 0, product.n, step)) | {"aligned": step == 1}
            fields["kept_up"] = product.gating.up_row
        return Launch(self, (blocks, 1, 1), self.threads, self.shared_bytes, fields)

    @classmethod
    def portable_cost(cls, candidates: Sequence[tuple[Self, int]], device: Device, sms: int) -> PortableCost:
        return tiled_cost.Portable([instance for instance, _ in candidates], device, sms)
