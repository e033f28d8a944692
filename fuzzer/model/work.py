"""What a driver asks of a worker, and what it gets back."""

import math
from bisect import bisect_left
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from fuzzer.model.failure import Failure, Target
from fuzzer.model.verdict import Verdict

FORMS = ("out", "inplace", "dtype", "mixed", "scalar")
"""Ways of calling that backends get, and users' kernels only on request."""

GENOME_BYTES = 768
"""The length of the bytes from which Hypothesis draws one structure."""

TOO_SLOW = "not run: at this kernel's pace it would take over a twentieth of the timeout"

ULP_BOUNDS = (0, 0.5, 1, 2, 4, 16, 64, 1024, 2**20, math.inf)
"""The upper ends of the histogram's buckets, which count each case's largest error."""


@dataclass(frozen=True)
class Settings:
    """How every worker of a campaign searches."""

    device: str = "cpu"
    dtypes: tuple[str, ...] = ()  # none: each kernel's usual ones
    forms: frozenset[str] = frozenset()
    timeout_s: float = 10
    case_memory_bytes: int = 2**28
    huge_offsets: bool = False
    shrink_s: float = 3
    imports: tuple[str, ...] = ()  # modules that a worker loads first, as for a device of theirs
    backends: tuple[str, ...] = ()  # whose libraries the fork server may load ahead

    def on(self, device: str) -> "Settings":
        """For a target's device. One without an index is the worker's own, if of its kind."""
        return (
            self if device in ("", self.device.partition(":")[0]) else replace(self, device=device)
        )


@dataclass(frozen=True)
class Batch:
    target: Target
    seed: tuple[int, ...]
    max_cases: float = math.inf
    max_s: float = math.inf
    known: dict[str, str] = field(default_factory=dict)  # fingerprint: finding


@dataclass(frozen=True)
class Recipe:
    """Enough to draw a case again, in the same release."""

    genome: bytes
    fill_seed: int
    fill: int


@dataclass
class Tally:
    """Work done. Tallies add up."""

    verdicts: Counter[str] = field(default_factory=Counter)
    elements: int = 0
    ulp_histogram: list[int] = field(default_factory=lambda: [0] * len(ULP_BOUNDS))
    ulp_sum: float = 0  # of the finite ones

    @property
    def cases(self) -> int:
        return self.verdicts.total()

    def count(self, verdict: Verdict, elements: int) -> None:
        self.verdicts[verdict.status] += 1
        self.elements += elements
        if not math.isnan(verdict.max_ulp):
            self.ulp_histogram[bisect_left(ULP_BOUNDS, verdict.max_ulp)] += 1
            self.ulp_sum += verdict.max_ulp if verdict.max_ulp < 2**64 else 0

    def add(self, other: "Tally") -> None:
        self.verdicts += other.verdicts
        self.elements += other.elements
        pairs = zip(self.ulp_histogram, other.ulp_histogram, strict=True)
        self.ulp_histogram = [mine + theirs for mine, theirs in pairs]
        self.ulp_sum += other.ulp_sum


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
        self.seconds += other.seconds
        self.one_off_seconds += other.one_off_seconds
