"""Which target gets the next batch.

Each target is charged for what it uses, and the one with the lowest bill goes next, so none
starves. One that has just shown something new pays less; one that can run nothing pays more.
"""

import heapq
import math
from collections import Counter
from dataclasses import dataclass, field

from fuzzer.model.failure import Target
from fuzzer.model.work import Batch, Cell, Report

_ROUNDS = 4  # how often a campaign should come round to every target, at least
_SHRINK_AGAIN_AT = {256 * 8**k for k in range(12)}  # a fingerprint may cover a second bug


@dataclass(frozen=True)
class Budget:
    duration_s: float = math.inf
    cases: float = math.inf


@dataclass
class _Account:
    bill: float = 0
    batches: int = 0
    novelty: float = 0
    cells: set[Cell] = field(default_factory=set)
    known: dict[str, str] = field(default_factory=dict)
    seen: Counter[str] = field(default_factory=Counter)


class Scheduler:
    def __init__(self, targets: list[Target], budget: Budget, workers: int, seed: int) -> None:
        self._targets, self._seed = targets, seed
        self._accounts = {target: _Account() for target in targets}
        self._queue = [(0.0, index) for index in range(len(targets))]
        self._positions = {target: index for index, target in enumerate(targets)}
        self._cases_left = budget.cases
        # Without a duration no clock is read, so that one seed and one worker give one run.
        self._timed = math.isfinite(budget.duration_s)
        share = budget.duration_s * workers / len(targets) / _ROUNDS
        self._slice_s = min(max(share, 0.03), 0.5) if self._timed else math.inf
        self._slice_cases = budget.cases
        if math.isfinite(budget.cases):
            self._slice_cases = min(max(budget.cases // (len(targets) * _ROUNDS), 1), 256)

    def next_batch(self, remaining_s: float) -> Batch | None:
        cases = min(self._slice_cases, self._cases_left)
        if cases <= 0 or remaining_s <= 0:
            return None
        while True:  # an entry is stale if its target has been billed since
            bill, index = heapq.heappop(self._queue)
            account = self._accounts[target := self._targets[index]]
            if bill == account.bill:
                break
        self._cases_left -= cases if math.isfinite(cases) else 0
        account.batches += 1
        self._charge(target, self._deposit(cases))
        # The kernel is left out of the seed, so that two kernels for one op meet the same cases.
        name = f"{target.kernel.op} {target.direction}".encode()
        seed = (self._seed, account.batches, *name)
        return Batch(target, seed, cases, min(self._slice_s, remaining_s), dict(account.known))

    def settle(self, batch: Batch, report: Report) -> None:
        account, total = self._accounts[batch.target], report.total
        if math.isfinite(batch.max_cases):
            # A batch that judged nothing still uses up a case, or the campaign might never end.
            self._cases_left += batch.max_cases - max(total.cases, 1)
        for (fingerprint, finding), count in report.sightings.items():
            account.novelty += 2 * (finding not in account.known.values())
            account.known[fingerprint] = finding
            before = account.seen[fingerprint]
            account.seen[fingerprint] += count
            if any(before < mark <= before + count for mark in _SHRINK_AGAIN_AT):
                del account.known[fingerprint]
        new_cells = report.coverage.keys() - account.cells
        account.cells |= new_cells
        account.novelty = min(account.novelty / 2 + len(new_cells) / 8, 3)
        idle = total.verdicts["unsupported"] == total.cases
        weight = 0.1 if idle else batch.target.breadth * (1 + account.novelty)
        # At full price, what is done once would starve a buggy kernel, or one that loads a library.
        used_s = report.seconds - 0.9 * report.one_off_seconds
        if account.batches == 1:  # its first call may have warmed up a compiler for all the others
            used_s = min(used_s, self._slice_s)
        used = used_s if self._timed else max(total.cases, 1)
        self._charge(batch.target, used / weight - self._deposit(batch.max_cases))

    def _deposit(self, cases: float) -> float:
        """Charged while a batch runs, so that idle workers turn to other targets."""
        return self._slice_s if self._timed else cases

    def _charge(self, target: Target, amount: float) -> None:
        account = self._accounts[target]
        account.bill += amount
        heapq.heappush(self._queue, (account.bill, self._positions[target]))
        if len(self._queue) > 4 * len(self._targets):
            self._queue = sorted((self._accounts[t].bill, i) for t, i in self._positions.items())
