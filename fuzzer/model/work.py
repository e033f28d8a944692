"""What a driver asks of a worker."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from fuzzer.model.case import Case
from fuzzer.model.failure import KernelRef, Target
from fuzzer.model.pairs import Pair
from fuzzer.model.sweep import Span

FORMS = ("out", "inplace", "dtype", "mixed", "scalar")
"""Ways of calling that backends get, and users' kernels only on request."""

MAX_WORKERS = 4096
_MOST_SHARING = 8  # each has a context on the device, of about half a gigabyte

CHOICE_BYTES = 768
"""The length of the bytes from which Hypothesis draws one structure."""

NO_CHOICES = bytes(CHOICE_BYTES)
"""In the recipe of a call that Hypothesis did not draw."""

GRADIENT_TRIES = 4
"""Backward cases without a gradient, and none with one, after which a kernel is forward-only."""

UNREAD_FILL = -1
"""In the recipe of a case with NaN where the reference does not read."""

TOO_SLOW = "not run: at this kernel's pace it would take over a twentieth of the timeout"


def sharing_for(cores: int, devices: int) -> int:
    """The workers on each GPU by default. One would leave it idle while it draws and shrinks."""
    return min(max(cores // devices, 1), _MOST_SHARING)


@dataclass(frozen=True)
class Settings:
    """How every worker of a campaign searches."""

    device: str = "cpu"
    dtypes: tuple[str, ...] = ()  # none: each kernel's usual ones
    forms: frozenset[str] = frozenset()
    timeout_s: float = 10
    case_memory_bytes: int = 2**28
    is_case_memory_firm: bool = False  # the user has set it, so declared sizes do not raise it
    worker_memory_bytes: int = 0  # what a process that runs kernels may hold; 0 for no limit
    huge_offsets: bool = False
    model_sizes: bool = False
    shrink_s: float = 3
    shown_from: str = "accuracy"  # a lesser failure is only listed, so little is spent on it
    screens: bool = True  # most cases of a composite op may pass on a cheap bound
    threads: int = 1  # of the program that called `check`: some cases run on as many
    imports: tuple[str, ...] = ()  # modules that a worker loads first, as for a device of theirs
    backends: tuple[str, ...] = ()  # whose libraries the fork server may load ahead
    has_users_kernels: bool = False  # whose files may import ulpfuzz, so it loads that too
    pickled: bytes = b""  # the kernel, if it was given to `check` and no file can name it

    def on(self, device: str) -> "Settings":
        """For a target's device. One without an index is the worker's own, if of its kind."""
        return (
            self if device in ("", self.device.partition(":")[0]) else replace(self, device=device)
        )


@dataclass(frozen=True)
class Progress:
    """How far a target has got with its plan."""

    next: int = 0  # among the steps, and then among the deferred ones
    steps: int | None = None  # in all, once a worker has said
    deferred: tuple[int, ...] = ()  # slow steps, which come last
    skipped: Mapping[str, int] = field(default_factory=dict)  # steps, by words for them
    ahead: tuple[str, ...] = ()  # words for the steps from `next` on

    @property
    def is_over(self) -> bool:
        return self.steps is not None and self.next >= self.steps + len(self.deferred)

    @property
    def done(self) -> int:
        return self.next - len(self.deferred) - sum(self.skipped.values())

    @property
    def left_out(self) -> list[str]:
        return [*self.skipped, *(() if self.is_over else self.ahead)]

    @property
    def order(self) -> list[int]:
        return [*range(self.steps or 0), *self.deferred]

    def past(self, step: int) -> "Progress":
        return replace(self, next=self.order.index(step, self.next) + 1)


@dataclass(frozen=True)
class Batch:
    target: Target
    seed: tuple[int, ...]
    max_cases: float = math.inf
    max_s: float = math.inf
    known: dict[str, str] = field(default_factory=dict)  # fingerprint: finding
    sensitivity: dict[str, float] | None = None  # by dtype, the least error that has been caught
    span: Span | None = None  # to be swept, in place of a search
    progress: Progress | None = None  # the plan is to be walked from here, in place of a search


@dataclass(frozen=True)
class Retrial:
    """A failed case, run again in fresh processes for as long as it does what is expected."""

    kernel: KernelRef
    case: Case
    processes: int = 1
    expect_failure: bool = False
    runs: int = 1  # in each process, until one fails


Job = Batch | Retrial | Pair


@dataclass(frozen=True)
class Device:
    """Where a worker runs."""

    name: str  # torch's, as the worker sees it
    node: str
    unit: str  # which of the node's devices
    accelerator: str  # its type. Each type gets every target
    make: str = ""  # hardware and library versions: devices of one make must agree

    @property
    def label(self) -> str:
        return f"{self.unit} ({self.accelerator}) on {self.node}"

    def is_same(self, other: "Device") -> bool:
        return (self.node, self.unit) == (other.node, other.unit)

    def running(self, target: Target) -> "Device":
        """A target that names another device, such as the host, says nothing about this one."""
        name = Settings(self.name).on(target.device).device
        return self if name == self.name else Device(name, self.node, name, name)


@dataclass(frozen=True)
class Recipe:
    """Enough to draw a case again, in the same release."""

    choice_bytes: bytes
    fill_seed: int
    fill: int  # or `UNREAD_FILL`
    step: int = -1  # of the plan, in place of choice bytes
    is_mild: bool = False  # all but its first fills are plain ones, which the screen can clear
