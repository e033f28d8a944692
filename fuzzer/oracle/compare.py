"""One result against its expected values and an allowance."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from fuzzer.model.verdict import SEVERITIES, Mismatch, Severity
from fuzzer.refs.formats import FORMATS, Format
from fuzzer.refs.rounding import Array, round_to, spacing, ulp_error

# Rounding errors scatter inside their allowance: uniform ones have a root mean square of 0.58 of
# their bound. A whole tensor that sits higher has a systematic error.
_RMS_LIMIT = 0.7
_RMS_FROM = 64  # distinct errors


@dataclass(frozen=True)
class Comparison:
    """A float result. An element that is not judged has no error, and proves nothing."""

    got: Array
    expected: Array
    fmt: Format
    unjudged: Array | None = None

    @cached_property
    def ulps(self) -> Array:
        return self.where_judged(ulp_error(self.got, self.expected, self.fmt))

    @cached_property
    def max_ulp(self) -> float:
        return float(np.abs(self.ulps).max(initial=0))

    @property
    def rel_l2(self) -> float:
        """Over the elements that have a finite expected value."""
        expected = self.where_judged(self.expected).ravel()
        error = self.where_judged(self.got - self.expected).ravel()
        squares = float(error @ error), float(expected @ expected)
        if not 1e-200 < squares[1] < 1e200 or not math.isfinite(squares[0]):
            return self.relative(2)
        return math.sqrt(squares[0] / squares[1])

    def relative(self, order: float) -> float:
        """A norm of the error over that of the expected values."""
        finite = np.isfinite(self.expected)
        error, size = self.distance[finite], np.abs(self.where_judged(self.expected)[finite])
        if not error.any():
            return 0.0
        peak = size.max(initial=0) or 1.0  # dividing by it keeps the squares in range
        return float(np.linalg.norm(error / peak, order) / np.linalg.norm(size / peak, order))

    @cached_property
    def gap(self) -> Array:
        return spacing(self.expected, self.fmt)

    @cached_property
    def distance(self) -> Array:
        """The absolute error; infinite where the class of number is wrong."""
        plain = self.where_judged(np.abs(self.got - self.expected))
        return np.where(np.isfinite(plain), plain, np.abs(self.ulps) * self.gap)

    @cached_property
    def holdable(self) -> Array:
        return np.asarray(np.isfinite(round_to(self.expected, self.fmt)))

    def admitting(self, mask: Array) -> "Comparison":
        """There the kernel's value is known to be another right answer."""
        return replace(self, expected=np.where(mask, self.got, self.expected))

    def excusing(self, mask: Array | np.bool_) -> "Comparison":
        """There no value can be called right or wrong."""
        if not np.any(mask):
            return self
        mask = np.broadcast_to(mask, self.got.shape)
        return replace(self, unjudged=mask if self.unjudged is None else mask | self.unjudged)

    def where_judged(self, values: Array, otherwise: float = 0) -> Array:
        return values if self.unjudged is None else np.where(self.unjudged, otherwise, values)

    def ratios(self, allowance: Array) -> Array:
        """Each error over its allowance. An infinite allowance admits anything."""
        ratios = self.distance / allowance
        return np.where(np.isnan(ratios), 0, ratios)

    def excess(self, allowance: Array) -> float:
        """Above 1, the result is outside the allowance: in one element, or as a whole."""
        ratios = self.ratios(allowance)
        worst = float(ratios.max(initial=0))
        if _RMS_LIMIT < worst <= 1 and ratios.size >= _RMS_FROM:
            rms = float(np.sqrt(np.mean(np.square(ratios))))
            if rms > _RMS_LIMIT and len(np.unique(self.got)) >= _RMS_FROM:
                return rms / _RMS_LIMIT
        return worst

    def proves_something(self, allowance: Array | float) -> bool:
        """False if a result of all zeros would have passed as well."""
        sizes = np.abs(self.where_judged(self.expected))
        return not sizes.size or not (sizes <= allowance).all()


@dataclass(frozen=True)
class Breach:
    """A result outside an allowance."""

    name: str
    comparison: Comparison
    allowance: Array
    worst: tuple[int, ...]
    severity: Severity
    reason: str  # why it is no error, if it is outside the lenient allowance too
    grossness: float

    @classmethod
    def of_accuracy(
        cls, name: str, comparison: Comparison, strict: Array, grossness: float
    ) -> "Breach":
        worst = worst_element(comparison.ratios(strict), comparison.holdable)
        return cls(name, comparison, strict, worst, "accuracy", "", grossness)

    @property
    def rank(self) -> tuple[int, bool]:
        """The gravest is least."""
        return SEVERITIES.index(self.severity), not self.reason


@dataclass(frozen=True)
class Within:
    """Every result is inside its strict allowance."""

    comparisons: dict[str, Comparison]
    closeness: float
    conclusive: bool
    fitted: tuple[str, ...] = ()  # results held against the nearest of several right answers


def worst_element(ratios: Array, preferred: Array) -> tuple[int, ...]:
    """The furthest outside its allowance, among the preferred elements if one of them is."""
    candidates = np.where(preferred, ratios, 0)
    ranked = candidates if candidates.max() > 1 else ratios
    return tuple(map(int, np.unravel_index(ranked.argmax(), ranked.shape)))


def describe(comparison: Comparison, allowance: Array, worst: tuple[int, ...]) -> Mismatch:
    return Mismatch(
        dtype=comparison.fmt.name,
        actual=comparison.got,
        expected=comparison.expected,
        allowance=np.broadcast_to(comparison.where_judged(allowance, np.inf), comparison.got.shape),
        worst=worst,
        max_ulp=float(abs(comparison.ulps[worst])),
        excess=float(comparison.ratios(allowance)[worst]),
        rel_l1=comparison.relative(1),
        rel_l2=comparison.relative(2),
        rel_linf=comparison.relative(np.inf),
    )


def compare(got: Array, expected: Array, dtype: str) -> Comparison:
    return Comparison(got, np.asarray(expected, np.float64), FORMATS[dtype])
