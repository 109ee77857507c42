"""Predicts the times of Hopper's instances, for all candidates at once.

Each family says which products of factors load each limit. A time is a fixed part plus a soft maximum of the limits.
One layer of hidden units reads the same factors and corrects each limit, by a factor of two at most. calibration.json
holds the rates and the weights, as `python -m benchmarks.fit` found them.

A product is a sum of logarithms, so one matrix gives all products and all hidden units, and what depends only on the
instance is summed once.
"""

import functools
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from .._core.query import Query
from .._families.gemm import Array
from . import hopper_factors
from .tiling import Candidates

CALIBRATION = Path(__file__).with_name("calibration.json")
MOST_CORRECTION = 0.7  # of a limit's logarithm
NONE = 1e-6  # stands for a factor of zero, which has no logarithm
OWN = ("speed", "start")  # factors that are fitted for each instance
UNMEASURED = (1.02, 1.0)

# The family is a flag like any other, and all that loads memory takes the card's time for a byte.
RATES = {
    (limit, f"{family.family} {'byte_time ' * (limit == 'memory')}{product}"): guess
    for family in hopper_factors.FAMILIES
    for limit, products in family.hopper_limits.items()
    for product, guess in products.items()
}
LIMITS = list(dict.fromkeys(["fixed", *(limit for limit, _ in RATES)]))
PRODUCTS = list(dict.fromkeys(product for _, product in RATES))


@functools.cache
def calibration() -> dict[str, Any]:
    return dict(json.loads(CALIBRATION.read_text()))


def logarithms(factors: Iterable[Any]) -> Array:
    logs: Array = np.log(np.array(list(factors), np.float32) + NONE)
    return logs


def powers(factors: Iterable[str]) -> Array:
    """The power of each factor in each product."""
    parts = [[side.split() for side in product.partition("/")[::2]] for product in PRODUCTS]
    return np.array([[above.count(name) - below.count(name) for above, below in parts] for name in factors]).T


def micros(log_products: Any, hidden: Any, rates: Any, outputs: Any, library: Any = np) -> Any:
    """Each column is one candidate. The fit runs this on tensors, with torch as the library."""
    correction = library.exp(MOST_CORRECTION * library.tanh(outputs @ library.tanh(hidden)))
    limits = rates @ library.exp(log_products) * correction
    squares = limits[1:] * limits[1:]
    return limits[0] + (squares * squares).sum(0) ** 0.25


class _Weights:
    def __init__(self, fitted: dict[str, Any]) -> None:
        self.fitted = fitted
        self.rates = np.zeros((len(LIMITS), len(PRODUCTS)))  # in float64, which holds any time's fourth power
        for (limit, product), guess in RATES.items():  # a new product has its guess until the next fit
            self.rates[LIMITS.index(limit), PRODUCTS.index(product)] = fitted["rates"][limit].get(product, guess)
        self.outputs = np.array([fitted["outputs"][limit] for limit in LIMITS], np.float32)
        self.mixing = functools.cache(self._mixing)

    def _mixing(self, *factors: str) -> Array:
        """Takes these factors' logarithms to those of the products, and to the hidden units' inputs."""
        unfitted = {each.family: np.zeros(len(self.fitted["bias"])) for each in hopper_factors.FAMILIES}
        inputs = np.array([(unfitted | self.fitted["inputs"])[name] for name in factors]).T
        return np.concatenate([powers(factors), inputs], dtype=np.float32)


@functools.cache
def _shipped() -> _Weights:
    return _Weights(calibration())


class Model:
    def __init__(self, candidates: Candidates, fitted: dict[str, Any] | None = None) -> None:
        self.candidates, self._weights = candidates, _Weights(fitted) if fitted else _shipped()
        own = [self._weights.fitted["instances"].get(each.calibration_name, UNMEASURED) for each, _ in candidates.each]
        factors = hopper_factors.instance_factors(candidates) | dict(zip(OWN, np.array(own).T, strict=True))
        self._resident = factors["resident"]
        self._mixed = self._mix(factors)
        self._mixed[len(PRODUCTS) :] += np.array(self._weights.fitted["bias"])[:, None]

    def _mix(self, factors: dict[str, Any]) -> Array:
        mixed: Array = self._weights.mixing(*factors) @ logarithms(factors.values())
        return mixed

    def predict(self, query: Query) -> tuple[Array, Array]:
        """Microseconds, and which candidates are sensible."""
        tiling = self.candidates.tiling(query)
        mixed = self._mix(hopper_factors.tiling_factors(self.candidates, self._resident, tiling, query))
        mixed += self._mixed
        mixed += self._mix(hopper_factors.query_factors(query))[:, None]
        products, hidden = mixed[: len(PRODUCTS)], mixed[len(PRODUCTS) :]
        times = micros(products, hidden, self._weights.rates, self._weights.outputs)
        # On a card unlike those swept, the fit may promise more than memory can give. The small part keeps the order.
        floor = query.megabytes[1] / self.candidates.device.terabytes
        return np.maximum(times, floor + times / 100), tiling.sensible
