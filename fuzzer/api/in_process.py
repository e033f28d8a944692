"""The search's host for a kernel that runs in the caller's process."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import TypeVar

import torch

from fuzzer.api.guards import Forked, Guard, Spawned, Unguarded
from fuzzer.execute.introspection import package_of, reachable
from fuzzer.execute.kernel import Kernel
from fuzzer.kernels.binding import Declared
from fuzzer.kernels.calling import origin_of
from fuzzer.model.case import Case
from fuzzer.model.failure import Failure, KernelRef, Peer
from fuzzer.model.report import Report
from fuzzer.model.verdict import NO_FRESH_PROCESS, Verdict
from fuzzer.model.work import Settings
from fuzzer.search.host import Host

T = TypeVar("T")

# Libraries that stop working in a fork.
_THREADED = {"jax", "jaxlib", "numba", "paddle", "onnxruntime", "tensorflow", "mindspore"}


class InProcess(Host):
    is_expendable = stopping = False

    def __init__(
        self,
        declared: Declared | None,
        kernel: Kernel,
        ref: KernelRef,
        settings: Settings,
        counts: Callable[[Failure], bool],
    ) -> None:
        """The search goes on after a failure, but not after a hang that `counts`: each is slow."""
        self._counts, self._report = counts, Report()
        self.last_case: Case | None = None
        self.unguarded = ""  # why no other process runs the cases first
        self._choices: list[Callable[[], Guard]] = [partial(Spawned, declared, ref, settings)]
        if settings.device == "cpu" and _can_fork(kernel):
            self._choices.append(partial(Forked, kernel, settings))
        self._guard: Guard | None = None
        self._guarded(lambda _: None)  # before the first call, which may leave a trace

    def close(self) -> None:
        if self._guard:
            self._guard.close()
        self._guard = None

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
        return self._guarded(lambda guard: guard.dry_run(case))

    def isolated(self, where: Peer, case: Case, timeout_s: float, thorough: bool) -> Verdict:
        self.last_case = case
        verdict = self._guarded(lambda guard: guard.isolated(case, timeout_s, thorough))
        return verdict or Verdict("inconclusive", NO_FRESH_PROCESS)

    def _guarded(self, ask: Callable[[Guard], T]) -> T | None:
        while self._guard or self._choices:
            try:
                self._guard = self._guard or self._choices.pop()()
                return ask(self._guard)
            except Unguarded as reason:
                self.close()
                self.unguarded = "" if self._choices else str(reason)
        return None


def _can_fork(kernel: Kernel) -> bool:
    """Neither a device's context nor autograd's threads for it survive a fork."""
    packages = {package_of(value) for value in reachable(origin_of(kernel).function)}
    is_threaded = packages & _THREADED or "takes jax arrays" in kernel.narrowings
    return sys.platform == "linux" and not (is_threaded or torch.accelerator.is_available())
