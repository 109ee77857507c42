"""How each candidate cuts a product into tiles. A candidate is an instance with a number of splits of K."""

import functools
from collections.abc import Callable, Iterable
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np

from .._core.device import Device
from .._core.query import Query
from .._core.vocabulary import BYTES
from .._families.gemm import Array, GemmInstance

Candidate = tuple[GemmInstance, int]

SPLITS_TRIED = 3  # the largest split-K clusters that all run at once


def _quantiles(count: int) -> Array:
    return np.array([NormalDist().inv_cdf((i + 0.5) / count) for i in range(count)])


# A trained router's experts differ in popularity, log-normally. By a mean group's size in strips: the part of a strip
# that a group leaves empty, and its variance.
_SIZES = np.geomspace(0.01, 4, 48)
_EMPTY = -np.outer(np.exp(0.5 * _quantiles(256) - 0.125), _SIZES) % 1
_EMPTY_MEAN, _EMPTY_VARIANCE = _EMPTY.mean(0), _EMPTY.var(0)
_DRAWS, _EQUALLY = _quantiles(8)[:, None], np.full(8, 1 / 8)


def candidates_of(instances: Iterable[GemmInstance]) -> tuple[Candidate, ...]:
    return tuple((instance, splits) for instance in instances for splits in instance.split_options)


class Tiling(NamedTuple):
    """A unit is what one block computes, or one cluster. With stacked groups the counts are expectations."""

    strips: Array  # rows of units, through all groups
    most_strips: Array  # whatever the groups' sizes
    columns: Array  # of units
    load: Array  # units for each that runs at once, at one block an SM
    waves: Array  # that the busiest SM gets
    steps: Array  # along K, for one split
    rows: Array  # of x, that a tile really has
    sensible: Array  # whether K is split in a way that is worth a prediction


class Candidates:
    """The candidates for one kind of product as arrays, with an element for each, so that all are ranked at once."""

    def __init__(self, candidates: Iterable[Candidate], device: Device, max_sms: int | None) -> None:
        self.each, self.device = list(candidates), device
        self.sms = min(max_sms or device.sms, device.sms)
        self.splits = np.array([splits for _, splits in self.each], float)
        self.split_k = self.column(lambda each: each.splits_across_blocks) > 0
        self.tile_m, self.tile_n = self.column(lambda each: each.tile).T
        self.cluster_m, self.cluster_n = self.column(lambda each: each.cluster).T
        self.tile_k = self.column(lambda each: each.tile_k)
        self.x_bytes = self.column(lambda each: BYTES[each.dtype])
        self.w_bytes = self.column(lambda each: BYTES[each.w_dtype])
        self.row_step = self.column(lambda each: each.row_granularity)

        self.blocks = self.cluster_m * self.cluster_n * np.where(self.split_k, self.splits, 1)  # of a unit
        clusters = np.array(device.clusters + (0,) * SPLITS_TRIED)
        self.at_once = np.maximum(np.minimum(clusters[self.blocks.astype(int)], self.sms // self.blocks), 1)
        self._strip_rows, self._depth = self.tile_m * self.cluster_m, self.tile_k * self.splits
        self._unit_cols = self.column(lambda each: each.result_cols) * self.cluster_n

        # Each split of K needs a step, and all clusters must run at once. If much larger ones can too, they are better.
        self._splits_blocks = bool(self.split_k.any())
        rival = np.where(self.splits > 1, self.splits + SPLITS_TRIED, 2)
        room = functools.partial(np.multiply, self.column(lambda each: each.min_blocks))
        least_steps = np.array([instance.steps_to_exceed(splits) for instance, splits in self.each])
        self._least_k = least_steps * self.tile_k - (self.splits == 1)
        self._most_units = np.where(self.split_k & (self.splits > 1), room(clusters[self.blocks.astype(int)]), np.inf)
        self._rival_k = np.where(self.split_k, (rival - 1) * self.tile_k, np.inf)
        self._rival_units = room(clusters[np.where(self.split_k, rival, 0).astype(int)])

    def column(self, value_of: Callable[[GemmInstance], Any]) -> Array:
        return np.array([value_of(instance) for instance, _ in self.each], float)

    def tiling(self, query: Query) -> Tiling:
        # NumPy takes floats faster than integers.
        active, rows, k = float(query.active_groups), float(query.rows_per_group), float(query.k)
        size, columns = rows / self._strip_rows, np.ceil(float(query.n) / self._unit_cols)
        per_strip = columns / self.at_once
        if query.groups == "stacked" and query.group_count > 1:
            strips = active * (size + np.interp(size, _SIZES, _EMPTY_MEAN, left=1))
            most = float(min(query.group_count, query.m))
            most_strips = most + np.floor((query.m - most) / self._strip_rows)
            absent = (4 * query.m > query.group_count) * (1 - active / query.group_count) / 4  # a variance too
            doubt = np.sqrt(active * np.interp(size, _SIZES, _EMPTY_VARIANCE + absent)) * per_strip
            load = strips * per_strip
            waves = np.maximum(_EQUALLY @ np.ceil(load + _DRAWS * doubt), 1.0)
        else:
            strips = most_strips = np.ceil(size) * active
            load = strips * per_strip
            waves = np.ceil(load - 1e-9)
        if query.groups == "k_grouped":
            steps = k / query.group_count / self._depth + 0.5
        else:
            steps = np.ceil(max(k, 1.0) / self._depth)
        sensible = self._least_k < k
        if self._splits_blocks:
            units = most_strips * columns
            sensible &= (units <= self._most_units) & ((self._rival_k >= k) | (units > self._rival_units))
        own_rows = rows * active / (strips * self.cluster_m)
        return Tiling(strips, most_strips, columns, load, waves, steps, own_rows, sensible)
