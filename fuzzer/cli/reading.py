"""`ulpfuzz triage`, `show` and `replay`."""

from dataclasses import asdict, replace

from fuzzer.cli.output import (
    command,
    count_findings,
    err,
    out,
    print_block,
    print_headline,
    print_json,
)
from fuzzer.model.failure import Failure
from fuzzer.model.verdict import STATUSES, Verdict, at_least
from fuzzer.model.work import FORMS, Settings
from fuzzer.refs.errors import InputError
from fuzzer.store.folder import Folder
from fuzzer.supervise.messages import RunCase
from fuzzer.supervise.supervisor import Supervisor
from fuzzer.supervise.template import REPLAY
from fuzzer.triage.block import describe_worst, dump, first_line, printable
from fuzzer.triage.findings import read_failures, read_findings, resolve

_FLAKY_TRIES = 60  # misses a failure of one call in ten twice in a thousand times


def triage(location: str, as_json: bool) -> int:
    folder = Folder.open(location)
    findings = read_findings(folder)
    if as_json:
        print_json(map(asdict, findings))
        return 0
    for finding in findings:
        print_headline(finding, name_kernel=True)
    coverage = folder.read("coverage", STATUSES)
    counts = {status: sum(coverage[status].to_pylist()) for status in STATUSES}
    verdicts = ", ".join(f"{count:,} {status}" for status, count in counts.items())
    out.print(f"{count_findings(findings)} in {sum(counts.values()):,} cases: {verdicts}")
    if findings:
        out.print(f"next: {command('show', location, findings[0].finding)}")
    return 0


def show(location: str, prefix: str, full: bool) -> int:
    folder = Folder.open(location)
    finding, failure_id = resolve(folder, read_findings(folder), prefix)
    failure = read_failures(folder, [failure_id])[failure_id]
    print_block(finding, failure)
    if (mismatch := failure.verdict.mismatch) and mismatch.dtype != "int64":
        norms = f"L1 {mismatch.rel_l1:.3g}, L2 {mismatch.rel_l2:.3g}, Linf {mismatch.rel_linf:.3g}"
        out.print(f"  norms     relative {norms}")
    versions = ", ".join(f"{name} {version}" for name, version in failure.place.versions.items())
    out.print(printable(f"  with      {failure.place.hardware}; {versions}"))
    out.print(f"  next      {command('replay', location, finding.finding)}")
    if full:
        print("\n" + "\n".join(dump(failure)))
    return 0


def replay(
    location: str,
    prefix: str | None,
    device: str | None,
    imports: tuple[str, ...],
    timeout_s: float,
) -> int:
    folder = Folder.open(location)
    findings = read_findings(folder)
    chosen = [resolve(folder, findings, prefix)] if prefix else [(f, f.failure) for f in findings]
    failures = read_failures(folder, [failure_id for _, failure_id in chosen])
    for file in sorted({f.kernel.path for f in failures.values() if f.kernel.path}):
        err.print(printable(f"importing {file}"))
    statuses = [0]
    for finding, failure_id in chosen:
        failure = failures[failure_id]
        settings = Settings(
            device or failure.place.device,
            forms=frozenset(FORMS),
            timeout_s=timeout_s,
            imports=imports,
        )
        status, text = _rerun(failure, settings)
        statuses.append(status)
        out.print(printable(f"{finding.finding}  {finding.title}") + "\n  " + printable(text))
    if not chosen:
        out.print("no findings to replay")
    return 1 if 1 in statuses else max(statuses)


def _rerun(failure: Failure, settings: Settings) -> tuple[int, str]:
    """The exit status that this case calls for, and a line on how it went."""
    supervisor = Supervisor(settings, REPLAY)
    request = RunCase(failure.kernel, failure.case, settings.timeout_s)
    verdict = Verdict("unsupported")
    try:
        for attempt in range(_FLAKY_TRIES if failure.reproduced < failure.tries else 1):
            # Some kernels never fail on their first call in a process.
            case = replace(
                failure.case, earlier=failure.case.earlier + (failure.case,) * (attempt % 8)
            )
            verdict = supervisor.run_case(replace(request, case=case))
            if verdict.failed:
                break
    except InputError as error:
        return 2, f"cannot run: {error}"
    if verdict.status == "unsupported":
        return 2, f"cannot run: {verdict.message}"
    if not verdict.failed:
        return 0, "passes now"
    mismatch = verdict.mismatch
    seen = describe_worst(verdict.output, mismatch) if mismatch else first_line(verdict.message)
    if not at_least(verdict.severity, failure.verdict.severity):
        was = failure.verdict.severity
        return 0, f"down from {was} to {verdict.severity}: {seen}"
    return 1, f"still fails: {seen}"
