"""A bug report. All that came from a campaign is in code spans or fences that it cannot close."""

import re

from fuzzer.model.failure import Failure
from fuzzer.triage.block import details, printable
from fuzzer.triage.findings import Finding


def bug_report(finding: Finding, failure: Failure, script: str, data_file: str = "") -> str:
    place = failure.place
    facts = {"device": place.device, "hardware": place.hardware, **place.versions}
    beside = f" It reads its large inputs from {_span(data_file)}." if data_file else ""
    parts = [
        f"# {_span(finding.title)}",
        f"Severity {_span(finding.severity)}, in {_span(', '.join(finding.dtypes))}. "
        "The expected values are a float64 reference's, and the allowed errors are what "
        "rounding can explain.",
        _fence("\n".join(line[2:] for line in details(finding, failure)), "text"),
        "## To reproduce",
        f"The script exits with 1 while the fault is there, and with 0 once it is fixed.{beside}",
        _fence(script.rstrip(), "python"),
        "## Versions and hardware",
        _fence("\n".join(printable(f"{name}: {value}") for name, value in facts.items()), "text"),
    ]
    return "\n\n".join(parts) + "\n"


def _ticks(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


def _span(text: str) -> str:
    text, ticks = printable(text), _ticks(text, 1)
    return f"{ticks} {text} {ticks}" if "`" in text else f"`{text}`"


def _fence(text: str, language: str) -> str:
    return f"{_ticks(text, 3)}{language}\n{text}\n{_ticks(text, 3)}"
