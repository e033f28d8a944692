"""Replays the known issues before the search, once on each accelerator type."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from fuzzer.campaign.crew import Crew
from fuzzer.model.failure import Failure, KernelRef, Target
from fuzzer.model.verdict import Verdict, at_least
from fuzzer.model.work import Retrial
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
    verdict: Verdict

    @property
    def still_fails(self) -> bool:
        return self.verdict.failed and at_least(self.verdict.severity, self.issue.severity)


def known_lines(replayed: Iterable[Replayed], found: Sequence[Finding | Failure]) -> Iterator[str]:
    """An entry is fixed only if its case passes everywhere, and the search did not meet it."""
    by_issue: dict[tuple[str, KernelRef], list[Replayed]] = defaultdict(list)
    for each in replayed:
        by_issue[each.issue.fault, each.kernel].append(each)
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
    crew: Crew, known: Known, targets: Iterable[Target], should_stop: Callable[[], bool]
) -> list[Replayed]:
    tested = dict.fromkeys((target.kernel, target.direction) for target in targets)
    errands = [
        (issue, kernel)
        for issue in known.issues
        for kernel, direction in tested
        if issue.case.direction == direction and issue.is_about(kernel)
    ]
    queues = {station.accelerator: deque(errands) for station in crew.stations}
    running: dict[int, Issue] = {}
    replayed: list[Replayed] = []
    while True:
        for member, station in list(crew.idle.items()):
            if queues.get(station.accelerator) and not should_stop():
                issue, kernel = queues[station.accelerator].popleft()
                processes = _FLAKY_PROCESSES if issue.is_flaky else 1
                crew.give(member, job := Retrial(kernel, issue.case, processes, runs=_RUNS))
                running[id(job)] = issue
        if not crew.busy:
            return replayed
        if should_stop():
            crew.interrupt()
        for back in crew.collect(0.2):
            issue = running.pop(id(back.job))
            if isinstance(back.job, Retrial) and back.report and back.report.retried:
                verdict = back.report.retried[-1]
                replayed.append(Replayed(issue, back.job.kernel, back.station.accelerator, verdict))
