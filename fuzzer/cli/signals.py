"""Ctrl-C, SIGTERM and SIGHUP. They end a command that is starting, and ask a campaign to stop."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Event
from typing import Self

_HANDLED = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class Signals:
    def __init__(self) -> None:
        self._stop = Event()
        self._deferring = self._cut_short = False

    def __enter__(self) -> Self:
        self._before = {number: signal.getsignal(number) for number in _HANDLED}
        self.install()
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        for number, handler in self._before.items():
            signal.signal(number, handler)
        # A library that is interrupted while it starts may raise an error of its own instead.
        if isinstance(error, Exception) and self._cut_short:
            raise KeyboardInterrupt from None

    def install(self) -> None:
        for number in _HANDLED:
            if number != signal.SIGHUP or self._before[number] != signal.SIG_IGN:  # as by nohup
                signal.signal(number, self._handle)

    def defer(self) -> Event:
        """From now on a signal only sets the event that this returns."""
        self._deferring = True
        return self._stop

    @contextmanager
    def held(self) -> Iterator[None]:
        """Around a step that would leave things behind if it were cut in half."""
        self._deferring = True
        try:
            yield
        finally:
            self._deferring = False
            if self._stop.is_set():
                self._handle()

    def _handle(self, *_: object) -> None:
        self._stop.set()
        if not self._deferring:
            self._deferring = self._cut_short = True
            raise KeyboardInterrupt
