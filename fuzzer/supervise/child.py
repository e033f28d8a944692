"""A child process as its supervisor sees it."""

import os
import signal
import time
from collections.abc import Iterator
from contextlib import suppress
from multiprocessing.connection import Connection
from threading import Event
from typing import Any

import psutil

from fuzzer.model.work import Settings
from fuzzer.refs.errors import InputError
from fuzzer.supervise import fork_server
from fuzzer.supervise.breadcrumb import Breadcrumb
from fuzzer.supervise.messages import Broke, Died, Done, Refused
from fuzzer.supervise.private_names import require_private_names
from fuzzer.supervise.watchdog import STUCK_S, Watchdog

_POLL_S = 0.05
_FROZEN_S = 1
_GRACE_S = 2  # for a child that is asked to stop to hand over what it has
_SIGNAL_NAMES = {number.value: number.name for number in signal.Signals}


class Interrupted(Exception):
    """The child was asked to stop, did not, and has been ended."""


def _main(
    pipe: Connection, breadcrumb: Breadcrumb, settings: Settings, variables: dict[str, str]
) -> None:
    os.environ.clear()
    # By default JAX takes three quarters of a GPU, and the next process finds no room.
    os.environ.update({"XLA_PYTHON_CLIENT_PREALLOCATE": "false"} | variables)
    try:
        require_private_names()
    except InputError as error:
        pipe.send(Refused(str(error), ""))
        return
    from fuzzer.supervise.serve import serve  # only the child needs torch

    serve(pipe, breadcrumb, settings)


class Child:
    def __init__(self, settings: Settings, stop: Event, template: str) -> None:
        self._stop, self._memory_bytes = stop, settings.worker_memory_bytes
        self._weighed = time.monotonic()
        self._pipe, theirs = fork_server.CONTEXT.Pipe()
        self.breadcrumb: Breadcrumb = fork_server.CONTEXT.RawValue(Breadcrumb)
        arguments = theirs, self.breadcrumb, settings, fork_server.variables()
        for is_last in (False, True):
            self._process = fork_server.CONTEXT.Process(target=_main, args=arguments)
            try:
                fork_server.start(self._process, template, settings)
                break
            except (EOFError, ConnectionError):  # the server was killed before it answered
                if stop.is_set():
                    raise Interrupted from None
                if is_last:
                    raise
        theirs.close()
        self._cold_call, self._cold_extra_s = 0, 0.0
        self.cold_s: float | None = None  # what the cold call took, once it has returned

    def expect_cold_call(self, extra_s: float) -> None:
        """The next call may take so much longer than the timeout."""
        self._cold_call, self._cold_extra_s, self.cold_s = self.breadcrumb.calls + 1, extra_s, None

    def send(self, message: Any) -> None:
        with suppress(OSError):  # `replies` will tell how it died
            self._pipe.send(message)

    def replies(self, timeout_s: float) -> Iterator[Any]:
        """Up to the one that ends the request. `timeout_s` is for one call of a kernel."""
        while True:
            reply = self._receive(timeout_s)
            yield reply
            if isinstance(reply, Done | Refused | Broke | Died):
                return

    def close(self) -> None:
        if not self._pipe.closed:
            self._process.kill()
            assert self._process.pid
            with suppress(ProcessLookupError, PermissionError):  # none is left in its group
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.join(_GRACE_S)  # one that is stuck in a device's driver never ends
            self._pipe.close()

    def _receive(self, timeout_s: float) -> Any:
        calls, watchdog = self.breadcrumb.calls, self._watchdog(timeout_s)
        while True:
            if self._stop.is_set() and not self.breadcrumb.stop:
                self.breadcrumb.stop, self._stopped = True, time.monotonic()
            if self._is_too_large():
                self.close()
                return Died("out_of_memory", f"took over {self._memory_bytes >> 20:,} MiB")
            polled = time.monotonic()
            has_reply = self._pipe.poll(_POLL_S)
            if self.cold_s is None and self.breadcrumb.calls > self._cold_call > 0:
                self.cold_s = watchdog.elapsed_s if calls == self._cold_call else 0
            if has_reply:
                try:
                    return self._pipe.recv()
                except (EOFError, OSError):
                    return self._death()
            now = time.monotonic()
            if now - polled > _FROZEN_S:  # the whole machine stood still, as in a live migration
                watchdog.excuse(now - polled)
            if not self._process.is_alive() and not self._pipe.poll():
                return self._death()  # a process that it started holds the pipe open
            if self.breadcrumb.stop and now - self._stopped > _GRACE_S:
                self.close()
                raise Interrupted
            if self.breadcrumb.calls != calls:
                calls, watchdog = self.breadcrumb.calls, self._watchdog(timeout_s)
            elif death := watchdog.overdue():
                self.close()
                return death

    def _watchdog(self, timeout_s: float) -> Watchdog:
        crumb = self.breadcrumb
        limit_s = timeout_s + crumb.extra_s if crumb.calls % 2 else STUCK_S
        limit_s += self._cold_extra_s * (crumb.calls == self._cold_call)
        return Watchdog(crumb.activity, self._process.pid, limit_s)

    def _is_too_large(self) -> bool:
        if not self._memory_bytes or time.monotonic() - self._weighed < _POLL_S:
            return False
        self._weighed = time.monotonic()
        with suppress(psutil.Error):
            memory = psutil.Process(self._process.pid).memory_info()
            return bool(memory.rss - getattr(memory, "shared", 0) > self._memory_bytes)
        return False

    def _death(self) -> Died:
        self._process.join(_GRACE_S)
        self.close()
        return Died("crash", exit_words(self._process.exitcode or 0))


def exit_words(code: int) -> str:
    return f"exit status {code}" if code >= 0 else _SIGNAL_NAMES.get(-code, f"signal {-code}")
