"""Which cases a kernel is too slow for. The pace is set by hand or by sleeping, never by speed."""

import time

import pytest
import torch

from fuzzer.model.work import TOO_SLOW
from fuzzer.search.pace import Pace
from ulpfuzz import check

ONE_RUN = {"seed": 5, "cases": 300, "direction": "forward", "out": None}


@pytest.fixture
def overhead(monkeypatch):
    """Every call seems to take 20 ms, whatever its size."""
    observe = Pace.observe
    monkeypatch.setattr(Pace, "observe", lambda self, case, _, *n: observe(self, case, 0.02, *n))


def sizes_met(**options):
    sizes = set()

    def floor(x):
        sizes.add(x.numel())
        return torch.floor(x)

    return check(floor, "floor", **ONE_RUN, **options), sizes


def test_the_overhead_of_a_call_costs_a_kernel_none_of_its_cases(overhead):
    unhurried, all_sizes = sizes_met(timeout=1e6)
    summary, sizes = sizes_met()
    assert max(all_sizes) > 65536
    assert all_sizes < sizes  # the others are the steps towards the largest
    assert str(summary) == str(unhurried)


def test_an_error_on_the_way_to_a_large_case_is_kept(overhead):
    steps = sizes_met()[1] - sizes_met(timeout=1e6)[1]

    def floor(x):
        return torch.floor(x) + 8 * (x.numel() in steps)

    with pytest.raises(AssertionError, match="ERROR"):
        check(floor, "floor", **ONE_RUN)


def test_a_slow_kernel_is_spared_the_cases_that_would_pass_for_a_hang():
    sizes = []

    def floor(x):
        sizes.append(x.numel())
        time.sleep(x.numel() * 5e-5)
        return torch.floor(x)

    summary = check(floor, "floor", timeout=2, **ONE_RUN | {"cases": 150})
    assert summary.unjudged[TOO_SLOW] > 0
    assert 256 < max(sizes) <= 2000
