"""What a worker reports back. The reports of a batch's parts add up."""

import math
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from operator import add
from typing import NamedTuple

from fuzzer.model.failure import Failure
from fuzzer.model.pairs import Judgement
from fuzzer.model.sweep import Domain, Swept
from fuzzer.model.verdict import INTERPRETER_GAP, ULP_BOUNDS, Verdict
from fuzzer.model.work import Progress

NORM_BOUNDS = (0, 1e-15, 1e-12, 1e-9, 1e-7, 1e-6, 1e-5, 1e-4, 1e-3, 1e-2, 0.1, 1, math.inf)
"""The upper ends of the buckets that count each case's relative L2 error."""

FAULTS = ("crash", "hang", "out_of_memory", "device_fault")
"""Causes of a restart that a kernel may be to blame for."""

RESTARTS = (*FAULTS, "killed", "worker_lost")

STAGES = ("kernel", "reference", "shrinking")

LEAST_JUDGED = 20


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
class Times:
    total_s: float = 0
    one_off_s: float = 0  # on loading a kernel, or on shrinking a new failure
    compiling_s: float = 0
    stages: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))  # seconds

    def add(self, other: "Times") -> None:
        self.total_s += other.total_s
        self.one_off_s += other.one_off_s
        self.compiling_s += other.compiling_s
        for stage, seconds in other.stages.items():
            self.stages[stage] += seconds


@dataclass
class Health:
    """What went wrong with the worker. Its supervisor fills this in. None of it is a finding."""

    restarts: Counter[str] = field(default_factory=Counter)  # of the child process, by cause
    own_faults: list[str] = field(default_factory=list)  # ulpfuzz's
    diagnosis: str = ""  # why the device cannot be trusted


@dataclass
class Report:
    coverage: defaultdict[Cell, Tally] = field(default_factory=lambda: defaultdict(Tally))
    failures: list[Failure] = field(default_factory=list)
    sightings: Counter[Sighting] = field(default_factory=Counter)
    unjudged: Counter[str] = field(default_factory=Counter)  # cases, by why they were not judged
    without_gradient: int = 0  # backward cases that the kernel takes only as forward ones
    changed_state: set[str] = field(default_factory=set)  # process settings that the kernel left
    progress: Progress | None = None
    retried: list[Verdict] = field(default_factory=list)  # one for each process of a `Retrial`
    swept: dict[tuple[Domain, str], Swept] = field(default_factory=dict)  # by result
    stuck_on: range | None = None  # the first operand's bit patterns that ended a sweep's call
    judgement: Judgement | None = None  # of a `Pair`
    times: Times = field(default_factory=Times)
    busy: float | None = None  # the share of the last second in which the device was
    health: Health = field(default_factory=Health)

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
        self.unjudged += other.unjudged
        self.without_gradient += other.without_gradient
        self.changed_state |= other.changed_state
        self.progress = other.progress or self.progress
        self.stuck_on = other.stuck_on or self.stuck_on
        self.times.add(other.times)
        self.busy = self.busy if other.busy is None else other.busy
        for key, swept in other.swept.items():
            if self.swept.setdefault(key, swept) is not swept:
                self.swept[key].add(swept)


def shortfall(
    tallies: Mapping[str, Tally], refused: Mapping[str, int], asked: float, unjudged: Iterable[str]
) -> str:
    """What one kernel's cases lack, in words; empty if nothing.

    The mappings are by direction. A `refused` case failed without a result, by an exception say.
    `asked` is the number of cases that the user chose to give this kernel, or infinite.
    """
    if gap := next((reason for reason in unjudged if reason.startswith(INTERPRETER_GAP)), ""):
        return f"it {gap}"
    judged = {
        direction: max(t.verdicts["passed"] + t.verdicts["failed"] - refused.get(direction, 0), 0)
        for direction, t in tallies.items()
    }
    if not (total := sum(judged.values())):
        return "no case was judged"
    if asked < LEAST_JUDGED:
        return ""
    # Some cases prove nothing by nature, so half of a small number will do.
    if total < (least := LEAST_JUDGED if math.isinf(asked) else min(LEAST_JUDGED, asked // 2)):
        cases = "1 case was" if total == 1 else f"{total} cases were"
        return f"only {cases} judged, and a pass takes {least:g}"
    for direction, tally in tallies.items():
        is_unsupported = 0 < tally.cases == tally.verdicts["unsupported"]
        is_exact = tally.ulp_histogram[0] > 0  # the gradient of `floor` is zero, and no more
        if not (judged[direction] or is_exact or is_unsupported):
            return f"no {direction} case was judged"
    return ""
