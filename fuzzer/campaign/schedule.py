"""Which target gets the next batch.

Each target is charged for what it uses, and the one with the lowest bill goes next, so none
starves. One that has just shown something new pays less; one that can run nothing, or keeps ending
its process, pays more. Each accelerator type keeps its own bills, and so runs every target.

Small sweeps come as soon as their kernel has passed a case, and take up to a third of the time.
Once a target has been searched for a while, the shards of float32 get half of its time.
"""

import heapq
import math
from collections import Counter, deque
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass, field

from fuzzer.campaign.agenda import Agenda
from fuzzer.model.failure import Target
from fuzzer.model.work import FAULTS, Batch, Cell, Report

_ROUNDS = 4  # how often a campaign should come round to every target, at least
_SHRINK_AGAIN_AT = [256 * 8**k for k in range(12)]  # a fingerprint may cover a second bug
_REPORTS_PER_S = 100  # from all workers together: with more of them, batches get longer
_GAUGE_SLICE_S = 0.2
_FEW_PASSES = 8  # a batch that ends its process before so many has been of no use
_HOPELESS = 16  # such batches in a row, of a target that has never passed
_SWEEP_SHARE = 0.5  # of the time spent searching
_SWEEPS_LARGE_AFTER_S = 2
_SWEEPS_COMPILED_AFTER = 8  # batches
_SWEEPS_AFTER_CASES = 256  # where only cases count, fewer would take less time than their sweeps
_SWEEP_PATIENCE = 4, 1.0  # slices, and seconds at least, that a shard may take beside a search

Key = tuple[str, str, str]
"""A target as its rows name it: kernel, op and direction."""


def key_of(target: Target) -> Key:
    return target.kernel.name, target.kernel.op, target.direction


@dataclass(frozen=True)
class Budget:
    duration_s: float = math.inf
    cases: float = math.inf


@dataclass
class Experience:
    """What earlier runs of the campaign learned about one target on one accelerator type."""

    cases: int = 0
    known: dict[str, str] = field(default_factory=dict)  # fingerprint: finding
    seen: Counter[str] = field(default_factory=Counter)  # by fingerprint


@dataclass(eq=False)
class _Account:
    target: Target
    position: int
    past: Experience
    bill: float = 0
    batches: int = 0
    novelty: float = 0
    cells: set[Cell] = field(default_factory=set)
    deposits: dict[int, float] = field(default_factory=dict)  # of the running batches, by number
    caught: dict[str, float] = field(default_factory=dict)  # by dtype
    deaths: int = 0  # in a row
    has_passed: bool = False
    is_queued: bool = False  # for its small sweeps
    searched_s: float = 0
    swept_s: float = 0


class Scheduler:
    def __init__(
        self,
        targets: list[Target],
        budget: Budget,
        seed: int,
        stream: int = 0,
        past: Mapping[tuple[str, Key], Experience] | None = None,
        agenda: Agenda | None = None,
    ) -> None:
        """Runs that differ in `stream` share no case. `past` is by accelerator type and target."""
        self._seed, self._stream = seed, (256, stream) if stream else ()
        self._budget, self._cases_left = budget, budget.cases
        # On a budget of cases no clock is read, so that one seed and one worker give one run.
        self._timed = math.isfinite(budget.duration_s) or math.isinf(budget.cases)
        self._targets, self._past = targets, past or {}
        self._lanes: dict[str, _Lane] = {}
        self._agenda = None
        self.staff({"": 1})
        self._agenda = agenda

    def staff(self, workers: Mapping[str, int]) -> None:
        """How many there are of each accelerator type."""
        self._staffed = list(workers)
        for name in workers.keys() - self._lanes.keys():
            pasts = [
                deepcopy(self._past.get((name, key_of(t)), Experience())) for t in self._targets
            ]
            self._lanes[name] = _Lane(self._targets, pasts, self._timed)
            if self._agenda and self._agenda.is_whole_job:
                self._agenda.enrol(name)
                self._lanes[name].to_sweep.extend(self._lanes[name].accounts.values())
        for name, count in workers.items():
            lane, least_s = self._lanes[name], count * len(workers) / _REPORTS_PER_S
            lane.workers, turns = count, len(self._targets) * _ROUNDS
            if self._timed:
                share_s = self._budget.duration_s * count / turns
                lane.slice_s = max(min(share_s, 0.5), 0.03, least_s)
            if math.isfinite(self._budget.cases):
                share = self._budget.cases // (turns * sum(workers.values()))
                lane.slice_cases = min(max(share, 1), max(256, int(1000 * least_s)))

    def next_batch(self, remaining_s: float, accelerator: str = "") -> Batch | None:
        lane = self._lanes[accelerator]
        if remaining_s <= 0:
            return None
        if (batch := self._queued_sweep(lane, accelerator, remaining_s)) or self._only_sweeps:
            return batch
        # A quick accelerator type must leave cases for the targets that a slow one has not run.
        lanes = (
            ()
            if lane.untouched or math.isinf(self._cases_left)
            else map(self._lanes.__getitem__, self._staffed)
        )
        reserved = sum(other.untouched * other.slice_cases for other in lanes if other.untouched)
        cases = min(lane.slice_cases, self._cases_left - reserved)
        if cases <= 0 or (account := lane.next_account()) is None:
            return None
        is_ripe = account.searched_s >= _SWEEPS_LARGE_AFTER_S and not account.deaths
        is_owed = self._timed and account.is_queued and account.swept_s < account.searched_s
        if (
            is_ripe
            and is_owed
            and (batch := self._sweep(lane, account, accelerator, remaining_s, False))
        ):
            account.swept_s += lane.slice_s
            lane.charge(account, lane.slice_s / account.target.breadth)
            return batch
        self._cases_left -= cases if math.isfinite(cases) else 0
        lane.untouched -= not account.batches
        account.batches += 1
        # Charged while the batch runs, so that idle workers turn to other targets.
        deposit = account.deposits[account.batches] = lane.slice_s if self._timed else cases
        lane.charge(account, deposit)
        # The kernel is left out of the seed, so that two kernels for one op meet the same cases.
        target = account.target
        name = f"{target.kernel.op} {target.direction}".encode()
        seed = (self._seed, account.batches, *name, *self._stream)
        # Gauging takes as long as some dozens of cases, so it is done early on and then ever less.
        is_due = account.batches <= _ROUNDS or account.batches.bit_count() == 1
        can_afford = lane.slice_s >= _GAUGE_SLICE_S or account.batches > _ROUNDS
        to_gauge = dict(account.caught) if is_due and can_afford else None
        known = dict(account.past.known)
        return Batch(target, seed, cases, min(lane.slice_s, remaining_s), known, to_gauge)

    @property
    def _only_sweeps(self) -> bool:
        return self._agenda is not None and self._agenda.is_whole_job

    def _queued_sweep(self, lane: "_Lane", accelerator: str, remaining_s: float) -> Batch | None:
        """Beside a search these are the small ones, which are free of charge."""
        small = None if self._only_sweeps else True
        if small and self._timed and lane.swept_s > lane.searched_s * _SWEEP_SHARE:
            return None
        while lane.to_sweep:
            if batch := self._sweep(lane, lane.to_sweep[0], accelerator, remaining_s, small):
                return batch
            lane.to_sweep.popleft()
        return None

    def _sweep(
        self, lane: "_Lane", account: _Account, accelerator: str, left_s: float, small: bool | None
    ) -> Batch | None:
        span = self._agenda and self._agenda.take(account.target, accelerator, lane.slice_s, small)
        if not span:
            return None
        slices, least_s = _SWEEP_PATIENCE
        max_s = left_s if self._only_sweeps else min(max(slices * lane.slice_s, least_s), left_s)
        seed = (self._seed, *span.shards[:1])
        return Batch(account.target, seed, 0, max_s, dict(account.past.known), span=span)

    def _settle_sweep(self, batch: Batch, report: Report | None, accelerator: str) -> None:
        assert self._agenda and batch.span
        lane = self._lanes[accelerator]
        account, is_small = lane.accounts[batch.target], batch.span.domain.shards == 1
        self._agenda.settle(batch.target, accelerator, batch.span, report)
        if report:
            _learn_findings(account, report)
            lane.swept_s += report.seconds * is_small
            account.swept_s += (report.seconds - lane.slice_s) * (not is_small)
        if self._agenda.has(batch.target, accelerator) and account not in lane.to_sweep:
            lane.to_sweep.appendleft(account)  # a shard has come back

    def settle(self, batch: Batch, report: Report | None, accelerator: str = "") -> None:
        """Without a report, the batch was lost, and its cases are given out anew."""
        if batch.span:
            self._settle_sweep(batch, report, accelerator)
            return
        lane = self._lanes[accelerator]
        account = lane.accounts[batch.target]
        deposit = account.deposits.pop(batch.seed[1])
        if report is None:
            self._cases_left += batch.max_cases
            lane.charge(account, 0)
            return
        cases, passed, unsupported = _counts(report)
        if math.isfinite(batch.max_cases):
            # A batch that judged nothing still uses up a case, or the campaign might never end.
            self._cases_left += batch.max_cases - max(cases, 1)
        _learn(account, report)
        died = passed < _FEW_PASSES and any(report.restarts[cause] for cause in FAULTS)
        account.deaths = (account.deaths + 1) * died
        account.has_passed |= passed > 0
        account.searched_s += report.seconds - report.one_off_seconds
        lane.searched_s += report.seconds
        if self._agenda and passed and not (account.is_queued or report.restarts):
            wait = _SWEEPS_COMPILED_AFTER if self._agenda.compiles(batch.target) else 1
            is_brief = not self._timed and account.batches * lane.slice_cases < _SWEEPS_AFTER_CASES
            account.is_queued = account.batches >= wait and not is_brief
            lane.to_sweep.extend([account] * account.is_queued)
        weight = 0.1 if unsupported == cases else batch.target.breadth * (1 + account.novelty)
        weight /= 2 ** min(account.deaths, 5)
        # At full price, what is done once would starve a buggy kernel, or one that loads a library.
        used_s = report.seconds - 0.9 * report.one_off_seconds
        if account.batches == 1:  # its first call may have warmed up a compiler for all the others
            used_s = min(used_s, lane.slice_s)
        used = used_s if self._timed else batch.max_cases if died else max(cases, 1)
        lane.charge(account, used / weight - deposit)

    def forget(self, finding: str, accelerator: str) -> None:
        """It was a bad device's doing. If a sound one shows the like, that is news."""
        for account in self._lanes[accelerator].accounts.values():
            account.past.known = {k: f for k, f in account.past.known.items() if f != finding}


def _counts(report: Report) -> tuple[int, int, int]:
    verdicts = [tally.verdicts for tally in report.coverage.values()]
    passed, unsupported = (sum(v.get(s, 0) for v in verdicts) for s in ("passed", "unsupported"))
    return sum(v.total() for v in verdicts), passed, unsupported


def _learn_findings(account: _Account, report: Report) -> None:
    known, seen = account.past.known, account.past.seen
    for (fingerprint, finding), count in report.sightings.items():
        account.novelty += 2 * (finding not in known.values())
        known[fingerprint], before = finding, seen[fingerprint]
        seen[fingerprint] += count
        if any(before < mark <= before + count for mark in _SHRINK_AGAIN_AT):
            del known[fingerprint]


def _learn(account: _Account, report: Report) -> None:
    _learn_findings(account, report)
    for cell, tally in report.coverage.items():
        if tally.caught < account.caught.get(cell.dtype, math.inf):
            account.caught[cell.dtype] = tally.caught
    new_cells = report.coverage.keys() - account.cells
    account.cells |= new_cells
    account.novelty = min(account.novelty / 2 + len(new_cells) / 8, 3)


class _Lane:
    """The accounts of one accelerator type."""

    def __init__(self, targets: list[Target], pasts: list[Experience], timed: bool) -> None:
        self._timed, self.workers = timed, 1
        self.slice_s = self.slice_cases = math.inf
        self.untouched = len(targets)
        self.to_sweep: deque[_Account] = deque()
        self.searched_s = self.swept_s = 0.0
        # A resumed campaign begins with the targets that it has run least.
        price = 1e-12 if timed else 1
        self._ordered = [
            _Account(target, i, past, price * past.cases / target.breadth)
            for i, (target, past) in enumerate(zip(targets, pasts, strict=True))
        ]
        self.accounts = {account.target: account for account in self._ordered}
        self._requeue()

    def next_account(self) -> _Account | None:
        crowded: list[_Account] = []
        chosen = None
        while self._queue and not chosen:
            bill, position = heapq.heappop(self._queue)
            account = self._ordered[position]
            # An entry is stale if its target has been billed since.
            if bill != account.bill or account in crowded or self._is_hopeless(account):
                continue
            # One that may hang is billed only afterwards, and until then would draw every worker.
            is_risky = account.deaths or not account.cells
            if is_risky and len(account.deposits) >= self.workers / len(self._ordered):
                crowded.append(account)
            else:
                chosen = account
        for account in crowded:
            self.charge(account, 0)
        return chosen or next(iter(crowded), None)

    def _is_hopeless(self, account: _Account) -> bool:
        """Where only cases count, one timeout for each of them would take days."""
        return not self._timed and account.deaths >= _HOPELESS and not account.has_passed

    def charge(self, account: _Account, amount: float) -> None:
        account.bill += amount
        heapq.heappush(self._queue, (account.bill, account.position))
        if len(self._queue) > 4 * len(self._ordered):
            self._requeue()

    def _requeue(self) -> None:
        self._queue = sorted((account.bill, account.position) for account in self._ordered)
