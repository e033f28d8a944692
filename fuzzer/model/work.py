"""What a driver asks of a worker, and what it gets back."""

import math
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from operator import add
from typing import NamedTuple

from fuzzer.model.case import Case
from fuzzer.model.failure import Failure, KernelRef, Target
from fuzzer.model.sweep import Domain, Span, Swept
from fuzzer.model.verdict import ULP_BOUNDS, Verdict

FORMS = ("out", "inplace", "dtype", "mixed", "scalar")
"""Ways of calling that backends get, and users' kernels only on request."""

MAX_WORKERS = 4096

GENOME_BYTES = 768
"""The length of the bytes from which Hypothesis draws one structure."""

NO_GENOME = bytes(GENOME_BYTES)
"""In the recipe of a call that Hypothesis did not draw."""

GRADIENT_TRIES = 4
"""Backward cases without a gradient, and none with one, after which a kernel is forward-only."""

UNREAD_FILL = -1
"""In the recipe of a case with NaN where the reference does not read."""

TOO_SLOW = "not run: at this kernel's pace it would take over a twentieth of the timeout"

NORM_BOUNDS = (0, 1e-15, 1e-12, 1e-9, 1e-7, 1e-6, 1e-5, 1e-4, 1e-3, 1e-2, 0.1, 1, math.inf)
"""The upper ends of the buckets that count each case's relative L2 error."""

FAULTS = ("crash", "hang", "out_of_memory", "device_fault")
"""Causes of a restart that a kernel may be to blame for."""

RESTARTS = (*FAULTS, "killed", "worker_lost")

STAGES = ("kernel", "reference", "shrinking")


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
    may_compile: bool = True  # some kernel may call on torch.compile, so it loads that too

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
    to_gauge: dict[str, float] | None = None  # by dtype, the least error that has been caught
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


Job = Batch | Retrial


@dataclass(frozen=True)
class Station:
    """Where a worker runs."""

    device: str  # torch's name for it, as the worker sees it
    node: str
    unit: str  # which of the node's devices
    accelerator: str  # its type. Each type gets every target
    make: str = ""  # hardware and library versions: devices of one make must agree

    @property
    def label(self) -> str:
        return f"{self.unit} ({self.accelerator}) on {self.node}"

    def shares_device_with(self, other: "Station") -> bool:
        return (self.node, self.unit) == (other.node, other.unit)

    def running(self, target: Target) -> "Station":
        """A target that names another device, such as the host, says nothing about this one."""
        device = Settings(self.device).on(target.device).device
        return self if device == self.device else Station(device, self.node, device, device)


@dataclass(frozen=True)
class Recipe:
    """Enough to draw a case again, in the same release."""

    genome: bytes
    fill_seed: int
    fill: int  # or `UNREAD_FILL`
    step: int = -1  # of the plan, in place of a genome


@dataclass
class Tally:
    """Work done. Tallies add up."""

    verdicts: Counter[str] = field(default_factory=Counter)
    elements: int = 0
    ulp_histogram: list[int] = field(default_factory=lambda: [0] * len(ULP_BOUNDS))
    ulp_sum: float = 0  # of the finite ones
    norm_histogram: list[int] = field(default_factory=lambda: [0] * len(NORM_BOUNDS))
    norm_sum: float = 0
    caught: float = math.inf  # the least relative error that would have failed one of the cases

    @property
    def cases(self) -> int:
        return self.verdicts.total()

    def count(self, verdict: Verdict, elements: int) -> None:
        self.verdicts[verdict.status] += 1
        self.elements += elements
        if not math.isnan(verdict.max_ulp):
            self.ulp_histogram[bisect_left(ULP_BOUNDS, verdict.max_ulp)] += 1
            self.ulp_sum += verdict.max_ulp if verdict.max_ulp < 2**64 else 0
        if not math.isnan(verdict.rel_l2):
            self.norm_histogram[bisect_left(NORM_BOUNDS, verdict.rel_l2)] += 1
            self.norm_sum += verdict.rel_l2 if verdict.rel_l2 < 2**64 else 0

    def add(self, other: "Tally") -> None:
        for status, count in other.verdicts.items():  # four times as fast as `+=`
            self.verdicts[status] += count
        self.elements += other.elements
        self.ulp_histogram = list(map(add, self.ulp_histogram, other.ulp_histogram))
        self.norm_histogram = list(map(add, self.norm_histogram, other.norm_histogram))
        self.ulp_sum += other.ulp_sum
        self.norm_sum += other.norm_sum
        self.caught = min(self.caught, other.caught)


class Cell(NamedTuple):
    dtype: str
    layout: str


class Sighting(NamedTuple):
    fingerprint: str  # of a failed case before it is shrunk
    finding: str


@dataclass
class Report:
    """All that came of a batch, or of a part of one."""

    coverage: defaultdict[Cell, Tally] = field(default_factory=lambda: defaultdict(Tally))
    failures: list[Failure] = field(default_factory=list)
    sightings: Counter[Sighting] = field(default_factory=Counter)
    troubles: list[str] = field(default_factory=list)  # ulpfuzz's own faults: never findings
    unjudged: Counter[str] = field(default_factory=Counter)  # cases, by why they were not judged
    seconds: float = 0
    one_off_seconds: float = 0  # those spent on loading a kernel, or on shrinking a new failure
    stages: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))  # seconds
    restarts: Counter[str] = field(default_factory=Counter)  # of the child process, by cause
    retried: list[Verdict] = field(default_factory=list)  # one for each process of a `Retrial`
    swept: dict[tuple[Domain, str], Swept] = field(default_factory=dict)  # by result
    ailment: str = ""  # why the device cannot be trusted
    progress: Progress | None = None
    changed_state: set[str] = field(default_factory=set)  # process settings that the kernel left
    compiling_s: float = 0
    without_gradient: int = 0  # backward cases that the kernel takes only as forward ones

    @property
    def total(self) -> Tally:
        total = Tally()
        for tally in self.coverage.values():
            total.add(tally)
        return total

    def add(self, other: "Report") -> None:
        for cell, tally in other.coverage.items():
            self.coverage[cell].add(tally)
        self.failures += other.failures
        self.sightings += other.sightings
        self.troubles += other.troubles
        self.unjudged += other.unjudged
        self.progress = other.progress or self.progress
        self.changed_state |= other.changed_state
        self.compiling_s += other.compiling_s
        self.without_gradient += other.without_gradient
        self.seconds += other.seconds
        self.one_off_seconds += other.one_off_seconds
        for stage, seconds in other.stages.items():
            self.stages[stage] += seconds
        for key, swept in other.swept.items():
            if self.swept.setdefault(key, swept) is not swept:
                self.swept[key].add(swept)
