"""The census in one compiled pass. NumPy would take a dozen, each as long as a fast kernel."""

import numba
import numpy as np

from fuzzer.judge.census import COUNTED, Census, census_from, scale_of
from fuzzer.refs.formats import Format
from fuzzer.refs.rounding import Array

_EXPONENT_BITS = 0x7FF << 52
_RECIPROCAL = 2046 << 52  # less the bits of a power of two, it is those of one over it


def _error(
    got: float, expected: float, least: float, top: float, unit: float, over: float, has_inf: bool
) -> float:
    binade = np.float64(expected).view(np.int64) & _EXPONENT_BITS
    binade = min(max(binade, np.float64(least).view(np.int64)), np.float64(top).view(np.int64))
    error = abs(got - expected) * (np.int64(_RECIPROCAL - binade).view(np.float64) * (1 / unit))
    # No branches, or the loops would not be vectorized.
    is_infinite = (abs(got) == np.inf) & ((got > 0) == (expected > 0))
    overflowed = (abs(expected) > over) & (is_infinite if has_inf else got != got)
    agrees = overflowed | ((got != got) & (expected != expected))
    return 0.0 if agrees else float(error if error == error else np.inf)


_inlined = numba.njit(inline="always")(_error)


def _count(
    got: Array, expected: Array, scale: tuple[float, float, float, float, bool], bounds: Array
) -> tuple[int, ...]:
    least, top, unit, over, has_inf = scale
    b0, b1, b2, b3, b4, limit = bounds
    n0 = n1 = n2 = n3 = n4 = n5 = largest = 0
    for i in range(len(got)):
        error = _inlined(np.float64(got[i]), expected[i], least, top, unit, over, has_inf)
        n0 += error <= b0
        n1 += error <= b1
        n2 += error <= b2
        n3 += error <= b3
        n4 += error <= b4
        n5 += error <= limit
        # The bits of a positive float are in its order, and only integers' maxima are vectorized.
        largest = max(largest, int(np.float64(error if error <= limit else 0.0).view(np.int64)))
    return n0, n1, n2, n3, n4, n5, largest


def _each(got: Array, expected: Array, scale: tuple[float, float, float, float, bool]) -> Array:
    least, top, unit, over, has_inf = scale
    errors = np.empty(len(got))
    for i in range(len(got)):
        errors[i] = _inlined(np.float64(got[i]), expected[i], least, top, unit, over, has_inf)
    return errors


_counted, _listed = (numba.njit(cache=True, error_model="numpy")(f) for f in (_count, _each))


def errors_on_host(got: Array, expected: Array, fmt: Format) -> Array:
    """As `errors_on_device`."""
    errors: Array = _listed(got, expected, tuple(scale_of(fmt)))
    return errors


def census_on_host(got: Array, expected: Array, fmt: Format, limit: float) -> Census:
    *within, largest = _counted(got, expected, tuple(scale_of(fmt)), np.minimum(COUNTED, limit))
    return census_from(within, float(np.int64(largest).view(np.float64)), len(got))
