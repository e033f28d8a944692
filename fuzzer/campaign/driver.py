"""The campaign's loop. It prints nothing: listeners get its events."""

import math
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

from fuzzer.campaign.crew import Crew, Returned
from fuzzer.campaign.events import BatchDone, Event, Incident, Listener
from fuzzer.campaign.recorder import Recorder
from fuzzer.campaign.retrials import Retrials
from fuzzer.campaign.schedule import Budget, Scheduler
from fuzzer.model.failure import Failure
from fuzzer.model.work import Batch, Report, Retrial, Station

_TICK_S = 0.2
_OVERTIME_S = 300  # for the last batches and second opinions, once the time is up
_PARTING_S = 5  # for interrupted workers to hand over what they have
_DESERTED_S = 600  # how long a budget of cases alone waits for a node to join


class Driver:
    def __init__(
        self,
        crew: Crew,
        scheduler: Scheduler,
        recorder: Recorder,
        listeners: Sequence[Listener],
        should_stop: Callable[[], bool],
    ) -> None:
        self._crew, self._scheduler, self._recorder = crew, scheduler, recorder
        self._listeners, self._should_stop = listeners, should_stop
        self._retrials = Retrials(crew, scheduler, recorder)
        self._stations: list[Station] | None = None
        self._ticked = -math.inf
        self._staffed = time.monotonic()

    def run(self, budget: Budget) -> str:
        """Says how it ended: "finished", "interrupted", or "stranded" without workers or storage.

        Either way, all that was found is saved.
        """
        state = "interrupted"
        try:
            self._save(now=True)
            state = self._search(budget)
            if self._crew.busy:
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
        patience_s = 0 if not self._crew.may_grow else _DESERTED_S if has_end else math.inf
        while not self._should_stop():
            now = time.monotonic()
            if self._recorder.writer.fatal:
                return "stranded"
            if now < deadline:
                self._crew.refill()
            self._review()
            self._dispatch(deadline - now)
            if now > deadline + _OVERTIME_S:
                return "finished"
            if not self._crew.busy and (self._crew.idle or now >= deadline):
                return "finished"
            if self._crew.stations or self._crew.has_hope():
                self._staffed = now
            elif now - self._staffed > patience_s:
                return "stranded"
            self._collect()
        return "interrupted"

    def _part(self) -> None:
        self._crew.interrupt()
        self._retrials.give_up()
        self._save(now=True)  # `ray job stop` kills after three seconds
        deadline = time.monotonic() + _PARTING_S
        while self._crew.busy and time.monotonic() < deadline:
            self._collect(parting=True)

    def _review(self) -> None:
        if self._stations is not self._crew.stations:
            self._stations = self._crew.stations
            self._scheduler.staff(Counter(station.accelerator for station in self._stations))
            self._retrials.review()

    def _dispatch(self, remaining_s: float) -> None:
        for member, station in list(self._crew.idle.items()):
            if job := (
                self._retrials.next_job(station, hurry=False)
                or self._scheduler.next_batch(remaining_s, station.accelerator)
                or self._retrials.next_job(station, hurry=True)
            ):
                self._crew.give(member, job)

    def _collect(self, parting: bool = False) -> None:
        done = [event for back in self._crew.collect(_TICK_S) if (event := self._settle(back))]
        self._review()
        if parting:
            self._retrials.give_up()
        self._save()
        for event in done:
            self._tell(event)
        if time.monotonic() - self._ticked >= _TICK_S:
            self._ticked = time.monotonic()
            self._tell(self._crew.headcount())

    def _settle(self, back: Returned) -> BatchDone | None:
        job, station, report = back.job, back.station, back.report
        if report and report.ailment:
            self._crew.quarantine(station, report.ailment)
            for failure in report.failures:
                self._retrials.disown(_placed(failure, station), station)
            report = None
        if isinstance(job, Retrial):
            self._retrials.settle(job, station, report)
            return None
        self._scheduler.settle(job, report, station.accelerator)
        return self._record(job, station, report) if report else None

    def _record(self, batch: Batch, station: Station, report: Report) -> BatchDone:
        target, where = batch.target, station.running(batch.target)
        self._recorder.count(target, where, report)
        self._retrials.searched(station, report.seconds)
        for failure in report.failures:
            self._retrials.submit(_placed(failure, where), where)
        self._crew.incidents += [
            Incident("own_fault", target.label, text) for text in report.troubles
        ]
        for setting in sorted(report.changed_state):
            incident = Incident("process_state", target.kernel.name, setting)
            if incident not in self._recorder.incidents[incident.kind]:
                self._crew.incidents.append(incident)
        return BatchDone(target, where, report)

    def _save(self, now: bool = False) -> None:
        self._tell_incidents()
        for stored in self._recorder.save(now):
            self._tell(stored)

    def _tell_incidents(self) -> None:
        incidents, errors = self._crew.incidents, self._recorder.writer.errors
        while errors:
            incidents.append(Incident("storage", "", errors.pop(0)))
        while incidents:
            self._recorder.note(incident := incidents.pop(0))
            self._tell(incident)

    def _tell(self, event: Event) -> None:
        for listener in self._listeners:
            listener(event)


def _placed(failure: Failure, station: Station) -> Failure:
    place = replace(failure.place, accelerator=station.accelerator, unit=station.unit)
    return replace(failure, place=place)
