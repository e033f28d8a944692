"""The search on a solution at one setup, within a time that even a slow call cannot overrun."""

import math
import signal
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field, replace

import numpy as np

from fuzzer.api.budget import Spending
from fuzzer.api.guards import Overdue, deadline
from fuzzer.api.in_process import InProcess
from fuzzer.execute.kernel import Kernel
from fuzzer.generate.values import legal
from fuzzer.model.case import Case, Layout, Operand, contiguous_strides
from fuzzer.model.failure import Failure, KernelRef, Target
from fuzzer.model.report import LEAST_JUDGED, Report
from fuzzer.model.verdict import Verdict, at_least
from fuzzer.model.work import Settings
from fuzzer.oracle.sample_budget import DEEP_TENSORS, QUICK_ERRORS_ONLY
from fuzzer.refs.calls import tensor_parameters
from fuzzer.search.pace import pace_of
from fuzzer.search.runner import Runner
from fuzzer.supervise.breadcrumb import Breadcrumb
from fuzzer.verify.launches import Launches

_SHRINKS = 5  # times the time for shrinking: for that, and for the experiments around it
_COLD_S = 60  # beyond the timeout: a device's first call loads its libraries


@dataclass
class Process:
    """What all the searches on one solution share."""

    settings: Settings
    breadcrumb: Breadcrumb
    is_guarded: bool  # each case runs in another process first
    launches: Launches = field(default_factory=Launches)
    report: Report = field(default_factory=Report)

    @contextmanager
    def calling(self, extra_s: float = 0) -> Iterator[None]:
        is_cold = self.settings.device != "cpu" and self.launches.seen is None
        self.breadcrumb.extra_s = extra_s + _COLD_S * is_cold
        with self.breadcrumb:
            yield

    def counts(self, failure: Failure) -> bool:
        return at_least(failure.verdict.severity, self.settings.shown_from)


class _Host(InProcess):
    def __init__(self, process: Process, ref: KernelRef, kernel: Kernel, stops: bool) -> None:
        """One that `stops` ends the search at the first failure that counts."""
        self._process, self._stops = process, stops
        self.own = Report()
        self.as_drawn: list[Failure] = []  # before they were shrunk
        self.unshrunk: Failure | None = None
        super().__init__(None, kernel, ref, process.settings, process.counts)

    def dry_run(self, case: Case) -> Verdict | None:
        return super().dry_run(case) if self._process.is_guarded or not self._stops else None

    @contextmanager
    def in_kernel(self, extra_s: float) -> Iterator[None]:
        with self._process.calling(extra_s), self._process.launches.watching():
            yield

    def suspect(self, failure: Failure) -> None:
        self.as_drawn.append(failure)
        self.unshrunk = failure
        if self._stops and self._process.counts(failure):  # it is confirmed, so the rest is extra
            settings = self._process.settings
            most_s = (
                _SHRINKS * settings.shrink_s + 4 * settings.timeout_s * self._process.is_guarded
            )
            is_deep = len(failure.case.tensors) > DEEP_TENSORS  # its shrinking would never finish
            signal.setitimer(signal.ITIMER_REAL, 0.001 if is_deep else most_s)

    def report(self, report: Report) -> None:
        super().report(report)
        self.own.add(report)
        self.unshrunk = None if report.failures else self.unshrunk
        self.stopping |= self._stops and any(map(self._process.counts, report.failures))


@dataclass(frozen=True)
class Searched:
    report: Report
    failure: Failure | None  # the first that counts
    as_drawn: Case | None

    @property
    def passed(self) -> int:
        return self.report.total.verdicts["passed"]

    @property
    def is_all_zero(self) -> bool:
        """A case proves nothing if zeros would pass, and some problems have no other result."""
        total = self.report.total
        return not self.passed and total.ulp_histogram[0] >= max(LEAST_JUDGED, 0.8 * total.cases)

    def unproved(self, dtypes: Sequence[str]) -> list[str]:
        cells = self.report.coverage.items()
        proved = {cell.dtype for cell, tally in cells if tally.verdicts["passed"]}
        return [dtype for dtype in dtypes if dtype not in proved]


class Subject:
    def __init__(self, process: Process, ref: KernelRef, kernel: Kernel) -> None:
        self._process, self._ref, self._kernel = process, ref, kernel

    @contextmanager
    def _runner(self, most_s: float, stops: bool = True) -> Iterator[tuple[Runner, _Host]]:
        host = _Host(self._process, self._ref, self._kernel, stops)
        with closing(host), suppress(Overdue), deadline(most_s):
            yield Runner(self._ref, self._kernel, self._process.settings, host), host

    def search(
        self,
        seed: int,
        cases: int | None,
        duration_s: float | None,
        most_s: float,
        stops: bool = True,
    ) -> Searched:
        with self._runner(most_s, stops) as (runner, host):
            Spending(runner, host, cases, duration_s).search([Target(self._ref, "forward")], seed)
        host.own.failures += filter(None, [host.unshrunk])
        self._process.report.add(host.own)
        failure = next(filter(self._process.counts, host.own.failures), None)
        drawn = next((each.case for each in host.as_drawn if self._process.counts(each)), None)
        return Searched(host.own, failure, drawn)

    @property
    def call_s(self) -> float:
        """The least that a case has taken."""
        return pace_of(self._kernel, "forward", self._process.settings.device).least_s

    def seconds_for_a_call(self, most_s: float) -> float:
        """Infinite if it takes longer than that."""
        dtype = self._kernel.dtypes_among(())[0]
        case = self.like(Case(self._ref.op, "forward", dtype, dtype, {}, {}))
        with self._runner(most_s) as (runner, host):
            began = time.monotonic()
            if not host.dry_run(case):
                runner.only_call(case)
            return time.monotonic() - began
        return math.inf

    def verdicts(self, cases: list[Case], most_s: float) -> list[Verdict]:
        """Up to the first that counts as failed. Those for which there is no time are left out."""
        verdicts = []
        with self._runner(most_s) as (runner, _):
            for case in cases:
                verdicts.append(verdict := runner.run_within(case, QUICK_ERRORS_ONLY))
                if verdict.is_error:
                    break
        return verdicts

    def like(self, case: Case, is_as_given: bool = False) -> Case:
        """The case at this subject's sizes, with its values repeated or with the problem's own."""
        tensors = {}
        for name, meta in tensor_parameters(self._kernel.op, case.dtype).items():
            values, layout = meta.example, Layout("contiguous", contiguous_strides(meta.shape))
            assert values is not None
            own = case.tensors.get(name)
            if (
                own
                and not is_as_given
                and own.values.ndim == meta.ndim
                and own.values.dtype == float
            ):
                indices = (np.arange(n) % m for n, m in zip(meta.shape, own.shape, strict=True))
                values = own.values[np.ix_(*indices)]
            tensors[name] = Operand(
                str(meta.dtype), legal(values, meta, layout), layout, masks=meta.masks
            )
        earlier = tuple(self.like(each) for each in case.earlier if not is_as_given)
        return replace(case, tensors=tensors, earlier=earlier)
