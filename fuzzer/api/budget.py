"""How a check spends its cases and its time: on the plan first, then on the random search."""

import math
import time
from dataclasses import replace

from fuzzer.api.in_process import InProcess
from fuzzer.campaign.schedule import Budget, Scheduler, key_of, seed_of
from fuzzer.model.case import Direction
from fuzzer.model.failure import Target
from fuzzer.model.report import Report
from fuzzer.model.work import Batch
from fuzzer.search.loop import Search
from fuzzer.search.run_queue import Account, Experience, learn
from fuzzer.search.runner import Runner
from fuzzer.search.walk import Walk

_RANDOM_CASES, _MOST_S = 400, 30  # by default
_MOST_COMPILING_S = 120  # that the default time is lengthened by
_PLANS_TIME, _PLANS_CASES = 5 / 6, 1 / 2  # at most
_TURN_CASES = 64  # of one direction's plan, before the other's


class Spending:
    def __init__(
        self, runner: Runner, host: InProcess, cases: int | None, duration_s: float | None
    ) -> None:
        self._runner, self._host = runner, host
        self._cases, self._duration_s = math.ceil(cases) if cases else None, duration_s
        self._most_s = duration_s or (math.inf if cases else _MOST_S)
        self._started = time.monotonic()
        self.reports: dict[Direction, Report] = {}
        self.is_forward_only = False

    def search(self, targets: list[Target], seed: int) -> None:
        self.reports = {target.direction: Report() for target in targets}
        accounts = [Account(target, i, Experience()) for i, target in enumerate(targets)]
        self._walk(accounts, seed)
        while not self._host.stopping and self._draw(accounts, seed):
            pass

    def _walk(self, accounts: list[Account], seed: int) -> None:
        most = self._cases * _PLANS_CASES // 1 if self._cases else math.inf
        while not self._host.stopping:
            unfinished = [a for a in self._live(accounts) if not a.past.progress.is_over]
            cases, left_s = most - self._cases_run, self._most_s * _PLANS_TIME - self._spent_s
            if not unfinished or cases <= 0 or left_s <= 0:
                return
            account = min(unfinished, key=self._used)
            target, past = account.target, account.past
            cases = min(cases, _TURN_CASES, max(most // len(accounts), 1) if self._cases else cases)
            seconds = min(left_s, self._most_s / 8)
            batch = Batch(target, seed_of(seed, 0, target), cases, seconds, dict(past.known))
            learn(account, self._run(replace(batch, progress=past.progress)))

    def _used(self, account: Account) -> float:
        report = self.reports[account.target.direction]
        return report.total.cases if math.isinf(self._most_s) else report.times.total_s

    def _draw(self, accounts: list[Account], seed: int) -> bool:
        """Whether it must begin again, without a direction that the kernel turns out to lack."""
        if not (live := self._live(accounts)):
            return False
        cases = math.inf if self._duration_s else _RANDOM_CASES
        budget = Budget(
            self._duration_s or math.inf, self._cases - self._cases_run if self._cases else cases
        )
        past = {("", key_of(a.target)): a.past for a in live}
        scheduler = Scheduler([a.target for a in live], budget, seed, past=past, walks=False)
        by_target = {account.target: account for account in live}
        while not self._host.stopping and (
            batch := scheduler.next_batch(self._most_s - self._spent_s)
        ):
            if not (self._cases or self._duration_s):  # or one direction might use all the time
                batch = replace(batch, max_s=min(batch.max_s, _MOST_S / 16))
            scheduler.complete(batch, report := self._run(batch))
            learn(account := by_target[batch.target], report)
            if account.is_forward_only:
                return True
        return False

    def _live(self, accounts: list[Account]) -> list[Account]:
        """The tries that showed a kernel to have no gradient are no cases of its own."""
        for account in accounts:
            if account.is_forward_only and len(accounts) > 1:
                self.is_forward_only = True
                self.reports.pop(account.target.direction, None)
        return [account for account in accounts if not account.is_forward_only]

    def _run(self, batch: Batch) -> Report:
        started, work = time.monotonic(), Walk if batch.progress else Search
        work(batch, self._runner.settings, self._host, self._runner.kernel).run()
        report = self._host.take_report()
        report.times.total_s = time.monotonic() - started
        self.reports[batch.target.direction].add(report)
        return report

    @property
    def _cases_run(self) -> int:
        return sum(report.total.cases for report in self.reports.values())

    @property
    def _spent_s(self) -> float:
        compiling_s = sum(report.times.compiling_s for report in self.reports.values())
        free_s = 0 if self._duration_s else min(compiling_s, _MOST_COMPILING_S)
        return time.monotonic() - self._started - free_s
