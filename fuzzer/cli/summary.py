"""How a campaign went, and its exit status."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping

from fuzzer.campaign.recorder import Recorder
from fuzzer.campaign.regressions import Replayed, known_lines
from fuzzer.campaign.resume import Checkpoint
from fuzzer.campaign.schedule import key_of
from fuzzer.cli.damage import explain_damage, list_damage
from fuzzer.cli.options import Options
from fuzzer.cli.output import (
    command,
    count_findings,
    err,
    out,
    print_block,
    print_headline,
    print_out_of_memory,
    write_file,
)
from fuzzer.model.failure import USER, Target
from fuzzer.model.report import Tally, shortfall
from fuzzer.model.selection import Survey
from fuzzer.model.verdict import VALUE_KINDS, at_least
from fuzzer.triage.block import counted, details, headline, narrowing_lines, printable
from fuzzer.triage.coverage import state_of
from fuzzer.triage.junit import Outcome, junit_xml
from fuzzer.triage.out_of_memory import MEMORY_ADVICE, OutOfMemory, out_of_memory
from fuzzer.triage.progress import changed_settings, changed_state, plan_lines
from fuzzer.triage.sweeps import sweep_table

_BLOCKS, _HEADLINES = 5, 20  # how many findings the summary shows in full, and in one line
_UNFINISHED = 4  # plans that it names


def summarize(
    options: Options,
    survey: Survey,
    recorder: Recorder,
    replayed: list[Replayed],
    took_s: float,
    checkpoint: Checkpoint,
    damaged: Mapping[str, str],
) -> int:
    every, total = recorder.ledger.findings, recorder.total
    findings = [finding for finding in every if not options.known.covering(finding)]
    for finding in findings[:_BLOCKS]:
        print_block(finding, recorder.ledger.clearest[finding.finding])
        out.print()
    for finding in findings[_BLOCKS : _BLOCKS + _HEADLINES]:
        print_headline(finding, name_kernel=True)
    if (more := len(findings) - _BLOCKS - _HEADLINES) > 0:
        out.print(f"... and {more} more")
    verdicts = ", ".join(f"{count:,} {status}" for status, count in total.verdicts.most_common())
    to_sweep, swept = options.selection.to_sweep, recorder.swept
    done = counted(total.elements, "input") if to_sweep else counted(total.cases, "case")
    work = f"{done}, {took_s:.0f} s"
    if to_sweep:
        out.print("\n".join(sweep_table(swept)))
    known = f" besides {len(every) - len(findings)} known" * (len(every) > len(findings))
    out.print(f"{count_findings(findings)}{known} in {work}{': ' if verdicts else ''}{verdicts}")
    whole = {s._replace(output="") for s, own in swept.items() if s.exhaustive and own.is_complete}
    if whole and not to_sweep:
        table = command("triage", options.out, "--sweeps")
        out.print(f"{counted(len(whole), 'sweep')} of every input: {table}")
    for line in known_lines(replayed, every):
        out.print(printable(line))
    unjudged = ((t.kernel.name, t.kernel.op, reasons) for t, reasons in recorder.unjudged.items())
    exhausted = out_of_memory((*checkpoint.unjudged, *unjudged))
    lacks = {} if to_sweep else _shortfalls(options, survey, recorder)
    if options.junit:
        outcomes = _outcomes(options, survey, recorder, exhausted, lacks)
        write_file(options.junit, junit_xml(outcomes, took_s, damaged))
    _print_gaps(survey, recorder)
    for line in _plan_lines(survey, recorder):
        out.print(line)
    for kernel, settings in changed_settings(
        (i.place, i.message) for i in recorder.incidents["process_state"]
    ).items():
        out.print(printable(changed_state(kernel, settings)))
    print_out_of_memory(exhausted)
    for incident in recorder.incidents["quarantine"]:
        out.print(printable(f"hardware: {incident.place} is quarantined: {incident.message}"))
    own_faults = {incident.message: incident.place for incident in recorder.incidents["own_fault"]}
    for trouble, place in own_faults.items():
        err.print(printable(f"ulpfuzz itself failed on {place}, and lost a batch:"))
        err.print("\n".join(map(printable, trouble.splitlines())))
    if findings:
        out.print(f"next: {command('show', options.out, findings[0].finding)}")
        out.print(f"      {command('triage', options.out)}")
    if damaged:
        list_damage(damaged)
        explain_damage(damaged)
        return 2
    if any(at_least(finding.severity, options.fail_on) for finding in findings):
        return 1
    if untested := dict.fromkeys(each.kernel for each in exhausted if each.is_too_often):
        problem = f"could not test {', '.join(untested)} for lack of memory"
        err.print(printable(f"ulpfuzz: {problem}; {MEMORY_ADVICE}"))
        return 2
    if state_of(total) != "judged":
        what, longer = ("input", "") if to_sweep else ("case", ", more time")
        err.print(
            f"ulpfuzz: no {what} was judged; try other --dtypes{longer} or another --direction"
        )
        return 2
    for (kernel, op), lack in lacks.items():
        err.print(printable(f"ulpfuzz: could not test {kernel} as {op}: {lack}"))
    return 2 if own_faults or lacks else 0


def _shortfalls(options: Options, survey: Survey, recorder: Recorder) -> dict[tuple[str, str], str]:
    """Of the user's own kernels. A short campaign is not expected to reach all of a backend's."""
    tallies: defaultdict[tuple[str, str], dict[str, Tally]] = defaultdict(dict)
    for target in (t for t in survey.targets if t.kernel.backend == USER):
        tallies[key_of(target)[:2]][target.direction] = recorder.by_target[key_of(target)]
    asked = options.budget.cases / len({target.kernel for target in survey.targets})
    refused: defaultdict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    for f in (f for f in recorder.ledger.findings if f.kind not in VALUE_KINDS):
        refused[f.kernel, f.op][f.direction] += f.seen
    reasons: defaultdict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    for target, unjudged in recorder.unjudged.items():
        reasons[key_of(target)[:2]] += unjudged
    lacks = {k: shortfall(own, refused[k], asked, reasons[k]) for k, own in tallies.items()}
    return {kernel: lack for kernel, lack in lacks.items() if lack}


def _plan_lines(survey: Survey, recorder: Recorder) -> Iterator[str]:
    tallies = {key_of(target): recorder.by_target[key_of(target)] for target in survey.targets}
    live = {key for key, t in tallies.items() if not 0 < t.cases == t.verdicts["unsupported"]}
    progress = {place: own for place, own in recorder.progress.items() if place[1] in live}
    return plan_lines(progress, len(live), _UNFINISHED)


def _outcomes(
    options: Options,
    survey: Survey,
    recorder: Recorder,
    exhausted: list[OutOfMemory],
    lacks: Mapping[tuple[str, str], str],
) -> list[Outcome]:
    outcomes = {
        (t.kernel.name, t.kernel.op): Outcome(t.kernel.name, t.kernel.op) for t in survey.targets
    }
    for key in {key_of(target) for target in survey.targets}:
        tally = recorder.by_target[key]
        judged = tally.verdicts["passed"] + tally.verdicts["failed"]
        outcomes[key[:2]].judged += judged if tally.cases else tally.elements
    for target in survey.targets:
        own = (i.message for i in recorder.incidents["own_fault"] if i.place == target.label)
        outcomes[key_of(target)[:2]].own_faults += own
    for kernel, lack in lacks.items():
        outcomes[kernel].shortfall = lack
    for each in exhausted:
        outcomes[each.kernel, each.op].out_of_memory = each
    for finding in recorder.ledger.findings:
        outcome, issue = outcomes[finding.kernel, finding.op], options.known.covering(finding)
        if issue or not at_least(finding.severity, options.fail_on):
            outcome.remarks.append(
                headline(finding) + (f"  known: {issue.reason}" if issue else "")
            )
        else:
            lines = details(finding, recorder.ledger.clearest[finding.finding])
            repro = command("repro", options.out, finding.finding)
            outcome.failures.append([headline(finding), *lines, f"  next      {repro}"])
    return list(outcomes.values())


def _print_gaps(survey: Survey, recorder: Recorder) -> None:
    tallies = [(target, recorder.by_target[key_of(target)]) for target in survey.targets]
    swept = {(s.kernel, s.op, s.direction) for s in recorder.swept}
    tried = {target for target, tally in tallies if tally.cases or key_of(target) in swept}
    for label, names in (
        ("not reached", [_name(t) for t in survey.targets if t not in tried]),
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
    return printable(target.label)
