"""Runs the command as a process of its own, and watches what it starts."""

import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import psutil
import pyarrow.parquet as pq
import pytest

ULPFUZZ = (sys.executable, "-P", "-m", "fuzzer")
PATIENCE_S = 300  # only a test that is failing waits this long
LOG_IMPORTS = {"PYTHONPROFILEIMPORTTIME": "1"}  # every Python process inherits it

_IMPORT = re.compile(r"^import time:.*\|\s*(\w+).*\n", re.MULTILINE)


@dataclass(frozen=True)
class Result:
    status: int
    stdout: str
    stderr: str
    imported: frozenset = frozenset()  # top-level names, under LOG_IMPORTS

    def assert_refused(self, *words):
        assert (self.status, self.stdout) == (2, ""), self.stderr
        line, *others = self.stderr.splitlines()
        assert not others, self.stderr
        assert line.startswith("ulpfuzz: ")
        assert "; " in line, "it names no way out"
        for word in words:
            assert word in line


def missing(what):
    """Skips the test, except in CI, which must run them all."""
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"needs {what}")


def require(*programs):
    for program in programs:
        if not shutil.which(program):
            missing(program)


def require_library(name):
    if not find_spec(name):
        missing(name)


def eventually(condition, what):
    deadline = time.monotonic() + PATIENCE_S
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.05)
    return value


def is_running(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def rows(folder, table):
    """As any other reader of Parquet sees them."""
    return pq.read_table(Path(folder, table)).to_pylist()


def _default_signals():
    """Under nohup or in a script's background, a command would inherit ignoring these."""
    for number in (signal.SIGHUP, signal.SIGINT):
        signal.signal(number, signal.SIG_DFL)


class Command:
    """In a session of its own, as a shell's job is in a group of its own."""

    def __init__(self, *arguments, cwd, env=None, program=ULPFUZZ, stdout=None, stderr=None):
        self._logs = tempfile.TemporaryDirectory()
        self._paths = [Path(self._logs.name, name) for name in ("stdout", "stderr")]
        self._seen = set()
        with self._paths[0].open("w") as out, self._paths[1].open("w") as err:
            self.process = subprocess.Popen(
                [*program, *map(str, arguments)],
                cwd=cwd,
                env=os.environ | (env or {}),
                stdin=subprocess.DEVNULL,
                stdout=stdout or out,
                stderr=stderr or err,
                start_new_session=True,
                preexec_fn=_default_signals,
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes():
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()
        self._logs.cleanup()

    def processes(self):
        """It and all that it has started, orphans too."""
        for process in psutil.process_iter():
            with suppress(ProcessLookupError, psutil.NoSuchProcess):
                if os.getsid(process.pid) == self.process.pid:
                    self._seen |= {process, *process.children(recursive=True)}
        return list(filter(is_running, self._seen))

    def until(self, condition, what):
        def met():
            ended = self.process.poll() is not None
            value = condition()
            assert value or not ended, f"ended before {what}: {self._paths[1].read_text()}"
            return value

        return eventually(met, what)

    def says(self, pattern, stream="stderr"):
        log = Path(self._logs.name, stream)
        return self.until(lambda: re.search(pattern, log.read_text()), pattern)

    def signal_group(self, number):
        self.processes()
        os.killpg(self.process.pid, number)

    def finish(self):
        """Also checks that no process stays behind."""
        status = self.process.wait(PATIENCE_S)
        eventually(lambda: not self.processes(), "its children to end")
        stdout, stderr = (path.read_text() for path in self._paths)
        return Result(status, stdout, _IMPORT.sub("", stderr), frozenset(_IMPORT.findall(stderr)))


def run_command(*arguments, **options):
    with Command(*arguments, **options) as command:
        return command.finish()
