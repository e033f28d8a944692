"""Runs the fills of one structure, judges them, and enters each in the casebook."""

import math
import time
from collections.abc import Callable, Sequence

from fuzzer.execute.run import Outcome
from fuzzer.execute.volley import suits_volley
from fuzzer.generate.planned_fills import Pattern
from fuzzer.generate.structure import Structure
from fuzzer.generate.values import Draft, Filler, Fills, filled, with_unread_nan
from fuzzer.judge.rigor import HASTY, HASTY_ERRORS_ONLY, SEARCHING
from fuzzer.model.verdict import Verdict
from fuzzer.model.work import NO_GENOME, TOO_SLOW, UNREAD_FILL, Batch, Cell, Recipe
from fuzzer.refs.ops import Composite
from fuzzer.search.approach import steps_towards
from fuzzer.search.bench import HISTORY
from fuzzer.search.casebook import Casebook
from fuzzer.search.gauge import least_caught
from fuzzer.search.shares import Part
from fuzzer.shrink.structure import LARGE

FILLS_IF_COMPILED = 8
"""Times as many: a new structure is compiled anew, which takes as long as a thousand cases."""

_QUICK_S = 0.005  # for one call
_STRICT_EVERY = 4  # cases, on a budget of cases
_STRICT_S = 1  # in all, if that budget has a time limit too


class Trials:
    def __init__(
        self, book: Casebook, batch: Batch, on_pass: Callable[[Verdict], None] = lambda _: None
    ) -> None:
        self._book, self._batch, self._on_pass = book, batch, on_pass
        self._bench, self._host = book.bench, book.bench.host
        self._is_composite = isinstance(book.space.op.facts, Composite)
        self._gauged: set[str] = set()  # dtypes
        self._recipe = Recipe(NO_GENOME, 0, 0)

    def is_over(self, patient: bool = False) -> bool:
        """Whether the batch is. One that is `patient` does not look at the time."""
        book, batch = self._book, self._batch
        late = book.cases > 0 and time.monotonic() - book.started > batch.max_s
        is_spent = (late and not patient) or book.cases >= batch.max_cases
        return is_spent or self._host.stopping or book.is_forward_only

    def run(
        self, structure: Structure, recipe: Recipe, count: int, patterns: Sequence[Pattern] = ()
    ) -> bool | None:
        """Whether none was an error. None if the kernel is too slow for it."""
        count = int(min(count, self._batch.max_cases - self._book.cases))
        fills = Filler(structure, recipe.fill_seed, patterns).take(count)
        self._begin(recipe)
        if not self._work_up_to(fills[0]):
            return None
        self._bench.forget_runs()
        return (self._fire if self._is_for_volley(fills) else self._one_by_one)(fills)

    def run_unread(self, structure: Structure, recipe: Recipe) -> None:
        """One case with NaN where the reference does not read, if it leaves anything unread."""
        draft = with_unread_nan(structure, recipe.fill_seed)
        if draft.unread_masks and not self._bench.is_too_slow(draft):
            self._begin(recipe)
            self._trial(draft, UNREAD_FILL)

    def follow_up(
        self,
        structure: Structure,
        recipe: Recipe,
        patterns: Sequence[Pattern],
        death: tuple[str, str, bool],
    ) -> None:
        """Takes up the case on which another process ended."""
        if recipe.fill == UNREAD_FILL:
            drafts = [with_unread_nan(structure, recipe.fill_seed)]
        else:
            every = filled(structure, recipe.fill_seed, patterns)
            drafts = [next(every) for _ in range(recipe.fill + 1)]
        *earlier, draft = drafts
        if self._bench.device.type != "cpu":  # a fault shows only when the host waits for it
            again = (d for d in earlier if self._bench.isolated(d, brief=True).kind == death[0])
            draft = next(again, draft)
        self._book.died(draft, _genome(recipe), *death)

    def _begin(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._host.note(recipe)

    def _work_up_to(self, draft: Draft) -> bool:
        """Whether it can be run."""
        for step in steps_towards(self._bench, draft):
            self._bench.forget_runs()
            if (verdict := self._bench.clock(step)).failed and verdict.severity == "error":
                self._book.failed(step, verdict)
                return False
        is_slow = self._bench.is_too_slow(draft)
        if is_slow and self._bench.pace(draft.case).is_settled:
            self._book.report.unjudged[TOO_SLOW] += 1
        return not is_slow

    def _is_for_volley(self, fills: Fills) -> bool:
        """A volley cannot be cut short, so its cases must be known to be quick."""
        bench, case = self._bench, fills[0].case
        return (
            self._host.is_expendable
            and len(fills) > 1
            and bench.pace(case).is_settled
            and (not self._book.has_deadline or bench.pace(case).forecast_s(case) < _QUICK_S)
            and suits_volley(bench.kernel, case, bench.device)
        )

    def _is_strict(self, structure: Structure, fill: int, part: Part) -> bool:
        """Whether a composite op's case is held to its strict allowance too.

        That takes most of the oracle's time, and decides only about `accuracy` failures.
        """
        book = self._book
        if not self._bench.settings.screens:
            return True
        if structure.elements > LARGE:
            return False
        if book.is_timed:
            return book.shares.allows(part)
        has_time = not book.has_deadline or book.shares.spent_s[part] < _STRICT_S
        return has_time and (
            part == "suspects" or not (self._recipe.fill_seed + fill) % _STRICT_EVERY
        )

    def _judge(self, draft: Draft, fill: int, outcome: Outcome, cleared: Verdict | None) -> Verdict:
        """`cleared` is the screen's verdict."""
        structure, bench = draft.structure, self._bench
        rigor = HASTY if structure.elements > LARGE else SEARCHING
        if not self._is_composite:  # there the screen passes no more than the oracle does
            return cleared or bench.judged(draft.case, outcome, rigor)
        part: Part = "cleared" if cleared else "suspects"
        if not self._is_strict(structure, fill, part):
            return cleared or bench.judged(draft.case, outcome, HASTY_ERRORS_ONLY)
        with self._book.shares.spending(part):
            return bench.judged(draft.case, outcome, rigor)

    def _trial(self, draft: Draft, fill: int) -> Verdict:
        def judge(outcome: Outcome) -> Verdict:
            cleared = self._bench.screened(draft.case, outcome) if self._is_composite else None
            return self._judge(draft, fill, outcome, cleared)

        self._host.note_fill(fill)
        self._bench.history.append(draft)
        return self._settle(draft, self._bench.call(draft.case, judge))

    def _one_by_one(self, fills: Fills) -> bool:
        """Whether none was an error."""
        for fill in range(len(fills)):
            if self._bench.is_too_slow(draft := fills[fill]):
                break
            if (verdict := self._trial(draft, fill)).is_error:
                return False
            is_patient = self._bench.kernel.compile_s > 0 or self._recipe.step >= 0
            if verdict.status == "unsupported" or self.is_over(is_patient):
                break
        return True

    def _fire(self, fills: Fills) -> bool:
        """The same, with one wait for the device and one look at all the results."""
        volley, cleared = self._bench.fire(fills, self._host.note_fill)
        # A stray write may have landed in another case's place, so each is first asked alone.
        is_harmed = volley.odd and (volley.odd.overrun or volley.odd.modified)
        if is_harmed and not self._one_by_one(fills):
            return False
        structure, history, remembered = fills.structure, self._bench.history, 0
        for fill, verdict in enumerate(cleared + [None] * bool(volley.odd)):
            is_again = self._is_composite and self._is_strict(structure, fill, "cleared")
            if verdict and not is_again:
                self._book.count(structure, verdict)
                self._on_pass(verdict)
                if fill == 0:
                    self._gauge(fills[fill], verdict, volley.outcome(fill))
                continue
            history.extend(fills[i] for i in range(remembered, fill + 1)[-HISTORY:])
            draft, remembered = history[-1], fill + 1
            self._host.note_fill(fill)
            self._bench.last_outcome = outcome = volley.outcome(fill)
            if (
                verdict := self._settle(draft, self._judge(draft, fill, outcome, verdict))
            ).is_error:
                return False
            if verdict.status == "unsupported" or self.is_over(patient=True):
                break
        history.extend(fills[i] for i in range(remembered, len(cleared))[-HISTORY:])
        return True

    def _settle(self, draft: Draft, verdict: Verdict) -> Verdict:
        if verdict.failed:
            verdict = self._book.failed(draft, verdict, _genome(self._recipe))
            self._bench.forget_runs()
            return verdict
        self._book.count(draft.structure, verdict)
        self._gauge(draft, verdict, self._bench.last_outcome)
        self._on_pass(verdict)
        return verdict

    def _gauge(self, draft: Draft, verdict: Verdict, outcome: Outcome | None) -> None:
        """One small passing case of each dtype in a batch, while the kernel has no finding."""
        structure = draft.structure
        if self._batch.to_gauge is None or self._book.known or structure.dtype in self._gauged:
            return
        is_plain = structure.result_dtype == structure.dtype and verdict.status == "passed"
        if outcome and is_plain and 4 <= structure.elements <= 256:
            self._gauged.add(structure.dtype)
            below = self._batch.to_gauge.get(structure.dtype, math.inf)
            tally = self._book.report.coverage[Cell(structure.dtype, structure.layout_kind)]
            tally.caught = least_caught(self._bench.kernel, draft.case, outcome, below)


def _genome(recipe: Recipe) -> bytes | None:
    return None if recipe.genome == NO_GENOME else recipe.genome
