"""When a sweep gets the next batch.

Small sweeps come as soon as their kernel has passed a case, and take up to a third of the time.
Once a target has been searched for a while, the shards of float32 get half of its time.
"""

from fuzzer.campaign.accounts import Account, Lane, learn_findings
from fuzzer.campaign.agenda import Agenda
from fuzzer.model.work import Batch, Report

_SHARE = 0.5  # of the time spent searching
_LARGE_AFTER_S = 2
_COMPILED_AFTER = 8  # batches
_AFTER_CASES = 256  # where only cases count, fewer would take less time than their sweeps
_PATIENCE = 4, 1.0  # slices, and seconds at least, that a shard may take beside a search


class SweepTurns:
    def __init__(self, agenda: Agenda, seed: int, timed: bool) -> None:
        self._agenda, self._seed, self._timed = agenda, seed, timed
        self.is_whole_job = agenda.is_whole_job

    def open(self, lane: Lane) -> None:
        if self.is_whole_job:
            self._agenda.enrol(lane.name)
            lane.to_sweep.extend(lane.accounts.values())

    def queued(self, lane: Lane, remaining_s: float) -> Batch | None:
        """Beside a search these are the small ones, which are free of charge."""
        small = None if self.is_whole_job else True
        if small and self._timed and lane.swept_s > lane.searched_s * _SHARE:
            return None
        while lane.to_sweep:
            if batch := self._batch(lane, lane.to_sweep[0], remaining_s, small):
                return batch
            lane.to_sweep.popleft()
        return None

    def in_place_of_search(self, lane: Lane, account: Account, remaining_s: float) -> Batch | None:
        is_ripe = account.is_queued and account.searched_s >= _LARGE_AFTER_S and not account.deaths
        if not (self._timed and is_ripe and account.swept_s < account.searched_s):
            return None
        if batch := self._batch(lane, account, remaining_s, small=False):
            account.swept_s += lane.slice_s
            lane.charge(account, lane.slice_s / account.target.breadth)
        return batch

    def searched(self, lane: Lane, account: Account, report: Report, passed: int) -> None:
        account.searched_s += report.seconds - report.one_off_seconds
        lane.searched_s += report.seconds
        if passed and not (account.is_queued or report.restarts):
            wait = _COMPILED_AFTER if self._agenda.compiles(account.target) else 1
            is_brief = not self._timed and account.batches * lane.slice_cases < _AFTER_CASES
            account.is_queued = account.batches >= wait and not is_brief
            lane.to_sweep.extend([account] * account.is_queued)

    def settle(self, lane: Lane, batch: Batch, report: Report | None) -> None:
        assert batch.span
        account, is_small = lane.accounts[batch.target], batch.span.domain.shards == 1
        self._agenda.settle(batch.target, lane.name, batch.span, report)
        if report:
            learn_findings(account, report)
            lane.swept_s += report.seconds * is_small
            account.swept_s += (report.seconds - lane.slice_s) * (not is_small)
        if self._agenda.has(batch.target, lane.name) and account not in lane.to_sweep:
            lane.to_sweep.appendleft(account)  # a shard may have come back

    def _batch(
        self, lane: Lane, account: Account, left_s: float, small: bool | None
    ) -> Batch | None:
        if not (span := self._agenda.take(account.target, lane.name, lane.slice_s, small)):
            return None
        slices, least_s = _PATIENCE
        max_s = left_s if self.is_whole_job else min(max(slices * lane.slice_s, least_s), left_s)
        seed = (self._seed, span.shards[0])
        return Batch(account.target, seed, 0, max_s, dict(account.past.known), span=span)
