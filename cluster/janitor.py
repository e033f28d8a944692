"""Clears away an embedded Ray, or a worker's copy of the kernels, even after a kill.

Ray's head dies with the driver, but its agents then call it for a minute, and its folder stays.
"""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import psutil


def descendants() -> set[int]:
    return {process.pid for process in psutil.Process().children(recursive=True)}


@contextmanager
def janitor(folder: str, pids: Iterable[int]) -> Iterator[None]:
    """It acts when its input closes, which is when this block or this process ends."""
    command = [sys.executable, "-P", __file__, folder, *map(str, pids)]
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, start_new_session=True, **pipes) as process:
        process.wait()  # until it is on its own
        try:
            yield
        finally:
            process.communicate()


def _main(folder: str, *pids: str) -> None:
    processes = []  # psutil notes when each began, and spares a later one that gets its id
    for pid in pids:
        with suppress(psutil.NoSuchProcess):
            processes.append(psutil.Process(int(pid)))
    if os.fork():  # Ray ends an actor together with its children
        return
    sys.stdin.read()
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    _main(*sys.argv[1:])
