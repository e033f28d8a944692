"""Workers, as the driver sees them, and those that need no Ray."""

from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Protocol

from fuzzer.model.work import Batch, Report, Settings
from fuzzer.supervise.supervisor import Supervisor


class Worker(Protocol):
    device: str

    def start(self) -> "Future[None]": ...

    def submit(self, batch: Batch) -> "Future[Report]": ...

    def interrupt(self) -> None:
        """Has the running batch return soon, with what it has found."""

    def close(self) -> None: ...


class LocalWorker:
    """A supervisor on a thread of this process."""

    def __init__(self, settings: Settings, device: str) -> None:
        self.device = device
        self._supervisor = Supervisor(replace(settings, device=device))
        self._thread = ThreadPoolExecutor(1)

    def start(self) -> "Future[None]":
        return self._thread.submit(self._supervisor.start)

    def submit(self, batch: Batch) -> "Future[Report]":
        return self._thread.submit(self._supervisor.run, batch)

    def interrupt(self) -> None:
        self._supervisor.interrupt()

    def close(self) -> None:
        self._supervisor.interrupt()
        self._thread.shutdown()
        self._supervisor.close()
