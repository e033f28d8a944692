"""What the report makes of sweeps that have no finding, or no end."""

from collections import Counter

import pytest

from fuzzer.model.sweep import Domain, Swept
from fuzzer.report.cells import Cell, Kernel
from fuzzer.report.verdict import headline_of


def sweep(shards=256, problem="", **failed):
    swept = Swept.empty(Domain("float32"), problem=problem)
    swept.shards, swept.histograms[0, 0], swept.failed = (
        set(range(shards)),
        shards << 24,
        Counter(failed),
    )
    return swept


@pytest.mark.parametrize(
    ("cell", "state", "remark"),
    [
        (Cell(sweeps=[sweep()]), "clean", ""),
        (Cell(sweeps=[sweep(shards=1)]), "inconclusive", "1 kernel barely tested"),
        (Cell(sweeps=[sweep(problem="it crashes")]), "inconclusive", "1 kernel barely tested"),
        (Cell(sweeps=[sweep(error=1)]), "failed", "failures without a finding in 1 kernel"),
        (
            Cell(sweeps=[sweep(error=1)], found=[("new", "accuracy")]),
            "error",
            "failures without a finding in 1 kernel",
        ),
    ],
)
def test_only_a_finished_sweep_in_which_nothing_failed_is_green(cell, state, remark):
    headline = headline_of([], [Kernel("k", {("forward", "float32"): cell})], [], [], [], 0)
    assert (cell.state, headline.text.partition("; ")[2]) == (state, remark)
    assert (headline.style == "clean") == (state == "clean")
