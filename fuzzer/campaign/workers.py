"""Workers as the driver sees them, and those that need no Ray."""

from collections.abc import Hashable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Any, Protocol

import psutil

from fuzzer.model.report import Report
from fuzzer.model.work import Device, Job, Settings
from fuzzer.refs.errors import InputError
from fuzzer.supervise.supervisor import Supervisor

_GIB = 2**30


class SourceLost(InputError):
    """It will give no more workers, and those that it gave are as good as gone."""


class Worker(Protocol):
    """Its futures fail with `ConnectionError` once it is gone."""

    def start(self) -> "Future[Device]": ...

    def submit(self, job: Job) -> "Future[Report]": ...

    def interrupt(self) -> None:
        """Has the running job return soon, with what it has found."""

    def close(self) -> None: ...


class WorkerSource(Protocol):
    limit: int  # on the workers at any one time
    may_grow: bool  # machines can join

    def slots(self) -> Sequence[Hashable]:
        """The places for workers that there are now, best first. Each prints as its name.

        May raise `SourceLost`.
        """

    def spawn(self, slot: Any) -> Worker: ...


def with_memory_share(settings: Settings, node_bytes: float, neighbours: int) -> Settings:
    """Unless the user has set a limit. It must bite before the node's own guard ends the worker."""
    share = min(max(0.7 * node_bytes / neighbours, 2 * _GIB), 16 * _GIB)
    limit = settings.worker_memory_bytes or int(share) + 4 * settings.case_memory_bytes
    return replace(settings, worker_memory_bytes=limit)


class LocalWorker:
    """A supervisor on a thread of this process."""

    def __init__(self, settings: Settings) -> None:
        self._supervisor = Supervisor(settings)
        self._thread = ThreadPoolExecutor(1)

    def start(self) -> "Future[Device]":
        return self._thread.submit(self._supervisor.start)

    def submit(self, job: Job) -> "Future[Report]":
        return self._thread.submit(self._supervisor.run, job)

    def interrupt(self) -> None:
        self._supervisor.interrupt()

    def close(self) -> None:
        self._supervisor.interrupt()
        self._thread.shutdown()
        self._supervisor.close()


class LocalWorkers:
    may_grow = False

    def __init__(self, settings: Settings, devices: Sequence[str], count: int) -> None:
        self.limit = count
        self._settings = with_memory_share(settings, psutil.virtual_memory().total, count)
        dealt = (devices[i % len(devices)] for i in range(count))
        self._devices = {f"worker {i} on {device}": device for i, device in enumerate(dealt, 1)}

    def slots(self) -> list[str]:
        return list(self._devices)

    def spawn(self, slot: str) -> Worker:
        return LocalWorker(replace(self._settings, device=self._devices[slot]))
