"""What sweeps have measured, in words."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import astuple, dataclass
from typing import Any

from fuzzer.model.sweep import UNSUPPORTED, Domain, Interval, Swept
from fuzzer.model.verdict import SEVERITIES
from fuzzer.refs.formats import FORMATS
from fuzzer.refs.rounding import shortest
from fuzzer.store.sweeps import Subject, ends
from fuzzer.triage.block import printable, roughly
from fuzzer.triage.coverage import name_of

_HEADINGS = ("kernel", "result", "dtype", "inputs", "max ULP", "at", "correctly rounded", "failing")
_INTERVALS_SHOWN = 4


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


def sweep_table(sweeps: Mapping[Subject, Swept], in_full: bool = False) -> list[str]:
    """Under each row are its failing intervals. The dtypes that a kernel lacks come last."""
    lines, lacking = [], defaultdict(list)
    for line in sweep_lines(sweeps):
        if line.problem.startswith(UNSUPPORTED):
            lacking[line.dtype].append(f"{line.kernel} {line.result}")
        else:
            lines.append(line)
    rows = [_HEADINGS, *(astuple(line)[: len(_HEADINGS)] for line in lines)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    heading, *texts = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    table = [heading] * bool(lines)
    for line, text in zip(lines, texts, strict=True):
        shown = line.intervals[: None if in_full else _INTERVALS_SHOWN]
        more = [f"and {len(line.intervals) - len(shown)} more"] * (shown != line.intervals)
        table += [text, *(f"    {remark}" for remark in (*shown, *more, line.problem) if remark)]
    for dtype, names in lacking.items():
        shown = names[: None if in_full else _INTERVALS_SHOWN]
        rest = f" and {len(names) - len(shown)} more" * (shown != names)
        table.append(f"{UNSUPPORTED} in {dtype}: {', '.join(shown)}{rest}")
    return table


def sweep_json(subject: Subject, swept: Swept) -> dict[str, Any]:
    """Values are text, since JSON has no NaN or infinity."""
    return subject._asdict() | {
        "arguments": swept.arguments,
        "complete": swept.is_complete,
        "judged": swept.judged,
        "correctly_rounded": swept.correctly_rounded,
        "max_ulp": repr(swept.worst.ulps) if swept.worst.inputs else None,
        "at": [shortest(value, subject.dtype) for value in swept.worst.inputs],
        "failing": dict(swept.failed),
        "problem": swept.problem,
    }


def _line(subject: Subject, swept: Swept, name_place: bool) -> Line:
    domain, worst = swept.domain, swept.worst
    kernel = name_of(*subject[:3]) + f" on {subject.accelerator}" * name_place
    inputs = f"2^{int(math.log2(domain.size))}"
    if len(swept.shards) < domain.shards:
        inputs = f"{share(len(swept.shards), domain.shards)} of {inputs}"
    elif not swept.is_complete:
        inputs = f"{swept.judged:,} of {inputs}"
    else:  # fewer for a gradient, which only numbers have, and under a limit on values
        inputs = f"all {inputs}" if swept.judged == domain.size else f"all {swept.judged:,}"
    intervals = sorted(swept.intervals, key=lambda i: (SEVERITIES.index(i.severity), -i.inputs))
    return Line(
        printable(kernel + f" ({swept.arguments})" * bool(swept.arguments)),
        printable(subject.output),
        subject.dtype,
        inputs,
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
