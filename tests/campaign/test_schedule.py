from collections import Counter

import pytest

from fuzzer.campaign.schedule import Budget, Scheduler
from fuzzer.model.failure import KernelRef, Target
from fuzzer.model.work import Cell, Report, Sighting

TARGETS = [Target(KernelRef(f"op{i}", "torch", f"torch.op{i}"), "forward") for i in range(20)]


def report_of(cases, seconds=0.1, status="passed", layout="contiguous", **parts):
    report = Report(seconds=seconds, **parts)
    report.coverage[Cell("float32", layout)].verdicts[status] = cases
    return report


def test_neither_a_slow_target_nor_a_fruitful_one_starves_the_rest():
    scheduler = Scheduler(TARGETS, Budget(duration_s=600), 1, 0)
    slow, fruitful, idle, plain = TARGETS[:4]
    spent, step = Counter(), 0
    while batch := scheduler.next_batch(600 - spent.total()):
        step += 1
        report = report_of(10, batch.max_s)
        if batch.target == slow:
            report.seconds = 10
        elif batch.target == fruitful:
            report.sightings[Sighting(str(step), str(step))] = 1
        elif batch.target == idle:
            report = report_of(10, batch.max_s, "unsupported")
        spent[batch.target] += report.seconds
        scheduler.settle(batch, report)
    assert 0 < spent[idle] < spent[plain] / 4
    assert spent[plain] < spent[fruitful] < 5 * spent[plain]
    assert spent[slow] <= spent[plain] + 20
    assert min(spent[target] for target in TARGETS[3:]) > 600 / len(TARGETS) / 2


@pytest.mark.parametrize(("turn", "one_off_seconds"), [(0, 0), (2, 8)], ids=["warm-up", "import"])
def test_the_target_that_meets_a_cost_of_starting_keeps_its_share(turn, one_off_seconds):
    scheduler = Scheduler(TARGETS, Budget(duration_s=100), 1, 0)
    unlucky, batches, spent = TARGETS[0], Counter(), 0
    while batch := scheduler.next_batch(100 - spent):
        report = report_of(10, batch.max_s)
        if (batch.target, batches[unlucky]) == (unlucky, turn):
            report.seconds += 8
            report.one_off_seconds = one_off_seconds
        batches[batch.target] += 1
        spent += report.seconds
        scheduler.settle(batch, report)
    assert batches[unlucky] >= batches[TARGETS[1]] - 2


@pytest.mark.parametrize("budget", [Budget(duration_s=60), Budget(cases=20)])
def test_idle_workers_take_different_targets(budget):
    scheduler = Scheduler(TARGETS, budget, len(TARGETS), 0)
    assert {scheduler.next_batch(60).target for _ in TARGETS} == set(TARGETS)


def test_cases_that_a_batch_did_not_run_are_given_out_again():
    scheduler, done = Scheduler(TARGETS[:3], Budget(cases=1000), 1, 0), 0
    while batch := scheduler.next_batch(1):
        cases = (batch.max_cases + 1) // 2
        scheduler.settle(batch, report_of(cases))
        done += cases
    assert done == 1000


def test_batches_that_run_nothing_still_end_the_campaign():
    scheduler = Scheduler(TARGETS, Budget(cases=100), 1, 0)
    for _ in range(100):
        scheduler.settle(scheduler.next_batch(1), Report(troubles=["broken"]))
    assert scheduler.next_batch(1) is None


def test_no_seed_repeats_and_a_known_finding_is_passed_on():
    scheduler = Scheduler(TARGETS[:2], Budget(duration_s=60), 1, 0)
    first = scheduler.next_batch(60)
    scheduler.settle(first, report_of(1, sightings=Counter({Sighting("print", "id"): 1})))
    later = [scheduler.next_batch(60) for _ in range(50)]
    assert len({batch.seed for batch in (first, *later)}) == 51
    for batch in later:
        assert batch.known == ({"print": "id"} if batch.target == first.target else {})
