"""A process for other people's code: under bubblewrap where that works, and always timed.

Nothing that comes back from it is trusted, so it answers in lines of JSON and not by pickle.
"""

import ctypes
import os
import pickle
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from threading import Event
from typing import IO, Any

import psutil

from fuzzer.model.work import Settings
from fuzzer.supervise.breadcrumb import Breadcrumb
from fuzzer.supervise.child import Interrupted, exit_words
from fuzzer.supervise.fork_server import ON_ONE_THREAD, variables
from fuzzer.supervise.messages import Died
from fuzzer.supervise.watchdog import STUCK_S, Watchdog

_POLL_S = 0.1
_MOST_ANSWERED = 2**29  # bytes
_HIDDEN = ("/tmp", "/run", "/var/tmp")  # a socket there would be a way out
_SECRET = re.compile(r"KEY|TOKEN|SECRET|PASSWORD|CREDENTIAL|^RAY_", re.IGNORECASE)
_CACHES = ("HOME", "TMPDIR", "XDG_CACHE_HOME", "TRITON_CACHE_DIR", "TORCH_EXTENSIONS_DIR")
_ISOLATION = ("--unshare-all", "--die-with-parent", "--new-session", "--cap-drop", "ALL")
_ROOT = ("--ro-bind", "/", "/", "--proc", "/proc")


@dataclass(frozen=True)
class Ending:
    lines: list[bytes]  # what it answered
    death: Died | None
    log: str  # the end of what it printed before it took its request


@cache
def has_sandbox() -> bool:
    """bubblewrap may be installed and yet be refused its namespaces, as in many containers."""
    if not shutil.which("bwrap"):
        return False
    trial = ["bwrap", *_ISOLATION, *_ROOT, "--dev", "/dev", "true"]
    return subprocess.run(trial, capture_output=True).returncode == 0


def _wrapped(scratch: str, readable: Iterable[str], has_device: bool) -> list[str]:
    command = ["bwrap", *_ISOLATION, *_ROOT]
    command += ["--dev-bind", "/dev", "/dev"] if has_device else ["--dev", "/dev"]
    command += ["--tmpfs", "/dev/shm"]
    for hidden in filter(os.path.isdir, _HIDDEN):
        command += ["--bind", tempfile.mkdtemp(dir=scratch), hidden]
    own = Path(__file__).resolve().parents[2]  # an editable install is on no path
    needed = {*readable, *sys.path, sys.prefix, sys.base_prefix, str(own)}
    for path in sorted({f(p) for p in needed if p for f in (os.path.abspath, os.path.realpath)}):
        if path.startswith(tuple(f"{hidden}/" for hidden in _HIDDEN)):
            command += ["--ro-bind-try", path, path]
    return [*command, "--bind", scratch, scratch, "--chdir", scratch]


def run_apart(
    module: str,
    request: Any,
    readable: Iterable[str],
    settings: Settings,
    stop: Event,
    most_s: float,
) -> Ending:
    """Runs `python -m module BREADCRUMB ANSWERS`, with the pickled request on its input."""
    with ExitStack() as stack:
        folder = tempfile.TemporaryDirectory(prefix="ulpfuzz-scratch-", ignore_cleanup_errors=True)
        scratch = stack.enter_context(folder)
        asked, crumb, answers, log = (
            stack.enter_context(tempfile.TemporaryFile()) for _ in range(4)
        )
        pickle.dump((request, settings), asked)
        asked.seek(0)
        crumb.truncate(ctypes.sizeof(Breadcrumb))
        fds = crumb.fileno(), answers.fileno()
        command = [sys.executable, "-P", "-m", module, *map(str, fds)]
        if has_sandbox():
            command = _wrapped(scratch, readable, settings.device != "cpu") + command
        own = {name: value for name, value in variables().items() if not _SECRET.search(name)}
        own |= ON_ONE_THREAD | dict.fromkeys(_CACHES, scratch)
        own["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, filter(None, sys.path)))
        process = subprocess.Popen(
            command,
            stdin=asked,
            stdout=log,
            stderr=log,
            cwd=scratch,
            env=own,
            pass_fds=fds,
            start_new_session=True,
        )
        try:
            death = _watch(process, crumb, settings, stop, time.monotonic() + most_s)
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        answers.seek(0)
        log.seek(0)
        *lines, _ = answers.read(_MOST_ANSWERED).split(b"\n")  # the last may have been cut short
        return Ending(lines, death, log.read(2**16).decode(errors="replace").strip()[-2000:])


def _watch(
    process: "subprocess.Popen[bytes]", file: IO[bytes], settings: Settings, stop: Event, end: float
) -> Died | None:
    crumb, calls, watchdog = Breadcrumb(), -1, None
    while True:
        with suppress(subprocess.TimeoutExpired):
            code = process.wait(_POLL_S)
            is_signal = has_sandbox() and code > 128  # bubblewrap passes it on as a shell does
            return Died("crash", exit_words(128 - code if is_signal else code)) if code else None
        if stop.is_set():
            raise Interrupted
        read = os.pread(file.fileno(), ctypes.sizeof(crumb), 0)
        ctypes.memmove(ctypes.addressof(crumb), read, len(read))
        pid, held = _largest(process.pid)
        if 0 < settings.worker_memory_bytes < held:
            return Died("out_of_memory", f"took over {settings.worker_memory_bytes >> 20:,} MiB")
        if crumb.calls != calls or not watchdog:
            limit_s = settings.timeout_s + crumb.extra_s if crumb.calls % 2 else STUCK_S
            calls, watchdog = crumb.calls, Watchdog(crumb.activity, pid, limit_s)
        elif death := watchdog.overdue():
            return death
        if time.monotonic() > end:
            return Died("hang", "no verdict in the time for a solution")


def _largest(root: int) -> tuple[int, int]:
    """The first Python under the root, and the most memory that one process there holds."""
    pid, most = 0, 0
    with suppress(psutil.Error):
        for each in (top := psutil.Process(root), *top.children(recursive=True)):
            memory = each.memory_info()
            most = max(most, memory.rss - getattr(memory, "shared", 0))
            pid = pid or each.pid * (each.name() != "bwrap")
    return pid or root, most
