"""Groups failures into findings, and ranks those."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime

import pyarrow as pa
import pyarrow.compute as pc

from fuzzer.model.failure import Failure
from fuzzer.model.verdict import SEVERITIES
from fuzzer.refs.errors import InputError
from fuzzer.refs.formats import FORMATS
from fuzzer.store.campaigns import Source
from fuzzer.store.rows import Row, row_failure

_SHOWN: tuple[str, ...] = (
    "title",
    "severity",
    "kind",
    "kernel",
    "backend",
    "op",
    "direction",
    "numel",
)
_SHOWN += ("oddity", "fault", "fingerprint", "minimized", "kernel_path")
_ALIKE = ("finding", "severity", "minimized", "dtype", "device", "accelerator")
LIGHT_COLUMNS = tuple(dict.fromkeys((*_SHOWN, *_ALIKE, "id", "failing_dtypes", "time")))

_THIN_AT = 2**17  # rows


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
    oddity: int
    fault: str  # as `finding`, but the same for another kernel's like failure
    fingerprint: str
    minimized: bool
    kernel_path: str
    dtypes: list[str]
    devices: list[str]
    accelerators: list[str]  # the types on which a search met it
    seen: int
    first_seen: datetime
    last_seen: datetime
    failure: str  # the id of that failure


def clarity(row: Row) -> tuple[int, bool, bool, int]:
    return (
        SEVERITIES.index(row["severity"]),
        not row["minimized"],
        row["dtype"] == "float64",
        row["numel"],
    )


def rank(finding: Finding) -> tuple[int, bool, int, int, str]:
    """The gravest first, and of those the one that a model is likeliest to run into."""
    grade = SEVERITIES.index(finding.severity)
    return grade, not finding.minimized, finding.oddity, -finding.seen, finding.finding


def group(rows: Iterable[Row], seen: Mapping[str, int]) -> list[Finding]:
    """A row may stand for several: then it has their number, and their first and last times."""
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
                dtypes=[dtype for dtype in FORMATS if dtype in dtypes],
                devices=sorted({row["device"] for row in members}),
                accelerators=sorted({row["accelerator"] for row in members}),
                seen=max(seen.get(finding, 0), sum(row.get("rows", 1) for row in members)),
                first_seen=min(row["time"] for row in members),
                last_seen=max(row.get("last") or row["time"] for row in members),
                failure=best["id"],
            )
        )
    return sorted(findings, key=rank)


def read_findings(source: Source) -> list[Finding]:
    sightings = source.read("sightings", ["finding", "count"])
    counts = sightings.group_by("finding").aggregate([("count", "sum")])
    seen = dict(zip(counts["finding"].to_pylist(), counts["count_sum"].to_pylist(), strict=True))
    parts, fresh = [], 0
    for part in source.scan("failures", LIGHT_COLUMNS):
        for start in range(0, part.num_rows, _THIN_AT):
            piece = part.slice(start, _THIN_AT)
            piece = piece.append_column("rows", pa.repeat(1, piece.num_rows))
            parts.append(piece.append_column("last", piece["time"]))
            if (fresh := fresh + piece.num_rows) >= _THIN_AT:
                parts, fresh = [_thinned(parts)], 0
    return group(_thinned(parts).to_pylist() if parts else (), seen)


def _thinned(parts: list[pa.Table]) -> pa.Table:
    """The smallest of each set of rows that `group` could tell apart only by their sizes."""
    table = pa.concat_tables(parts)
    order = pc.sort_indices(table["numel"])
    keys = table.select([*_ALIKE, "rows", "time", "last"])
    keys = keys.append_column("dtypes", pc.binary_join(table["failing_dtypes"], " "))
    keys = keys.take(order).append_column("index", order)
    totals = [("rows", "sum"), ("time", "min"), ("last", "max")]
    sets = keys.group_by([*_ALIKE, "dtypes"], use_threads=False).aggregate(
        [("index", "first"), *totals]
    )
    table = table.take(sets["index_first"])
    for name, how in totals:
        table = table.set_column(table.schema.get_field_index(name), name, sets[f"{name}_{how}"])
    return table


def resolve(source: Source, findings: list[Finding], prefix: str) -> tuple[Finding, str]:
    """The finding whose id, or one of whose failures' ids, starts so; and the failure to show."""
    typed = prefix.strip().lower()
    matches = [(f, f.failure) for f in findings if f.finding.startswith(typed)]
    if not matches:
        by_id = {finding.finding: finding for finding in findings}
        rows = source.read("failures", ["id", "finding"], pc.starts_with(pc.field("id"), typed))
        owners = {row["id"]: row["finding"] for row in rows.to_pylist()}
        matches = [(by_id[owner], id_) for id_, owner in owners.items() if owner in by_id]
    if not matches:
        raise InputError(f"no finding {prefix!r} in {source.location}; `ulpfuzz triage` lists them")
    if len(matches) > 1:
        raise InputError(f"{prefix!r} starts {len(matches)} ids; give more of its characters")
    return matches[0]


def read_failures(source: Source, ids: list[str]) -> dict[str, Failure]:
    rows = source.read("failures", where=pc.field("id").isin(ids)).to_pylist() if ids else ()
    failures = {}
    for row in rows:
        try:
            failures[row["id"]] = row_failure(row)
        except (ValueError, TypeError, KeyError, IndexError):  # well-formed, and not a case
            continue
    if lost := [id_ for id_ in ids if id_ not in failures]:
        raise InputError(
            f"failure {lost[0]} is in a damaged file of {source.location}; "
            "remove that file, or restore it from a copy"
        )
    return failures


def find(source: Source, prefix: str) -> tuple[Finding, Failure]:
    finding, id_ = resolve(source, read_findings(source), prefix)
    return finding, read_failures(source, [id_])[id_]
