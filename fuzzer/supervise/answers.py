"""A sandboxed process's answers, as lines of JSON. Its failures travel as Parquet."""

import base64
import json
from collections import Counter
from dataclasses import asdict
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from fuzzer.model.failure import Failure
from fuzzer.model.pairs import PAIR_VERDICTS, Judgement
from fuzzer.model.report import Cell, Report, Tally
from fuzzer.model.verdict import KINDS, SEVERITIES
from fuzzer.store.rows import as_text, failure_row, row_failure
from fuzzer.store.schema import SCHEMAS


def packed(failures: list[Failure]) -> str:
    buffer = pa.BufferOutputStream()
    rows = pa.Table.from_pylist(list(map(failure_row, failures)), SCHEMAS["failures"])
    pq.write_table(rows, buffer, compression="zstd")
    return base64.b64encode(buffer.getvalue()).decode()


def unpacked(text: str) -> list[Failure]:
    table = pq.read_table(pa.BufferReader(base64.b64decode(text)), schema=SCHEMAS["failures"])
    failures = list(map(row_failure, table.to_pylist()))
    if not all(f.verdict.kind in KINDS and f.verdict.severity in SEVERITIES for f in failures):
        raise ValueError("a failure of no known kind")
    return failures


def as_answer(report: Report) -> dict[str, Any]:
    assert report.judgement
    return {
        "judgement": asdict(report.judgement),
        "failures": packed(report.failures),
        "coverage": [
            (*cell, dict(t.verdicts), t.elements, t.ulp_histogram, t.norm_histogram)
            for cell, t in report.coverage.items()
        ],
        "unjudged": dict(report.unjudged),
    }


def report_in(answer: dict[str, Any]) -> Report:
    """Raises whatever an answer of another form leads to."""
    given, report = answer["judgement"], Report(failures=unpacked(answer["failures"]))
    report.judgement = Judgement(
        PAIR_VERDICTS[PAIR_VERDICTS.index(given["verdict"])],
        as_text(given["cause"]),
        as_text(given["reason"]),
        failing=tuple(map(as_text, given["failing"])),
        sizes=tuple(map(as_text, given["sizes"])),
        notes=tuple(map(as_text, given["notes"])),
        custom_kernels=None if given["custom_kernels"] is None else bool(given["custom_kernels"]),
    )
    for dtype, layout, verdicts, elements, ulps, norms in answer["coverage"]:
        counts = [list(map(int, histogram)) for histogram in (ulps, norms)]
        tally = Tally(_counter(verdicts), int(elements), counts[0], 0, counts[1])
        report.coverage[Cell(as_text(dtype), as_text(layout))] = tally
    report.unjudged = _counter(answer["unjudged"])
    return report


def merged(lines: list[bytes]) -> dict[str, Any]:
    """A later answer takes the place of what an earlier one has said."""
    return {key: value for line in lines for key, value in json.loads(line).items()}


def _counter(counts: dict[str, int]) -> Counter[str]:
    return Counter({as_text(name): int(count) for name, count in counts.items()})
