"""Other processes that run a case before the caller's does, since a crash there would end pytest.

A guard raises `Unguarded` when it turns out that it cannot serve.
"""

import math
import signal
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from typing import Any, NoReturn, Protocol

import torch

from fuzzer.execute.devices import works
from fuzzer.execute.kernel import Kernel
from fuzzer.execute.run import Outcome, run_case
from fuzzer.kernels.binding import Declared
from fuzzer.model.case import Case
from fuzzer.model.failure import KernelRef
from fuzzer.model.verdict import Verdict, fault
from fuzzer.model.work import Settings
from fuzzer.oracle.declared import one_line
from fuzzer.oracle.judge import judge
from fuzzer.oracle.sample_budget import CONFIRMING, QUICK
from fuzzer.refs.errors import InputError
from fuzzer.supervise.forks import ASLEEP, Fork
from fuzzer.supervise.messages import Died, DryRun, RunCase
from fuzzer.supervise.pickling import pickled
from fuzzer.supervise.supervisor import Supervisor
from fuzzer.supervise.template import REPLAY

_MOST_PICKLED = 2**30  # bytes: each fresh process gets a copy


class Unguarded(Exception):
    """The message says why."""


class Overdue(BaseException):
    """Not an `Exception`, which would count as the kernel's own."""


class Guard(Protocol):
    def dry_run(self, case: Case) -> Verdict | None:
        """The crash or hang that the case ends in."""

    def isolated(self, case: Case, timeout_s: float, thorough: bool) -> Verdict:
        """Runs the case in a process that has run no other."""

    def close(self) -> None: ...


class Forked:
    """Copies of this process. They start at once, but have no threads and no device."""

    def __init__(self, kernel: Kernel, settings: Settings) -> None:
        self._kernel, self._timeout_s = kernel, settings.timeout_s
        self._canary: Fork | None = None
        self._sleeps = False  # the kernel has been seen to hang asleep in this process too
        self._untouched = Fork(self._run_in_fork)  # so that its own copies have no past

    def close(self) -> None:
        for fork in filter(None, (self._canary, self._untouched)):
            fork.close()

    def dry_run(self, case: Case) -> Verdict | None:
        self._canary = self._canary or Fork(self._only_run)
        if (death := self._canary.ask(case, self._timeout_s)) is None:
            return None
        self._canary = None
        if self._is_the_forks_fault(case, death):
            raise Unguarded("it waits for a thread that a copy of this process lacks")
        return fault(case, death.kind, death.detail.removesuffix(ASLEEP))

    def isolated(self, case: Case, timeout_s: float, thorough: bool) -> Verdict:
        answer = self._untouched.ask((case, timeout_s, thorough), math.inf)
        if isinstance(answer, Died):
            return fault(case, answer.kind, answer.detail.removesuffix(ASLEEP))
        return answer if isinstance(answer, Verdict) else self._judge(case, answer, thorough)

    def _outcome(self, case: Case) -> Outcome:
        return run_case(self._kernel, case, torch.device("cpu"))

    def _only_run(self, case: Case) -> None:
        self._outcome(case)

    def _judge(self, case: Case, outcome: Outcome, thorough: bool) -> Verdict:
        sampling = CONFIRMING if thorough else QUICK
        return judge(self._kernel.op, case, outcome, sampling, self._kernel.contract)

    def _run_in_fork(self, request: tuple[Case, float, bool]) -> Any:
        case, timeout_s, thorough = request

        def answer(case: Case) -> Any:
            outcome = self._outcome(case)
            # An exception may not survive pickling. Judging is slow, and not the kernel's time.
            return outcome if outcome.exception is None else self._judge(case, outcome, thorough)

        with closing(Fork(answer, leads=False)) as fork:
            return fork.ask(case, timeout_s)

    def _is_the_forks_fault(self, case: Case, death: Died) -> bool:
        if self._sleeps or not death.detail.endswith(ASLEEP):
            return False
        with suppress(Overdue), deadline(self._timeout_s):
            self._outcome(case)
            return True
        self._sleeps = True
        return False


class Spawned:
    """A campaign's kind of child process, which gets the kernel by pickle."""

    def __init__(self, declared: Declared | None, ref: KernelRef, settings: Settings) -> None:
        """Without `declared`, it loads the kernel that `ref` names."""
        device = torch.device(settings.device)
        works(device)  # if it admits one process, that must be this one
        try:
            data = pickled(declared, device) if declared else b""
        except Exception as error:
            raise Unguarded(f"it cannot be pickled ({one_line(error)})") from None
        if len(data) > _MOST_PICKLED:
            raise Unguarded(f"it refers to over {_MOST_PICKLED >> 30} GiB of data")
        settings = replace(settings, pickled=data, has_users_kernels=True)
        self._ref, self._supervisor = ref, Supervisor(settings, REPLAY)

    def close(self) -> None:
        self._supervisor.close()

    def dry_run(self, case: Case) -> Verdict | None:
        with _loading():
            death = self._supervisor.dry_run(DryRun(self._ref, case))
        return fault(case, death.kind, death.detail) if death else None

    def isolated(self, case: Case, timeout_s: float, thorough: bool) -> Verdict:
        with _loading():
            return self._supervisor.run_case(RunCase(self._ref, case, timeout_s, thorough))


@contextmanager
def _loading() -> Iterator[None]:
    try:
        yield
    except (InputError, AssertionError) as error:  # a daemonic process may start no other
        reason = " ".join(str(error).partition(";")[0].split())[:300]
        raise Unguarded(f"another process cannot run it ({reason})") from None


@contextmanager
def deadline(seconds: float) -> Iterator[None]:
    def overdue(*_: object) -> NoReturn:
        raise Overdue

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
