"""A child process as its supervisor sees it."""

import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from multiprocessing.connection import Connection
from threading import Event, Lock
from types import ModuleType
from typing import Any

import psutil

from fuzzer.model.work import Settings
from fuzzer.supervise.breadcrumb import Breadcrumb
from fuzzer.supervise.messages import Broke, Died, Done, Refused
from fuzzer.supervise.template import IMPORT_VARIABLES, set_variables, start_server
from fuzzer.supervise.watchdog import STUCK_S, Watchdog

_POLL_S = 0.05
_FROZEN_S = 1
_GRACE_S = 2  # for a child that is asked to stop to hand over what it has
_SIGNAL_NAMES = {number.value: number.name for number in signal.Signals}

_context = multiprocessing.get_context("forkserver")
_starting = Lock()


class Interrupted(Exception):
    """The child was asked to stop, did not, and has been ended."""


def _main(
    pipe: Connection, breadcrumb: Breadcrumb, settings: Settings, variables: dict[str, str | None]
) -> None:
    from fuzzer.supervise.serve import serve  # only the child needs torch

    set_variables(variables)  # the server's own are not for the programs that a kernel starts
    serve(pipe, breadcrumb, settings)


class Child:
    def __init__(self, settings: Settings, stop: Event, template: str) -> None:
        self._stop, self._memory_bytes = stop, settings.worker_memory_bytes
        self._weighed = time.monotonic()
        self._pipe, theirs = _context.Pipe()
        self.breadcrumb: Breadcrumb = _context.RawValue(Breadcrumb)
        with _starting:
            start_server(template, settings.backends, settings.may_compile)
            variables = {name: os.environ.get(name) for name in IMPORT_VARIABLES}
            arguments = theirs, self.breadcrumb, settings, variables
            self._process = _context.Process(target=_main, args=arguments)
            # multiprocessing would run the main script again in each child: Ray's worker, or the
            # user's own program.
            main, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
            try:
                self._process.start()
            finally:
                sys.modules["__main__"] = main
        theirs.close()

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
            if self._pipe.poll(_POLL_S):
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
