"""Runs the fills of one structure, judges them, and gives each to the deduplicator."""

import math
import time
from collections.abc import Callable, Iterator

from fuzzer.execute.buffers import ON_DEVICE_FROM
from fuzzer.execute.case_batch import can_batch
from fuzzer.execute.run import Outcome
from fuzzer.generate.planned_fills import Patterns
from fuzzer.generate.structure import Structure
from fuzzer.generate.values import Draft, Filler, Fills, filled, with_unread_nan
from fuzzer.model.report import Cell
from fuzzer.model.verdict import Verdict
from fuzzer.model.work import NO_CHOICES, TOO_SLOW, UNREAD_FILL, Batch, Recipe
from fuzzer.oracle.device_screen import can_screen_on
from fuzzer.oracle.sample_budget import QUICK, QUICK_ERRORS_ONLY, SEARCHING
from fuzzer.oracle.tiles import tiles_of
from fuzzer.refs.dtypes import is_float
from fuzzer.refs.ops import Composite
from fuzzer.search.deduplicator import Deduplicator
from fuzzer.search.runner import HISTORY, Runner
from fuzzer.search.sensitivity import least_caught
from fuzzer.search.shares import Part
from fuzzer.shrink.edits import revise, sizes_of
from fuzzer.shrink.structure import LARGE

FILLS_IF_COMPILED = 8
"""Times as many: a new structure is compiled anew, which takes as long as a thousand cases."""

_QUICK_S = 0.005  # for one call
_MOST_UNTILED = 2**24  # elements in one step of a reference on a device
_MOST_SUSPECTS = 3
_STRICT_EVERY = 4  # cases, on a budget of cases
_STRICT_S = 1  # in all, if that budget has a time limit too


class Trials:
    def __init__(
        self, dedup: Deduplicator, batch: Batch, on_pass: Callable[[Verdict], None] = lambda _: None
    ) -> None:
        self._dedup, self._batch, self._on_pass = dedup, batch, on_pass
        self._runner, self._host = dedup.runner, dedup.runner.host
        self._is_composite = isinstance(dedup.space.op.facts, Composite)
        self._probed: set[str] = set()  # dtypes
        self._recipe, self._suspects = Recipe(NO_CHOICES, 0, 0), 0

    def is_over(self, patient: bool = False) -> bool:
        """Whether the batch is. One that is `patient` does not look at the time."""
        dedup, batch = self._dedup, self._batch
        late = dedup.cases > 0 and time.monotonic() - dedup.started > batch.max_s
        is_spent = (late and not patient) or dedup.cases >= batch.max_cases
        return is_spent or self._host.stopping or dedup.is_forward_only

    def run(
        self, structure: Structure, recipe: Recipe, count: int, patterns: Patterns = ()
    ) -> bool | None:
        """Whether none was an error. None if the kernel is too slow for it."""
        count = int(min(count, self._batch.max_cases - self._dedup.cases))
        fills = Filler(structure, recipe.fill_seed, patterns).take(count)
        self._begin(recipe)
        if not self._work_up_to(fills[0]):
            return None
        self._runner.forget_runs()
        on_device = self._stays_on_device(fills)
        if (on_device or self._can_batch(fills)) and self._survives(fills):
            return self._as_case_batch(fills, on_device)
        return self._one_by_one(fills)

    def run_unread(self, structure: Structure, recipe: Recipe) -> None:
        """One case with NaN where the reference does not read, if it leaves anything unread."""
        draft = with_unread_nan(structure, recipe.fill_seed)
        if draft.unread_masks and not self._runner.is_too_slow(draft):
            self._begin(recipe)
            self._trial(draft, UNREAD_FILL)

    def follow_up(
        self, structure: Structure, recipe: Recipe, patterns: Patterns, death: tuple[str, str, bool]
    ) -> None:
        """Takes up the case on which another process ended."""
        if recipe.fill == UNREAD_FILL:
            drafts = [with_unread_nan(structure, recipe.fill_seed)]
        else:
            every = filled(structure, recipe.fill_seed, patterns)
            drafts = [next(every) for _ in range(recipe.fill + 1)]
        *earlier, draft = drafts
        if self._runner.device.type != "cpu":  # a fault shows only when the host waits for it
            again = (d for d in earlier if self._runner.isolated(d, brief=True).kind == death[0])
            draft = next(again, draft)
        self._dedup.died(draft, _choice_bytes(recipe), *death)

    def _begin(self, recipe: Recipe) -> None:
        self._recipe, self._suspects = recipe, 0
        self._host.note(recipe)

    def _work_up_to(self, draft: Draft) -> bool:
        """Whether it can be run."""
        for step in steps_towards(self._runner, draft):
            self._runner.forget_runs()
            if (verdict := self._runner.clock(step)).is_error:
                self._dedup.failed(step, verdict)
                return False
        is_slow = self._runner.is_too_slow(draft)
        if is_slow and self._runner.pace(draft.case).is_warm:
            self._dedup.report.unjudged[TOO_SLOW] += 1
        return not is_slow

    def _can_batch(self, fills: Fills) -> bool:
        """A case batch cannot be cut short, so its cases must be known to be quick."""
        runner, case = self._runner, fills[0].case
        return (
            (self._host.is_expendable or runner.device.type != "cpu")
            and len(fills) > 1
            and runner.pace(case).is_warm
            and (not self._dedup.has_deadline or runner.pace(case).forecast_s(case) < _QUICK_S)
            and can_batch(case, runner.device)
        )

    def _stays_on_device(self, fills: Fills) -> bool:
        """Not a backend's plan: its float64 kernels there may share a bug with the others."""
        runner = self._runner
        if runner.device.type == "cpu" or fills.structure.elements < ON_DEVICE_FROM:
            return False
        is_independent = runner.kernel.is_users or self._recipe.step < 0
        op, case = runner.kernel.op, fills[0].case
        is_possible = not tiles_of(op, case, _MOST_UNTILED) and can_screen_on(
            runner.device, op, case
        )
        return is_independent and runner.settings.screens and is_possible

    def _survives(self, fills: Fills) -> bool:
        cases = () if self._host.is_expendable else (fills[i].case for i in range(len(fills)))
        return not any(map(self._runner.dry_run, cases))

    def _is_strict(self, structure: Structure, fill: int, part: Part) -> bool:
        """Whether a composite op's case is held to its strict allowance too.

        That takes most of the oracle's time, and decides only about `accuracy` failures.
        """
        dedup = self._dedup
        if not self._runner.settings.screens:
            return True
        if structure.elements > LARGE:
            return False
        if dedup.is_timed:
            return dedup.shares.allows(part)
        has_time = not dedup.has_deadline or dedup.shares.spent_s[part] < _STRICT_S
        return has_time and (
            part == "suspects" or not (self._recipe.fill_seed + fill) % _STRICT_EVERY
        )

    def _judge(self, draft: Draft, fill: int, outcome: Outcome, cleared: Verdict | None) -> Verdict:
        """`cleared` is the screen's verdict."""
        structure, runner = draft.structure, self._runner
        sampling = QUICK if structure.elements > LARGE else SEARCHING
        if not self._is_composite:  # there the screen passes no more than the oracle does
            self._note_suspect(verdict := cleared or runner.judged(draft.case, outcome, sampling))
            return verdict
        part: Part = "cleared" if cleared else "suspects"
        shares, is_strict = self._dedup.shares, self._is_strict(structure, fill, part)
        if cleared and not is_strict:
            return cleared
        verdict = runner.judged(draft.case, outcome, sampling if is_strict else QUICK_ERRORS_ONLY)
        shares.charge(part, runner.judging_s * is_strict)
        shares.charge("oracle", runner.judging_s * (self._recipe.step < 0))
        self._note_suspect(verdict, is_cleared=bool(cleared))
        return verdict

    def _note_suspect(self, verdict: Verdict, is_cleared: bool = False) -> None:
        is_rationed = self._dedup.is_timed and self._recipe.step < 0
        was_slow = self._is_composite and self._recipe.is_mild and not is_cleared
        self._suspects += is_rationed and (verdict.failed or was_slow)

    def _ends_structure(self, verdict: Verdict, patient: bool) -> bool:
        """More fills would only meet the same suspects, and take the time of other structures."""
        has_had_enough = self._suspects >= _MOST_SUSPECTS
        return verdict.status == "unsupported" or has_had_enough or self.is_over(patient)

    def _trial(self, draft: Draft, fill: int) -> Verdict:
        def judge(outcome: Outcome) -> Verdict:
            cleared = self._runner.screened(draft.case, outcome) if self._is_composite else None
            return self._judge(draft, fill, outcome, cleared)

        self._host.note_fill(fill)
        self._runner.history.append(draft)
        return self._record(draft, self._runner.call(draft.case, judge))

    def _one_by_one(self, fills: Fills) -> bool:
        """Whether none was an error."""
        for fill in range(len(fills)):
            if self._runner.is_too_slow(draft := fills[fill]):
                break
            if (verdict := self._trial(draft, fill)).is_error:
                return False
            is_patient = self._runner.kernel.compile_s > 0 or self._recipe.step >= 0
            if self._ends_structure(verdict, is_patient):
                break
        return True

    def _as_case_batch(self, fills: Fills, on_device: bool) -> bool:
        """The same, with one wait for the device and one look at all the results."""
        case_batch, cleared = self._runner.run_batch(fills, self._host.note_fill, on_device)
        # A stray write may have landed in another case's place, so each is first asked alone.
        is_harmed = case_batch.odd and (case_batch.odd.overrun or case_batch.odd.modified)
        if is_harmed and not self._one_by_one(fills):
            return False
        structure, history, remembered = fills.structure, self._runner.history, 0
        for fill, verdict in enumerate(cleared + [None] * bool(case_batch.odd)):
            is_again = self._is_composite and self._is_strict(structure, fill, "cleared")
            if verdict and not is_again:
                self._dedup.count(structure, verdict)
                self._on_pass(verdict)
                if fill == 0 and not on_device:
                    self._probe_sensitivity(fills[fill], verdict, case_batch.outcome(fill))
                continue
            history.extend(fills[i] for i in range(remembered, fill + 1)[-HISTORY:])
            draft, remembered = history[-1], fill + 1
            self._host.note_fill(fill)
            self._runner.last_outcome = outcome = case_batch.outcome(fill)
            verdict = self._record(draft, self._judge(draft, fill, outcome, verdict))
            if verdict.is_error:
                return False
            if self._ends_structure(verdict, patient=True):
                break
        history.extend(fills[i] for i in range(remembered, len(cleared))[-HISTORY:])
        return True

    def _record(self, draft: Draft, verdict: Verdict) -> Verdict:
        if verdict.failed:
            verdict = self._dedup.failed(draft, verdict, _choice_bytes(self._recipe))
            self._runner.forget_runs()
            return verdict
        self._dedup.count(draft.structure, verdict)
        self._probe_sensitivity(draft, verdict, self._runner.last_outcome)
        self._on_pass(verdict)
        return verdict

    def _probe_sensitivity(self, draft: Draft, verdict: Verdict, outcome: Outcome | None) -> None:
        """One small passing case of each dtype in a batch, while the kernel has no finding."""
        structure = draft.structure
        if self._batch.sensitivity is None or self._dedup.known or structure.dtype in self._probed:
            return
        is_plain = structure.result_dtype == structure.dtype and verdict.status == "passed"
        if outcome and is_plain and is_float(structure.dtype) and 4 <= structure.elements <= 256:
            self._probed.add(structure.dtype)
            below = self._batch.sensitivity.get(structure.dtype, math.inf)
            tally = self._dedup.report.coverage[Cell(structure.dtype, structure.layout_kind)]
            tally.caught = least_caught(self._runner.kernel, draft.case, outcome, below)


def _choice_bytes(recipe: Recipe) -> bytes | None:
    return None if recipe.choice_bytes == NO_CHOICES else recipe.choice_bytes


def steps_towards(runner: Runner, draft: Draft) -> Iterator[Draft]:
    """Ever larger parts of a draft that seems too slow. The caller times each in turn.

    A forecast from small calls is mostly their overhead. Left at that, a quick kernel would miss
    its largest cases, and which ones would depend on the clock and not on the seed.
    """
    if runner.kernel.compile_s:  # each would be a new shape, and its time the compiler's
        return
    reached = 0
    while runner.is_too_slow(draft):
        step = _safe_part(runner, draft)
        is_larger = step and step.structure.elements > reached
        if not (step and is_larger and runner.pace(step.case).is_new(step.case)):
            return
        reached = step.structure.elements
        yield step


def _safe_part(runner: Runner, draft: Draft) -> Draft | None:
    while runner.is_too_slow(draft):
        sizes = sizes_of(draft)
        longest_first = sorted(sizes, key=sizes.__getitem__, reverse=True)
        halves = (revise(draft, {name: (sizes[name] + 1) // 2}) for name in longest_first)
        smaller = next((h for h in halves if h.structure.elements < draft.structure.elements), None)
        if smaller is None:
            return None
        draft = smaller
    return draft
