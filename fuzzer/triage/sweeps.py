"""What sweeps have measured, in words."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from fuzzer.model.sweep import Domain, Interval, Swept
from fuzzer.model.verdict import SEVERITIES
from fuzzer.refs.formats import FORMATS
from fuzzer.refs.rounding import shortest
from fuzzer.store.sweeps import Subject, ends
from fuzzer.triage.block import printable, roughly
from fuzzer.triage.coverage import Tested


@dataclass(frozen=True)
class Line:
    kernel: str
    result: str
    dtype: str
    inputs: str
    max_ulp: str
    at: str
    correctly_rounded: str
    failing: str
    intervals: list[str]
    problem: str
    is_exhaustive: bool


def sweep_lines(sweeps: Mapping[Subject, Swept]) -> list[Line]:
    several = len({subject.accelerator for subject in sweeps}) > 1
    ordered = sorted(
        sweeps,
        key=lambda s: (s.kernel, s.op, s.direction != "forward", list(FORMATS).index(s.dtype), s),
    )
    return [_line(subject, sweeps[subject], several) for subject in ordered]


def _line(subject: Subject, swept: Swept, name_place: bool) -> Line:
    domain, worst = swept.domain, swept.worst
    kernel = Tested(*subject[:3], "").label.strip() + f" on {subject.accelerator}" * name_place
    whole = f"all 2^{int(math.log2(domain.size))}"
    intervals = sorted(swept.intervals, key=lambda i: (SEVERITIES.index(i.severity), -i.inputs))
    return Line(
        printable(kernel),
        printable(subject.output),
        subject.dtype,
        whole if swept.judged == domain.size else f"{share(swept.judged, domain.size)} of {whole}",
        roughly(worst.ulps) if worst.inputs else "",
        ", ".join(shortest(value, subject.dtype) for value in worst.inputs),
        share(swept.correctly_rounded, swept.judged) if swept.judged else "",
        ", ".join(f"{swept.failed[s]:,} {s}" for s in SEVERITIES if swept.failed[s]),
        [_interval(domain, interval) for interval in intervals],
        printable(swept.problem),
        not domain.is_sample,
    )


def share(part: int, whole: int) -> str:
    """Rounded down, so that 100% means all."""
    return "100%" if part == whole else f"{part * 10**5 // whole / 1000:.3f}%"


def _interval(domain: Domain, interval: Interval) -> str:
    def between(low: float, high: float) -> str:
        first, last = (shortest(value, domain.dtype) for value in (low, high))
        return first if first == last else f"[{first}, {last}]"

    text = between(*ends(domain, interval))
    text += f" with {between(interval.other_low, interval.other_high)}" * (domain.operands > 1)
    return f"{interval.severity}: {interval.inputs:,} in {text}"
