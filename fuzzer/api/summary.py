"""What a check covered, and what it found, as text."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from fuzzer.model.case import Direction
from fuzzer.model.failure import Failure
from fuzzer.model.report import Report
from fuzzer.model.work import Progress
from fuzzer.store.rows import failure_row
from fuzzer.triage.block import counted, details, headline, narrowing_lines, printable
from fuzzer.triage.findings import Finding, group
from fuzzer.triage.progress import changed_state, left_out, some_of

Counts = dict[str, int]

FORWARD_ONLY = "forward only, as the kernel gives no gradient"


@dataclass(frozen=True, repr=False)
class Summary:
    """The counts are of cases. By direction, dtype and layout, only of the judged ones."""

    kernel: str
    op: str
    device: str
    seed: int
    cases: int
    verdicts: dict[str, int]
    unjudged: dict[str, int]  # by reason
    narrowings: tuple[str, ...]
    findings: tuple[str, ...]  # the headlines of those that are too slight to fail the check
    known: tuple[str, ...]  # how each known issue of this kernel stands
    directions: dict[str, int]
    dtypes: dict[str, int]
    layouts: dict[str, int]
    plan: tuple[int, int] = (0, 0)  # the steps that were taken, and all of them
    left_out: tuple[str, ...] = ()  # of the plan
    changed: tuple[str, ...] = ()  # the settings of the process that the kernel left changed

    def __repr__(self) -> str:
        cases = counted(self.cases, "case")
        entries = [
            ("verdicts", _counts(self.verdicts)),
            ("direction", _counts(self.directions)),
            ("dtypes", _counts(self.dtypes)),
            ("layouts", _counts(self.layouts)),
            ("plan", "{:,} of {:,} steps".format(*self.plan) * bool(self.plan[1])),
            ("left out", some_of(self.left_out)),
            ("restored", ", ".join(self.changed)),
            ("tolerated", "these failed, but less gravely than fail_on" if self.findings else ""),
            *(("", text) for text in self.findings),
        ]
        lines = [
            f"{self.kernel} as {self.op} on {self.device}: {cases}, seed={self.seed}",
            *(f"  {label:<10}{text}" for label, text in entries if text),
            *(f"  {text}" for text in self.known),
            *narrowing_lines(self.narrowings, Counter(self.unjudged)),
        ]
        return "\n".join(map(printable, lines))


def caveats(summary: Summary) -> Iterator[str]:
    """What a test that passes must still show."""
    name = f"{summary.kernel} as {summary.op}"
    if summary.left_out:
        steps = "{:,} of {:,} steps".format(*summary.plan)
        yield printable(
            f"{name} passed on an unfinished plan, {steps}. Left out: {some_of(summary.left_out)}"
        )
    if summary.changed:
        yield printable(changed_state(name, summary.changed))


def plan_figures(reports: Mapping[Direction, Report]) -> tuple[tuple[int, int], tuple[str, ...]]:
    every = {direction: report.progress or Progress() for direction, report in reports.items()}
    figures = sum(p.done for p in every.values()), sum(p.steps or 0 for p in every.values())
    return figures, tuple(left_out(every))


def _counts(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in counts.items())


def judged_counts(reports: Mapping[Direction, Report]) -> tuple[Counts, Counts, Counts]:
    """By direction, by dtype and by layout."""
    counters: list[Counter[str]] = [Counter(), Counter(), Counter()]
    for direction, report in reports.items():
        for cell, tally in report.coverage.items():
            for counter, name in zip(counters, (direction, *cell), strict=True):
                counter[name] += tally.verdicts["passed"] + tally.verdicts["failed"]
    directions, dtypes, layouts = (dict((+counter).most_common()) for counter in counters)
    return directions, dtypes, layouts


def ranked(failures: Sequence[Failure], seen: Mapping[str, int]) -> list[tuple[Finding, Failure]]:
    """Worst first, and a silent fault before a rejected input."""
    rows = [{"id": str(i), **failure_row(failure)} for i, failure in enumerate(failures)]
    findings = sorted(group(rows, seen), key=lambda finding: finding.kind == "exception")
    return [(finding, failures[int(finding.failure)]) for finding in findings]


def block(finding: Finding, failure: Failure) -> str:
    return "\n".join((headline(finding), *details(finding, failure)))
