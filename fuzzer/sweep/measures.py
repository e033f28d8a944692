"""Adds up what a shard's chunks have shown, and keeps a few failing inputs to make cases of."""

from typing import NamedTuple

import numpy as np

from fuzzer.model.sweep import Interval, Swept, Worst, badness, cuts, joined
from fuzzer.model.verdict import SEVERITIES, ULP_BOUNDS
from fuzzer.refs.rounding import Array
from fuzzer.sweep.grading import PASSES, Graded, Screened


class Witness(NamedTuple):
    """A failing input."""

    worst: Worst
    chunk: int  # where its chunk starts


class Measures:
    """Of one result."""

    def __init__(self, swept: Swept) -> None:
        self.swept = swept
        self.witnesses: dict[tuple[str, int], Witness] = {}  # by severity and kind of input

    def add(self, screened: Screened, binade: int | None, chunk: int) -> None:
        swept = self.swept
        if histogram := screened.histogram:
            swept.histograms[binade, : len(histogram.counts)] += histogram.counts
            swept.max_ulps[binade] = max(swept.max_ulps[binade], histogram.max_ulp)
        for worst in screened.worst:
            swept.worst = max(swept.worst, _worst(worst, np.zeros(1, int)), key=badness)
        for graded in screened.graded:
            self._add(graded, chunk)

    def close(self, shard: int) -> Swept:
        self.swept.shards.add(shard)
        self.swept.intervals = joined(self.swept.domain, self.swept.intervals)
        return self.swept

    def _add(self, graded: Graded, chunk: int) -> None:
        swept = self.swept
        binades = graded.patterns >> (swept.domain.fmt.precision - 1)
        cells = binades * len(ULP_BOUNDS) + np.searchsorted(ULP_BOUNDS, graded.ulps)
        counts = np.bincount(cells, minlength=swept.histograms.size)
        swept.histograms += counts.reshape(swept.histograms.shape)
        starts = np.flatnonzero(np.diff(binades, prepend=-1))  # the patterns ascend
        largest = np.maximum.reduceat(graded.ulps, starts)
        swept.max_ulps[binades[starts]] = np.maximum(swept.max_ulps[binades[starts]], largest)
        if largest.max() >= swept.worst.ulps:
            swept.worst = max(swept.worst, _worst(graded, np.arange(len(cells))), key=badness)
        for grade in range(graded.grades.min(), PASSES):
            if len(places := np.flatnonzero(graded.grades == grade)):
                self._add_failing(SEVERITIES[grade], graded, places, chunk)

    def _add_failing(self, severity: str, graded: Graded, places: Array, chunk: int) -> None:
        swept, patterns = self.swept, graded.patterns[places]
        swept.failed[severity] += len(places)
        for run in np.split(places, cuts(swept.domain, patterns, patterns)):
            first, last = graded.patterns[run[[0, -1]]].tolist()
            others = graded.inputs[1][run] if len(graded.inputs) > 1 else np.array([np.nan])
            low, high = float(np.fmin.reduce(others)), float(np.fmax.reduce(others))
            swept.intervals.append(Interval(severity, first, last, len(run), low, high))
        # The kinds that a fingerprint tells apart, and each sign.
        inputs = [values[places] for values in graded.inputs]
        kinds = (np.abs(inputs[0]) > 1) + 2 * (inputs[0] < 0)
        kinds[~np.logical_and.reduce([np.isfinite(values) for values in inputs])] = 4
        for kind in np.flatnonzero(np.bincount(kinds)).tolist():
            witness = Witness(_worst(graded, places[kinds == kind]), chunk)
            rival = self.witnesses.get((severity, kind), witness)
            self.witnesses[severity, kind] = max(rival, witness, key=lambda w: badness(w.worst))


def _worst(graded: Graded, places: Array) -> Worst:
    """Of equal errors, the one at the input nearest to 1."""
    ulps = graded.ulps[places]
    tied = places[ulps == ulps.max()]
    with np.errstate(all="ignore"):
        oddity = sum(np.fmin(np.abs(np.log2(np.abs(x[tied]))), 2000) for x in graded.inputs)
    at = tied[np.argmin(oddity)]
    inputs = tuple(float(values[at]) for values in graded.inputs)
    return Worst(float(graded.ulps[at]), inputs, float(graded.got[at]), float(graded.expected[at]))
