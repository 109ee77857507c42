"""Predicts an instance's time on every GPU but Hopper, from its family's formula and from the GPU's profile."""

import numpy as np

from .._core.query import Query
from .._families.clocks import soft_max
from .._families.gemm import Array
from .tiling import Candidates

LAUNCH_MICROS = 2.4
MEMORY_SHARE = 0.87  # of the peak, that a kernel gets


class Model:
    def __init__(self, candidates: Candidates) -> None:
        self.candidates, device = candidates, candidates.device
        self._start = np.full(len(candidates.each), LAUNCH_MICROS)
        self._families = []  # the places of each family's candidates, and their cost
        for family in dict.fromkeys(type(instance) for instance, _ in candidates.each):
            places = np.flatnonzero([type(instance) is family for instance, _ in candidates.each])
            cost = family.portable_cost([candidates.each[i] for i in places], device, candidates.sms)
            self._start[places] += cost.start_clocks / device.like.gigahertz / 1e3
            self._families.append((places, cost))

    def predict(self, query: Query) -> tuple[Array, Array]:
        """Microseconds, and which candidates are sensible."""
        device, tiling = self.candidates.device, self.candidates.tiling(query)
        clocks = np.empty_like(self._start)
        for places, cost in self._families:
            clocks[places] = cost.busy_clocks(query, tiling.waves[places], tiling.steps[places])
        memory = sum(query.megabytes) / (MEMORY_SHARE * device.terabytes)
        return self._start + soft_max(clocks / (device.like.gigahertz * 1e3), memory), tiling.sensible
