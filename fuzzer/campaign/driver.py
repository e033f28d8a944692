"""The campaign's loop. It prints nothing: listeners get its events."""

import math
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

from fuzzer.campaign.events import BatchDone, Event, Incident, Listener
from fuzzer.campaign.pool import Returned, WorkerPool
from fuzzer.campaign.recorder import Recorder
from fuzzer.campaign.retrials import Retrials
from fuzzer.campaign.schedule import Budget, Scheduler, key_of
from fuzzer.model.failure import USER, Failure
from fuzzer.model.report import Report
from fuzzer.model.work import Batch, Device, Retrial

_TICK_S = 0.2
_FIRST_BATCH_S = 300  # past the end of the time
_PARTING_S = 5  # for interrupted workers to hand over what they have
_DESERTED_S = 600  # how long a budget of cases alone waits for a node to join


class Driver:
    def __init__(
        self,
        pool: WorkerPool,
        scheduler: Scheduler,
        recorder: Recorder,
        listeners: Sequence[Listener],
        should_stop: Callable[[], bool],
    ) -> None:
        self._pool, self._scheduler, self._recorder = pool, scheduler, recorder
        self._listeners, self._should_stop = listeners, should_stop
        self._retrials = Retrials(pool, scheduler, recorder)
        self._devices: list[Device] | None = None
        self._ticked = -math.inf
        self._had_workers = time.monotonic()

    def run(self, budget: Budget) -> str:
        """Says how it ended: "finished", "interrupted", or "stranded" without workers or storage.

        Either way, all that was found is saved.
        """
        state = "interrupted"
        try:
            self._save(now=True)
            state = self._search(budget)
            if self._pool.busy:
                self._part()
        finally:
            self._retrials.give_up()
            self._tell_incidents()
            for stored in self._recorder.close(state):
                self._tell(stored)
        return state

    def _search(self, budget: Budget) -> str:
        deadline = time.monotonic() + budget.duration_s
        has_end = math.isinf(budget.duration_s) and math.isfinite(budget.cases)
        patience_s = 0 if not self._pool.may_grow else _DESERTED_S if has_end else math.inf
        while not self._should_stop():
            now = time.monotonic()
            if self._recorder.writer.fatal or self._pool.fatal:
                return "stranded"
            if now < deadline:
                self._pool.refill()
            self._review()
            self._dispatch(deadline - now)
            if now > deadline + budget.overtime_s and (
                now > deadline + _FIRST_BATCH_S or not self._awaits_first_batch()
            ):
                return "finished"
            if not self._pool.busy and (self._pool.idle or now >= deadline):
                return "finished"
            if self._pool.devices or self._pool.expects_workers():
                self._had_workers = now
            elif now - self._had_workers > patience_s:
                return "stranded"
            self._collect()
        return "interrupted"

    def _awaits_first_batch(self) -> bool:
        """Of the campaign, or of a user's kernel. It may be compiling, and a verdict needs it."""
        targets = (m.job.target for m in self._pool.busy if isinstance(m.job, Batch))
        own = (self._recorder.by_target[key_of(t)] for t in targets if t.kernel.backend == USER)
        return not all(tally.cases for tally in (self._recorder.total, *own))

    def _part(self) -> None:
        self._pool.interrupt()
        self._retrials.give_up()
        self._save(now=True)  # `ray job stop` kills after three seconds
        deadline = time.monotonic() + _PARTING_S
        while self._pool.busy and time.monotonic() < deadline:
            self._collect(parting=True)

    def _review(self) -> None:
        if self._devices is not self._pool.devices:
            self._devices = self._pool.devices
            self._scheduler.set_workers(Counter(device.accelerator for device in self._devices))
            self._retrials.review()

    def _dispatch(self, remaining_s: float) -> None:
        for member, device in list(self._pool.idle.items()):
            if job := (
                self._retrials.next_job(device, hurry=False)
                or self._scheduler.next_batch(remaining_s, device.accelerator)
                or self._retrials.next_job(device, hurry=True)
            ):
                self._pool.give(member, job)

    def _collect(self, parting: bool = False) -> None:
        done = [event for back in self._pool.collect(_TICK_S) if (event := self._complete(back))]
        self._review()
        if parting:
            self._retrials.give_up()
        self._save()
        for event in done:
            self._tell(event)
        if time.monotonic() - self._ticked >= _TICK_S:
            self._ticked = time.monotonic()
            self._tell(self._pool.status())

    def _complete(self, back: Returned) -> BatchDone | None:
        job, device, report = back.job, back.device, back.report
        if report and report.health.diagnosis:
            self._pool.quarantine(device, report.health.diagnosis)
            for failure in report.failures:
                self._retrials.disown(_placed(failure, device), device)
            report = None
        if isinstance(job, Retrial):
            self._retrials.complete(job, device, report)
            return None
        assert isinstance(job, Batch)
        self._scheduler.complete(job, report, device.accelerator)
        return self._record(job, device, report) if report else None

    def _record(self, batch: Batch, device: Device, report: Report) -> BatchDone:
        target, where = batch.target, device.running(batch.target)
        self._recorder.count(target, where, report)
        self._retrials.searched(device, report.times.total_s)
        for failure in report.failures:
            self._retrials.submit(_placed(failure, where), where)
        for text in report.health.own_faults:
            self._recorder.note(Incident("own_fault", target.label, text))
        for setting in sorted(report.changed_state):
            self._recorder.note(Incident("process_state", target.kernel.name, setting))
        return BatchDone(target, where, report)

    def _save(self, now: bool = False) -> None:
        self._tell_incidents()
        for stored in self._recorder.save(now):
            self._tell(stored)

    def _tell_incidents(self) -> None:
        for incident in self._pool.take_incidents():
            self._recorder.note(incident)
        for incident in self._recorder.take_incidents():
            self._tell(incident)

    def _tell(self, event: Event) -> None:
        for listener in self._listeners:
            listener(event)


def _placed(failure: Failure, device: Device) -> Failure:
    place = replace(failure.place, accelerator=device.accelerator, unit=device.unit)
    return replace(failure, place=place)
