"""The state of one reduction: the simplest failing draft so far."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence

from fuzzer.generate.values import Draft
from fuzzer.model.verdict import Verdict, at_least
from fuzzer.refs.dtypes import is_float, is_half
from fuzzer.refs.formats import FORMATS

Trial = Callable[[Draft], Verdict]
Guard = Callable[["Shrinker", Draft], bool]
"""Says whether a failing candidate still has the bug that is being shrunk."""

MARGINAL = 4  # times the least error
_ROOM = 1.5  # over the least error: a quick verdict on less may not stand a careful one


class OutOfBudget(BaseException):
    """Not an `Exception`, which Hypothesis would take for a failing test."""


def same_fault(verdict: Verdict, original: Verdict) -> bool:
    """A graver failure counts, and so does one in an earlier result: both are clearer."""
    return (
        verdict.failed
        and verdict.symptom == original.symptom
        and verdict.site == original.site
        and at_least(verdict.severity, original.severity)
        and verdict.position <= original.position
    )


def same_error(verdict: Verdict, original: Verdict) -> bool:
    """Whether one call, made in another dtype, is wrong by as much. It may pass all the same."""
    ours, theirs = original.mismatch, verdict.mismatch
    if not ours or original.kind in ("unwritten", "bias"):
        return same_fault(verdict, original)
    # Hypothesis may change the shape together with the dtype.
    if not theirs or (verdict.output, theirs.actual.shape) != (original.output, ours.actual.shape):
        return verdict.rel_l2 > ours.rel_l2 / 4
    at = ours.worst
    wrong, other, right = (
        float(values[at]) for values in (ours.actual, theirs.actual, ours.expected)
    )
    if not math.isfinite(wrong + right):
        return math.isfinite(wrong) == math.isfinite(other)
    rounding = 4 * FORMATS[ours.dtype].unit_roundoff * abs(wrong) if is_float(ours.dtype) else 0
    return bool(abs(other - wrong) <= max(abs(wrong - right) / 16, ours.allowance[at], rounding))


def _identity(draft: Draft) -> int:
    s = draft.structure
    metas = tuple((n, m.dtype, m.shape, m.as_scalar, s.layouts[n]) for n, m in s.metas.items())
    tensors = metas, tuple(draft.values[name].tobytes() for name in s.metas)
    earlier = tuple(map(_identity, draft.earlier))
    call = s.space.direction, s.inplace, repr(s.arguments), repr(s.config)
    return hash((call, tensors, draft.poison, draft.unread, earlier))


class Shrinker:
    def __init__(
        self,
        draft: Draft,
        verdict: Verdict,
        trial: Trial,
        exhausted: Callable[[], bool],
        guards: Sequence[Guard] = (),
    ) -> None:
        self._trial, self.exhausted, self._guards = trial, exhausted, guards
        self._verdicts = {_identity(draft): verdict}
        self.trail = [(draft, verdict)]
        self.values_matter = True  # if so, it matters which end of an axis is cut off

    @property
    def draft(self) -> Draft:
        return self.trail[-1][0]

    @property
    def verdict(self) -> Verdict:
        return self.trail[-1][1]

    def verdict_of(self, candidate: Draft) -> Verdict:
        """Remembered, so that a flaky kernel gives each draft one answer."""
        key = _identity(candidate)
        if key not in self._verdicts:
            if self.exhausted():
                raise OutOfBudget
            verdict = self._trial(candidate)
            self._verdicts[key] = verdict
        return self._verdicts[key]

    def reruns(self) -> Iterator[Verdict]:
        """Of the draft at hand, each from a call of its own, while there is time."""
        while not self.exhausted():
            yield self._trial(self.draft)

    def fails(self, candidate: Draft) -> bool:
        return same_fault(self.verdict_of(candidate), self.verdict)

    def clears(self, candidate: Draft) -> bool:
        """Whether it gets past the fault.

        One that an earlier line rejects shows nothing, nor does one that is nearly as wrong.
        """
        other, own = self.verdict_of(candidate), self.verdict
        if self.fails(candidate) or (other.site and other.site < own.site):
            return False
        is_nearly = other.severity == "accuracy" and other.grossness >= min(own.grossness, 8) / 8
        return not (own.is_error and other.reason and is_nearly and other.position <= own.position)

    def attempt(self, candidate: Draft) -> bool:
        """Moves to the candidate if it still fails."""
        if not self.fails(candidate):
            return False
        if self.verdict.is_error and candidate is not self.draft and not self._is_safe(candidate):
            return False
        self.trail.append((candidate, self.verdict_of(candidate)))
        return True

    def _is_safe(self, candidate: Draft) -> bool:
        """Whether it is plainly an error still, and of the same bug."""
        verdict, structure = self.verdict_of(candidate), self.draft.structure
        if verdict.grossness < min(self.verdict.grossness, _ROOM):
            return False
        # A wrong stride reads whatever lies there, and that differs between dtypes.
        is_plain = all(layout.kind == "contiguous" for layout in structure.layouts.values())
        leaves_half = (
            is_half(structure.dtype) and is_plain and candidate.structure.dtype != structure.dtype
        )
        if leaves_half and not same_error(verdict, self.verdict):
            return False
        return all(guard(self, candidate) for guard in self._guards)

    def first(self, candidates: Iterable[Draft]) -> bool:
        return any(self.attempt(candidate) for candidate in candidates)
