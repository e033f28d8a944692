"""Counts a chunk's errors where the chunk is, so that only suspects need a closer look."""

import math
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fuzzer.model.verdict import ULP_BOUNDS
from fuzzer.refs.formats import Format
from fuzzer.refs.rounding import Array

MOST_CLEARED = 16
"""A larger error than this many ULPs makes a suspect, whatever the budget."""

COUNTED = ULP_BOUNDS[: ULP_BOUNDS.index(MOST_CLEARED) + 1]
_EXPONENT_BITS = 0x7FF << 52


class Census(NamedTuple):
    """Of the elements within a limit. The others are suspects."""

    histogram: Array  # by the buckets of `COUNTED`
    max_ulp: float
    suspects: int


class Scale(NamedTuple):
    """A format as a comparison needs it."""

    least: float  # the lowest binade
    top: float  # the highest
    unit: float  # one ULP of 1
    overflow: float  # anything larger rounds to infinity, or to NaN if there is none
    has_infinity: bool


@cache
def scale_of(fmt: Format) -> Scale:
    top, unit = 2.0 ** (math.frexp(fmt.largest)[1] - 1), 2 * fmt.unit_roundoff
    return Scale(fmt.smallest_normal, top, unit, fmt.largest + top * unit / 2, fmt.has_infinity)


def errors_on_device(got: Tensor, expected: Tensor, fmt: Format) -> Tensor:
    """In ULPs, as `ulp_error` has them, but infinite wherever `got` is wrongly no number."""
    scale, got = scale_of(fmt), got.double()
    binade = (expected.view(torch.int64) & _EXPONENT_BITS).view(torch.float64)
    errors = (got - expected).abs_().div_(binade.clamp_(scale.least, scale.top).mul_(scale.unit))
    is_nan, overflows = got.isnan(), expected.abs() > scale.overflow
    agree = is_nan & expected.isnan()
    agree |= overflows & (got * expected.sign() == math.inf if fmt.has_infinity else is_nan)
    return errors.masked_fill_(agree, 0).nan_to_num_(math.inf, math.inf)


def census_on_device(errors: Tensor, limit: float) -> Census:
    """The host waits once."""
    counts = [(errors <= min(bound, limit)).count_nonzero().double() for bound in COUNTED]
    largest = errors.masked_fill(errors > limit, 0).max()
    *within, max_ulp = torch.stack([*counts, largest]).tolist()
    return census_from(within, max_ulp, errors.numel())


def census_from(within: Sequence[float], max_ulp: float, elements: int) -> Census:
    """`within` counts the elements up to each bound."""
    histogram = np.array([b - a for a, b in zip([0, *within], within, strict=False)], np.int64)
    return Census(histogram, max_ulp, elements - int(within[-1]))
