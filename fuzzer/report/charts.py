"""The numbers behind the page's charts. page.js draws them."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from fuzzer.model.failure import Failure
from fuzzer.model.sweep import Swept
from fuzzer.model.verdict import SEVERITIES, ULP_BOUNDS
from fuzzer.refs.rounding import Array
from fuzzer.store.sweeps import Subject, binade_starts
from fuzzer.triage.block import printable
from fuzzer.triage.coverage import Tested, Work
from fuzzer.triage.pattern import wrong_elements
from fuzzer.triage.standing import Standing

BUCKETS = ["0", *(f"≤ {bound:,.10g}" for bound in ULP_BOUNDS[1:-1]), "more"]

_MAP_SHAPE = (48, 192)
_MOST_ULPS = 1e10  # where a NaN is drawn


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


def accuracy(work: Mapping[Tested, Work], sweeps: Mapping[Subject, Swept]) -> dict[str, Any]:
    targets: dict[str, Any] = {
        printable(tested.label): {
            "histograms": {
                t: y.ulp_histogram for t, y in own.by_dtype.items() if any(y.ulp_histogram)
            },
            "curves": [],
        }
        for tested, own in work.items()
    }
    for subject, swept in sweeps.items():
        empty: dict[str, Any] = {"histograms": {}, "curves": []}
        target = targets.setdefault(printable(Tested(*subject[:4]).label), empty)
        ulps = np.where(swept.histograms.any(1), np.minimum(swept.max_ulps, _MOST_ULPS), np.nan)
        if swept.judged:
            target["curves"].append(
                {
                    "dtype": subject.dtype,
                    "name": printable(f"{subject.output} on {subject.accelerator}"),
                    "is_sample": swept.domain.is_sample,
                    "ulps": _short(ulps),
                }
            )
    return targets


def binades(sweeps: Mapping[Subject, Swept]) -> dict[str, list[float | None]]:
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


def _short(values: Array) -> list[float | None]:
    return [float(f"{value:.3g}") if math.isfinite(value) else None for value in values.tolist()]
