"""How a campaign went, and its exit status."""

from collections import Counter

from fuzzer.campaign.recorder import Recorder
from fuzzer.campaign.schedule import key_of
from fuzzer.cli.options import Options
from fuzzer.cli.output import command, count_findings, err, out, print_block, print_headline
from fuzzer.model.failure import Peer, Target
from fuzzer.model.selection import Survey
from fuzzer.model.verdict import at_least
from fuzzer.triage.block import counted, narrowing_lines, printable

_BLOCKS, _HEADLINES = 5, 20  # how many findings the summary shows in full, and in one line


def summarize(options: Options, survey: Survey, recorder: Recorder, took_s: float) -> int:
    findings, total = recorder.ledger.findings, recorder.total
    for finding in findings[:_BLOCKS]:
        print_block(finding, recorder.ledger.clearest[finding.finding])
        out.print()
    for finding in findings[_BLOCKS : _BLOCKS + _HEADLINES]:
        print_headline(finding, name_kernel=True)
    if (more := len(findings) - _BLOCKS - _HEADLINES) > 0:
        out.print(f"... and {more} more")
    verdicts = ", ".join(f"{count:,} {status}" for status, count in total.verdicts.most_common())
    work = f"{counted(total.cases, 'case')}, {took_s:.0f} s"
    out.print(f"{count_findings(findings)} in {work}{': ' if verdicts else ''}{verdicts}")
    _print_gaps(survey, recorder)
    for incident in recorder.incidents["quarantine"]:
        out.print(printable(f"hardware: {incident.place} is quarantined: {incident.message}"))
    own_faults = {incident.message: incident.place for incident in recorder.incidents["own_fault"]}
    for trouble, place in own_faults.items():
        err.print(printable(f"ulpfuzz itself failed on {place}, and lost a batch:"))
        err.print("\n".join(map(printable, trouble.splitlines())))
    if findings:
        out.print(f"next: {command('show', options.out, findings[0].finding)}")
        out.print(f"      {command('triage', options.out)}")
    if any(at_least(finding.severity, options.fail_on) for finding in findings):
        return 1
    if not total.verdicts["passed"] + total.verdicts["failed"]:
        err.print(
            "ulpfuzz: no case was judged; try other --dtypes, another --direction or more time"
        )
        return 2
    return 2 if own_faults else 0


def _print_gaps(survey: Survey, recorder: Recorder) -> None:
    tallies = [(target, recorder.by_target[key_of(target)]) for target in survey.targets]
    for label, names in (
        ("not reached", [_name(t) for t, tally in tallies if not tally.cases]),
        ("unsupported", [_name(t) for t, y in tallies if 0 < y.cases == y.verdicts["unsupported"]]),
    ):
        if names:
            rest = f" and {len(names) - 4} more" if len(names) > 4 else ""
            out.print(f"{label}: {', '.join(names[:4])}{rest}")
    for kernel, narrowings in survey.narrowings.items():
        own = (counts for t, counts in recorder.unjudged.items() if t.kernel.name == kernel)
        if lines := narrowing_lines(narrowings, sum(own, Counter())):
            out.print("\n".join((printable(kernel), *lines)))


def _name(target: Target) -> str:
    return printable(f"{Peer(target.kernel, target.device).label} {target.direction}")
