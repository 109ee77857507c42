"""Comparisons of a result with its answer. They raise AssertionError themselves, as `python -O` drops asserts."""

import math

from torch import Tensor

from .memory import bits, untouched

ACCURATE = 0.003  # relative error with float32 accumulation
FAST = 0.005  # and with the narrow FP8 accumulator, on normal inputs
HALF_ERROR, FP8_ERROR = 0.006, 0.06  # of an expert layer with 16-bit and with FP8 weights


def _assert_equal(found: object, wanted: object) -> None:
    if found != wanted:
        raise AssertionError(f"the result has {found}, not {wanted}")


def _assert_nowhere(wrong: Tensor, actual: Tensor, expected: Tensor) -> None:
    if wrong.any():
        places = wrong.nonzero()
        first, last = tuple(places[0].tolist()), tuple(places[-1].tolist())
        raise AssertionError(
            f"{len(places)} elements of {list(wrong.shape)} differ, from {first} to {last}; "
            f"the first is {actual[first].double().item()}, not {expected[first].double().item()}"
        )


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """The norm of the difference over the norm of `expected`. NaN, which is below no limit, if either holds one."""
    _assert_equal(actual.shape, expected.shape)
    difference, size = float((actual.double() - expected.double()).norm()), float(expected.double().norm())
    if size == 0:
        return math.inf if difference else 0.0
    return difference / size


def assert_error_below(actual: Tensor, expected: Tensor, limit: float) -> None:
    if not (error := relative_error(actual, expected)) < limit:
        raise AssertionError(f"the relative error of {list(actual.shape)} is {error:.3g}, and the limit {limit:.3g}")


def assert_close(actual: Tensor, expected: Tensor, limit: float) -> None:
    """For results of a few hundred elements or more; check smaller ones with `integers` and `assert_exact`."""
    assert_error_below(actual, expected, limit)
    # A norm would hide one wrong element among millions.
    _assert_nowhere((actual.double() - expected).abs() > 4 * limit * expected.abs().max().double(), actual, expected)


def assert_exact(actual: Tensor, expected: Tensor) -> None:
    """`actual` is `expected`, rounded once."""
    _assert_equal(actual.shape, expected.shape)
    _assert_nowhere(actual != expected.to(actual.dtype), actual, expected)


def assert_same_bits(actual: Tensor, expected: Tensor) -> None:
    """Any NaN equals any other."""
    _assert_equal((actual.shape, actual.dtype, actual.device), (expected.shape, expected.dtype, expected.device))
    both_nan = actual.float().isnan() & expected.float().isnan()
    _assert_nowhere((bits(actual) != bits(expected)) & ~both_nan, actual, expected)


def assert_untouched(rows: Tensor) -> None:
    if not untouched(rows):
        raise AssertionError("a row that is not in use was written")
