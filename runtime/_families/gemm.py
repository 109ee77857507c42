"""The interface between selection and a GEMM family: what an instance accepts, how it splits K, and its launch."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol, Self

import numpy as np

from .._core.device import Device
from .._core.instance import Instance
from .._core.plan import Launch
from .._core.product import Product
from .._core.query import Kind, Query
from .._core.vocabulary import ACTIVATIONS

Array = np.ndarray[Any, Any]

# For each part of the chip that can limit a kernel: products of the factors in _select/hopper_factors.py, each with a
# first guess at the microseconds that it costs. The fit starts from the guesses.
Limits = Mapping[str, Mapping[str, float]]

NOT_PERSISTENT = "it is not persistent, so it cannot keep to max_sms"


class Choice(NamedTuple):
    instance: "GemmInstance"
    splits: int  # into which K is divided
    micros: float  # predicted


class HopperTraits(NamedTuple):
    """What Hopper's cost model knows of an instance beyond its tile. The defaults are those of a plain kernel."""

    resident_warps: int = 1  # that an SM holds, where each split of K is a warp; else its blocks
    ahead: int = 1  # stages that load while one is multiplied
    consumers: int = 1  # warp groups that multiply
    swapped: bool = False
    pingpong: bool = False
    serial: bool = False  # it stores a tile before it starts the next
    last_store: int = 0  # the relative cost of the last tile's store, which nothing overlaps
    promoting: int = 0  # the relative cost of adding each stage to float32 accumulators
    turns: float = 0  # waits for the tensor cores in each promoted stage


class PortableCost(Protocol):
    """A family's time on any GPU but Hopper. Its arrays have an element for each of the family's candidates."""

    start_clocks: float

    def busy_clocks(self, query: Query, waves: Array, steps: Array) -> Array:
        """The clocks of the busiest SM, which gets `waves` tiles of `steps` steps along K."""


class GemmInstance(Instance, ABC):
    """An attribute with a value here keeps it in a family that has no such axis."""

    groups: str  # dense, stacked, padded or k_grouped
    dtype: str  # of x
    w_dtype: str
    layout: str
    blockwise: bool
    tile: Sequence[int]  # rows of x, rows of w
    tile_k: int

    activation: str = "none"  # "any" is told at run time
    gated: bool = False
    gather: bool = False
    epilogue: str = "store"
    scatters: bool = False  # it can store each row at its token
    cluster: Sequence[int] = (1, 1)  # tiles that share their loads
    min_blocks: int = 1  # that fit an SM together

    hopper_limits: ClassVar[Limits] = {}  # empty for a family that is ranked by `portable_cost` even on Hopper

    # What it accepts.

    def kinds(self) -> Iterator[Kind]:
        """The kinds of product that it computes."""
        for activation in ACTIVATIONS if self.activation == "any" else [self.activation]:
            operands = (self.groups, self.dtype, self.w_dtype, self.layout, self.blockwise)
            yield Kind(*operands, activation, self.gated, self.gather, self.gathers_w, self.epilogue)

    @property
    def gathers_w(self) -> bool:
        return False

    def multiplies(self, w_dtype: str, blockwise: bool) -> bool:
        return (self.w_dtype, self.blockwise) == (w_dtype, blockwise)

    @abstractmethod
    def objection(self, query: Query, device: Device) -> str | None:
        """Why it cannot serve a query of its kind, if it cannot."""

    @property
    @abstractmethod
    def is_accurate(self) -> bool:
        """Whether it accumulates in float32, or exactly."""

    @property
    def adds_in_order(self) -> bool:
        """Whether one accumulator takes all of K in turn, so that a row's bits do not depend on the tile."""
        return False

    order_follows_tile_k: ClassVar[bool] = False  # and yet that order differs with the length of its steps along K

    # How it divides a product.

    @property
    def result_cols(self) -> int:
        """The columns of the result in a tile. With gating, each takes two rows of w."""
        return self.tile[1] // 2 if self.gated else self.tile[1]

    @property
    def row_granularity(self) -> int:
        """The step by which a tile narrows to the rows that it has."""
        return self.tile[0]

    @property
    def split_options(self) -> Sequence[int]:
        """The numbers of splits of K that selection considers, rising. A caller may name any up to the last."""
        return (1,)

    @property
    def splits_across_blocks(self) -> bool:
        """Whether each split of K is a block of one cluster."""
        return False

    def steps_to_exceed(self, splits: int) -> int:
        """So many splits are pointless unless K is longer than this many steps."""
        return splits - 1

    # How it is launched.

    def wants_counter(self, query: Query, device: Device) -> bool:
        """Whether its launch should have `Product.drawn_units`."""
        return False

    @abstractmethod
    def launch(self, product: Product, query: Query, choice: Choice, device: Device) -> Launch: ...

    # What it costs.

    @property
    def calibration_name(self) -> str:
        """Instances that differ only in a type of the same width run alike, and share their calibration."""
        return calibration_name(self.name)

    def hopper_traits(self) -> HopperTraits:
        return HopperTraits()

    @classmethod
    def portable_cost(cls, candidates: Sequence[tuple[Self, int]], device: Device, sms: int) -> PortableCost:
        """The cost of these instances with their splits, on `sms` of the device's SMs."""
        raise NotImplementedError(f"the {cls.family} family has no cost model for {device.arch}")


def calibration_name(name: str) -> str:
    name = name.replace("_mxfp4_", "_pi4_").replace("_nvfp4_", "_pi4_")
    return name.replace("_f16_", "_bf16_").replace("_e5m2_", "_e4m3_").replace("_i8_", "_e4m3_")
