"""Counts a chunk's errors where the chunk is, so that only suspects need a closer look."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fuzzer.model.verdict import ULP_BOUNDS
from fuzzer.refs.rounding import Array

MOST_CLEARED = 16
"""A larger error than this many ULPs makes a suspect, whatever the budget."""

COUNTED = ULP_BOUNDS[: ULP_BOUNDS.index(MOST_CLEARED) + 1]


class Histogram(NamedTuple):
    """Of the elements within a limit. The others are suspects."""

    counts: Array  # by the buckets of `COUNTED`
    max_ulp: float
    suspects: int


def histogram_on_device(errors: Tensor, limit: float) -> Histogram:
    """The host waits once."""
    counts = [(errors <= min(bound, limit)).count_nonzero().double() for bound in COUNTED]
    largest = errors.masked_fill(errors > limit, 0).max()
    *within, max_ulp = torch.stack([*counts, largest]).tolist()
    return histogram_from(within, max_ulp, errors.numel())


def histogram_from(within: Sequence[float], max_ulp: float, elements: int) -> Histogram:
    """`within` counts the elements up to each bound."""
    counts = np.array([b - a for a, b in zip([0, *within], within, strict=False)], np.int64)
    return Histogram(counts, max_ulp, elements - int(within[-1]))
