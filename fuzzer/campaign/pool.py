"""Keeps a worker in every slot, while nodes come and go and devices go bad."""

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
from fuzzer.campaign.workers import SourceLost, Worker, WorkerSource
from fuzzer.model.report import Report
from fuzzer.model.work import Device, Job
from fuzzer.refs.errors import InputError

_SURVEY_EVERY_S = 1
_START_S = 300  # for the first worker
_STRAGGLERS_S = 30  # for the others, once it is there
_STARTS = 3  # failed in a row, after which a slot is refused
_REFUSED_S = 600  # until it gets another try


@dataclass(eq=False)
class PoolWorker:
    slot: Hashable
    worker: Worker
    state: str = "starting"
    device: Device | None = None
    job: Job | None = None
    since: float = 0  # when it was refused


@dataclass(frozen=True)
class Returned:
    job: Job
    device: Device
    report: Report | None  # None if the worker was lost, or is no longer believed


class WorkerPool:
    def __init__(self, source: WorkerSource) -> None:
        self._source = source
        self._members: dict[Hashable, PoolWorker] = {}
        self._inbox: SimpleQueue[tuple[PoolWorker, Future[Any]]] = SimpleQueue()
        self._failed_starts: Counter[Hashable] = Counter()
        self._quarantined: dict[tuple[str, str], Device] = {}
        self._surveyed = -float("inf")
        self._has_started = False
        self.idle: dict[PoolWorker, Device] = {}
        self.busy: set[PoolWorker] = set()
        self.devices: list[Device] = []  # of those at work; a new list after every change
        self._incidents: list[Incident] = []
        self._slots: dict[Hashable, None] = {}
        self.fatal = ""  # why there will be no more workers

    @property
    def may_grow(self) -> bool:
        return self._source.may_grow

    def start(self) -> None:
        """Returns when the workers that are going to start have done so."""
        deadline = time.monotonic() + _START_S
        while True:
            self.refill()
            if self.fatal:
                raise InputError(f"{self.fatal}; start it again")
            list(self.collect(0.1))
            if self.idle:
                deadline = min(deadline, time.monotonic() + _STRAGGLERS_S)
            starting = self.status().workers.get("starting", 0)
            retrying = any(slot not in self._members for slot in self._failed_starts)
            if not (starting or retrying) or time.monotonic() > deadline:
                break
        self._has_started = True
        if self.idle:
            return
        if refusal := next((i for i in self._incidents if i.kind == "refusal"), None):
            raise InputError(f"a worker could not start: {refusal.message}")
        raise InputError(
            f"no worker got a device within {_START_S} s; other jobs may hold them all"
        )

    def refill(self) -> None:
        """Lets go of the slots that have gone, and fills those that are empty."""
        if (now := time.monotonic()) - self._surveyed < _SURVEY_EVERY_S:
            return
        try:
            self._slots = slots = dict.fromkeys(self._source.slots())
        except SourceLost as lost:
            self.fatal = str(lost)
            return
        self._surveyed = now
        for member in list(self._members.values()):
            forgiven = member.state == "refused" and now - member.since > _REFUSED_S
            if forgiven or (member.slot not in slots and member not in self.busy):
                self._dismiss(member)
        self._failed_starts = Counter({s: n for s, n in self._failed_starts.items() if s in slots})
        out = ("quarantined", "refused")
        room = self._source.limit - sum(m.state not in out for m in self._members.values())
        for slot in [slot for slot in slots if slot not in self._members][: max(room, 0)]:
            member = self._members[slot] = PoolWorker(slot, self._source.spawn(slot))
            self._expect(member, member.worker.start())

    def give(self, member: PoolWorker, job: Job) -> None:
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
                elif self._members.get(member.slot) is member:
                    self._started(member, future)

    def quarantine(self, device: Device, reason: str) -> None:
        """Its workers stay where they are, so that no other is given the device."""
        if self.is_quarantined(device):
            return
        self._quarantined[device.node, device.unit] = device
        self._incidents.append(Incident("quarantine", device.label, reason))
        for member in self._members.values():
            if member.device and member.device.is_same(device):
                member.state = "quarantined"
                self.idle.pop(member, None)
                member.worker.interrupt()
        self._recount()

    def take_incidents(self) -> list[Incident]:
        incidents, self._incidents = self._incidents, []
        return incidents

    def is_quarantined(self, device: Device) -> bool:
        return (device.node, device.unit) in self._quarantined

    def status(self) -> Tick:
        states = Counter(member.state for member in self._members.values())
        return Tick(states, len(self._quarantined))

    def expects_workers(self) -> bool:
        """Whether any slot has, or is about to get, a worker that can be used."""
        states = self.status().workers
        vacant = any(slot not in self._members for slot in self._slots)
        return bool(self.devices or states.get("starting") or vacant)

    def interrupt(self) -> None:
        for member in self.busy:
            member.worker.interrupt()

    def close(self) -> None:
        self.interrupt()
        while self._members:
            self._members.popitem()[1].worker.close()

    def _expect(self, member: PoolWorker, future: "Future[Any]") -> None:
        future.add_done_callback(lambda done: self._inbox.put((member, done)))

    def _started(self, member: PoolWorker, future: "Future[Device]") -> None:
        if (error := future.exception()) is None:
            member.device = future.result()
            self._failed_starts.pop(member.slot, 0)
            self._rest(member, member.device)
            self._recount()
            return
        self._failed_starts[member.slot] += 1
        # Later on, the device may only be held for a moment by the worker that has just been lost.
        is_final = isinstance(error, InputError) and not self._has_started
        if not is_final and self._failed_starts[member.slot] < _STARTS:
            self._dismiss(member)
            return
        member.state, member.since = "refused", time.monotonic()
        message = str(error).strip().rpartition("\n")[2]
        if isinstance(error, ConnectionError):
            message += "; is ulpfuzz installed there?"
        self._incidents.append(Incident("refusal", str(member.slot), message))

    def _returned(self, member: PoolWorker, future: "Future[Report]") -> Returned:
        job, device, report = member.job, member.device, None
        assert job and device
        self.busy.remove(member)
        member.job = None
        if member.state == "quarantined":
            pass
        elif error := future.exception():
            if isinstance(error, ConnectionError):
                self._incidents.append(Incident("worker_lost", device.label, str(error)))
            else:
                text = "".join(traceback.format_exception(error))
                self._incidents.append(Incident("own_fault", device.label, text))
            self._dismiss(member)
        else:
            report = future.result()
            self._rest(member, device)
        return Returned(job, device, report)

    def _rest(self, member: PoolWorker, device: Device) -> None:
        if self.is_quarantined(device):
            member.state = "quarantined"
        else:
            member.state, self.idle[member] = "idle", device

    def _dismiss(self, member: PoolWorker) -> None:
        del self._members[member.slot]
        self.idle.pop(member, None)
        member.worker.close()
        self._recount()

    def _recount(self) -> None:
        at_work = (m for m in self._members.values() if m.state in ("idle", "busy"))
        self.devices = [member.device for member in at_work if member.device]
