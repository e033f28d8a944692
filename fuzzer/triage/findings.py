"""Groups failures into findings, and ranks those."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import pyarrow.compute as pc

from fuzzer.model.failure import Failure
from fuzzer.model.verdict import SEVERITIES
from fuzzer.refs.errors import InputError
from fuzzer.refs.formats import CASE_DTYPES
from fuzzer.store.folder import Folder
from fuzzer.store.rows import Row, row_failure

_SHOWN = ("title", "severity", "kind", "kernel", "backend", "op", "direction", "numel")
_TOLD_APART = ("id", "finding", "fingerprint", "dtype", "device", "accelerator")
LIGHT_COLUMNS = (*_SHOWN, *_TOLD_APART, "failing_dtypes", "minimized", "time")


@dataclass(frozen=True)
class Finding:
    """Described by its clearest failure: the gravest, then the smallest, float64 last."""

    finding: str
    title: str
    severity: str
    kind: str
    kernel: str
    backend: str
    op: str
    direction: str
    numel: int
    dtypes: list[str]
    devices: list[str]
    accelerators: list[str]  # the types on which a search met it
    seen: int
    failure: str  # the id of that failure


def clarity(row: Row) -> tuple[int, bool, bool, int]:
    return (
        SEVERITIES.index(row["severity"]),
        not row["minimized"],
        row["dtype"] == "float64",
        row["numel"],
    )


def group(rows: Iterable[Row], seen: Mapping[str, int]) -> list[Finding]:
    """Worst first."""
    groups = defaultdict(list)
    for row in rows:
        groups[row["finding"]].append(row)
    findings = []
    for finding, members in groups.items():
        best = min(members, key=clarity)
        peers = [row for row in members if row["severity"] == best["severity"]]
        dtypes = {dtype for row in peers for dtype in (row["dtype"], *row["failing_dtypes"])}
        findings.append(
            Finding(
                finding=finding,
                **{name: best[name] for name in _SHOWN},
                dtypes=[dtype for dtype in CASE_DTYPES if dtype in dtypes],
                devices=sorted({row["device"] for row in members}),
                accelerators=sorted({row["accelerator"] for row in members}),
                seen=max(seen.get(finding, 0), len(members)),
                failure=best["id"],
            )
        )
    return sorted(findings, key=lambda f: (SEVERITIES.index(f.severity), -f.seen, f.finding))


def read_findings(folder: Folder) -> list[Finding]:
    seen: Counter[str] = Counter()
    for row in folder.read("sightings", ["finding", "count"]).to_pylist():
        seen[row["finding"]] += row["count"]
    return group(folder.read("failures", LIGHT_COLUMNS).to_pylist(), seen)


def resolve(folder: Folder, findings: list[Finding], prefix: str) -> tuple[Finding, str]:
    """The finding whose id, or one of whose failures' ids, starts so; and the failure to show."""
    typed = prefix.strip().lower()
    matches = [(f, f.failure) for f in findings if f.finding.startswith(typed)]
    if not matches:
        by_id = {finding.finding: finding for finding in findings}
        rows = folder.read("failures", ["id", "finding"]).to_pylist()
        matches = [
            (by_id[r["finding"]], r["id"])
            for r in rows
            if r["id"].startswith(typed) and r["finding"] in by_id
        ]
    if not matches:
        raise InputError(f"no finding {prefix!r} in {folder.location}; `ulpfuzz triage` lists them")
    if len(matches) > 1:
        raise InputError(f"{prefix!r} starts {len(matches)} ids; give more of its characters")
    return matches[0]


def read_failures(folder: Folder, ids: list[str]) -> dict[str, Failure]:
    wanted = (part.filter(pc.field("id").isin(ids)) for part in folder.scan("failures") if ids)
    failures = {row["id"]: row_failure(row) for part in wanted for row in part.to_pylist()}
    if lost := [id_ for id_ in ids if id_ not in failures]:
        raise InputError(
            f"failure {lost[0]} is in a damaged file of {folder.location}; "
            "remove that file, or restore it from a copy"
        )
    return failures
