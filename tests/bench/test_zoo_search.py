"""The whole search on the zoo, seeded and bounded by cases. score_zoo.py runs all of it."""

import pytest

from fuzzer.campaign.schedule import Budget
from tests.bench.score_zoo import ZOO, score, specimens

SPECIMENS = {specimen.name: specimen for specimen in specimens(ZOO)}


def every_fifth(faults):
    return [name for name, specimen in SPECIMENS.items() if specimen.faults == faults][::5]


def search(name, tmp_path, cases, until_caught=True):
    result = score(SPECIMENS[name], Budget(cases=cases), tmp_path, until_caught=until_caught)
    assert not result.recorder.incidents["own_fault"]
    return result


def clearest(result):
    assert result.findings, "the bug was missed"
    return result.recorder.ledger.clearest[result.findings[0].finding]


@pytest.mark.parametrize(
    ("name", "numel", "condition"),
    [
        ("bug_sum__second_stage_drops_partial_block", 1025, "> 1024 and not a multiple of 1024"),
        ("bug_log__divides_by_empty_grid", 0, "raises ZeroDivisionError when a dimension is 0"),
        ("bug_sin__dense_taken_for_contiguous", 4, "input is transposed"),
        ("bug_atan__ignores_storage_offset", 1, "input has a storage offset"),
        ("bug_cumsum__expanded_grad_output", 2, "grad_output is expanded"),
        ("bug_exp__strided_out_not_copied_back", 2, "out has a strided last axis"),
        ("bug_square__offsets_wrap_at_32_bits", 2, "past 2^31"),
        ("bug_add__ignores_alpha", 1, "alpha="),
        ("bug_relu__swallows_nan", 1, "input is NaN"),
        ("bug_mean__masks_gaps_by_multiplying", 2, "reads memory outside a tensor"),
    ],
)
def test_a_bug_shrinks_to_its_minimum_and_says_what_it_needs(name, numel, condition, tmp_path):
    failure = clearest(search(name, tmp_path, 4000))
    assert (failure.case.numel, failure.minimized) == (numel, True)
    assert condition in failure.cause.title


def test_a_stateful_failure_is_stored_with_the_call_it_needs(tmp_path):
    failure = clearest(search("bug_sum__workspace_is_not_cleared", tmp_path, 2000))
    assert (failure.verdict.kind, len(failure.case.earlier)) == ("stateful", 1)
    assert failure.reproduced == failure.tries > 0


@pytest.mark.parametrize(
    "name", ["bug_mul__one_set_of_strides_for_both", "two_leaky_relu__strides_and_slope_ignored"]
)
@pytest.mark.slow
def test_each_fault_is_one_finding(name, tmp_path):
    assert search(name, tmp_path, 1500, until_caught=False).one_finding_each


@pytest.mark.slow
def test_a_finding_keeps_its_id_across_seeds(tmp_path):
    specimen, budget = SPECIMENS["bug_atan__ignores_storage_offset"], Budget(cases=600)
    first, second = (score(specimen, budget, tmp_path / str(seed), seed) for seed in (1, 2))
    assert {f.finding for f in first.findings} == {f.finding for f in second.findings} != set()


@pytest.mark.slow
@pytest.mark.parametrize("name", every_fifth(faults=1))
def test_a_planted_bug_is_caught(name, tmp_path):
    # A larger budget has larger batches, which take long if most of their cases fail.
    assert any(search(name, tmp_path / str(cases), cases).findings for cases in (24, 20_000))


@pytest.mark.slow
@pytest.mark.parametrize("name", every_fifth(faults=0))
def test_no_correct_kernel_gets_an_error(name, tmp_path):
    result = search(name, tmp_path, 150)
    assert not result.findings
    assert result.recorder.total.verdicts["passed"] > 30


@pytest.mark.slow
def test_a_failure_is_shrunk_though_its_smaller_variants_crash(tmp_path):
    file = tmp_path / "fragile.py"
    file.write_text(
        "import os\n"
        "def bug_neg__wrong_or_dead(x):\n"
        "    if x.numel() in (1, 2):\n"
        "        os.abort()\n"
        "    return x.detach() + 1\n"
    )
    result = score(next(specimens([file])), Budget(cases=16), tmp_path / "out")
    assert [finding.numel for finding in result.findings if finding.kind != "crash"] == [3]
