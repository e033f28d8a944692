"""The shrinker alone, with a predicate for a kernel and an oracle, and a count for a clock."""

import random
from dataclasses import replace
from itertools import cycle

import numpy as np
import pytest

from fuzzer.generate.draw import decode_structure, hypothesis_files_elsewhere
from fuzzer.generate.structure import Space
from fuzzer.generate.values import filled
from fuzzer.kernels.backends import backend_kernel
from fuzzer.model.verdict import Mismatch, Verdict
from fuzzer.model.work import CHOICE_BYTES, Settings
from fuzzer.refs.formats import CASE_DTYPES
from fuzzer.shrink.cause import reads_gaps
from fuzzer.shrink.minimize import minimize
from fuzzer.shrink.shrinker import Shrinker, same_error, same_fault
from tests.oracle.cases import make_case, verdict_on

FAILED = Verdict("failed", "exception", "error")


@pytest.fixture(autouse=True)
def _tidy():
    with hypothesis_files_elsewhere():
        yield


def failing(op, fails, seed):
    """A random failing draft that is far from small, with its choice bytes."""
    rng = random.Random(seed)
    space = Space(
        backend_kernel("torch", op),
        "forward",
        Settings(dtypes=CASE_DTYPES, case_memory_bytes=2**22),
    )
    while True:
        decoded = decode_structure(space, choice_bytes := rng.randbytes(CHOICE_BYTES))
        draft = decoded and next(filled(decoded[0], seed))
        if draft and draft.case.numel > 300 and fails(draft.case):
            return draft, choice_bytes


def shrinker_of(draft, fails, most_trials=5000, guards=()):
    tried = []

    def trial(candidate):
        tried.append(candidate)
        return FAILED if fails(candidate.case) else Verdict("passed")

    return Shrinker(draft, FAILED, trial, lambda: len(tried) >= most_trials, guards), tried


def shrunk(op, fails, seed):
    draft, choice_bytes = failing(op, fails, seed)
    shrinker, _ = shrinker_of(draft, fails)
    assert minimize(shrinker, choice_bytes)
    assert all(fails(draft.case) for draft, _ in shrinker.trail)
    return shrinker.draft.case


def x(case):
    return case.tensors["input"]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("op", "fails", "shape"),
    [
        ("neg", lambda c: x(c).shape[-1] > 100 if x(c).shape else False, (101,)),
        ("neg", lambda c: c.numel > 64 and c.numel % 64, (65,)),
        ("mm", lambda c: x(c).shape[0] > 4 and x(c).shape[1] > 16, (5, 17)),
    ],
)
def test_it_stops_just_past_a_threshold_with_all_else_plain(op, fails, shape, seed):
    case = shrunk(op, fails, seed)
    assert x(case).values.size == np.prod(shape)
    assert (case.dtype, case.inplace, x(case).layout.kind) == ("float32", False, "contiguous")
    assert len(np.unique(x(case).values)) == 1


@pytest.mark.parametrize("seed", range(3))
def test_it_keeps_the_one_value_that_matters(seed):
    case = shrunk("neg", lambda c: (x(c).values > 2).any(), seed)
    assert case.numel == 1


def test_it_keeps_the_layout_and_the_argument_that_matter_and_no_other():
    def fails(case):
        return case.tensors["other"].layout.kind == "stepped" and "alpha" in case.arguments

    case = shrunk("add", fails, 0)
    assert (x(case).layout.kind, "out" in case.tensors) == ("contiguous", False)
    assert case.numel <= 2


def test_it_drops_the_earlier_calls_that_do_not_matter():
    draft, _ = failing("neg", lambda c: True, 0)
    earlier = tuple(replace(draft, poison=int(i == 5)) for i in range(8))
    shrinker, _ = shrinker_of(
        replace(draft, earlier=earlier), lambda c: any(e.poison for e in c.earlier)
    )
    minimize(shrinker, None)
    assert [call.poison for call in shrinker.draft.earlier] == [1]


def test_a_guard_keeps_it_from_sliding_to_a_smaller_bug():
    draft, _ = failing("neg", lambda c: True, 0)
    shrinker, _ = shrinker_of(draft, lambda c: True, guards=[lambda _, d: d.case.numel > 40])
    minimize(shrinker, None)
    assert 40 < shrinker.draft.case.numel < draft.case.numel


def test_out_of_budget_it_says_so_and_still_holds_a_failing_case():
    def fails(case):
        return case.numel > 100

    draft, choice_bytes = failing("neg", fails, 0)
    shrinker, tried = shrinker_of(draft, fails, most_trials=3)
    assert not minimize(shrinker, choice_bytes)
    assert (len(tried), fails(shrinker.draft.case)) == (3, True)


def test_only_a_failure_as_grave_and_of_the_same_kind_is_the_same_fault():
    wrong = Verdict("failed", "wrong_value", "edge")
    assert same_fault(replace(wrong, severity="error"), wrong)
    assert not same_fault(replace(wrong, severity="accuracy"), wrong)
    assert not same_fault(FAILED, wrong)


@pytest.mark.parametrize(
    ("noise", "by_poison", "is_read"),
    [
        ([0], 0, False),
        ([0], 2**-10, True),
        ([0, 0.01, 0, -0.01], 0, False),  # as atomic additions in a half type are
        ([0, 0.01, 0, -0.01], 5, True),
        ([0, 0.01, 0, -0.01], np.nan, True),
    ],
)
def test_a_result_that_varies_between_calls_is_no_read_of_poison(noise, by_poison, is_read):
    draft, noises = failing("exp", lambda _: True, 0)[0], cycle(noise)

    def trial(candidate):
        got = np.array([2 + next(noises) + (by_poison if candidate.poison != draft.poison else 0)])
        mismatch = Mismatch("float16", got, np.ones(1), np.zeros(1), (0,), 1, 1, 1, 1, 1)
        return Verdict("failed", "wrong_value", mismatch=mismatch)

    assert reads_gaps(Shrinker(draft, trial(draft), trial, lambda: False)) == is_read


def test_errors_of_two_shapes_are_compared_by_their_norms():
    large, small = (
        verdict_on(lambda x: x.abs() * 2, make_case("abs", input=np.ones(shape)))
        for shape in ((2, 2, 2, 2), (1, 1))
    )
    assert same_error(small, large)
