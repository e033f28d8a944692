"""Sweeps: every input of a pointwise kernel, in the order of their bit patterns.

With two operands, the first one's bits are the high ones. The inputs are cut into shards, and what
came of any shards adds up.
"""

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from fuzzer.model.verdict import ULP_BOUNDS
from fuzzer.refs.encoding import bits_dtype, decode
from fuzzer.refs.formats import FORMATS, Format
from fuzzer.refs.rounding import Array

SWEEP = "sweep"
"""The layout under which coverage counts a sweep's elements. They make no cases."""

UNSUPPORTED = "unsupported"
"""How the problem begins if the kernel does not take the dtype."""

SWEPT_DTYPES = ("float8_e4m3fn", "float8_e5m2", "float16", "bfloat16", "float32")
MOST_INPUT_BITS = 32
SHARD_BITS = 24
SAMPLE_BITS = 16  # an ordinary run takes this many of a larger domain, evenly spread
_MOST_INTERVALS = 16  # of one severity: past that the nearest ones are joined


@dataclass(frozen=True)
class Domain:
    dtype: str
    operands: int = 1
    is_sample: bool = False

    @property
    def fmt(self) -> Format:
        return FORMATS[self.dtype]

    @property
    def size(self) -> int:
        return int(2 ** (SAMPLE_BITS if self.is_sample else self.fmt.bits * self.operands))

    @property
    def step(self) -> int:
        """Between two inputs' bit patterns. Odd, so that a sample's low bits take every value."""
        return 2 ** (self.fmt.bits - SAMPLE_BITS) + 1 if self.is_sample else 1

    @property
    def shards(self) -> int:
        return max(self.size >> SHARD_BITS, 1)

    @property
    def binades(self) -> int:
        """One for each sign and exponent of the first operand."""
        return int(2 ** (self.fmt.bits - self.fmt.precision + 1))

    def shards_by_interest(self) -> list[int]:
        """Those with numbers near 1 come first."""
        middles = (2 * np.arange(self.shards) + 1) * 2 ** (self.fmt.bits - 1) // self.shards
        exponents = np.abs(np.frexp(self.values(middles))[1])
        exponents[~np.isfinite(self.values(middles))] = 2**10
        return list(map(int, np.argsort(exponents, kind="stable")))

    def values(self, patterns: Array) -> Array:
        return decode(np.asarray(patterns).astype(bits_dtype(self.dtype)), self.dtype)


@dataclass(frozen=True)
class Span:
    """The part of a sweep that one batch does."""

    domain: Domain
    shards: tuple[int, ...]
    left_out: tuple[range, ...] = ()  # the first operand's bit patterns that end a call


class Interval(NamedTuple):
    """Holds `inputs` failing inputs, and perhaps some that pass."""

    severity: str
    first: int  # the first operand's bit patterns, at both ends
    last: int
    inputs: int
    other_low: float = math.nan  # the second operand's values
    other_high: float = math.nan


class Worst(NamedTuple):
    ulps: float = -1
    inputs: tuple[float, ...] = ()
    got: float = math.nan
    expected: float = math.nan


@dataclass
class Swept:
    """Of one result: the output, or one gradient."""

    domain: Domain
    histograms: Array  # inputs, by binade and by bucket of ULP error
    max_ulps: Array  # by binade
    shards: set[int] = field(default_factory=set)
    worst: Worst = field(default_factory=Worst)
    failed: Counter[str] = field(default_factory=Counter)  # inputs, by severity
    intervals: list[Interval] = field(default_factory=list)
    problem: str = ""  # why some inputs were not judged, or some failures gave no finding
    arguments: str = ""  # the call's others, as Python writes them

    @classmethod
    def empty(cls, domain: Domain, arguments: str = "", problem: str = "") -> "Swept":
        histograms = np.zeros((domain.binades, len(ULP_BOUNDS)), np.int64)
        return cls(
            domain, histograms, np.zeros(domain.binades), problem=problem, arguments=arguments
        )

    @property
    def correctly_rounded(self) -> int:
        """Those within half a ULP."""
        return int(self.histograms[:, : ULP_BOUNDS.index(0.5) + 1].sum())

    @property
    def judged(self) -> int:
        return int(self.histograms.sum())

    @property
    def is_complete(self) -> bool:
        return len(self.shards) == self.domain.shards and not self.problem

    def add(self, other: "Swept") -> None:
        self.histograms = self.histograms + other.histograms
        self.max_ulps = np.maximum(self.max_ulps, other.max_ulps)
        self.shards |= other.shards
        self.worst = max(self.worst, other.worst, key=badness)
        self.failed += other.failed
        if other.intervals:
            self.intervals = joined(self.domain, self.intervals + other.intervals)
        self.problem = self.problem or other.problem
        self.arguments = self.arguments or other.arguments


def badness(worst: Worst) -> tuple[float, float]:
    """Of two equal errors, the one at the plainer input, whatever the order of the shards."""
    sizes = [abs(math.log2(abs(x))) if 0 < abs(x) < math.inf else 2000 for x in worst.inputs]
    return worst.ulps, -sum(sizes) - 1e-9 * sum(x < 0 for x in worst.inputs)


def joined(domain: Domain, intervals: list[Interval]) -> list[Interval]:
    """Never across a sign, nor from the numbers into the NaNs."""
    result = []
    for severity in dict.fromkeys(interval.severity for interval in intervals):
        own = sorted((i for i in intervals if i.severity == severity), key=lambda i: i.first)
        firsts = np.array([interval.first for interval in own])
        reach = np.maximum.accumulate([interval.last for interval in own])
        for run in np.split(np.arange(len(own)), cuts(domain, firsts, reach)):
            parts = [own[i] for i in run]
            result.append(
                Interval(
                    severity,
                    parts[0].first,
                    int(reach[run[-1]]),
                    sum(part.inputs for part in parts),
                    float(np.fmin.reduce([part.other_low for part in parts])),
                    float(np.fmax.reduce([part.other_high for part in parts])),
                )
            )
    return result


def cuts(domain: Domain, firsts: Array, lasts: Array) -> Array:
    """Where ascending runs of bit patterns fall apart into a few intervals."""
    gaps = (firsts[1:] - lasts[:-1]).astype(np.float64)
    # Inaccurate inputs are scattered. A gap counts only if it is 1/128 of a binade or more.
    apart = gaps > max(domain.step, 2 ** (domain.fmt.precision - 8))
    region = 2 * (firsts >> (domain.fmt.bits - 1)) + np.isnan(domain.values(firsts))
    gaps[region[1:] != region[:-1]] = np.inf
    places = np.flatnonzero(apart | np.isinf(gaps))
    return np.sort(places[np.argsort(-gaps[places], kind="stable")[: _MOST_INTERVALS - 1]]) + 1
