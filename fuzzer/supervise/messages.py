"""What passes between a supervisor and its child. A child also sends `Report`s."""

from dataclasses import dataclass
from typing import Any

from fuzzer.model.case import Case
from fuzzer.model.failure import Failure, KernelRef
from fuzzer.model.verdict import UNFINISHED
from fuzzer.model.work import Batch, Recipe

DEVICE_FAULT = "device fault"
# The last is what multiprocessing says of every child of a fork server that has been killed.
_SENT_FROM_OUTSIDE = ("SIGKILL", "SIGTERM", "SIGINT", "SIGHUP", "exit status 255")


@dataclass(frozen=True)
class Ready:
    """Asks a child only to take its device. The answer is a `Device`."""


@dataclass(frozen=True)
class Checkup:
    """Asks which of the device's self-tests pass."""


@dataclass(frozen=True)
class RunCase:
    """Sent down to be run, or up to be run in a fresh process. The answer is a `Verdict`."""

    kernel: KernelRef
    case: Case
    timeout_s: float
    thorough: bool = True
    device: str = ""  # if not the worker's
    runs: int = 1  # until one fails


@dataclass(frozen=True)
class DryRun:
    """Asks a child only to survive a case."""

    kernel: KernelRef
    case: Case


@dataclass(frozen=True)
class Died:
    """How a child ended."""

    kind: str  # one of `DEATHS`, or `UNFINISHED`
    detail: str

    @property
    def cause(self) -> str:
        """One of `RESTARTS`."""
        if self.detail.startswith(DEVICE_FAULT):
            return "device_fault"
        if self.kind == UNFINISHED:
            return "hang"
        return "killed" if self.detail in _SENT_FROM_OUTSIDE else self.kind


@dataclass(frozen=True)
class FollowUp:
    batch: Batch
    recipe: Recipe
    death: Died
    doubtful: bool  # the machine may be to blame


@dataclass(frozen=True)
class Suspected:
    failure: Failure


@dataclass(frozen=True)
class Done:
    answer: Any


@dataclass(frozen=True)
class Refused:
    """Bad input."""

    message: str
    option: str


@dataclass(frozen=True)
class Broke:
    """A fault of ulpfuzz's own."""

    traceback: str
