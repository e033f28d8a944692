"""What passes between a supervisor and its child. A child also sends `Report`s."""

from dataclasses import dataclass
from typing import Any

from fuzzer.model.case import Case
from fuzzer.model.failure import Failure, KernelRef
from fuzzer.model.work import Batch, Recipe


@dataclass(frozen=True)
class Ready:
    """Asks a child only to take its device."""


@dataclass(frozen=True)
class RunCase:
    """Sent down to be run, or up to be run in a fresh process. The answer is a `Verdict`."""

    kernel: KernelRef
    case: Case
    timeout_s: float
    thorough: bool = True
    device: str = ""  # if not the worker's


@dataclass(frozen=True)
class Died:
    """How a child ended."""

    kind: str  # "crash" or "hang"
    detail: str


@dataclass(frozen=True)
class FollowUp:
    batch: Batch
    recipe: Recipe
    death: Died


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


@dataclass(frozen=True)
class Broke:
    """A fault of ulpfuzz's own."""

    traceback: str
