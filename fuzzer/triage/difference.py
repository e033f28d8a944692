"""Two campaigns side by side. A finding that the second did not meet is not thereby fixed."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import accumulate

import pyarrow.compute as pc

from fuzzer.model.causes import same_needs
from fuzzer.model.report import Tally
from fuzzer.model.verdict import ULP_BOUNDS, at_least
from fuzzer.store.campaigns import Source
from fuzzer.store.sweeps import merged
from fuzzer.triage.block import counted
from fuzzer.triage.coverage import Tested, Work, read_work
from fuzzer.triage.findings import Finding, read_findings
from fuzzer.triage.standing import cleared_on, latest_retrials

CHANGES = ("new", "worse", "better", "fixed", "unverified", "unchanged")

_LEAST_CASES = 200
_LEAST_SHIFT = 0.15  # in the share of cases that are within some bound
_ALIKE_CASES = 32  # those of one structure count as one
_STANDARD_ERRORS = 5

Kernel = tuple[str, str]  # its name, and the op


@dataclass(frozen=True)
class Change:
    change: str
    finding: Finding  # the newer one, if there is one
    evidence: str = ""

    def as_json(self) -> dict[str, str]:
        names = ("finding", "title", "severity", "kernel", "op", "direction")
        facts = {name: getattr(self.finding, name) for name in names}
        return {"change": self.change, **facts, "evidence": self.evidence}


@dataclass(frozen=True)
class Shift:
    tested: Tested
    dtype: str
    is_worse: bool
    evidence: str

    @property
    def change(self) -> str:
        return "less accurate" if self.is_worse else "more accurate"

    def as_json(self) -> dict[str, str]:
        facts = {name: getattr(self.tested, name) for name in ("kernel", "op", "direction")}
        return {"change": self.change, **facts, "dtype": self.dtype, "evidence": self.evidence}


class Difference:
    def __init__(self, old: Source, new: Source) -> None:
        self._old, self._new = old, new
        self._old_work, self._new_work = read_work(old), read_work(new)
        self._before, self._after = read_findings(old), read_findings(new)
        self.successor = _paired(
            _kernels(self._old_work, self._before), _kernels(self._new_work, self._after)
        )

    def changes(self) -> list[Change]:
        before = defaultdict(list)
        for old in self._before:
            before[self.successor.get((old.kernel, old.op)), old.fault].append(old)
        changes, met = [], set()
        for finding in self._after:
            kernel = finding.kernel, finding.op
            if alike := [old for old in before[kernel, finding.fault] if _is_same(old, finding)]:
                met |= {old.finding for old in alike}
                changes.append(_compared(alike[0], finding))
            else:
                ran = kernel in self.successor.values()
                changes.append(Change("new", finding, "" if ran else "the old one did not test it"))
        retrials = latest_retrials(self._old)
        for id_, rows in latest_retrials(self._new).items():
            retrials[id_] |= rows
        places = set(self._new.read("coverage", ["accelerator"])["accelerator"].to_pylist())
        for finding in (f for f in self._before if f.finding not in met):
            own = {
                place: row for place, row in retrials[finding.finding].items() if place in places
            }
            passed = cleared_on(finding, own)
            changes.append(self._vanished(finding, own.keys() - passed, passed))
        return changes

    def successor_of(self, finding: Finding) -> tuple[Tested, str] | None:
        """What the new campaign tested in place of the finding's kernel, and on which device."""
        kernel = self.successor.get((finding.kernel, finding.op))
        tested = next((t for t in self._new_work if (t.kernel, t.op) == kernel), None)
        if not tested:
            return None
        rows = self._new.read("coverage", ["kernel", "device"], pc.field("kernel") == tested.kernel)
        devices = rows["device"].unique().to_pylist() or finding.devices
        return tested, next((device for device in finding.devices if device in devices), devices[0])

    def _vanished(self, finding: Finding, failed: set[str], passed: set[str]) -> Change:
        if failed:
            return Change("unchanged", finding, f"its case failed on {', '.join(sorted(failed))}")
        if passed:
            return Change("fixed", finding, f"its case passed on {', '.join(sorted(passed))}")
        kernel = self.successor.get((finding.kernel, finding.op))
        cases = sum(
            work.total.cases
            for tested, work in self._new_work.items()
            if ((tested.kernel, tested.op), tested.direction) == (kernel, finding.direction)
        )
        return Change("unverified", finding, f"not met in {counted(cases, 'case')}")

    def shifts(self) -> Iterator[Shift]:
        """From sweeps where both have one, since those are exact, and else from the histograms."""
        old_sweeps, new_sweeps = (self._sweeps(source) for source in (self._old, self._new))
        later = {((t.kernel, t.op), t.direction): (t, work) for t, work in self._new_work.items()}
        for tested, work in self._old_work.items():
            kernel = self.successor.get((tested.kernel, tested.op), ("", ""))
            successor, new_work = later.get((kernel, tested.direction), (tested, Work()))
            for dtype in [dtype for dtype in work.by_dtype if dtype in new_work.by_dtype]:
                was, now = old_sweeps.get((tested, dtype)), new_sweeps.get((successor, dtype))
                if was and now and was[0] == now[0]:
                    found = _exact_shift(was[1:], now[1:])
                else:
                    found = _sampled_shift(work.by_dtype[dtype], new_work.by_dtype[dtype])
                if found:
                    yield Shift(successor, dtype, *found)

    @staticmethod
    def _sweeps(source: Source) -> Mapping[tuple[Tested, str], tuple[int, float, float]]:
        """Inputs, the largest error, and the share that is correctly rounded."""
        parts = defaultdict(list)
        for subject, swept in merged(source.read("sweeps").to_pylist()).items():
            if swept.is_complete and swept.judged:
                parts[Tested(*subject[:4]), subject.dtype].append(swept)
        return {
            key: (
                sweeps[0].domain.size,
                max(swept.worst.ulps for swept in sweeps),
                sum(s.correctly_rounded for s in sweeps) / sum(s.judged for s in sweeps),
            )
            for key, sweeps in parts.items()
        }


def _kernels(work: Mapping[Tested, Work], findings: list[Finding]) -> set[Kernel]:
    return {(t.kernel, t.op) for t in work} | {(f.kernel, f.op) for f in findings}


def _paired(old: set[Kernel], new: set[Kernel]) -> dict[Kernel, Kernel]:
    """By name, then by the function's name, and then the only ones that are left for an op."""
    pairs = {kernel: kernel for kernel in old & new}
    for trait in (lambda k: (k[0].rpartition(":")[2], k[1]), lambda k: k[1]):
        sides: defaultdict[object, tuple[list[Kernel], list[Kernel]]] = defaultdict(
            lambda: ([], [])
        )
        for side, kernels in enumerate((old - pairs.keys(), new - set(pairs.values()))):
            for kernel in kernels:
                sides[trait(kernel)][side].append(kernel)
        pairs |= {a[0]: b[0] for a, b in sides.values() if len(a) == len(b) == 1}
    return pairs


def _is_same(was: Finding, now: Finding) -> bool:
    """Of two with one `fault`, which is all that format 1 has."""
    if was.needs is None or now.needs is None:
        return True
    return same_needs(was.needs, now.needs, was.minimized and now.minimized)


def _compared(was: Finding, now: Finding) -> Change:
    if was.severity == now.severity:
        return Change("unchanged", now)
    if at_least(now.severity, was.severity):
        return Change("worse", now, f"it was {was.severity}")
    return Change("better", now, f"it was {was.severity}, which a longer run may still show")


def _exact_shift(was: tuple[float, float], now: tuple[float, float]) -> tuple[bool, str] | None:
    if math.isclose(was[0], now[0], abs_tol=0.01, rel_tol=0.01) and abs(was[1] - now[1]) < 1e-4:
        return None
    text = f"largest error {was[0]:.3g} to {now[0]:.3g} ULP; {was[1]:.2%} to {now[1]:.2%} exact"
    return (now[0], -now[1]) > (was[0], -was[1]), text.replace("exact", "correctly rounded")


def _sampled_shift(was: Tally, now: Tally) -> tuple[bool, str] | None:
    sizes = sum(was.ulp_histogram), sum(now.ulp_histogram)
    if min(sizes) < _LEAST_CASES:
        return None
    shares = [[n / sum(t.ulp_histogram) for n in accumulate(t.ulp_histogram)] for t in (was, now)]
    before, after, bound = max(
        zip(*shares, ULP_BOUNDS, strict=True), key=lambda s: abs(s[0] - s[1])
    )
    mean = (before + after) / 2
    error = math.sqrt(mean * (1 - mean) * sum(_ALIKE_CASES / size for size in sizes))
    if abs(before - after) < max(_LEAST_SHIFT, _STANDARD_ERRORS * error):
        return None
    return after < before, f"cases within {bound:g} ULP: {before:.0%} to {after:.0%}"
