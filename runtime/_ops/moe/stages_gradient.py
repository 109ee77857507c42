"""Gradients of the stages of a mixture of experts."""

from collections.abc import Collection
from typing import Any

from torch import Tensor

from ..._core.checks import HALVES
from .combine import COMBINE, scatter_add
from .gradient_steps import activation_gradients, first_rows, row_dots, unsorted
from .row_stages import ACTIVATE, GATHER, gather
from .sort_pairs import SORT_PAIRS


def _valid_entries(index: Tensor, rows: int, valid: Tensor | None) -> Tensor:
    """Which entries of a two-dimensional index name a row, and count."""
    return first_rows(((index >= 0) & (index < rows)).int(), valid).bool()


def _scattered(values: Tensor, index: Tensor, factors: Tensor | None, is_valid: Tensor, like: Tensor) -> Tensor:
    """The sum of `factors[i] * values[i]` in row `index[i]`, in a fixed order."""
    rows, width = like.shape
    if values.dtype in HALVES:
        return scatter_add(values, index.where(is_valid, -1), factors, out=like.new_zeros(rows, width))
    terms = values if factors is None else values * factors[:, None]
    return terms.new_zeros(rows + 1, width).index_put((index.where(is_valid, rows),), terms, accumulate=True)[:rows]


def _gather(a: Any, needs: Collection[str], dy: Tensor, *d_scale: Tensor) -> dict[str, Tensor]:
    if d_scale:  # it quantized
        return {}
    found, is_valid = {}, _valid_entries(a.index[:, None], a.x.shape[0], a.valid_rows)[:, 0]
    if "x" in needs:
        found["x"] = _scattered(dy, a.index, a.scale, is_valid, a.x)
    if "scale" in needs:
        found["scale"] = row_dots(dy, gather(a.x, a.index)).where(is_valid, 0)
    return found


def _activate(a: Any, needs: Collection[str], dy: Tensor, *d_scale: Tensor) -> dict[str, Tensor | None]:
    if d_scale:
        return {}
    gradients = zip(("gate", "up"), activation_gradients(a, a.gate, a.up, dy.to(a.gate.dtype)), strict=True)
    return {name: None if each is None else first_rows(each, a.valid_rows) for name, each in gradients}


def _combine(a: Any, needs: Collection[str], upstream: Tensor) -> dict[str, Tensor]:
    found, is_valid = {}, _valid_entries(a.positions, a.y.shape[0], a.valid_tokens)
    positions, rows = a.positions.flatten(), upstream[:, None].expand(-1, a.positions.shape[1], -1).flatten(0, 1)
    if "y" in needs:
        weights = None if a.weights is None else a.weights.flatten()
        found["y"] = _scattered(rows, positions, weights, is_valid.flatten(), a.y)
    if "weights" in needs:
        found["weights"] = row_dots(rows, gather(a.y, positions)).view(is_valid.shape).where(is_valid, 0)
    return found


def _sort_pairs(a: Any, needs: Collection[str], upstream: Tensor, *_: Tensor) -> dict[str, Tensor]:
    return {"weights": unsorted(upstream, a.positions, a.valid_tokens)}


GATHER.differentiate(_gather)
ACTIVATE.differentiate(_activate)
COMBINE.differentiate(_combine)
SORT_PAIRS.differentiate(_sort_pairs, saved_for={"ids": [], "weights": []}, results={"positions": 1})
