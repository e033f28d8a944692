"""The state of one reduction: the simplest failing draft so far."""

from collections.abc import Callable, Iterable

from fuzzer.generate.values import Draft
from fuzzer.model.verdict import Verdict, at_least

Trial = Callable[[Draft], Verdict]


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


def _identity(draft: Draft) -> int:
    s = draft.structure
    tensors = tuple(
        (
            name,
            slot.dtype,
            slot.shape,
            slot.as_scalar,
            s.layouts[name],
            draft.values[name].tobytes(),
        )
        for name, slot in s.slots.items()
    )
    earlier = tuple(map(_identity, draft.earlier))
    call = s.space.direction, s.inplace, repr(s.arguments), repr(s.config)
    return hash((call, tensors, draft.poison, earlier))


class Shrinker:
    def __init__(
        self, draft: Draft, verdict: Verdict, trial: Trial, exhausted: Callable[[], bool]
    ) -> None:
        self._trial, self.exhausted = trial, exhausted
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

    def fails(self, candidate: Draft) -> bool:
        return same_fault(self.verdict_of(candidate), self.verdict)

    def clears(self, candidate: Draft) -> bool:
        """Whether it gets past the fault. One that an earlier line rejects shows nothing."""
        site = self.verdict_of(candidate).site
        return not self.fails(candidate) and not (site and site < self.verdict.site)

    def attempt(self, candidate: Draft) -> bool:
        """Moves to the candidate if it still fails."""
        if not self.fails(candidate):
            return False
        self.trail.append((candidate, self.verdict_of(candidate)))
        return True

    def first(self, candidates: Iterable[Draft]) -> bool:
        return any(self.attempt(candidate) for candidate in candidates)
