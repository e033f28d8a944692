"""The search's host for a kernel that runs in the caller's process.

A crash there would end pytest, or the notebook. So where the process can be forked, a copy of it
runs each case first.
"""

import math
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext, suppress
from typing import Any, NoReturn

import torch

from fuzzer.execute.kernel import Kernel
from fuzzer.execute.run import run_case
from fuzzer.model.case import Case
from fuzzer.model.failure import Failure, Peer
from fuzzer.model.report import Report
from fuzzer.model.verdict import Verdict, fault
from fuzzer.model.work import Settings
from fuzzer.oracle.judge import judge
from fuzzer.oracle.sample_budget import CONFIRMING, QUICK
from fuzzer.search.host import Host
from fuzzer.supervise.forks import ASLEEP, Fork
from fuzzer.supervise.messages import Died

THREADED = frozenset({"jax", "jaxlib", "numba", "paddle", "onnxruntime", "tensorflow", "mindspore"})
"""Libraries that stop working in a fork."""


class _Overdue(BaseException):
    """Not an `Exception`, which would count as the kernel's own."""


class InProcess(Host):
    is_expendable = stopping = False

    def __init__(
        self, kernel: Kernel, settings: Settings, counts: Callable[[Failure], bool], may_fork: bool
    ) -> None:
        """The search goes on after a failure, but not after a hang that `counts`: each is slow."""
        self._kernel, self._settings, self._counts = kernel, settings, counts
        self._device = torch.device(settings.device)
        self._report = Report()
        self.last_case: Case | None = None
        self._canary: Fork | None = None
        self._sleeps = False  # the kernel has been seen to hang asleep in this process too
        # Neither a device's context nor autograd's device threads survive a fork.
        may_fork &= sys.platform == "linux" and not torch.accelerator.is_available()
        # Made before the first call, so that its own copies have no past.
        self._untouched = Fork(self._run_in_fork) if may_fork else None

    def close(self) -> None:
        for fork in (self._canary, self._untouched):
            if fork:
                fork.close()
        self._canary = self._untouched = None

    def in_kernel(self, extra_s: float) -> AbstractContextManager[None]:
        return nullcontext()

    def report(self, report: Report) -> None:
        self._report.add(report)
        self.stopping |= any(f.verdict.kind == "hang" and self._counts(f) for f in report.failures)

    def take_report(self) -> Report:
        report, self._report = self._report, Report()
        return report

    def dry_run(self, case: Case) -> Verdict | None:
        self.last_case = case
        if not self._untouched:
            return None
        self._canary = self._canary or Fork(self._only_run)
        death = self._canary.ask(case, self._settings.timeout_s)
        if death is None:
            return None
        self._canary = None
        if self._is_the_forks_fault(case, death):
            self.close()
            return None
        return fault(case, death.kind, death.detail.removesuffix(ASLEEP))

    def isolated(self, where: Peer, case: Case, timeout_s: float, thorough: bool) -> Verdict:
        self.last_case = case
        if self._untouched:
            answer = self._untouched.ask((case, timeout_s, thorough), math.inf)
        else:
            answer = self._outcome(case)
        if isinstance(answer, Died):
            return fault(case, answer.kind, answer.detail.removesuffix(ASLEEP))
        if isinstance(answer, Verdict):
            return answer
        return self._judge(case, answer, thorough)

    def _outcome(self, case: Case) -> Any:
        return run_case(self._kernel, case, self._device)

    def _only_run(self, case: Case) -> None:
        self._outcome(case)

    def _judge(self, case: Case, outcome: Any, thorough: bool) -> Verdict:
        sampling = CONFIRMING if thorough else QUICK
        return judge(self._kernel.op, case, outcome, sampling, self._kernel.contract, self._device)

    def _run_in_fork(self, request: tuple[Case, float, bool]) -> Any:
        case, timeout_s, thorough = request

        def answer(case: Case) -> Any:
            outcome = self._outcome(case)
            # An exception may not survive pickling. Judging is slow, and not the kernel's time.
            return outcome if outcome.exception is None else self._judge(case, outcome, thorough)

        with closing(Fork(answer, leads=False)) as fork:
            return fork.ask(case, timeout_s)

    def _is_the_forks_fault(self, case: Case, death: Died) -> bool:
        """A copy waits for ever on a thread that only the original has."""
        if self._sleeps or not death.detail.endswith(ASLEEP):
            return False
        with suppress(_Overdue), _deadline(self._settings.timeout_s):
            self._outcome(case)
            return True
        self._sleeps = True
        return False


@contextmanager
def _deadline(seconds: float) -> Iterator[None]:
    def overdue(*_: object) -> NoReturn:
        raise _Overdue

    if threading.current_thread() is not threading.main_thread():  # only that one gets signals
        yield
        return
    handler = signal.signal(signal.SIGALRM, overdue)
    timer = signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, *timer)
        signal.signal(signal.SIGALRM, handler)
