"""Rounding float64 values to a format, and measuring errors in its units in the last place."""

import math
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fuzzer.refs.dtypes import COMPLEX_DTYPES, DTYPES, is_float
from fuzzer.refs.formats import FLOAT32, FLOAT64, FORMATS, Format

Array = NDArray[Any]

EXPONENT_BITS = 0x7FF << 52


def spacing(values: Array, fmt: Format) -> Array:
    """One ULP: the gap between `fmt`'s numbers in each value's binade.

    A power of two belongs to the binade above it. The subnormals share the lowest gap, and
    everything past the largest number shares the highest.
    """
    binade = (np.asarray(values, np.float64).view(np.int64) & EXPONENT_BITS).view(np.float64)
    top = 2.0 ** (math.frexp(fmt.largest)[1] - 1)
    return np.asarray(
        np.minimum(np.maximum(binade, fmt.smallest_normal), top) * (2 * fmt.unit_roundoff)
    )


@np.errstate(all="ignore")
def round_to(values: Array, fmt: Format) -> Array:
    """The nearest numbers of `fmt`, ties to even, as float64.

    This is one step. The casts of torch and of ml_dtypes go through float32, and so round twice.
    """
    if fmt is FLOAT64:
        return np.asarray(values, np.float64)
    if fmt is FLOAT32:
        return np.asarray(values, np.float32).astype(np.float64)
    if fmt.is_scale:
        values = np.maximum(np.abs(values), fmt.smallest_normal)
    gap = spacing(values, fmt)
    rounded = np.rint(values / gap) * gap
    rounded = rounded if fmt.has_negative_zero else rounded + 0.0
    overflow = np.inf if fmt.has_infinity else np.nan
    return np.where(np.abs(rounded) > fmt.largest, rounded * overflow, rounded)


@np.errstate(all="ignore")
def ulp_error(got: Array, expected: Array, fmt: Format) -> Array:
    """`got - expected` in ULPs of `fmt` at `expected`, signed.

    An infinity that is the correctly rounded result has no error; otherwise it stands for the
    number one step past the largest. A NaN against a number, or anything else against an exact
    infinity, is infinitely wrong.
    """
    gap = spacing(expected, fmt)
    error = np.asarray((got - expected) / gap)
    if not (finite := np.isfinite(error)).all():
        odd = ~finite
        got, expected, gap = (np.broadcast_to(v, error.shape)[odd] for v in (got, expected, gap))
        error[odd] = _unbounded_error(got, expected, gap, fmt)
    return error


def _unbounded_error(got: Array, expected: Array, gap: Array, fmt: Format) -> Array:
    # Dividing first keeps the step past float64's largest number finite.
    steps = np.where(np.isinf(got), np.sign(got) * (fmt.largest / gap + 1), got / gap)
    error = steps - expected / gap
    rounded = round_to(expected, fmt)
    agree = (np.isinf(got) & (got == rounded)) | (np.isnan(got) & np.isnan(rounded))
    return np.where(agree, 0.0, np.where(np.isnan(error), np.inf, error))


@np.errstate(all="ignore")
def held_by(values: Array, dtype: str) -> Array:
    """The nearest values of any dtype. Integers wrap around."""
    own = DTYPES[dtype]
    if own.kind == "float":
        return round_to(values, FORMATS[dtype])
    return np.asarray(values).astype("uint8" if own.kind == "packed" else dtype).astype(own.wide)


def shortest(value: Any, dtype: str) -> str:
    """The fewest digits that read back as this value of the dtype."""
    if dtype in COMPLEX_DTYPES:
        real, imaginary = (shortest(v, DTYPES[dtype].part) for v in (value.real, value.imag))
        return f"{real}{'+' * (imaginary[0] != '-')}{imaginary}j"
    if not is_float(dtype) or not math.isfinite(value):
        return str(value)
    if value == int(value) and abs(value) < 1e7:
        return f"{value:.0f}"
    return _shortest_fraction(float(value), dtype)


@lru_cache(4096)
def _shortest_fraction(value: float, dtype: str) -> str:
    texts = (f"{value:.{digits}g}" for digits in range(1, 18))
    return next(
        text for text in texts if round_to(np.asarray(float(text)), FORMATS[dtype]) == value
    )
