"""Calls that need Ray's head. Without one they never return, so a thread of their own makes them.

Ray would end the driver after a minute of that, with the exit status of a finding.
"""

import os
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from queue import SimpleQueue
from threading import Thread
from typing import Any, TypeVar

from fuzzer.campaign.workers import SourceLost

T = TypeVar("T")

_PATIENCE = "RAY_gcs_rpc_server_reconnect_timeout_s"
_LAST_CHANCE_S = 1  # it may be this process that has stood still
_PARTING_S = 10

INLINE = dict.fromkeys(
    ("RAY_max_direct_call_object_size", "RAY_task_rpc_inlined_bytes_limit"), str(2**28)
)
"""Keeps jobs and reports out of the head's object store: to touch a dead one ends the driver."""

FOR_THE_DRIVER = {_PATIENCE: str(2**24), **INLINE}
"""Ray reads these when it starts."""


class Head:
    def __init__(self) -> None:
        self._patience_s = float(os.environ.get(_PATIENCE) or 60)
        self._calls: SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = SimpleQueue()
        self._running: tuple[float, Future[Any]] | None = None  # and since when
        self._is_lost = False
        Thread(target=self._serve, daemon=True).start()

    def submit(self, call: Callable[[], T]) -> "Future[T]":
        self._calls.put((call, future := Future[T]()))
        return future

    def call(self, call: Callable[[], T]) -> T:
        future = self.submit(call)
        while not (self._is_lost or wait([future], 0.2).done):
            self.require()
        self.require()
        return future.result()

    def answers(self, call: Callable[[], object]) -> bool:
        """Within a few seconds, and to all that was submitted before."""
        self._is_lost = self._is_lost or not wait([self.submit(call)], _PARTING_S).done
        return not self._is_lost

    def require(self) -> None:
        """Raises `SourceLost` once a call has had no answer for as long as Ray would wait."""
        running = self._running
        if not self._is_lost and running and time.monotonic() - running[0] > self._patience_s:
            self._is_lost = not wait([running[1]], _LAST_CHANCE_S).done
        if self._is_lost:
            raise SourceLost(f"Ray's head has not answered for {self._patience_s:g} s")

    def _serve(self) -> None:
        while True:
            call, future = self._calls.get()
            self._running = time.monotonic(), future
            try:
                future.set_result(call())
            except Exception as error:
                future.set_exception(error)
            self._running = None
