"""Copies of this process, for kernels that no other process could load: closures and lambdas."""

import contextvars
import faulthandler
import mmap
import os
import resource
import signal
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from ctypes import sizeof
from dataclasses import replace
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any, NoReturn

import psutil
import torch

from fuzzer.execute.devices import is_out_of_memory
from fuzzer.supervise.child import exit_words
from fuzzer.supervise.lifeline import end_with
from fuzzer.supervise.messages import Broke, Died
from fuzzer.supervise.supervisor import OwnFault
from fuzzer.supervise.watchdog import Activity, Watchdog, sample

ASLEEP = ", asleep"
"""Ends the detail of a hang that used no processor."""

_POLL_S = 0.05


class Fork:
    """Gives `answer(request)` as computed in a copy of this process as it is now."""

    def __init__(self, answer: Callable[[Any], Any], leads: bool = True) -> None:
        """One that `leads` takes all that it has started with it when it is closed."""
        self._pipe, theirs = Pipe()
        self._leads = leads
        self._activity = Activity.from_buffer(mmap.mmap(-1, sizeof(Activity)))
        lifeline, self._lifeline = Pipe(duplex=False)
        self._pid = os.fork()
        if not self._pid:
            self._pipe.close()
            self._lifeline.close()
            _serve(theirs, answer, self._activity, lifeline, leads)
        theirs.close()
        lifeline.close()
        if leads:
            with suppress(ProcessLookupError):
                os.setpgid(self._pid, self._pid)

    def ask(self, request: Any, timeout_s: float) -> Any:
        """The answer, or `Died`, after which the copy is closed."""
        watchdog = Watchdog(self._activity, self._pid, timeout_s)
        try:
            self._pipe.send(request)
            while not self._pipe.poll(_POLL_S):
                if death := watchdog.overdue():
                    is_asleep = death.kind == "hang" and not self._is_busy()
                    self.close()
                    return replace(death, detail=death.detail + ASLEEP * is_asleep)
            answer = self._pipe.recv()
        except (EOFError, OSError):
            return Died("crash", exit_words(self.close()))
        if isinstance(answer, Broke):
            self.close()
            raise OwnFault(answer.traceback)
        return answer

    def _is_busy(self) -> bool:
        threads = (psutil.Process(thread.id) for thread in psutil.Process(self._pid).threads())
        with suppress(psutil.Error):
            return any(thread.status() == psutil.STATUS_RUNNING for thread in threads)
        return True

    def close(self) -> int:
        """Returns its exit code."""
        if self._pipe.closed:
            return 0
        self._pipe.close()
        with suppress(ProcessLookupError):
            (os.killpg if self._leads else os.kill)(self._pid, signal.SIGKILL)
        status = os.waitpid(self._pid, 0)[1]
        self._lifeline.close()
        return os.waitstatus_to_exitcode(status)


def _serve(
    pipe: Connection,
    answer: Callable[[Any], Any],
    activity: Activity,
    lifeline: Connection,
    leads: bool,
) -> NoReturn:
    try:
        if leads:
            os.setpgid(0, 0)
        end_with(lifeline.fileno(), whole_group=leads)
        faulthandler.disable()  # pytest's would print a crash that is being handled
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        nowhere = os.open(os.devnull, os.O_RDWR)
        for stream in range(3):
            os.dup2(nowhere, stream)
        torch.default_generator.seed()
        # OpenMP's pool is not copied, and this thread would wait for it. A new one makes its own.
        arguments = _answer_all, pipe, answer
        threading.Thread(target=contextvars.copy_context().run, args=arguments).start()
        sample(activity)
    finally:
        os._exit(0)  # the original's exit handlers and open files are not this copy's to touch


def _answer_all(pipe: Connection, answer: Callable[[Any], Any]) -> NoReturn:
    try:
        torch.set_num_threads(1)  # as in the original, unless a case says otherwise
        while True:
            pipe.send(answer(pipe.recv()))
    except Exception as error:  # `answer` catches the kernel's own
        if not is_out_of_memory(error):
            pipe.send(Broke(traceback.format_exc()))
    finally:
        os._exit(0)
