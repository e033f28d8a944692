"""One worker: runs jobs in a child, and pins the child's death on its case, or on its device."""

import time
from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from threading import Event
from typing import Any
from weakref import WeakKeyDictionary

from fuzzer.model.failure import Failure, Target
from fuzzer.model.pairs import Pair
from fuzzer.model.report import Report, Sighting
from fuzzer.model.selection import Selection, Survey
from fuzzer.model.verdict import NO_FRESH_PROCESS, Verdict, fault
from fuzzer.model.work import Batch, Device, Job, Retrial, Settings
from fuzzer.refs.errors import InputError, concerning
from fuzzer.supervise.child import Child, Interrupted
from fuzzer.supervise.messages import (
    Broke,
    Checkup,
    Died,
    Done,
    DryRun,
    FollowUp,
    Ready,
    Refused,
    RunCase,
    Suspected,
)
from fuzzer.supervise.solutions import judge_pair
from fuzzer.supervise.template import SEARCH

_CHECKUP_EVERY_S = 30  # and after anything that a bad device could have caused
_CHECKUPS = 4  # that must all fail, each but the first in a fresh process
_RARE_HANGS = 3  # of one target, after which they count though no rerun hangs
_LEAST_UNTIMED_S = 5  # beyond the timeout, for a cold start that has not been timed yet


class OwnFault(Exception):
    """ulpfuzz itself failed in a child. This is neither a pass nor a finding."""


class Supervisor:
    def __init__(self, settings: Settings, template: str = SEARCH) -> None:
        self._settings, self._template = settings, template
        self._stop = Event()
        self._child: Child | None = None
        self._known_good: frozenset[str] = frozenset()  # the self-tests that passed at the start
        self._checked = time.monotonic()
        self._hangs: Counter[Target] = Counter()
        self._cold_s = 0.0  # the longest first call of any kernel in any child
        self._timed: set[Hashable] = set()  # the kernels that it takes in
        self._warm: WeakKeyDictionary[Child, set[Hashable]] = WeakKeyDictionary()

    def start(self) -> Device:
        """Returns once a child has its device, so that a budget is not spent on getting there."""
        if isinstance(reply := self._ask(Ready()), Died):
            raise InputError(
                f"opening device {self._settings.device!r} ended the process ({reply.detail}); "
                "check its driver, or choose another --device"
            )
        if isinstance(checkup := self._ask(Checkup()), Done):
            self._known_good = checkup.answer
        device: Device = reply.answer
        return device

    def survey(self, selection: Selection) -> Survey:
        with closing(self._new_child()) as child:
            reply = _ask(child, selection, self._settings.timeout_s)
        if isinstance(reply, Died):
            raise _import_fault(
                ", ".join(selection.kernels) or ", ".join(selection.backends) or "torch", reply
            )
        answer: Survey = reply.answer
        return answer

    def run_case(self, request: RunCase) -> Verdict:
        """In a process that has run no other."""
        for _ in range(2):  # something else may have killed the first
            with closing(self._new_child()) as child:
                with self._cold_start(child, _code_of(request), request.timeout_s):
                    reply = _ask(child, request, request.timeout_s)
                called = child.breadcrumb.calls > 0
            if isinstance(reply, Done):
                verdict: Verdict = reply.answer
                return verdict
            if reply.cause != "killed":
                break
        assert isinstance(reply, Died)
        if not called:
            raise _import_fault(request.kernel.name, reply)
        return fault(request.case, reply.kind, reply.detail)

    def dry_run(self, request: DryRun) -> Died | None:
        """In the child that has run the last one, if that has survived."""
        reply = self._ask(request)
        return reply if isinstance(reply, Died) else None

    def run(self, job: Job) -> Report:
        report, started = Report(), time.monotonic()
        with suppress(Interrupted):
            try:
                if isinstance(job, Retrial):
                    self._retry(job, report)
                elif isinstance(job, Pair):
                    self.close()  # the device may admit only one process
                    report = judge_pair(job, self._settings, self._stop)
                elif follow_up := self._work(job, job, report):
                    self._work(follow_up, job, report)
            except (OwnFault, InputError) as error:
                self.close()
                report.health.own_faults.append(str(error))
            is_due = time.monotonic() - self._checked > _CHECKUP_EVERY_S
            if is_due or report.failures or report.health.own_faults or report.health.restarts:
                report.health.diagnosis = self._diagnosis()
        report.times.total_s = time.monotonic() - started
        return report

    def interrupt(self) -> None:
        """From any thread: has the running job hand over what it has."""
        self._stop.set()

    def close(self) -> None:
        if self._child:
            self._child.close()
        self._child = None

    def _work(self, request: Batch | FollowUp, batch: Batch, report: Report) -> FollowUp | None:
        """Adds the child's reports to `report`. If a case ends the child, says which."""
        child = self._child = self._child or self._new_child()
        child.breadcrumb.noted = False
        suspect: Failure | None = None
        timeout_s, target = self._settings.timeout_s, batch.target
        try:
            with self._cold_start(child, (target.kernel, target.direction), timeout_s):
                child.send(request)
                for reply in child.replies(timeout_s):
                    if isinstance(reply, Report):
                        report.add(reply)
                        suspect = None if reply.failures else suspect
                    elif isinstance(reply, Suspected):
                        suspect = reply.failure
                    elif isinstance(reply, RunCase):
                        self._note_cold_start(child, (target.kernel, target.direction))
                        child.send(self.run_case(reply))
            if isinstance(_checked(reply), Done):
                return None
            self.close()
            report.health.restarts[reply.cause] += 1
            if isinstance(request, FollowUp):
                return None
            if recipe := child.breadcrumb.recipe():
                suspect = None  # if it died on a variant, the follow-up shrinks in fresh processes
                if report.progress and recipe.step in report.progress.order[report.progress.next :]:
                    report.progress = report.progress.past(recipe.step)  # or it would die again
                return FollowUp(batch, recipe, reply, self._is_doubtful(batch.target, reply))
            if reply.cause in ("killed", "out_of_memory"):
                return None
            raise OwnFault(f"a worker ended ({reply.detail}) before it ran a case")
        except Interrupted:
            self.close()
            raise
        finally:
            if suspect:
                report.failures.append(suspect)
                report.sightings[Sighting(suspect.fingerprint, suspect.finding)] += 1

    @contextmanager
    def _cold_start(self, child: Child, code: Hashable, timeout_s: float) -> Iterator[None]:
        """A process's first call of a kernel loads libraries, which no timeout is meant for.

        Whichever kernel needs one first pays for it, so the longest such call counts for all.
        """
        if code in self._warm.setdefault(child, set()):
            yield
            return
        is_untimed = code not in self._timed and self._settings.device != "cpu"
        untimed_s = max(timeout_s, _LEAST_UNTIMED_S) * is_untimed
        child.expect_cold_call(max(2 * self._cold_s, untimed_s))
        yield
        self._note_cold_start(child, code)

    def _note_cold_start(self, child: Child, code: Hashable) -> None:
        if child.cold_s is not None and code not in self._warm[child]:
            self._cold_s = max(self._cold_s, child.cold_s)
            self._timed.add(code)
            self._warm[child].add(code)

    def _is_doubtful(self, target: Target, death: Died) -> bool:
        """A busy node stalls a process, or takes its memory, but does not make it segfault."""
        if death.kind == "hang":
            self._hangs[target] += 1
            return self._hangs[target] < _RARE_HANGS
        return death.cause in ("killed", "out_of_memory")

    def _retry(self, job: Retrial, report: Report) -> None:
        request = RunCase(job.kernel, job.case, self._settings.timeout_s, runs=job.runs)
        while len(report.retried) < job.processes and not self._stop.is_set():
            if (verdict := self.run_case(request)).kind == NO_FRESH_PROCESS and self._child:
                self.close()
                continue
            report.retried.append(replace(verdict, mismatch=None))
            if verdict.failed != job.expect_failure:
                break

    def _diagnosis(self) -> str:
        """What keeps even a fresh process from getting known answers out of the device."""
        self._checked, diagnosis = time.monotonic(), ""
        if not self._known_good or self._stop.is_set():
            return ""
        for _ in range(_CHECKUPS):
            try:
                if isinstance(reply := self._ask(Checkup()), Died):
                    diagnosis = f"its self-test ends in a {reply.kind} ({reply.detail})"
                elif failed := sorted(self._known_good - reply.answer):
                    diagnosis = f"it now fails self-tests that it passed: {', '.join(failed)}"
                else:
                    return ""
            except (OwnFault, InputError) as error:
                diagnosis = f"it no longer opens: {str(error).strip().splitlines()[-1]}"
            self.close()
        return diagnosis

    def _ask(self, request: Ready | Checkup | DryRun) -> Done | Died:
        self._child = self._child or self._new_child()
        try:
            with self._cold_start(self._child, _code_of(request), self._settings.timeout_s):
                reply = _ask(self._child, request, self._settings.timeout_s)
        except Interrupted:
            self.close()
            raise
        if isinstance(reply, Died):
            self.close()
        return reply

    def _new_child(self) -> Child:
        return Child(self._settings, self._stop, self._template)


def _code_of(request: Ready | Checkup | DryRun | RunCase) -> Hashable:
    if isinstance(request, DryRun | RunCase):
        return request.kernel, request.case.direction
    return request


def _ask(child: Child, request: Any, timeout_s: float) -> Done | Died:
    child.send(request)
    return _checked(next(child.replies(timeout_s)))


def _import_fault(what: str, death: Died) -> InputError:
    return InputError(
        f"importing {what} ended in a {death.kind} ({death.detail}); "
        "run it with `python -X faulthandler` to see where"
    )


def _checked(reply: Done | Died | Refused | Broke) -> Done | Died:
    if isinstance(reply, Refused):
        with concerning(reply.option):
            raise InputError(reply.message)
    if isinstance(reply, Broke):
        raise OwnFault(reply.traceback)
    return reply
