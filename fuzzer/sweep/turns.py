"""When a sweep gets the next batch.

Small sweeps come as soon as their kernel has passed a case, and take up to a third of the time.
Once a target has been searched for a while, the shards of float32 get half of its time.
"""

from fuzzer.model.report import Report
from fuzzer.model.work import Batch
from fuzzer.search.run_queue import Account, RunQueue, learn_findings
from fuzzer.sweep.queue import SweepQueue

_SHARE = 0.5  # of the time spent searching
_LARGE_AFTER_S = 2
_COMPILED_AFTER = 8  # batches
_AFTER_CASES = 256  # where only cases count, fewer would take less time than their sweeps
_PATIENCE = 4, 1.0  # slices, and seconds at least, that a shard may take beside a search


class SweepTurns:
    def __init__(self, sweep_queue: SweepQueue, seed: int, timed: bool) -> None:
        self._sweep_queue, self._seed, self._timed = sweep_queue, seed, timed
        self.is_whole_job = sweep_queue.is_whole_job

    def open(self, queue: RunQueue) -> None:
        if self.is_whole_job:
            self._sweep_queue.enrol(queue.name)
            queue.to_sweep.extend(queue.accounts.values())

    def queued(self, queue: RunQueue, remaining_s: float) -> Batch | None:
        """Beside a search these are the small ones, which are free of charge."""
        small = None if self.is_whole_job else True
        if small and self._timed and queue.swept_s > queue.searched_s * _SHARE:
            return None
        while queue.to_sweep:
            if batch := self._batch(queue, queue.to_sweep[0], remaining_s, small):
                return batch
            queue.to_sweep.popleft()
        return None

    def in_place_of_search(
        self, queue: RunQueue, account: Account, remaining_s: float
    ) -> Batch | None:
        is_ripe = account.is_queued and account.searched_s >= _LARGE_AFTER_S and not account.deaths
        if not (self._timed and is_ripe and account.swept_s < account.searched_s):
            return None
        if batch := self._batch(queue, account, remaining_s, small=False):
            account.swept_s += queue.slice_s
            queue.charge(account, queue.slice_s / account.target.breadth)
        return batch

    def searched(self, queue: RunQueue, account: Account, report: Report, passed: int) -> None:
        account.searched_s += report.times.total_s - report.times.one_off_s
        queue.searched_s += report.times.total_s
        if passed and not (account.is_queued or report.health.restarts):
            wait = _COMPILED_AFTER if self._sweep_queue.compiles(account.target) else 1
            is_brief = not self._timed and account.batches * queue.slice_cases < _AFTER_CASES
            account.is_queued = account.batches >= wait and not is_brief
            queue.to_sweep.extend([account] * account.is_queued)

    def complete(self, queue: RunQueue, batch: Batch, report: Report | None) -> None:
        assert batch.span
        account, is_small = queue.accounts[batch.target], batch.span.domain.shards == 1
        self._sweep_queue.complete(batch.target, queue.name, batch.span, report)
        if report:
            learn_findings(account, report)
            queue.swept_s += report.times.total_s * is_small
            account.swept_s += (report.times.total_s - queue.slice_s) * (not is_small)
        if self._sweep_queue.has(batch.target, queue.name) and account not in queue.to_sweep:
            queue.to_sweep.appendleft(account)  # a shard may have come back

    def _batch(
        self, queue: RunQueue, account: Account, left_s: float, small: bool | None
    ) -> Batch | None:
        if not (span := self._sweep_queue.take(account.target, queue.name, queue.slice_s, small)):
            return None
        slices, least_s = _PATIENCE
        max_s = left_s if self.is_whole_job else min(max(slices * queue.slice_s, least_s), left_s)
        seed = (self._seed, span.shards[0])
        return Batch(account.target, seed, 0, max_s, dict(account.past.known), span=span)
