"""What a running campaign tells its listeners."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from fuzzer.model.failure import Failure, Target
from fuzzer.model.report import Report
from fuzzer.model.work import Device

STATES = ("starting", "idle", "busy", "quarantined", "refused")


@dataclass(frozen=True)
class BatchDone:
    target: Target
    device: Device
    report: Report


@dataclass(frozen=True)
class Stored:
    """A failure is in the folder."""

    failure: Failure
    is_news: bool  # the first of its finding, or graver than all before it


@dataclass(frozen=True)
class Incident:
    """Something that went wrong, and is no finding."""

    kind: str  # "quarantine", "refusal", "worker_lost", "storage", "own_fault" or "process_state"
    place: str
    message: str


@dataclass(frozen=True)
class Tick:
    """A few times a second, whatever else happens."""

    workers: Mapping[str, int]  # by state
    quarantined_devices: int


Event = BatchDone | Stored | Incident | Tick
Listener = Callable[[Event], None]
