"""Finds rounding that leans one way, though every element is within one ULP."""

from collections.abc import Iterable

import numpy as np

from fuzzer.model.verdict import Severity
from fuzzer.oracle.compare import Comparison
from fuzzer.refs.formats import Format
from fuzzer.refs.rounding import Array, spacing

DISTINCT = 200  # equal values round alike, so only distinct ones are evidence


def may_be_biased(fmt: Format, max_ulp: Array | float, size: int) -> Array:
    """Only in formats below float32, where the final rounding is all the error there should be."""
    return np.asarray(max_ulp) >= (0.75 if fmt.bits <= 16 and size >= DISTINCT else np.nan)


def bias(comparison: Comparison, inputs: Iterable[Array]) -> tuple[Severity, str] | None:
    fmt = comparison.fmt
    if not may_be_biased(fmt, comparison.max_ulp, comparison.got.size):
        return None
    size = np.abs(comparison.expected)
    inexact = (size >= fmt.smallest_normal) & (size <= fmt.largest) & (comparison.ulps != 0)
    magnitudes, first = np.unique(size[inexact], return_index=True)
    outward = (comparison.ulps * np.sign(comparison.expected))[inexact][first]
    if len(np.unique(comparison.got[inexact])) < DISTINCT:
        return None
    # Rounding to nearest lands on the inner neighbour half of the time. After a shared factor that
    # is slightly low it does so up to nine times in ten, so a few dozen results prove nothing.
    inner = (outward < 0.002) & (outward > -1.002)
    widely_spread = magnitudes[len(magnitudes) * 3 // 4] > 2 * magnitudes[len(magnitudes) // 4]
    truncated = inner.mean() > 0.99 and (outward < -0.5).mean() > 0.3 and widely_spread
    if (
        truncated
        and _copied(comparison.got, inputs)[inexact][first].mean() < 0.5
        and not _share_a_factor(np.abs(comparison.got[inexact]), size[inexact], fmt)
    ):
        return "error", f"{inner.sum()} of {len(inner)} distinct results are truncated toward zero"
    # Errors within one ULP have a deviation below 1, so this is over six standard errors.
    near = outward[np.abs(outward) <= 1]
    if len(near) >= 512 and abs(near.mean()) > 0.3:
        return "accuracy", f"the mean signed error is {near.mean():+.2f} ULP, away from zero"
    return None


def _share_a_factor(got: Array, expected: Array, fmt: Format) -> bool:
    """Whether all are one multiple of the expected sizes, rounded to nearest. Truncated results
    are not: their loss does not grow along a binade."""
    half_ulp = spacing(got, fmt) / 2
    return bool(((got - half_ulp) / expected).max() <= ((got + half_ulp) / expected).min() + 1e-9)


def _copied(got: Array, inputs: Iterable[Array]) -> Array:
    """Where a result has an input's digits. Its other factor was rounded to a power of two, as
    `1 + x` is for a small x, and the store had nothing to round."""
    digits, copied = np.frexp(np.abs(got))[0], np.zeros(got.shape, bool)
    for values in inputs:
        if values.shape == got.shape:
            copied |= np.frexp(np.abs(values))[0] == digits
    return copied
