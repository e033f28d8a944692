"""Where the process starts. It imports little, so that Ctrl-C is quiet from the first moment."""

import io
import os
import signal
import sys
from typing import Any


class _Output(io.FileIO):
    """A full disk or a closed pipe loses what is printed, but does not cut the command short."""

    error: OSError | None = None

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            self.error = error
            return len(data)


def _guard(name: str) -> _Output:
    if (stream := getattr(sys, name)) is None:  # it is closed
        return _Output(os.devnull, "w")
    output = _Output(stream.fileno(), "w", closefd=False)
    buffer = io.BufferedWriter(output)
    setattr(sys, name, io.TextIOWrapper(buffer, stream.encoding, stream.errors, None, True))
    return output


def main() -> None:
    # A command that has something to save puts in handlers of its own.
    for number in (signal.SIGINT, signal.SIGTERM):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda *_: os._exit(130))
    stdout, _ = _guard("stdout"), _guard("stderr")
    from fuzzer.cli import app

    status = 0
    try:
        app.main()
    except SystemExit as ending:
        status = int(ending.code or 0)
    print(end="", flush=True)
    # A reader that has left, as `head` does, has what it wanted.
    if stdout.error and not isinstance(stdout.error, BrokenPipeError):
        problem, status = f"cannot write to stdout: {stdout.error.strerror}", 2
        print(f"ulpfuzz: {problem}; send it elsewhere", file=sys.stderr)
    # Ray's head is lost. Its threads still call that, and would crash a Python that winds down.
    if (ray := sys.modules.get("ray")) and hasattr(ray, "is_initialized") and ray.is_initialized():
        os._exit(status)
    sys.exit(status)
