"""The numbers behind the page's charts. charts.js draws them."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from fuzzer.model.failure import Failure
from fuzzer.model.sweep import Swept
from fuzzer.model.verdict import SEVERITIES, ULP_BOUNDS
from fuzzer.refs.rounding import Array
from fuzzer.report.cells import Kernel
from fuzzer.store.sweeps import Subject, binade_starts
from fuzzer.triage.block import printable
from fuzzer.triage.pattern import wrong_elements
from fuzzer.triage.standing import Standing

BUCKETS = ["0", *(f"{bound:g}" for bound in ULP_BOUNDS[1:-2]), "2<sup>20</sup>", "more"]

_MAP_SHAPE = (48, 192)


def error_map(failure: Failure) -> dict[str, Any] | None:
    """The last axis across, and all others down. A cell may stand for a block of elements."""
    mismatch = failure.verdict.mismatch
    if not mismatch or mismatch.actual.size < 2:
        return None
    wrong = np.atleast_1d(wrong_elements(mismatch).squeeze())
    wrong = wrong.reshape(-1, wrong.shape[-1])
    steps = [-(-n // most) for n, most in zip(wrong.shape, _MAP_SHAPE, strict=True)]
    for axis, step in enumerate(steps):
        wrong = np.logical_or.reduceat(wrong, range(0, wrong.shape[axis], step), axis)
    return {"wrong": wrong.astype(int).tolist(), "steps": steps, "shape": mismatch.actual.shape}


def accuracy(kernel: Kernel) -> dict[str, Any]:
    """By direction."""
    charts: dict[str, Any] = {d: {"histograms": [], "curves": []} for d, _ in kernel.cells}
    for direction, dtype, cell in kernel.rows:
        if any(counts := cell.tally.ulp_histogram):
            charts[direction]["histograms"].append({"dtype": dtype, "counts": counts})
    for subject, swept in kernel.sweeps.items():
        if swept.judged:
            charts[subject.direction]["curves"].append(
                {
                    "dtype": subject.dtype,
                    "name": printable(f"{subject.output} on {subject.accelerator}"),
                    "is_sample": swept.domain.is_sample,
                    "ulps": _short(np.where(swept.histograms.any(1), swept.max_ulps, np.nan)),
                }
            )
    return charts


def binades(sweeps: Mapping[Subject, Swept]) -> dict[str, list[float | str | None]]:
    """The magnitude at which each starts. The positive ones come first."""
    domains = {swept.domain.dtype: swept.domain for swept in sweeps.values()}
    return {
        dtype: _short(np.maximum(np.abs(binade_starts(domain)), domain.fmt.smallest_normal / 2))
        for dtype, domain in domains.items()
    }


def timeline(found: list[Standing], runs: list[dict[str, Any]]) -> dict[str, Any]:
    ends = [run[name] for run in runs for name in ("started", "time")]
    ends += [standing.finding.first_seen for standing in found]
    return {
        "ends": [min(ends).isoformat(), max(ends).isoformat()] if ends else [],
        "found": {
            severity: sorted(
                s.finding.first_seen.isoformat() for s in found if s.finding.severity == severity
            )
            for severity in SEVERITIES
        },
    }


def _short(values: Array) -> list[float | str | None]:
    """JSON has no NaN or infinity."""
    return [
        float(f"{value:.3g}") if math.isfinite(value) else "Infinity" if value > 0 else None
        for value in values.tolist()
    ]
