"""Keeps a worker in every seat of a pool, while nodes come and go and devices go bad."""

import time
import traceback
from collections import Counter
from collections.abc import Hashable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from queue import Empty, SimpleQueue
from typing import Any

from fuzzer.campaign.events import Incident, Tick
from fuzzer.campaign.pool import Pool, Worker
from fuzzer.model.work import Job, Report, Station
from fuzzer.refs.errors import InputError

_SURVEY_EVERY_S = 1
_START_S = 300  # for the first worker
_STRAGGLERS_S = 30  # for the others, once it is there
_STARTS = 3  # failed in a row, after which a seat is refused
_REFUSED_S = 600  # until it gets another try


@dataclass(eq=False)
class Member:
    seat: Hashable
    worker: Worker
    state: str = "starting"
    station: Station | None = None
    job: Job | None = None
    since: float = 0  # when it was refused


@dataclass(frozen=True)
class Returned:
    job: Job
    station: Station
    report: Report | None  # None if the worker was lost, or is no longer believed


class Crew:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._members: dict[Hashable, Member] = {}
        self._inbox: SimpleQueue[tuple[Member, Future[Any]]] = SimpleQueue()
        self._failed_starts: Counter[Hashable] = Counter()
        self._quarantined: dict[tuple[str, str], Station] = {}
        self._surveyed = -float("inf")
        self._mustered = False
        self.idle: dict[Member, Station] = {}
        self.busy: set[Member] = set()
        self.stations: list[Station] = []  # of those at work; a new list after every change
        self.incidents: list[Incident] = []  # for the driver to take

    @property
    def may_grow(self) -> bool:
        return self._pool.may_grow

    def muster(self) -> None:
        """Returns when the workers that are going to start have done so."""
        deadline = time.monotonic() + _START_S
        while True:
            self.refill()
            list(self.collect(0.1))
            if self.idle:
                deadline = min(deadline, time.monotonic() + _STRAGGLERS_S)
            starting = self.headcount().workers.get("starting", 0)
            retrying = any(seat not in self._members for seat in self._failed_starts)
            if not (starting or retrying) or time.monotonic() > deadline:
                break
        self._mustered = True
        if self.idle:
            return
        if refusal := next((i for i in self.incidents if i.kind == "refusal"), None):
            raise InputError(f"a worker could not start: {refusal.message}")
        raise InputError(
            f"no worker got a device within {_START_S} s; other jobs may hold them all"
        )

    def refill(self) -> None:
        """Lets go of the seats that have gone, and fills those that are empty."""
        if (now := time.monotonic()) - self._surveyed < _SURVEY_EVERY_S:
            return
        self._surveyed, seats = now, dict.fromkeys(self._pool.seats())
        for member in list(self._members.values()):
            forgiven = member.state == "refused" and now - member.since > _REFUSED_S
            if forgiven or (member.seat not in seats and member not in self.busy):
                self._dismiss(member)
        self._failed_starts = Counter({s: n for s, n in self._failed_starts.items() if s in seats})
        out = ("quarantined", "refused")
        room = self._pool.limit - sum(m.state not in out for m in self._members.values())
        for seat in [seat for seat in seats if seat not in self._members][: max(room, 0)]:
            member = self._members[seat] = Member(seat, self._pool.hire(seat))
            self._expect(member, member.worker.start())

    def give(self, member: Member, job: Job) -> None:
        del self.idle[member]
        self.busy.add(member)
        member.state, member.job = "busy", job
        self._expect(member, member.worker.submit(job))

    def collect(self, timeout_s: float) -> Iterator[Returned]:
        """All that has come back, after waiting for the first."""
        with suppress(Empty):
            while True:
                member, future = self._inbox.get(timeout=timeout_s)
                timeout_s = 0
                if member in self.busy:
                    yield self._returned(member, future)
                elif self._members.get(member.seat) is member:
                    self._started(member, future)

    def quarantine(self, station: Station, reason: str) -> None:
        """Its workers stay where they are, so that no other is given the device."""
        if self.is_quarantined(station):
            return
        self._quarantined[station.node, station.unit] = station
        self.incidents.append(Incident("quarantine", station.label, reason))
        for member in self._members.values():
            if member.station and member.station.shares_device_with(station):
                member.state = "quarantined"
                self.idle.pop(member, None)
                member.worker.interrupt()
        self._recount()

    def is_quarantined(self, station: Station) -> bool:
        return (station.node, station.unit) in self._quarantined

    def headcount(self) -> Tick:
        states = Counter(member.state for member in self._members.values())
        return Tick(states, len(self._quarantined))

    def has_hope(self) -> bool:
        """Whether any seat has, or is about to get, a worker that can be used."""
        states = self.headcount().workers
        vacant = any(seat not in self._members for seat in self._pool.seats())
        return bool(self.stations or states.get("starting") or vacant)

    def interrupt(self) -> None:
        for member in self.busy:
            member.worker.interrupt()

    def close(self) -> None:
        self.interrupt()
        while self._members:
            self._members.popitem()[1].worker.close()

    def _expect(self, member: Member, future: "Future[Any]") -> None:
        future.add_done_callback(lambda done: self._inbox.put((member, done)))

    def _started(self, member: Member, future: "Future[Station]") -> None:
        if (error := future.exception()) is None:
            member.station = future.result()
            self._failed_starts.pop(member.seat, 0)
            self._rest(member, member.station)
            self._recount()
            return
        self._failed_starts[member.seat] += 1
        # Later on, the device may only be held for a moment by the worker that has just been lost.
        is_final = isinstance(error, InputError) and not self._mustered
        if not is_final and self._failed_starts[member.seat] < _STARTS:
            self._dismiss(member)
            return
        member.state, member.since = "refused", time.monotonic()
        message = str(error).strip().rpartition("\n")[2]
        if isinstance(error, ConnectionError):
            message += "; is ulpfuzz installed there?"
        self.incidents.append(Incident("refusal", str(member.seat), message))

    def _returned(self, member: Member, future: "Future[Report]") -> Returned:
        job, station, report = member.job, member.station, None
        assert job and station
        self.busy.remove(member)
        member.job = None
        if member.state == "quarantined":
            pass
        elif error := future.exception():
            if isinstance(error, ConnectionError):
                self.incidents.append(Incident("worker_lost", station.label, str(error)))
            else:
                text = "".join(traceback.format_exception(error))
                self.incidents.append(Incident("own_fault", station.label, text))
            self._dismiss(member)
        else:
            report = future.result()
            self._rest(member, station)
        return Returned(job, station, report)

    def _rest(self, member: Member, station: Station) -> None:
        if self.is_quarantined(station):
            member.state = "quarantined"
        else:
            member.state, self.idle[member] = "idle", station

    def _dismiss(self, member: Member) -> None:
        del self._members[member.seat]
        self.idle.pop(member, None)
        member.worker.close()
        self._recount()

    def _recount(self) -> None:
        at_work = (m for m in self._members.values() if m.state in ("idle", "busy"))
        self.stations = [member.station for member in at_work if member.station]
