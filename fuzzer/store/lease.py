"""One driver at a time in a folder, with nothing but files: an object store has no locks.

A driver writes a claim and then looks for others, so of two that come together at least one sees
its rival. The holder rewrites its claim every few seconds, and one that stays as it is has lapsed.
"""

import json
import os
import socket
import time
from contextlib import suppress
from threading import Event, Thread
from typing import Any, Self

import psutil

from fuzzer.refs.errors import InputError
from fuzzer.store.folder import Folder, log, new_id

BEAT_S, LAPSE_S = 5.0, 30.0
_LONG_AGO_S = 600  # more than two machines' clocks differ by
_LOOK_S = 0.2
_PREFIX = ".driver-"

Claim = dict[str, Any]


def _processes() -> str:
    """Names the set of process ids that this process can see. Each container has its own."""
    with suppress(psutil.Error):
        return f"{socket.gethostname()} {psutil.Process(1).create_time():.0f}"
    return new_id()


class Lease:
    def __init__(self, folder: Folder) -> None:
        self._folder, self._name = folder, f"{_PREFIX}{new_id()}.json"
        self._claim: Claim = {
            "node": socket.gethostname(),
            "processes": _processes(),
            "pid": os.getpid(),
            "born": psutil.Process().create_time(),
            "held": False,
        }
        self._released = Event()
        self._heart = Thread(target=self._beat, daemon=True)
        self.is_lost = False  # another driver found this one silent, and took over

    def __enter__(self) -> Self:
        try:
            self._write()
            self._outlast_rivals()
            self._claim["held"] = True
            self._write()
        except BaseException as error:
            self._withdraw()
            if isinstance(error, OSError):
                raise self._folder.unwritable(error) from None
            raise
        self._heart.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._released.set()
        self._heart.join()
        self._withdraw()

    def _withdraw(self) -> None:
        with suppress(OSError):
            self._folder.files.delete(self._name)

    def _write(self) -> None:
        self._folder.files.put(self._name, json.dumps(self._claim | {"time": time.time()}).encode())

    def _beat(self) -> None:
        while not self.is_lost and not self._released.wait(BEAT_S):
            with suppress(OSError):  # the campaign's own writes will tell of an outage
                self.is_lost = self._name not in self._folder.files.sizes()
                if not self.is_lost:
                    self._write()

    def _outlast_rivals(self) -> None:
        first_seen: dict[str, tuple[float, Claim]] = {}
        while rivals := self._rivals():
            for name, claim in rivals.items():
                is_new = name not in first_seen
                since, first = first_seen.setdefault(name, (time.monotonic(), claim))
                lives = self._lives(claim) if claim == first else True
                # Of two that are both still claiming, the one with the later name gives way.
                prevails = lives if claim["held"] else name < self._name
                if lives is False or time.monotonic() - since > LAPSE_S:
                    self._folder.files.delete(name)
                elif prevails:
                    raise InputError(
                        f"{self._folder.location} is in use by process {claim['pid']} on "
                        f"{claim['node']}; stop that campaign, or choose another --out"
                    )
                elif is_new and claim["held"]:
                    log.warning("waiting up to %g s to see if the last driver is gone", LAPSE_S)
            time.sleep(_LOOK_S)

    def _rivals(self) -> dict[str, Claim]:
        claims = {}
        for name in self._folder.files.sizes():
            if name.startswith(_PREFIX) and name != self._name:
                with suppress(FileNotFoundError, ValueError):
                    claims[name] = json.loads(self._folder.files.get(name))
        return claims

    def _lives(self, claim: Claim) -> bool | None:
        """None if only watching the claim can tell."""
        if claim["processes"] != self._claim["processes"]:
            return False if time.time() - claim["time"] > _LONG_AGO_S else None
        with suppress(psutil.NoSuchProcess):
            process = psutil.Process(claim["pid"])
            is_same = abs(process.create_time() - claim["born"]) < 2
            return bool(is_same and process.status() != psutil.STATUS_ZOMBIE)
        return False
