"""What a user asks to have tested, and what that comes to."""

from dataclasses import dataclass

from fuzzer.model.case import DIRECTIONS, Direction
from fuzzer.model.failure import Target


@dataclass(frozen=True)
class Selection:
    ops: tuple[str, ...] = ()  # names or globs
    kernels: tuple[str, ...] = ()  # each OP=FILE.py:FUNC
    backend: str = "torch"
    directions: tuple[Direction, ...] = DIRECTIONS
    device: str | None = None
    remote: bool = False  # the devices are a cluster's, not this machine's


@dataclass(frozen=True)
class Survey:
    targets: list[Target]
    devices: list[str]
