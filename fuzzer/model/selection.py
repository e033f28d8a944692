"""What a user asks to have tested, and what that comes to."""

from dataclasses import dataclass, field

from fuzzer.model.case import DIRECTIONS, Direction
from fuzzer.model.failure import KernelRef, Target
from fuzzer.model.sweep import Domain


@dataclass(frozen=True)
class Selection:
    ops: tuple[str, ...] = ()  # names or globs
    kernels: tuple[str, ...] = ()  # each OP=FILE.py:FUNC, or a file that declares its kernels
    backends: tuple[str, ...] = ()  # none: torch, for the ops that have no kernel of the user's
    directions: tuple[Direction, ...] = DIRECTIONS
    devices: tuple[str, ...] = ()
    remote: bool = False  # the devices are a cluster's, not this machine's
    to_sweep: bool = False  # only what can be swept
    base: str = ""  # the folder from which the kernels' paths start, if not the working one


@dataclass(frozen=True)
class Survey:
    targets: list[Target]
    devices: list[str]  # those that get a worker
    narrowings: dict[str, tuple[str, ...]]  # of each of the user's kernels
    dtypes: dict[KernelRef, tuple[str, ...]]  # those that each kernel will be given
    revision: str  # changes with the code under test
    domains: dict[Target, tuple[Domain, ...]] = field(default_factory=dict)  # that can be swept
    compiling: frozenset[KernelRef] = frozenset()  # each new shape takes these seconds
