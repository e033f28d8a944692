"""Where a finding stands: on which devices it fails and passes, and whether it is news."""

from collections import defaultdict
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from fuzzer.model.verdict import at_least
from fuzzer.store.campaigns import Source
from fuzzer.store.rows import Row
from fuzzer.triage.findings import Finding
from fuzzer.triage.known import Known

STANDINGS = ("new", "known", "fixed")

_PUBLIC = """finding title severity kind kernel backend op direction numel oddity dtypes devices
accelerators seen failure cause reason severities"""


@dataclass(frozen=True)
class Standing:
    finding: Finding
    status: str
    fails_on: list[str]  # accelerator types
    passes_on: list[str]  # those on which its very case has passed, since it last failed there
    reason: str = ""  # for which it was accepted

    def as_json(self) -> dict[str, Any]:
        finding = self.finding
        return {name: getattr(finding, name) for name in _PUBLIC.split()} | {
            "status": self.status,
            "fails_on": self.fails_on,
            "passes_on": self.passes_on,
            "first_seen": finding.first_seen.isoformat(),
        }


def latest_retrials(source: Source) -> defaultdict[str, dict[str, Row]]:
    """By finding, and by accelerator type."""
    latest: defaultdict[str, dict[str, Row]] = defaultdict(dict)
    for row in source.read("retrials").sort_by("time").to_pylist():
        if row["verdict"] in ("passed", "failed"):
            latest[row["finding"]][row["accelerator"]] = row
    return latest


def cleared_on(finding: Finding, retrials: dict[str, Row]) -> set[str]:
    return {
        accelerator
        for accelerator, row in retrials.items()
        if (row["verdict"] == "passed" or not at_least(row["severity"], finding.severity))
        and (accelerator not in finding.accelerators or row["time"] > finding.last_seen)
    }


def standings(source: Source, findings: list[Finding], known: Known) -> list[Standing]:
    latest, result = latest_retrials(source), []
    for finding in findings:
        retrials = latest.get(finding.finding, {})
        passes = cleared_on(finding, retrials)
        fails = {*finding.accelerators, *retrials} - passes
        issue = known.covering(finding)
        status = "fixed" if not fails else "known" if issue else "new"
        result.append(
            Standing(finding, status, sorted(fails), sorted(passes), issue.reason if issue else "")
        )
    return result


@dataclass(frozen=True)
class Filter:
    """Within a field any value will do. An empty field lets all through."""

    ops: tuple[str, ...] = ()  # globs, as the next two
    backends: tuple[str, ...] = ()
    devices: tuple[str, ...] = ()  # torch's names or their types, or accelerator types
    dtypes: tuple[str, ...] = ()
    severities: tuple[str, ...] = ()
    statuses: tuple[str, ...] = ()
    causes: tuple[str, ...] = ()

    def admits(self, standing: Standing) -> bool:
        f = standing.finding
        return (
            self.admits_work(f.op, f.backend, [*f.severities], [*f.devices, *f.accelerators])
            and _any_match([f.severity], self.severities)
            and _any_match([f.cause], self.causes)
            and _any_match([standing.status], self.statuses)
        )

    def admits_work(self, op: str, backend: str, dtypes: list[str], places: list[str]) -> bool:
        kinds = [place.partition(":")[0] for place in places]
        return (
            _any_match([op], self.ops)
            and _any_match([backend], self.backends)
            and _any_match(dtypes, self.dtypes)
            and (not places or _any_match(places + kinds, self.devices))
        )


def _any_match(names: list[str], patterns: tuple[str, ...]) -> bool:
    return not patterns or any(fnmatchcase(n.lower(), p.lower()) for n in names for p in patterns)
