"""The fork server as its clients see it. It imports torch once, so that a child starts at once.

It is not the one that `multiprocessing` keeps, since a program that calls `check` may use that.
"""

import multiprocessing
import os
import signal
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from multiprocessing import forkserver, resource_tracker
from multiprocessing.process import BaseProcess
from threading import Lock, Thread
from types import ModuleType
from typing import Any

from fuzzer.model.work import Settings
from fuzzer.supervise.template import PRELOAD

# Metal cannot be used in a process that was forked.
CONTEXT: Any = multiprocessing.get_context("spawn" if sys.platform == "darwin" else "forkserver")

# Each takes seconds to import, which every fresh child would pay, and survives a fork.
_FORKABLE = {"paddle", "mindspore"}

# Workers would fight over the cores, and so would idle threads that spin.
ON_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
ON_ONE_THREAD["OMP_WAIT_POLICY"] = "passive"


@contextmanager
def environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Only these are put back: other threads may be reading the rest."""
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


class _Server(forkserver.ForkServer):
    """Starts, and starts again after a kill, in an environment of its own."""

    def __init__(self, template: str, settings: Settings) -> None:
        super().__init__()
        backends = settings.backends
        self.set_forkserver_preload([template])
        # They run on the host. A build for GPUs may open one on import, and spoil it for the rest.
        preload = [f"fuzzer.backends.{name}" for name in backends if _FORKABLE.issuperset(backends)]
        # Not for users' kernels: it imports Triton, before a file can set TRITON_INTERPRET.
        preload += ["torch._dynamo"] * ("compile" in backends)
        preload += ["fuzzer.api.checking", "fuzzer.api.ops"] * settings.has_users_kernels
        self._variables = {
            PRELOAD: " ".join(preload),
            # It is `python -c`, which would import a `random.py` or `fuzzer.py` of the user's from
            # the working folder, and would miss what this process has added to its path.
            "PYTHONPATH": os.pathsep.join(sys.path),
            "PYTHONSAFEPATH": "1",
            "HYPOTHESIS_NO_PLUGINS": "1",  # they are for test suites, and take long to import
            **ON_ONE_THREAD,
        }

    def ensure_running(self) -> None:
        resource_tracker.ensure_running()  # starting it would unblock the signal
        # Until the server has its own handler, Ctrl-C would have it print a traceback.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        try:
            with environment(self._variables):
                super().ensure_running()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)


class _Borrowed(forkserver.ForkServer):
    """That of another process on this machine."""

    def __init__(self, state: dict[str, Any]) -> None:
        super().__init__()
        vars(self).update(state, _forkserver_alive_fd=os.open(os.devnull, os.O_WRONLY))

    def ensure_running(self) -> None:
        pass


_servers: list[forkserver.ForkServer] = []  # at most one
_starting = Lock()
os.register_at_fork(after_in_child=_servers.clear)


def lend() -> dict[str, Any]:
    """What another process needs in order to `borrow` this one's server. Empty if there is none."""
    state = {name: value for server in _servers for name, value in vars(server).items()}
    wanted = {name: state.get(name) for name in ("_forkserver_address", "_forkserver_authkey")}
    return wanted if wanted["_forkserver_address"] else {}


def borrow(state: dict[str, Any]) -> None:
    _servers[:] = [_Borrowed(state)] if state else []


def start(process: BaseProcess, template: str, settings: Settings) -> None:
    """The first call chooses the template. A child imports for itself whatever that lacks."""

    def connect(fds: Sequence[int]) -> tuple[int, int]:
        if _servers:
            try:
                return _servers[0].connect_to_new_process(fds)
            except OSError:  # it has just been killed, or its owner has, or its socket is gone
                Thread(target=_reap, args=_servers[:], daemon=True).start()
        _servers[:] = [_Server(template, settings)]
        return _servers[0].connect_to_new_process(fds)

    with _starting:
        usual, forkserver.connect_to_new_process = forkserver.connect_to_new_process, connect
        # multiprocessing would run the main script again in each child: Ray's worker, or the
        # user's own program.
        main, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
        try:
            process.start()
        finally:
            sys.modules["__main__"], forkserver.connect_to_new_process = main, usual


def _reap(server: Any) -> None:
    """One that is still running ends after its last child."""
    with suppress(OSError):
        server._stop()


def variables() -> dict[str, str]:
    """For a child: this process's, and not those that the server was given."""
    with _starting:
        return dict(os.environ)
