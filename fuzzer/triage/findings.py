"""Groups failures into findings, and ranks those."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from fuzzer.model.causes import evident_cause
from fuzzer.model.failure import PASSED, Failure, symptom_of
from fuzzer.model.verdict import SEVERITIES, at_least
from fuzzer.refs.errors import InputError
from fuzzer.refs.formats import FORMATS
from fuzzer.store.campaigns import Source
from fuzzer.store.rows import Row, failure_row, row_failure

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
_TELLING = ("cause", "needs", "severities", "function", "reason", "trigger", "output", "rel_linf")
LIGHT_COLUMNS = tuple(dict.fromkeys((*_SHOWN, *_ALIKE, *_TELLING, "id", "failing_dtypes", "time")))

_SLIGHT = (0.1, 1e-2, 1e-3, 1e-5)  # relative errors: a point for each that it stays below
_LOUD = 2  # points for an exception, which nobody overlooks
_THIN_AT = 2**17  # rows


class Example(NamedTuple):
    """The clearest of a finding's gravest failures in one dtype."""

    failure: str  # its id
    dtype: str
    failing_dtypes: list[str]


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
    cause: str
    reason: str
    symptom: str
    needs: tuple[str, ...] | None  # format 1 has none
    function: str
    slightness: int
    dtypes: list[str]  # in which it is this grave
    severities: dict[str, str]  # for every dtype in which it fails
    examples: list[Example]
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


def rank(finding: Finding) -> tuple[int, int, bool, int, int, str]:
    """Memory faults and crashes lead. The rest go by how wrong, and how ordinary, the case is."""
    grade = SEVERITIES.index(finding.severity)
    tier = {"memory": 0, "crash": 1}.get(finding.cause, 2)
    points = finding.oddity + finding.slightness + _LOUD * (finding.cause == "exception")
    return grade, tier, not finding.minimized, points, -finding.seen, finding.finding


def group(rows: Iterable[Row], seen: Mapping[str, int]) -> list[Finding]:
    """A row may stand for several: then it has their number, and their first and last times."""
    groups = defaultdict(list)
    for row in rows:
        groups[row["finding"]].append(row)
    findings = []
    for finding, members in groups.items():
        best = min(members, key=clarity)
        peers = sorted((row for row in members if row["severity"] == best["severity"]), key=clarity)
        examples = {row["dtype"]: row for row in reversed(peers)}.values()
        severities, error = _severities(members), best["rel_linf"]
        findings.append(
            Finding(
                finding=finding,
                **{name: best[name] for name in _SHOWN},
                cause=best["cause"] or evident_cause(best["kind"]),
                reason=best["reason"] or "",
                symptom=symptom_of(*(best[n] for n in ("kind", "output", "trigger", "backend"))),
                needs=None if best["needs"] is None else tuple(best["needs"]),
                function=best["function"] or "",
                slightness=0 if error is None else sum(error < bar for bar in _SLIGHT),
                dtypes=[dtype for dtype, own in severities.items() if own == best["severity"]],
                severities=severities,
                examples=[
                    Example(row["id"], row["dtype"], list(row["failing_dtypes"]))
                    for row in sorted(examples, key=clarity)
                ],
                devices=sorted({row["device"] for row in members}),
                accelerators=sorted({row["accelerator"] for row in members}),
                seen=max(seen.get(finding, 0), sum(row.get("rows", 1) for row in members)),
                first_seen=min(row["time"] for row in members),
                last_seen=max(row.get("last") or row["time"] for row in members),
                failure=best["id"],
            )
        )
    return sorted(findings, key=rank)


def finding_of(failure: Failure) -> Finding:
    return group([{"id": "", **failure_row(failure)}], {})[0]


def _severities(rows: list[Row]) -> dict[str, str]:
    gravest: dict[str, str] = {}
    for row in rows:
        alike = dict.fromkeys(row["failing_dtypes"] or [row["dtype"]], str(row["severity"]))
        own: dict[str, str] = dict(row["severities"] or ()) | alike
        for dtype, severity in own.items():
            if severity != PASSED and at_least(severity, gravest.get(dtype, severity)):
                gravest[dtype] = severity
    return {dtype: gravest[dtype] for dtype in (*FORMATS, *gravest) if dtype in gravest}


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


def read_sighted(source: Source) -> defaultdict[str, dict[str, str]]:
    """For each finding, the gravest severity in each dtype of the failed cases that it stands for.

    Its own case may pass in some of those.
    """
    sighted: defaultdict[str, dict[str, str]] = defaultdict(dict)
    table = source.read("sightings", ["finding", "fingerprint"])
    for row in table.group_by(table.column_names).aggregate([]).to_pylist():
        words, own = row["fingerprint"].split(), sighted[row["finding"]]
        if severities := [word for word in words if word in SEVERITIES]:
            dtype, severity = words[-1], severities[-1]
            own[dtype] = min(severity, own.get(dtype, severity), key=SEVERITIES.index)
    return sighted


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
    """The finding whose id, or one of whose failures' ids, starts so; and the failure to show.

    The id that format 1 gave a bug serves too.
    """
    typed = prefix.strip().lower()
    matches = [(f, f.failure) for f in findings if f.finding.startswith(typed)]
    if not matches:
        by_id = {finding.finding: finding for finding in findings}
        owners = _owners(source, "id", typed).items()
        matches = [(by_id[owner], id_) for id_, owner in owners if owner in by_id]
    if not matches:
        heirs = set(_owners(source, "family", typed).values())
        matches = [(f, f.failure) for f in findings if f.finding in heirs]
        if len(matches) > 1 and len(typed) == len(matches[0][0].finding):
            ids = ", ".join(finding.finding for finding, _ in matches)
            raise InputError(f"{prefix!r} has been split by cause into {ids}; give one of those")
    if not matches:
        raise InputError(f"no finding {prefix!r} in {source.location}; `ulpfuzz triage` lists them")
    if len(matches) > 1:
        raise InputError(f"{prefix!r} starts {len(matches)} ids; give more of its characters")
    return matches[0]


def _owners(source: Source, column: str, prefix: str) -> dict[str, str]:
    """The finding of each failure whose value in that column starts so."""
    columns = list(dict.fromkeys(("id", "finding", column)))
    rows = source.read("failures", columns, pc.starts_with(pc.field(column), prefix))
    return {row["id"]: row["finding"] for row in rows.to_pylist()}


def read_failures(source: Source, ids: list[str]) -> dict[str, Failure]:
    failures = undamaged_failures(source, ids)
    if lost := [id_ for id_ in ids if id_ not in failures]:
        raise _lost(source, lost[0])
    return failures


def undamaged_failures(source: Source, ids: list[str]) -> dict[str, Failure]:
    """Leaves out those in `source.damaged`. A file can list a finding and have lost its case."""
    rows = source.read("failures", where=pc.field("id").isin(ids)).to_pylist() if ids else ()
    failures = {}
    for row in rows:
        try:
            failures[row["id"]] = row_failure(row)
        except (ValueError, TypeError, KeyError, IndexError):  # well-formed, and not a case
            continue
    if not source.damaged and (lost := [id_ for id_ in ids if id_ not in failures]):
        raise _lost(source, lost[0])
    return failures


def _lost(source: Source, failure: str) -> InputError:
    return InputError(
        f"failure {failure} is in a damaged file of {source.location}; "
        "remove that file, or restore it from a copy"
    )


def find(source: Source, prefix: str) -> tuple[Finding, Failure]:
    finding, id_ = resolve(source, read_findings(source), prefix)
    return finding, read_failures(source, [id_])[id_]
