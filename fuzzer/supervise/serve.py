"""The child's side: answers its supervisor's requests, one at a time."""

import multiprocessing
import os
import resource
import signal
import threading
import time
import traceback
import warnings
from contextlib import AbstractContextManager, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fuzzer.execute.devices import (
    DeviceTaken,
    busy_share,
    describe_place,
    import_modules,
    is_out_of_memory,
    make_of,
    select_device,
)
from fuzzer.execute.health import passed_self_tests
from fuzzer.execute.heap import keep_freed_memory, release_freed_memory
from fuzzer.execute.run import NoRoom
from fuzzer.kernels.loading import load_kernel
from fuzzer.model.case import Case
from fuzzer.model.failure import Failure, KernelRef, Peer
from fuzzer.model.report import Report
from fuzzer.model.selection import Selection
from fuzzer.model.verdict import NO_FRESH_PROCESS, Verdict
from fuzzer.model.work import Batch, Device, Recipe, Settings
from fuzzer.refs.errors import InputError, concerning
from fuzzer.search.runner import DeviceLost, Runner
from fuzzer.supervise.breadcrumb import Breadcrumb
from fuzzer.supervise.lifeline import end_with
from fuzzer.supervise.messages import (
    DEVICE_FAULT,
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
from fuzzer.supervise.pickling import unpickled
from fuzzer.supervise.survey import survey
from fuzzer.supervise.watchdog import sample

_RELEASE_EVERY_S = 10
_RUNS_S = 1  # a case is not run yet again after this long
_SELF_TEST_S = 60  # beyond the timeout: some devices compile every call


class _Exhausted(BaseException):
    """A kernel got no memory."""


class _Supervisor:
    """The search's `Host`, at the far end of a pipe."""

    is_expendable = True

    def __init__(self, pipe: Connection, breadcrumb: Breadcrumb) -> None:
        self._pipe, self._breadcrumb = pipe, breadcrumb

    @property
    def stopping(self) -> bool:
        return bool(self._breadcrumb.stop)

    def note(self, recipe: Recipe) -> None:
        self._breadcrumb.note(recipe)

    def note_fill(self, fill: int) -> None:
        self._breadcrumb.fill = fill

    def in_kernel(self, extra_s: float) -> AbstractContextManager[None]:
        self._breadcrumb.extra_s = extra_s
        return self._breadcrumb

    def exhausted(self, error: BaseException) -> None:
        raise _Exhausted(_exhaustion(error))

    def suspect(self, failure: Failure) -> None:
        self._pipe.send(Suspected(failure))

    def report(self, report: Report) -> None:
        self._pipe.send(report)

    def dry_run(self, case: Case) -> Verdict | None:
        return None  # this process is the one that may be lost

    def isolated(self, where: Peer, case: Case, timeout_s: float, thorough: bool) -> Verdict:
        self._pipe.send(RunCase(where.kernel, case, timeout_s, thorough, where.device))
        verdict: Verdict = self._pipe.recv()
        return verdict


def serve(pipe: Connection, breadcrumb: Breadcrumb, settings: Settings) -> None:
    _prepare_process()
    threading.Thread(target=sample, args=[breadcrumb.activity], daemon=True).start()
    host, released = _Supervisor(pipe, breadcrumb), time.monotonic()
    while True:
        if time.monotonic() - released > _RELEASE_EVERY_S:
            release_freed_memory()
            released = time.monotonic()
        try:
            request = pipe.recv()
        except EOFError:
            return
        try:
            pipe.send(Done(_answer(request, settings, host)))
        except InputError as error:
            pipe.send(Refused(str(error), error.option))
        except DeviceLost as lost:
            pipe.send(Died("crash", f"{DEVICE_FAULT}: {lost}"))
        except _Exhausted as error:
            pipe.send(Died("out_of_memory", str(error)))
        except Exception as error:
            death = Died("out_of_memory", _exhaustion(error))
            pipe.send(death if is_out_of_memory(error) else Broke(traceback.format_exc()))


def _exhaustion(error: BaseException) -> str:
    """A driver's errors have no class for it, and triage knows them by this name."""
    return f"{'NoRoom' if isinstance(error, NoRoom) else 'MemoryError'}: {error}"


def _answer(request: Any, settings: Settings, host: _Supervisor) -> Any:
    with concerning("import"):
        import_modules(settings.imports)
    kernel = unpickled(settings.pickled) if settings.pickled else None  # it may bring its device
    # A follow-up runs each case in a fresh process, and the device may admit only one.
    if not isinstance(request, Selection | FollowUp):
        try:
            select_device(settings.device)
        except DeviceTaken as error:
            if not isinstance(request, RunCase):
                raise
            return Verdict("inconclusive", NO_FRESH_PROCESS, message=str(error))

    def runner_of(ref: KernelRef, device: str = "") -> Runner:
        return Runner(ref, kernel or load_kernel(ref, settings.forms), settings.on(device), host)

    match request:
        case Selection():
            return survey(request, settings)
        case Ready():
            device = torch.device(settings.device)
            place = describe_place(device)
            return Device(place.device, place.node, place.device, place.hardware, make_of(device))
        case Checkup():
            with host.in_kernel(_SELF_TEST_S):
                return passed_self_tests(torch.device(settings.device))
        case Batch() | FollowUp():
            from fuzzer.supervise.searching import search

            search(request, settings, host)
            is_open = isinstance(request, Batch)
            if is_open and (busy := busy_share(torch.device(settings.device))) is not None:
                host.report(Report(busy=busy))
            return None
        case DryRun():
            return runner_of(request.kernel).only_call(request.case)
        case RunCase(kernel=ref, case=case, thorough=thorough):
            runner = runner_of(ref, request.device)
            verdict, deadline = runner.run_foreign(case, thorough), time.monotonic() + _RUNS_S
            for _ in range(request.runs - 1):
                if verdict.failed or time.monotonic() > deadline:
                    break
                verdict = runner.run_foreign(case, thorough)
            return verdict
    raise TypeError(f"not a request: {request!r}")


def _prepare_process() -> None:
    # Ctrl-C is the driver's to handle, and what a kernel starts must end with this process.
    os.setpgid(0, 0)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # a terminal may stop other groups that print
    parent = multiprocessing.parent_process()
    assert parent
    end_with(parent.sentinel, whole_group=True)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # shrinking one crash repeats it many times
    with suppress(OSError):  # when memory runs out, Linux is to end this and not the worker
        Path("/proc/self/oom_score_adj").write_text("1000")
    keep_freed_memory()
    os.dup2(2, 1)  # what a kernel prints must not mix with the results
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)  # there is a worker for each core
    # Forked children share generator states, which would make a flaky kernel look steady.
    torch.default_generator.seed()
    np.random.seed()
