"""One kernel on one device: runs cases, here or in a fresh process, and judges them."""

import time
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch

from fuzzer.execute.admission import objections
from fuzzer.execute.devices import is_out_of_memory, works
from fuzzer.execute.kernel import Kernel
from fuzzer.execute.run import Outcome, run_case
from fuzzer.execute.volley import Volley, run_volley
from fuzzer.generate.values import Draft, Fills
from fuzzer.judge.misbehaviour import misbehaviour
from fuzzer.judge.oracle import judge
from fuzzer.judge.rigor import CONFIRMING, HASTY, HASTY_ERRORS_ONLY, LISTING, Rigor
from fuzzer.judge.screen import screen
from fuzzer.model.case import Case
from fuzzer.model.failure import KernelRef, Peer
from fuzzer.model.verdict import Verdict, at_least
from fuzzer.model.work import Settings
from fuzzer.refs.ops import Composite
from fuzzer.search.host import Host
from fuzzer.search.pace import Pace, pace_of

HISTORY = 24
_COMPILING = 0.1, 10  # a first call that takes so many seconds, and so many times the next one
_OVER_LEAST = 4  # times the quickest case: a kernel whose least case is slow must still get some
PACE_SHARE = 0.05  # of the timeout: what one call may be expected to take


class DeviceLost(BaseException):
    """A fault has poisoned the device's context: no later result in this process means anything."""


@dataclass
class Bench:
    ref: KernelRef
    kernel: Kernel
    settings: Settings
    host: Host
    history: deque[Draft] = field(default_factory=lambda: deque(maxlen=HISTORY))
    is_fragile: bool = False  # the kernel has ended a process, so variants run in fresh ones
    kernel_s: float = 0  # so far, with placing the tensors and checking their guards
    reference_s: float = 0  # so far, with comparing
    judging_s: float = 0  # of the oracle's last verdict
    patience: float = PACE_SHARE
    compiling_s: float = 0  # so far
    last_outcome: Outcome | None = None
    _first_call: tuple[object, float] = (None, 0)  # the last structure's arguments, and its seconds
    _failed_runs: list[tuple[Verdict, Outcome]] = field(default_factory=list)

    @property
    def device(self) -> torch.device:
        return torch.device(self.settings.device)

    def conceding(self, **leeway: Any) -> "Bench":
        """As if the kernel's author had declared this too."""
        kernel = replace(self.kernel, leeway=replace(self.kernel.leeway, **leeway))
        return replace(self, kernel=kernel, history=deque(maxlen=1), _failed_runs=[])

    def run_foreign(self, case: Case, thorough: bool) -> Verdict:
        """For a case that may have been drawn for another kernel, or under other limits."""
        if objection := next(objections(self.kernel, case), None):
            return Verdict("unsupported", message=objection)
        return self.run(case, thorough)

    def run(self, case: Case, thorough: bool) -> Verdict:
        return self._run(case, CONFIRMING if thorough else HASTY)

    def _run(self, case: Case, rigor: Rigor) -> Verdict:
        return self.call(case, lambda outcome: self.judged(case, outcome, rigor))

    def call(self, case: Case, judge: Callable[[Outcome], Verdict], calls: int = 1) -> Verdict:
        began = time.perf_counter()
        if verdict := self.host.rehearse(case):
            return verdict
        with self.host.in_kernel(self.kernel.extra_s):
            started = time.perf_counter()
            outcome = run_case(self.kernel, case, self.device)
        took_s = time.perf_counter() - started
        self.kernel_s += took_s
        has_compiled = self._note_compiling(case, time.perf_counter() - began)
        if outcome.exception:
            self.survive(outcome.exception)
        before_s = self.reference_s
        verdict = judge(outcome)
        if not (outcome.exception or case.earlier or has_compiled):
            # The reference may be the slower of the two. A failure must stay open to shrinking.
            took_s += (self.reference_s - before_s) * (not verdict.failed)
            self.pace(case).observe(case, took_s, calls)
        return verdict

    def _note_compiling(self, case: Case, took_s: float) -> bool:
        """Whether this call is known to have. Of other kernels only the next call tells."""
        arguments, first_s = self._first_call
        if case.arguments is not arguments:  # the fills of a structure share them
            self._first_call = case.arguments, 0 if self.kernel.compile_s else took_s
            self.compiling_s += took_s * bool(self.kernel.compile_s)
            return bool(self.kernel.compile_s)
        if first_s > max(_COMPILING[0], _COMPILING[1] * took_s):
            self.compiling_s += first_s - took_s
        self._first_call = arguments, 0
        return False

    def screened(self, case: Case, outcome: Outcome) -> Verdict | None:
        if misbehaviour(case, outcome):
            return None
        started, self.last_outcome = time.perf_counter(), outcome
        values = {name: operand.values[None] for name, operand in case.tensors.items()}
        results = {
            name: replace(result, bits=result.bits[None])
            for name, result in outcome.results.items()
            if result.bits is not None
        }
        [verdict] = screen(self.kernel.op, case, values, results, 1, self.kernel.leeway)
        self.reference_s += time.perf_counter() - started
        return verdict

    def fire(
        self, fills: Fills, note: Callable[[int], None]
    ) -> tuple[Volley, list[Verdict | None]]:
        """Runs them as a volley. A case gets its verdict here if it plainly passes."""
        kernel, case, started = self.kernel, fills[0].case, time.perf_counter()

        def calling(index: int) -> AbstractContextManager[None]:
            note(index)
            return self.host.in_kernel(kernel.extra_s)

        volley = run_volley(kernel, case, fills.values, fills.poisons, self.device, calling)
        ran = time.perf_counter()
        self.kernel_s += ran - started
        if volley.odd and volley.odd.exception:
            self.survive(volley.odd.exception)
        cleared = screen(
            kernel.op, case, fills.values, volley.results, volley.regular, kernel.leeway
        )
        self.reference_s += time.perf_counter() - ran
        if volley.regular:
            each_s = (time.perf_counter() - started) / volley.regular
            self.pace(case).observe(case, each_s, volley.regular)
        return volley, cleared

    def survive(self, error: BaseException) -> None:
        """Returns if the process can go on after the kernel has raised this."""
        if is_out_of_memory(error):
            self.host.exhausted(error)
        elif not works(self.device):
            raise DeviceLost(str(error))

    def judged(self, case: Case, outcome: Outcome, rigor: Rigor) -> Verdict:
        started = time.perf_counter()
        verdict = judge(self.kernel.op, case, outcome, rigor, self.kernel.leeway, self.device)
        self.judging_s = time.perf_counter() - started
        self.reference_s += self.judging_s
        self.last_outcome = outcome
        if verdict.failed:
            self._failed_runs.append((verdict, outcome))
        return verdict

    def pace(self, case: Case) -> Pace:
        return pace_of(self.kernel, case.direction, self.settings.device)

    def is_too_slow(self, draft: Draft) -> bool:
        """An interpreter may need minutes for a large case, which would pass for a hang."""
        pace = self.pace(draft.case)
        forecast_s = pace.forecast_s(draft.case, is_wary=not self.kernel.compile_s)
        return forecast_s > max(self.settings.timeout_s * self.patience, _OVER_LEAST * pace.least_s)

    def forget_runs(self) -> None:
        self._failed_runs.clear()

    def trial(self, draft: Draft, rigor: Rigor) -> Verdict:
        if self.is_too_slow(draft):
            return Verdict("inconclusive")
        self.history.append(draft)
        return self._run(draft.case, rigor)

    def clock(self, draft: Draft) -> Verdict:
        """A trial that is made or not as the clock has it, and so must not count as a call."""
        self.history.append(draft)
        return self.call(draft.case, partial(self._errors_only, draft.case), calls=0)

    def _errors_only(self, case: Case, outcome: Outcome) -> Verdict:
        is_composite = isinstance(self.kernel.op.facts, Composite)
        cleared = self.screened(case, outcome) if is_composite else None
        return cleared or self.judged(case, outcome, HASTY_ERRORS_ONLY)

    def trial_for(self, verdict: Verdict) -> Callable[[Draft], Verdict]:
        """A quick trial that tells whether a draft fails as gravely as this."""
        if verdict.severity == "accuracy":
            return partial(self.trial, rigor=HASTY)
        return self._trial_for_errors

    def _trial_for_errors(self, draft: Draft) -> Verdict:
        if self.is_too_slow(draft):
            return Verdict("inconclusive")
        self.history.append(draft)
        return self.call(draft.case, partial(self._errors_only, draft.case))

    def rejudge(self, draft: Draft, verdict: Verdict) -> Verdict:
        """A thorough verdict on the very run that gave this one: a rerun may go another way."""
        outcome = next(outcome for given, outcome in self._failed_runs if given is verdict)
        rigor = CONFIRMING if at_least(verdict.severity, self.settings.shown_from) else LISTING
        return judge(self.kernel.op, draft.case, outcome, rigor, self.kernel.leeway, self.device)

    def isolated(self, draft: Draft, thorough: bool = False, brief: bool = False) -> Verdict:
        """`brief` is for where many runs will hang, and each would cost a whole timeout."""
        timeout_s = self.settings.timeout_s
        timeout_s = min(max(timeout_s / 40, 0.2), timeout_s) if brief else timeout_s
        here = Peer(self.ref, self.settings.device)
        return self.host.isolated(here, draft.case, timeout_s, thorough)
