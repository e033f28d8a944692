"""Replays the known issues before the search, once on each accelerator type."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from fuzzer.campaign.pool import WorkerPool
from fuzzer.model.failure import KernelRef
from fuzzer.model.selection import Survey
from fuzzer.model.verdict import Verdict
from fuzzer.model.work import Retrial
from fuzzer.refs.dtypes import is_float
from fuzzer.triage.block import first_line
from fuzzer.triage.findings import Finding
from fuzzer.triage.known import Issue, Known

FIXED = "fixed:"
_RUNS = 16
_FLAKY_PROCESSES = 6


@dataclass(frozen=True)
class Replayed:
    issue: Issue
    kernel: KernelRef
    accelerator: str
    dtype: str  # that its case was run in
    verdict: Verdict

    @property
    def is_as_stored(self) -> bool:
        return self.dtype == self.issue.case.dtype

    @property
    def still_fails(self) -> bool:
        return self.verdict.is_as_grave(self.issue.severity, by_format_1=self.issue.needs is None)


def dtypes_to_replay(issue: Issue, dtypes: Iterable[str]) -> list[str]:
    """Its own, and the campaign's others. One run says nothing of a flaky case or a hang."""
    is_telling = not issue.is_flaky and not issue.fingerprint.startswith("hang")
    alike = (t for t in dtypes if is_telling and is_float(t) and is_float(issue.case.dtype))
    return list(dict.fromkeys((issue.case.dtype, *alike)))


def as_replayed(known: Known, replayed: Sequence[Replayed]) -> Known:
    """With the dtypes in which each entry's case passes today."""

    def updated(issue: Issue) -> Issue:
        runs = [r for r in replayed if r.issue is issue and r.verdict.status != "unsupported"]
        failing = {r.dtype for r in runs if r.still_fails or r.verdict.is_unexplained}
        passes_in = (issue.passes_in | {run.dtype for run in runs}) - failing
        return issue if issue.is_flaky else replace(issue, passes_in=passes_in)

    return Known(tuple(map(updated, known.issues)))


def known_lines(replayed: Iterable[Replayed], found: Sequence[Finding]) -> Iterator[str]:
    """An entry is fixed only if its case passes everywhere, and the search did not meet it."""
    by_issue: dict[tuple[str, KernelRef], list[Replayed]] = defaultdict(list)
    for each in replayed:
        if each.is_as_stored:
            by_issue[each.issue.finding, each.kernel].append(each)
    for runs in by_issue.values():
        issue = runs[0].issue
        name = f"{issue.finding}  {issue.title}"
        if any(run.still_fails for run in runs):
            yield f"known: {name}: {issue.reason}"
        elif any(Known((issue,)).covering(each) for each in found):
            yield f"known: {name}: its case passes now, but others still fail; accept it anew"
        elif unrun := next((run for run in runs if run.verdict.status == "unsupported"), None):
            yield f"known: {name}: its case cannot run: {first_line(unrun.verdict.message)}"
        elif issue.accelerator not in (places := sorted({run.accelerator for run in runs})):
            here = ", ".join(places)
            yield f"{FIXED} {name}: its case passes on {here}; it failed on {issue.accelerator}"
        else:
            yield f"{FIXED} {name}: its case passes now, so its entry can go"


def replay_known(
    pool: WorkerPool, known: Known, survey: Survey, should_stop: Callable[[], bool]
) -> list[Replayed]:
    tested = dict.fromkeys((target.kernel, target.direction) for target in survey.targets)
    replays = [
        (issue, kernel, dtype)
        for issue in known.issues
        for kernel, direction in tested
        if issue.case.direction == direction and issue.is_about(kernel)
        for dtype in dtypes_to_replay(issue, survey.dtypes[kernel])
    ]
    queues = {device.accelerator: deque(replays) for device in pool.devices}
    running: dict[int, Issue] = {}
    replayed: list[Replayed] = []
    while True:
        for member, device in list(pool.idle.items()):
            if queues.get(device.accelerator) and not should_stop():
                issue, kernel, dtype = queues[device.accelerator].popleft()
                processes = _FLAKY_PROCESSES if issue.is_flaky else 1
                job = Retrial(kernel, issue.case.in_dtype(dtype), processes, runs=_RUNS)
                pool.give(member, job)
                running[id(job)] = issue
        if not pool.busy:
            return replayed
        if should_stop():
            pool.interrupt()
        for back in pool.collect(0.2):
            issue, done = running.pop(id(back.job)), back.job
            if isinstance(done, Retrial) and back.report and back.report.retried:
                where, verdict = back.device.accelerator, back.report.retried[-1]
                replayed.append(Replayed(issue, done.kernel, where, done.case.dtype, verdict))
