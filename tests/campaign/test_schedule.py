import math
import random
from collections import Counter
from dataclasses import replace

import pytest

from fuzzer.campaign.schedule import Budget, Scheduler, key_of
from fuzzer.model.failure import KernelRef, Target
from fuzzer.model.report import Cell, Health, Report, Sighting, Times
from fuzzer.model.sweep import Domain, Swept
from fuzzer.search.run_queue import Experience
from fuzzer.sweep.queue import SweepQueue
from tests.campaign.harness import survey_of

TARGETS = [Target(KernelRef(f"op{i}", "torch", f"torch.op{i}"), "forward") for i in range(20)]


def report_of(cases, seconds=0.1, status="passed", layout="contiguous", **parts):
    report = Report(times=Times(seconds), **parts)
    report.coverage[Cell("float32", layout)].verdicts[status] = cases
    return report


def test_neither_a_slow_target_nor_a_fruitful_one_starves_the_rest():
    scheduler = Scheduler(TARGETS, Budget(duration_s=600), 0)
    slow, fruitful, idle, plain = TARGETS[:4]
    spent, step = Counter(), 0
    while batch := scheduler.next_batch(600 - spent.total()):
        step += 1
        report = report_of(10, batch.max_s)
        if batch.target == slow:
            report.times.total_s = 10
        elif batch.target == fruitful:
            report.sightings[Sighting(str(step), str(step))] = 1
        elif batch.target == idle:
            report = report_of(10, batch.max_s, "unsupported")
        spent[batch.target] += report.times.total_s
        scheduler.complete(batch, report)
    assert 0 < spent[idle] < spent[plain] / 4
    assert spent[plain] < spent[fruitful] < 5 * spent[plain]
    assert spent[slow] <= spent[plain] + 20
    assert min(spent[target] for target in TARGETS[3:]) > 600 / len(TARGETS) / 2


@pytest.mark.parametrize(("turn", "one_off_seconds"), [(0, 0), (2, 8)], ids=["warm-up", "import"])
def test_the_target_that_meets_a_cost_of_starting_keeps_its_share(turn, one_off_seconds):
    scheduler = Scheduler(TARGETS, Budget(duration_s=100), 0)
    unlucky, batches, spent = TARGETS[0], Counter(), 0
    while batch := scheduler.next_batch(100 - spent):
        report = report_of(10, batch.max_s)
        if (batch.target, batches[unlucky]) == (unlucky, turn):
            report.times.total_s += 8
            report.times.one_off_s = one_off_seconds
        batches[batch.target] += 1
        spent += report.times.total_s
        scheduler.complete(batch, report)
    assert batches[unlucky] >= batches[TARGETS[1]] - 2


@pytest.mark.parametrize("budget", [Budget(duration_s=60), Budget(cases=20)])
def test_idle_workers_take_different_targets(budget):
    scheduler = Scheduler(TARGETS, budget, 0)
    scheduler.set_workers({"": len(TARGETS)})
    assert {scheduler.next_batch(60).target for _ in TARGETS} == set(TARGETS)


def test_cases_that_a_batch_did_not_run_are_given_out_again():
    scheduler, done = Scheduler(TARGETS[:3], Budget(cases=1000), 0), 0
    while batch := scheduler.next_batch(1):
        cases = (batch.max_cases + 1) // 2
        scheduler.complete(batch, report_of(cases))
        done += cases
    assert done == 1000


def test_batches_that_run_nothing_still_end_the_campaign():
    scheduler = Scheduler(TARGETS, Budget(cases=100), 0)
    for _ in range(100):
        scheduler.complete(scheduler.next_batch(1), Report(health=Health(own_faults=["broken"])))
    assert scheduler.next_batch(1) is None


def test_no_seed_repeats_and_a_known_finding_is_passed_on():
    scheduler = Scheduler(TARGETS[:2], Budget(duration_s=60), 0)
    first = scheduler.next_batch(60)
    scheduler.complete(first, report_of(1, sightings=Counter({Sighting("print", "id"): 1})))
    later = [scheduler.next_batch(60) for _ in range(50)]
    assert len({batch.seed for batch in (first, *later)}) == 51
    for batch in later:
        assert batch.known == ({"print": "id"} if batch.target == first.target else {})


def test_a_lost_batch_s_cases_are_given_out_again():
    scheduler = Scheduler(TARGETS[:1], Budget(cases=4), 0)
    scheduler.complete(scheduler.next_batch(1), None)
    assert sum(batch.max_cases for batch in iter(lambda: scheduler.next_batch(1), None)) == 4


def test_runs_in_other_streams_share_no_seed():
    runs = [Scheduler(TARGETS[:2], Budget(), 7, stream) for stream in (0, 1, 2**62)]
    assert len({run.next_batch(1).seed for run in runs for _ in range(300)}) == 900


def test_a_resumed_campaign_begins_with_what_it_has_run_least_and_knows_its_findings():
    past = {("A", key_of(t)): Experience(100 - i, {"print": "id"}) for i, t in enumerate(TARGETS)}
    scheduler = Scheduler(TARGETS, Budget(), 0, 1, past)
    scheduler.set_workers({"A": 1, "B": 1})
    batch = scheduler.next_batch(1, "A")
    assert (batch.target, batch.known) == (TARGETS[-1], {"print": "id"})
    assert scheduler.next_batch(1, "B").known == {}


def test_a_kernel_that_always_hangs_gets_few_workers_and_little_time():
    hanging, workers = TARGETS[0], 16
    scheduler = Scheduler(TARGETS[:2], Budget(duration_s=600), 0)
    scheduler.set_workers({"": workers})
    running, now, spent, most_at_once = [], 0, Counter(), 0
    while now < 600:
        while len(running) < workers:
            batch = scheduler.next_batch(600)
            running.append((now + (20 if batch.target == hanging else batch.max_s), batch))
        most_at_once = max(most_at_once, sum(b.target == hanging for _, b in running))
        now, batch = running.pop(min(range(workers), key=lambda i: running[i][0]))
        report = report_of(100, batch.max_s)
        if batch.target == hanging:
            report = report_of(1, 20, "failed", health=Health(Counter(hang=1)))
        spent[batch.target] += report.times.total_s
        scheduler.complete(batch, report)
    assert most_at_once <= workers / 2
    assert spent[hanging] < 0.1 * spent.total()


def test_a_budget_of_cases_gives_up_on_a_kernel_that_never_survives():
    scheduler, deaths = Scheduler(TARGETS[:1], Budget(cases=10**6), 0), 0
    while batch := scheduler.next_batch(1):
        scheduler.complete(batch, report_of(1, status="failed", health=Health(Counter(crash=1))))
        deaths += 1
    assert deaths < 20


def test_batches_lengthen_so_that_reports_come_no_faster_from_more_workers():
    scheduler = Scheduler(TARGETS, Budget(), 0, walks=False)
    scheduler.set_workers({"A": 600, "B": 400})
    rates = (
        count / scheduler.next_batch(99, name).max_s for name, count in (("A", 600), ("B", 400))
    )
    assert sum(rates) == pytest.approx(50)


def sweeping(is_whole_job, budget):
    kernel = Target(KernelRef("abs", "torch", "torch.abs"), "forward")
    domains = {kernel: (Domain("float16"), Domain("float32"))}
    sweep_queue = SweepQueue(replace(survey_of([kernel]), domains=domains), {}, is_whole_job)
    scheduler = Scheduler([kernel], budget, 0, sweep_queue=sweep_queue)
    scheduler.set_workers({"A": 1, "B": 1})
    return scheduler


def answer(batch, shards=None, problem=""):
    report = Report(times=Times(0.5))
    if span := batch.span:
        report.swept[span.domain, "output"] = swept = Swept.empty(span.domain, problem=problem)
        swept.shards = set(span.shards if shards is None else shards)
    else:
        report.coverage[Cell("float32", "contiguous")].verdicts["passed"] = 100
    return report


def test_each_accelerator_type_sweeps_each_shard_once_though_batches_are_lost():
    scheduler, rng = sweeping(True, Budget()), random.Random(0)
    for accelerator in "AB":
        done = []
        while batch := scheduler.next_batch(math.inf, accelerator):
            is_lost = rng.random() < 0.3
            scheduler.complete(batch, None if is_lost else answer(batch), accelerator)
            done += [] if is_lost else [(batch.span.domain.dtype, s) for s in batch.span.shards]
        assert sorted(done) == [("float16", 0), *(("float32", shard) for shard in range(256))]


def test_a_sweep_whose_shards_keep_failing_is_given_up():
    scheduler, batches = sweeping(True, Budget()), 0
    while batch := scheduler.next_batch(math.inf, "A"):
        scheduler.complete(batch, answer(batch, (), "it crashes"), "A")
        batches += 1
    assert batches == 1 + 3


def test_beside_a_search_sweeps_wait_for_a_pass_and_take_at_most_half():
    scheduler, spans = sweeping(False, Budget(100)), []
    for _ in range(100):
        spans.append((batch := scheduler.next_batch(100, "A")).span)
        scheduler.complete(batch, answer(batch), "A")
    assert spans[0] is None
    assert {span.domain for span in spans[:8] if span} >= {
        Domain("float16"),
        Domain("float32", 1, True),
    }
    assert 45 <= sum(bool(span and span.domain.shards > 1) for span in spans) <= 50


def test_a_target_with_slow_cases_gets_more_time_until_it_has_had_enough():
    scheduler, cases, spent = (
        Scheduler(TARGETS[:2], Budget(600), 0, walks=False),
        Counter(),
        Counter(),
    )
    while cases[TARGETS[0]] < 1000:
        batch = scheduler.next_batch(99)
        count = int(batch.max_s * (100 if batch.target == TARGETS[0] else 5000))
        scheduler.complete(batch, report_of(count, batch.max_s))
        cases[batch.target] += count
        spent[batch.target] += batch.max_s
    assert 0 < spent[TARGETS[1]] < spent[TARGETS[0]] / 4
