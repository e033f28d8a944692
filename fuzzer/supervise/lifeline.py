"""Ends a process with the one that started it, however that ends, and even inside a hung kernel."""

import fcntl
import os
import select
import signal


def end_with(pipe: int, whole_group: bool) -> None:
    """The other process holds the pipe's far end, and writes nothing more to it."""
    signal.signal(signal.SIGIO, signal.SIG_DFL)
    fcntl.fcntl(pipe, fcntl.F_SETOWN, -os.getpid() if whole_group else os.getpid())
    fcntl.fcntl(pipe, fcntl.F_SETFL, os.O_ASYNC)
    (poll := select.poll()).register(pipe, select.POLLHUP)
    if poll.poll(0):  # it has ended already, so no signal will come
        os._exit(0)
