"""When a result outside its lenient allowance is an `error`, and why not if it is none.

An allowance says what the listed formulas can lose, and a sound kernel may follow another. But a
bug can be made gross on plain inputs, and rounding cannot. So only such a case is decisive, and
the search looks for one. docs/oracle.md has the reasons for the constants.
"""

import numpy as np

from fuzzer.model.case import Case
from fuzzer.model.verdict import Severity
from fuzzer.oracle.compare import Breach, Comparison, worst_element
from fuzzer.refs.formats import Format
from fuzzer.refs.rounding import Array

GROSS = 4
"""An error is at least so many times the lenient allowance, and the eager reference's error."""

SLIGHT = f"it is less than {GROSS} times what rounding explains"
SMALL = "it is small beside the whole result"
UNREALISTIC = "the inputs are larger or smaller than a model's"
OUT_OF_RANGE = "the result, or a step on the way to it, is outside the dtype's range"
UNDEFINED = "the op has no value in a part of this case"

_DISTINCT = 32
LOGARITHMIC = 16  # logits and gates this large still have slopes of order 1


class Grading:
    """Narrows the wrong elements down to decisive ones. The test that leaves none is the reason."""

    def __init__(self, name: str, comparison: Comparison, allowance: Array) -> None:
        self._name, self._comparison, self._allowance = name, comparison, allowance
        self._suspects = np.asarray(comparison.ratios(allowance) > 1)
        self._bar = allowance
        self._severity: Severity = "error"
        self._reason = ""

    @property
    def is_decisive(self) -> bool:
        """By the tests so far."""
        return not self._reason

    @property
    def largest_error(self) -> float:
        return float(self._comparison.distance.max(initial=0, where=self._suspects))

    def require(self, where: Array | bool, reason: str, otherwise: Severity = "edge") -> None:
        if not self.is_decisive:
            return
        if (left := self._suspects & where).any():
            self._suspects = np.asarray(left)
        else:
            self._severity, self._reason = otherwise, reason

    def exceed(self, bar: Array | float, reason: str) -> None:
        self._bar = np.maximum(self._bar, bar)
        self.require(self._comparison.distance >= bar, reason, "accuracy")

    def breach(self) -> Breach:
        comparison, suspects = self._comparison, self._suspects
        worst = worst_element(comparison.ratios(self._allowance), suspects)
        among = suspects if suspects.any() else True  # none, if they are too large only together
        grossness = float(comparison.ratios(self._bar).max(initial=0, where=among))
        return Breach(
            self._name, comparison, self._allowance, worst, self._severity, self._reason, grossness
        )


def least_error(fmt: Format) -> float:
    """Of a decisive case, as a share of the whole result's size."""
    return (4 if fmt.bits <= 16 else 512) * fmt.unit_roundoff


def is_scaled(comparison: Comparison) -> bool:
    """Whether many distinct results are off by one factor, as roundings do not leave them.

    That is decisive though it is slight: in bfloat16, 5% is only thirteen roundings.
    """
    expected = comparison.where_judged(comparison.expected)
    sized = np.isfinite(expected) & (np.abs(expected) >= comparison.fmt.smallest_normal)
    if sized.sum() < _DISTINCT or len(np.unique(comparison.got[sized])) < _DISTINCT:
        return False
    gains = comparison.got[sized] / expected[sized] - 1
    gain = np.median(gains)
    agree = np.mean(np.abs(gains - gain) < abs(gain) / 4) > 0.9
    return bool(agree and abs(gain) >= 2 * least_error(comparison.fmt))


def peak(values: Array) -> float:
    return float(np.abs(values).max(initial=0, where=np.isfinite(values)))


def gradient_scale(case: Case, name: str, loss_terms: float) -> float:
    """The size of the terms of one gradient element: its input's share in the loss.

    A gradient that is zero, or nearly, is often the difference of such terms.
    """
    values = case.tensors[name.removeprefix("grad_")].values
    return loss_terms / max(values.size, 1) / max(peak(values) / LOGARITHMIC, 1)
