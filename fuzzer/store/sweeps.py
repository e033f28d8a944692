"""Between what a sweep has measured and its Parquet rows."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from fuzzer.model.sweep import Domain, Interval, Swept, Worst
from fuzzer.model.verdict import SEVERITIES, ULP_BOUNDS
from fuzzer.store.rows import Row, as_text


class Subject(NamedTuple):
    """What was swept."""

    kernel: str
    backend: str
    op: str
    direction: str
    dtype: str
    output: str
    accelerator: str
    exhaustive: bool


def binade_starts(domain: Domain) -> np.ndarray:
    """The value nearest to zero in each."""
    return domain.values(np.arange(domain.binades) << (domain.fmt.precision - 1))


def sweep_row(subject: Subject, swept: Swept) -> Row:
    domain, worst = swept.domain, swept.worst
    return {
        **subject._asdict(),
        "operands": domain.operands,
        "arguments": as_text(swept.arguments),
        "shards": sorted(swept.shards),
        "shards_in_all": domain.shards,
        "judged": swept.judged,
        "correctly_rounded": swept.correctly_rounded,
        **{severity: swept.failed[severity] for severity in SEVERITIES},
        "max_ulp": worst.ulps if worst.inputs else None,
        "worst_inputs": worst.inputs,
        "got": worst.got,
        "expected": worst.expected,
        "binade_starts": binade_starts(domain),
        "binade_max_ulp": swept.max_ulps,
        "binade_histograms": swept.histograms.tolist(),
        "intervals": [
            interval._asdict() | dict(zip(("start", "end"), ends(domain, interval), strict=True))
            for interval in swept.intervals
        ],
        "problem": as_text(swept.problem),
    }


def ends(domain: Domain, interval: Interval) -> list[float]:
    """The first operand's values, the lower one first."""
    return sorted(domain.values(np.array([interval.first, interval.last])).tolist())


def row_swept(row: Row) -> Swept:
    worst = Worst(row["max_ulp"], tuple(row["worst_inputs"]), row["got"], row["expected"])
    return Swept(
        Domain(row["dtype"], row["operands"], not row["exhaustive"]),
        np.array(row["binade_histograms"], np.int64).reshape(-1, len(ULP_BOUNDS)),
        np.array(row["binade_max_ulp"]),
        set(row["shards"]),
        worst if worst.inputs else Worst(),
        +Counter[str]({severity: row[severity] for severity in SEVERITIES}),
        [Interval(*(each[name] for name in Interval._fields)) for each in row["intervals"]],
        row["problem"],
        row["arguments"],
    )


def merged(rows: Iterable[Row]) -> dict[Subject, Swept]:
    """A campaign's runs add up. Of several campaigns, the fullest and then the latest speaks."""
    parts: dict[tuple[Subject, str], Swept] = {}
    for row in sorted(rows, key=lambda row: row["time"]):
        key = Subject(*(row[name] for name in Subject._fields)), row["campaign"]
        if key not in parts:
            parts[key] = row_swept(row)
        elif parts[key].shards.isdisjoint(row["shards"]):
            parts[key].add(row_swept(row))
    ranked = sorted(parts.items(), key=lambda item: len(item[1].shards))
    return {subject: swept for (subject, _), swept in ranked}
