"""What a check covered, and what it found, as text."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from fuzzer.model.case import Direction
from fuzzer.model.failure import Failure
from fuzzer.model.work import Report
from fuzzer.store.rows import failure_row
from fuzzer.triage.block import counted, details, headline, narrowing_lines, printable
from fuzzer.triage.findings import Finding, group


@dataclass(frozen=True, repr=False)
class Summary:
    """The counts are of cases. The last three count only those that were judged."""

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

    def __repr__(self) -> str:
        cases = counted(self.cases, "case")
        entries = [
            ("verdicts", _counts(self.verdicts)),
            ("direction", _counts(self.directions)),
            ("dtypes", _counts(self.dtypes)),
            ("layouts", _counts(self.layouts)),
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


def _counts(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in counts.items())


def judged_counts(reports: Mapping[Direction, Report]) -> list[dict[str, int]]:
    """By direction, by dtype and by layout."""
    counters: list[Counter[str]] = [Counter(), Counter(), Counter()]
    for direction, report in reports.items():
        for cell, tally in report.coverage.items():
            for counter, name in zip(counters, (direction, *cell), strict=True):
                counter[name] += tally.verdicts["passed"] + tally.verdicts["failed"]
    return [dict((+counter).most_common()) for counter in counters]


def ranked(failures: Sequence[Failure], seen: Mapping[str, int]) -> list[tuple[Finding, Failure]]:
    """Worst first, and a silent fault before a rejected input."""
    rows = [{"id": str(i), **failure_row(failure)} for i, failure in enumerate(failures)]
    findings = sorted(group(rows, seen), key=lambda finding: finding.kind == "exception")
    return [(finding, failures[int(finding.failure)]) for finding in findings]


def block(finding: Finding, failure: Failure) -> str:
    return "\n".join((headline(finding), *details(finding, failure)))
