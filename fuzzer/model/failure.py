"""A failure: a failed case with its cause, as a person triages it."""

import hashlib
from dataclasses import dataclass, field
from datetime import datetime

from fuzzer.model.case import Case, Direction
from fuzzer.model.verdict import Verdict

USER = "user"
"""The backend of a kernel from a user's file."""

PASSED = "passed"
"""In place of a severity."""


@dataclass(frozen=True)
class KernelRef:
    """Names a kernel so that another process can load it."""

    op: str
    backend: str
    name: str  # BACKEND.OP, or FILE.py:FUNC as the user wrote it
    path: str = ""  # that file, absolute
    function: str = ""  # what tells a function that was given to `check` from its namesakes
    problem: str = ""  # if it is a solution: JSON from which `verify` builds the pair again


@dataclass(frozen=True)
class Peer:
    """Another kernel for the same op, or the same one on another device."""

    kernel: KernelRef
    device: str = ""

    @property
    def label(self) -> str:
        return self.kernel.name + (f" on {self.device}" if self.device else "")


@dataclass(frozen=True)
class Target:
    """The unit that a campaign gives time to."""

    kernel: KernelRef
    direction: Direction
    breadth: int = 1  # its share of the time: some ops have far more kinds of case than others
    device: str = ""  # if the campaign compares several; else the worker's
    peers: tuple[Peer, ...] = ()

    @property
    def label(self) -> str:
        return f"{Peer(self.kernel, self.device).label} {self.direction}"


@dataclass(frozen=True)
class Cause:
    """What varying one thing at a time showed."""

    trigger: str  # coarse, so that all the failures of one bug share it
    title: str
    passes: tuple[str, ...] = ()  # changes that each make the case pass
    dtypes: tuple[str, ...] = ()  # in which this very case fails
    limit: str = ""  # what the kernel's author could declare to leave this case out
    passes_on: tuple[str, ...] = ()  # the campaign's other kernels and devices, on this very case
    fails_on: tuple[str, ...] = ()
    category: str = ""  # one of `CAUSES`; format 1 has none
    needs: tuple[str, ...] = ()  # their keys: failures with the same have the same cure
    severities: dict[str, str] = field(default_factory=dict)  # of this very case, by dtype


@dataclass(frozen=True)
class Place:
    """Where a failure happened."""

    device: str
    hardware: str
    node: str
    versions: dict[str, str]
    accelerator: str = ""  # the type under which the campaign lists this device
    unit: str = ""  # which of the node's devices


@dataclass(frozen=True)
class Failure:
    kernel: KernelRef
    case: Case
    verdict: Verdict
    cause: Cause
    minimized: bool
    reproduced: int
    tries: int
    place: Place
    time: datetime
    fingerprint: str = ""  # of the case that it was shrunk from
    calling: str = ""  # how its calls are made, as JSON

    @property
    def finding(self) -> str:
        """The same for one bug whatever the dtype, shape, seed or worker."""
        others = (key for key in self.cause.needs if key != self.cause.trigger)
        return _digest(self.kernel.function or self.kernel.name, *self._identity, *others)

    @property
    def family(self) -> str:
        """The id that format 1 gave it, which bugs with one trigger share."""
        return _digest(self.kernel.name, *self._identity)

    @property
    def fault(self) -> str:
        """As `family`, but the same for the like bug in another kernel."""
        return _digest(*self._identity)

    @property
    def symptom(self) -> str:
        verdict = self.verdict
        return symptom_of(verdict.kind, verdict.output, self.cause.trigger, self.kernel.backend)

    @property
    def _identity(self) -> tuple[str, ...]:
        return self.case.op, self.case.direction, self.symptom, self.cause.trigger


def symptom_of(kind: str, output: str, trigger: str, backend: str) -> str:
    """One wrong stride gives wrong values, stray writes or a crash, as the layout has it.

    A user's kernel that refuses a layout is another matter.
    """
    refuses = kind == "exception" and backend == USER
    if trigger == "layout" and not refuses:
        return ""
    return Verdict("failed", kind, output=output).symptom


def _digest(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:10]
