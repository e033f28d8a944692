"""Copies of this process, for kernels that no other process could load: closures and lambdas."""

import faulthandler
import os
import resource
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any, NoReturn

import psutil
import torch

from fuzzer.supervise.child import STUCK_S, exit_words, is_compiling
from fuzzer.supervise.messages import Died

ASLEEP = ", asleep"
"""Ends the detail of a hang that used no processor."""

_POLL_S = 0.05


class Fork:
    """Gives `answer(request)` as computed in a copy of this process as it is now."""

    def __init__(self, answer: Callable[[Any], Any], leads: bool = True) -> None:
        """One that `leads` takes all that it has started with it when it is closed."""
        self._pipe, theirs = Pipe()
        self._leads = leads
        self._pid = os.fork()
        if not self._pid:
            self._pipe.close()
            _serve(theirs, answer)
        theirs.close()
        if leads:
            with suppress(ProcessLookupError):
                os.setpgid(self._pid, self._pid)

    def ask(self, request: Any, timeout_s: float) -> Any:
        """The answer, or `Died`, after which the copy is closed."""
        began = since = time.monotonic()
        try:
            self._pipe.send(request)
            while not self._pipe.poll(_POLL_S):
                now = time.monotonic()
                if now - since > timeout_s / 2 and now - began < STUCK_S:
                    since = now if is_compiling(self._pid) else since
                if now - since > timeout_s:
                    busy = psutil.Process(self._pid).status() == psutil.STATUS_RUNNING
                    self.close()
                    return Died("hang", f"no return within {timeout_s:g} s{'' if busy else ASLEEP}")
            return self._pipe.recv()
        except (EOFError, OSError):
            return Died("crash", exit_words(self.close()))

    def close(self) -> int:
        """Returns its exit code."""
        if self._pipe.closed:
            return 0
        self._pipe.close()
        with suppress(ProcessLookupError):
            (os.killpg if self._leads else os.kill)(self._pid, signal.SIGKILL)
        return os.waitstatus_to_exitcode(os.waitpid(self._pid, 0)[1])


def _serve(pipe: Connection, answer: Callable[[Any], Any]) -> NoReturn:
    try:
        faulthandler.disable()  # pytest's would print a crash that is being handled
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        nowhere = os.open(os.devnull, os.O_RDWR)
        for stream in range(3):
            os.dup2(nowhere, stream)
        torch.set_num_threads(1)  # OpenMP's threads are not copied, and it would wait for them
        torch.default_generator.seed()
        while True:
            request = pipe.recv()
            signal.alarm(2 * STUCK_S)  # or a hang would outlive an original that is killed
            pipe.send(answer(request))
            signal.alarm(0)
    finally:
        os._exit(0)  # the original's exit handlers and open files are not this copy's to touch
