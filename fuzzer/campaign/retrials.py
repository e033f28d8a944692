"""Runs each new finding's case on other devices.

On a twin, which has the same hardware and libraries, the case must fail too. If it passes there
it is a known-good case, and the device that keeps failing it is at fault. On every other
accelerator type the case is run once, to tell where the bug is.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass

from fuzzer.campaign.pool import WorkerPool
from fuzzer.campaign.recorder import Recorder
from fuzzer.campaign.schedule import Scheduler
from fuzzer.model.failure import Failure
from fuzzer.model.report import Report
from fuzzer.model.work import Device, Retrial

# A flaky kernel that fails in a share p of all processes, on any device, passes twelve and then
# fails six with a chance of p^6 (1 - p)^12: at most 1 in 94,000.
_ON_TWIN, _AT_HOME = 12, 6
_RUNS = 16  # in each process, for a fault that comes and goes
_SHARE_OF_TIME = 0.25  # of an accelerator type's, for the other types' findings


@dataclass(eq=False)
class _Held:
    failure: Failure
    home: Device
    passed_on: Device | None = None
    job: Retrial | None = None

    def suits(self, device: Device) -> bool:
        is_home = device.is_same(self.home)
        if self.passed_on:
            return is_home
        same_type = (device.accelerator, device.make) == (self.home.accelerator, self.home.make)
        return same_type and not is_home


class Retrials:
    def __init__(self, pool: WorkerPool, scheduler: Scheduler, recorder: Recorder) -> None:
        self._pool, self._scheduler, self._recorder = pool, scheduler, recorder
        self._held: list[_Held] = []
        self._owed: dict[str, dict[str, None]] = {}  # findings, by accelerator type
        self._away: dict[int, str] = {}  # the finding of each job that is running on another type
        self._balance_s: defaultdict[str, float] = defaultdict(float)
        self._lost: Counter[str] = Counter()

    def submit(self, failure: Failure, home: Device) -> None:
        held, finding, severity = _Held(failure, home), failure.finding, failure.verdict.severity
        is_on_record = self._recorder.ledger.has(finding, severity, home.accelerator)
        if is_on_record or not any(map(held.suits, self._pool.devices)):
            self._accept(failure)
            return
        alike = [h for h in self._held if (h.failure.finding, h.home.make) == (finding, home.make)]
        if any(held.suits(h.home) and h.failure.verdict.severity == severity for h in alike):
            for other in alike:  # two twins have met it, each by itself
                self._release(other)
            self._accept(failure)
        else:
            self._held.append(held)

    def next_job(self, device: Device, hurry: bool) -> Retrial | None:
        """With `hurry` the search is over, and need not have its share."""
        for held in self._held:
            if not held.job and held.suits(device):
                failure, at_home = held.failure, held.passed_on is not None
                processes = _AT_HOME if at_home else _ON_TWIN
                held.job = Retrial(failure.kernel, failure.case, processes, at_home, _RUNS)
                return held.job
        accelerator, ledger = device.accelerator, self._recorder.ledger
        if (owed := self._owed.get(accelerator)) is None:
            owed = self._owed[accelerator] = dict.fromkeys(ledger.clearest)
        while owed and (hurry or self._balance_s[accelerator] >= 0):
            del owed[finding := next(iter(owed))]
            if (clearest := ledger.clearest.get(finding)) and self._is_open(clearest, device):
                job = Retrial(clearest.kernel, clearest.case, runs=_RUNS)
                self._away[id(job)] = finding
                return job
        return None

    def searched(self, device: Device, seconds: float) -> None:
        balance_s = self._balance_s[device.accelerator] + seconds * _SHARE_OF_TIME
        self._balance_s[device.accelerator] = min(balance_s, 60)

    def complete(self, job: Retrial, device: Device, report: Report | None) -> None:
        if finding := self._away.pop(id(job), None):
            if report is None:
                self._lost[finding] += 1
                if self._lost[finding] < 3:  # the case itself may be what ends the worker
                    self._owed[device.accelerator][finding] = None
            elif report.retried:
                self._balance_s[device.accelerator] -= report.times.total_s
                self._recorder.note_retrial(finding, device.accelerator, report.retried[-1])
        elif held := next((held for held in self._held if held.job is job), None):
            held.job = None
            expected = "failed" if job.expect_failure else "passed"
            statuses = [verdict.status for verdict in report.retried] if report else []
            if statuses != [expected] * job.processes:
                self._release(held)
            elif not held.passed_on:
                held.passed_on = device
            else:
                self._pool.quarantine(
                    held.home,
                    f"a case of {job.kernel.name} fails there in {_AT_HOME} of {_AT_HOME} fresh "
                    f"processes, and in none of {_ON_TWIN} on {held.passed_on.label}",
                )

    def review(self) -> None:
        """After the pool has changed."""
        for held in list(self._held):
            if self._pool.is_quarantined(held.home):
                self._held.remove(held)
                self.disown(held.failure, held.home)
            elif not held.job and not any(map(held.suits, self._pool.devices)):
                self._release(held)

    def disown(self, failure: Failure, home: Device) -> None:
        self._recorder.set_aside(failure)
        self._scheduler.forget(failure.finding, home.accelerator)

    def give_up(self) -> None:
        """There is no time for second opinions, and a finding must not be lost for want of one."""
        self.review()
        for held in list(self._held):
            self._release(held)

    def _is_open(self, failure: Failure, device: Device) -> bool:
        on_host_only = failure.place.accelerator == "cpu"  # the campaign ran it beside the devices
        return not (
            on_host_only
            or (failure.finding, device.accelerator) in self._recorder.retried
            or self._recorder.ledger.has(failure.finding, "accuracy", device.accelerator)
        )

    def _release(self, held: _Held) -> None:
        self._held.remove(held)
        self._accept(held.failure)

    def _accept(self, failure: Failure) -> None:
        self._recorder.accept(failure)
        for owed in self._owed.values():
            owed[failure.finding] = None
