"""Unread elements, index outputs and threads."""

import os
from contextlib import closing

import pytest
import torch

from fuzzer.execute.patches import on_threads
from tests.api.tolerance_free_bugs import (
    choose,
    loses_the_remainder,
    ragged_sum,
    repeats_on_nan,
    strays_on_nan,
    weighs_the_padding,
)
from tests.repro.standalone import Runner, clearest_failures
from ulpfuzz import check, op, tensor

pytestmark = pytest.mark.slow

ONCE = {"seed": 0, "out": None, "cases": 300, "direction": "forward"}


def test_nan_in_the_padding_must_not_show():
    with pytest.raises(AssertionError) as raised:
        check(weighs_the_padding, ragged_sum, **ONCE)
    assert "NaN when elements of x that the op does not read are NaN" in str(raised.value)
    assert "x = float32[1, 8]" in str(raised.value)
    assert "cause     memory" in str(raised.value)


def test_a_kernel_that_skips_the_padding_passes_on_such_cases():
    had_nan = []

    def skips(x, lengths):
        had_nan.append(bool(x[:, -1].isnan().any() and not x[:, 0].isnan().any()))
        return ragged_sum(x.float(), lengths).to(x.dtype)

    check(skips, ragged_sum, **ONCE)
    assert sum(had_nan) > 5


def test_a_declared_range_keeps_nan_out_of_the_padding():
    assert check(weighs_the_padding, ragged_sum, values=(-8, 8), **ONCE).findings == ()


def test_a_built_in_op_has_unread_elements_too():
    def one_hot(input, weight):
        return (torch.eye(len(weight))[input] @ weight.float()).to(weight.dtype)

    with pytest.raises(AssertionError, match="elements of weight that the op does not read"):
        check(one_hot, "embedding", sizes=(1, 40), **ONCE)


def test_what_only_the_values_hide_is_still_read():
    @op(gate=tensor("n"), x=tensor("n"))
    def gated(gate, x):
        return torch.where(gate > 0, x, 0)

    assert check(lambda gate, x: (gate > 0) * x, gated, **ONCE).cases == 300


def test_a_declared_op_s_indices_are_distinct_on_any_values():
    with pytest.raises(
        AssertionError, match=r"(?s)an invalid index when scores.*which must differ"
    ):
        check(repeats_on_nan, choose, **ONCE)


def test_a_built_in_op_s_indices_are_in_range_on_any_values():
    with pytest.raises(AssertionError, match=r"(?s)an invalid index when input.*outside 0 to 0"):
        check(strays_on_nan, "argmax", **ONCE)


def test_other_valid_indices_on_nan_are_no_error():
    summary = check(lambda scores, k: choose(scores.float().nan_to_num(0), k), choose, **ONCE)
    assert summary.verdicts["passed"] > 200


def test_an_index_that_the_reference_overwrites_is_not_held_to_the_range():
    @op(scores=tensor("n 8"))
    def dropping(scores):
        index = scores.argmax(-1)
        index[::2] = -1
        return index

    assert check(lambda scores: dropping(scores.nan_to_num(0)), dropping, **ONCE).cases == 300


def test_a_finding_says_that_it_needs_threads():
    with pytest.raises(AssertionError, match=r"(?s)when it runs on \d threads.*on one thread"):
        check(loses_the_remainder, **ONCE)


def test_a_crash_on_the_caller_s_thread_count_is_met_in_the_copy():
    def aborts(x):
        if torch.get_num_threads() == 5:
            os.abort()
        return -x

    with on_threads(5):
        with pytest.raises(AssertionError, match=r"crashes \(SIGABRT\) when it runs on 5 threads"):
            check(aborts, "neg", **ONCE)
        assert torch.get_num_threads() == 5


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (weighs_the_padding, ragged_sum),
        (repeats_on_nan, choose),
        (strays_on_nan, "argmax"),
        (loses_the_remainder, None),
    ],
)
def test_each_has_a_script_that_shows_it(function, name, tmp_path):
    with pytest.raises(AssertionError):
        check(function, name, **ONCE | {"out": tmp_path / "out"})
    [folder] = (path.parent for path in (tmp_path / "out").rglob("failures"))
    with closing(Runner(tmp_path)) as runner:
        shown, printed = runner.shows(clearest_failures(folder)[0])
    assert shown, printed


def test_what_a_window_steps_over_is_no_padding():
    def through_a_transform(input, weight, stride=1, padding=0):
        mixed = 0 * (input.double().sum() + weight.double().sum())
        return (torch.conv1d(input.double(), weight.double(), None, stride, padding) + mixed).to(
            input.dtype
        )

    check(
        through_a_transform, "conv1d", seed=0, out=None, cases=300, sizes=(1, 8), dtypes="float32"
    )
