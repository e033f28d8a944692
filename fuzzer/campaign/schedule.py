"""Which target gets the next batch.

The one with the least virtual runtime goes next, so none starves. That is the time it has used over
a weight, which is high after something new, and low if it can run nothing or keeps ending its
process. Each accelerator type has a run queue of its own, and so runs every target.
Until a target's plan is over, that gets half of what the target uses.
"""

import math
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass, replace

from fuzzer.model.failure import Target
from fuzzer.model.report import FAULTS, Report
from fuzzer.model.work import Batch
from fuzzer.search.run_queue import Experience, RunQueue, learn
from fuzzer.sweep.queue import SweepQueue
from fuzzer.sweep.turns import SweepTurns

_ROUNDS = 4  # how often a campaign should come round to every target, at least
_REPORTS_PER_S = 50  # from all workers together: with more of them, batches get longer
_SENSITIVITY_SLICE_S = 0.2
_FEW_PASSES = 8  # a batch that ends its process before so many has been of no use

Key = tuple[str, str, str]
"""A target as its rows name it: kernel, op and direction."""


def key_of(target: Target) -> Key:
    return target.kernel.name, target.kernel.op, target.direction


def seed_of(seed: int, batch: int, target: Target) -> tuple[int, ...]:
    """The kernel is left out, so that two kernels for one op meet the same cases."""
    return seed, batch, *f"{target.kernel.op} {target.direction}".encode()


@dataclass(frozen=True)
class Budget:
    duration_s: float = math.inf
    cases: float = math.inf
    overtime_s: float = math.inf  # for the last batches and second opinions, once the time is up


class Scheduler:
    def __init__(
        self,
        targets: list[Target],
        budget: Budget,
        seed: int,
        stream: int = 0,
        past: Mapping[tuple[str, Key], Experience] | None = None,
        sweep_queue: SweepQueue | None = None,
        walks: bool = True,
    ) -> None:
        """Runs that differ in `stream` share no case. `past` is by accelerator type and target."""
        self._seed, self._stream = seed, (256, stream) if stream else ()
        self._budget, self._cases_left = budget, budget.cases
        # On a budget of cases no clock is read, so that one seed and one worker give one run.
        self._timed = math.isfinite(budget.duration_s) or math.isinf(budget.cases)
        self._targets, self._past, self._walks = targets, past or {}, walks
        self._queues: dict[str, RunQueue] = {}
        self._sweeps = None
        self.set_workers({"": 1})
        self._sweeps = SweepTurns(sweep_queue, seed, self._timed) if sweep_queue else None

    def set_workers(self, workers: Mapping[str, int]) -> None:
        """How many there are of each accelerator type."""
        self._had_workers = list(workers)
        for name in workers.keys() - self._queues.keys():
            pasts = [
                deepcopy(self._past.get((name, key_of(t)), Experience())) for t in self._targets
            ]
            self._queues[name] = RunQueue(name, self._targets, pasts, self._timed)
            if self._sweeps:
                self._sweeps.open(self._queues[name])
        for name, count in workers.items():
            queue, least_s = self._queues[name], count * len(workers) / _REPORTS_PER_S
            queue.workers, turns = count, len(self._targets) * _ROUNDS
            if self._timed:
                share_s = self._budget.duration_s * count / turns
                queue.slice_s = max(min(share_s, 0.5), 0.03, least_s)
            if math.isfinite(self._budget.cases):
                share = self._budget.cases // (turns * sum(workers.values()))
                queue.slice_cases = min(max(share, 1), max(256, int(1000 * least_s)))

    def next_batch(self, remaining_s: float, accelerator: str = "") -> Batch | None:
        queue, sweeps = self._queues[accelerator], self._sweeps
        if remaining_s <= 0:
            return None
        if sweeps and ((batch := sweeps.queued(queue, remaining_s)) or sweeps.is_whole_job):
            return batch
        cases = min(queue.slice_cases, self._cases_left - self._reserved(queue))
        if cases <= 0 or (account := queue.next_account()) is None:
            return None
        if sweeps and (batch := sweeps.in_place_of_search(queue, account, remaining_s)):
            return batch
        self._cases_left -= cases if math.isfinite(cases) else 0
        queue.untouched -= not account.batches
        account.batches += 1
        # Charged while the batch runs, so that idle workers turn to other targets.
        advance = account.advances[account.batches] = queue.slice_s if self._timed else cases
        queue.charge(account, advance)
        target = account.target
        seed = (*seed_of(self._seed, account.batches, target), *self._stream)
        # A sensitivity probe takes as long as dozens of cases, so it is made ever less often.
        is_due = account.batches <= _ROUNDS or account.batches.bit_count() == 1
        can_afford = queue.slice_s >= _SENSITIVITY_SLICE_S or account.batches > _ROUNDS
        sensitivity = dict(account.caught) if is_due and can_afford else None
        known = dict(account.past.known)
        batch = Batch(target, seed, cases, min(queue.slice_s, remaining_s), known, sensitivity)
        progress = account.past.progress
        if not self._walks or progress.is_over or account.is_walking or account.plan_lead > 0:
            return batch
        account.is_walking = True
        # The first is brief, since a plain bug shows in the first few cases of either kind.
        return replace(batch, progress=progress, max_s=batch.max_s / (1 if account.cells else 4))

    def _reserved(self, queue: RunQueue) -> float:
        """A quick accelerator type must leave cases for the targets that a slow one has not run."""
        if queue.untouched or math.isinf(self._cases_left):
            return 0
        return sum(
            self._queues[n].untouched * self._queues[n].slice_cases for n in self._had_workers
        )

    def complete(self, batch: Batch, report: Report | None, accelerator: str = "") -> None:
        """Without a report, the batch was lost, and its cases are given out anew."""
        queue = self._queues[accelerator]
        if self._sweeps and batch.span:
            self._sweeps.complete(queue, batch, report)
            return
        account = queue.accounts[batch.target]
        advance = account.advances.pop(batch.seed[1])
        account.is_walking &= not batch.progress
        if report is None:
            self._cases_left += batch.max_cases
            queue.charge(account, 0)
            return
        cases, passed, unsupported = _counts(report)
        if math.isfinite(batch.max_cases):
            # A batch that judged nothing still uses up a case, or the campaign might never end.
            self._cases_left += batch.max_cases - max(cases, 1)
        learn(account, report)
        died = passed < _FEW_PASSES and any(report.health.restarts[cause] for cause in FAULTS)
        account.deaths = (account.deaths + 1) * died
        account.has_passed |= passed > 0
        if self._sweeps:
            self._sweeps.searched(queue, account, report, passed)
        weight = 0.1 if unsupported == cases else batch.target.breadth * (1 + account.novelty)
        weight /= 2 ** min(account.deaths, 5)
        # At full price, what is done once would starve a buggy kernel, or one that loads a library.
        used_s = report.times.total_s - 0.9 * report.times.one_off_s
        if account.batches == 1:  # its first call may have warmed up a compiler for all the others
            used_s = min(used_s, queue.slice_s)
        used = used_s if self._timed else batch.max_cases if died else max(cases, 1)
        account.used_s += used_s
        weight *= account.catching_up if self._timed else 1
        account.plan_lead += used if batch.progress else -used
        queue.charge(account, used / weight - advance)

    def forget(self, finding: str, accelerator: str) -> None:
        """It was a bad device's doing. If a sound one shows the like, that is news."""
        for account in self._queues[accelerator].accounts.values():
            account.past.known = {k: f for k, f in account.past.known.items() if f != finding}


def _counts(report: Report) -> tuple[int, int, int]:
    verdicts = [tally.verdicts for tally in report.coverage.values()]
    passed, unsupported = (sum(v.get(s, 0) for v in verdicts) for s in ("passed", "unsupported"))
    return sum(v.total() for v in verdicts), passed, unsupported
