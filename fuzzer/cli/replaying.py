"""`ulpfuzz replay` and `diff`."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from fuzzer.cli.damage import reporting_damage
from fuzzer.cli.output import command, err, out, print_headline, print_json
from fuzzer.model.failure import USER, Failure, KernelRef
from fuzzer.model.verdict import fault
from fuzzer.model.work import FORMS, Settings
from fuzzer.refs.errors import InputError
from fuzzer.store.folder import Folder
from fuzzer.store.rows import Row, retrial_row
from fuzzer.supervise.replay import Replay, replay
from fuzzer.supervise.sanitize import require_sanitizer, sanitize
from fuzzer.supervise.supervisor import Supervisor
from fuzzer.supervise.template import REPLAY
from fuzzer.triage.block import describe_worst, first_line, printable
from fuzzer.triage.difference import CHANGES, Change, Difference
from fuzzer.triage.findings import Finding, read_findings, resolve, undamaged_failures

_SKIP = 125  # what `git bisect run` takes for a commit that cannot be tested


@dataclass(frozen=True)
class Against:
    """What to run stored cases on, where that is not what they failed on."""

    device: str | None = None
    backend: str | None = None
    kernel: str | None = None  # FILE.py:FUNC
    imports: tuple[str, ...] = ()
    timeout_s: float = Settings.timeout_s
    sanitize: bool = False

    def __post_init__(self) -> None:
        if self.sanitize:
            require_sanitizer()
        if self.backend and self.kernel:
            raise InputError("--backend and --kernel each name what to run; leave one out")
        if self.kernel and ":" not in self.kernel:
            raise InputError(
                f"--kernel {self.kernel!r} is incomplete; write it as FILE.py:FUNCTION"
            )

    def kernel_for(self, stored: KernelRef) -> KernelRef:
        if self.backend:
            backend = self.backend.strip().lower()
            return KernelRef(stored.op, backend, f"{backend}.{stored.op}")
        if stored.problem:
            path = os.path.abspath(self.kernel.rpartition(":")[0]) if self.kernel else stored.path
            return replace(stored, path=path)
        name = self.kernel.removeprefix(f"{stored.op}=") if self.kernel else stored.name
        file = Path(os.path.expanduser(name.rpartition(":")[0]))
        # A campaign from another machine names its kernel's file as it was typed there.
        has_moved = stored.path and not os.path.exists(stored.path) and file.is_file()
        if self.kernel or has_moved:
            return KernelRef(stored.op, USER, name, str(file.resolve()))
        return stored

    def settings_for(self, failure: Failure) -> Settings:
        device = (self.device or failure.place.device).strip().lower()
        forms = frozenset(FORMS)
        return Settings(device, forms=forms, timeout_s=self.timeout_s, imports=self.imports)


def _replays(failures: Sequence[Failure], against: Against) -> Iterator[Replay]:
    kernels = [against.kernel_for(failure.kernel) for failure in failures]
    for what in dict.fromkeys(k.path or f"backend {k.backend}" for k in kernels):
        err.print(printable(f"importing {what}"))
    for failure, kernel in zip(failures, kernels, strict=True):
        result = replay(failure, kernel, settings := against.settings_for(failure))
        is_due = against.sanitize and result.state != "cannot run"
        if is_due and (sanitized := sanitize(failure, kernel, settings)):
            result = replace(result, sanitizer=sanitized.text)
            if sanitized.has_errors and not result.fails:
                verdict = fault(failure.case, "out_of_bounds", "only under the sanitizer")
                result = replace(result, state="still failing", verdict=verdict, failed=1)
        yield result


def _words(failure: Failure, result: Replay) -> str:
    verdict = result.verdict
    if result.state == "cannot run":
        return f"cannot run: {verdict.message}"
    if not verdict.failed:
        return f"fixed: passes {result.tries} of {result.tries} runs"
    mismatch = verdict.mismatch
    seen = describe_worst(verdict.output, mismatch) if mismatch else first_line(verdict.message)
    if not result.fails:
        return f"fixed, down from {failure.verdict.severity} to {verdict.severity}: {seen}"
    rate = f", in {result.failed} of {result.tries} runs" * (result.state == "flaky")
    return f"{result.state}{rate}: {seen}"


def replay_folder(
    location: str, prefix: str | None, against: Against, save: bool, bisect: bool, as_json: bool
) -> int:
    if save and (against.backend or against.kernel):
        raise InputError("--save records how the same kernel fares; leave it out for another one")
    folder = Folder.open(location)
    untested = _SKIP if bisect else 2
    with reporting_damage(folder, is_text=not as_json, status=untested):
        results = _replay_findings(folder, prefix, against, save, as_json)
    if any(result.fails for result in results):
        return 1
    return untested * any(result.state == "cannot run" for result in results)


def _replay_findings(
    folder: Folder, prefix: str | None, against: Against, save: bool, as_json: bool
) -> list[Replay]:
    findings = read_findings(folder)
    chosen = [resolve(folder, findings, prefix)] if prefix else [(f, f.failure) for f in findings]
    stored = undamaged_failures(folder, [id_ for _, id_ in chosen])
    chosen = [(finding, id_) for finding, id_ in chosen if id_ in stored]
    failures = [stored[id_] for _, id_ in chosen]
    results, objects = [], []
    for (finding, _), failure, result in zip(
        chosen, failures, _replays(failures, against), strict=True
    ):
        results.append(result)
        counts = {"failed": result.failed, "runs": result.tries, "detail": _words(failure, result)}
        objects.append(
            {"finding": finding.finding, "title": finding.title, "result": result.state, **counts}
        )
        objects[-1] |= {"sanitizer": result.sanitizer} if against.sanitize else {}
        if not as_json:
            out.print(printable(f"{finding.finding}  {finding.title}"))
            out.print(printable(f"  {_words(failure, result)}"))
            for line in result.sanitizer.splitlines():
                out.print(printable(f"  {line}"))
    if as_json:
        print_json(objects)
    elif len(results) != 1:
        states = Counter(result.state for result in results)
        out.print(", ".join(f"{n:,} {s}" for s, n in states.items()) or "no findings to replay")
    if save:
        _save(folder, [finding for finding, _ in chosen], failures, results, against)
    return results


def _save(
    folder: Folder,
    findings: list[Finding],
    failures: list[Failure],
    results: list[Replay],
    against: Against,
) -> None:
    rows: list[Row] = []
    hardware: dict[Settings, str] = {}
    for finding, failure, result in zip(findings, failures, results, strict=True):
        if result.state != "cannot run":
            if (settings := against.settings_for(failure)) not in hardware:
                supervisor = Supervisor(settings, REPLAY)
                hardware[settings] = supervisor.start().accelerator
                supervisor.close()
            # A cluster has its own names for its accelerators.
            here, place = hardware[settings], failure.place
            accelerator = place.accelerator if here == place.hardware else here
            if not (verdict := result.verdict).failed:
                verdict = replace(verdict, status="passed")
            rows.append(retrial_row(finding.finding, accelerator, verdict) | {"campaign": ""})
    try:
        Folder.create(folder.uri).append("retrials", rows)
    except OSError as error:
        raise folder.unwritable(error) from None


def diff(old: str, new: str, against: Against | None, as_json: bool) -> int:
    """With `against`, the old findings that the new campaign did not meet are replayed."""
    before, after = Folder.open(old), Folder.open(new)
    with reporting_damage(before, after, is_text=not as_json):
        difference = Difference(before, after)
        changes = difference.changes()
        if against:
            changes = [_verified(before, difference, c, against) for c in changes]
        changes.sort(key=lambda change: CHANGES.index(change.change))
        shifts = list(difference.shifts())
        if as_json:
            print_json([*(change.as_json() for change in changes), *(s.as_json() for s in shifts)])
        else:
            for kind in CHANGES:
                if own := [change for change in changes if change.change == kind]:
                    out.print(f"{kind} ({len(own):,})")
                for change in own:
                    print_headline(change.finding, name_kernel=True, remark=change.evidence)
            for shift in shifts:
                label = f"{shift.change}: {shift.tested.label} in {shift.dtype}"
                out.print(printable(f"{label}: {shift.evidence}"))
            if not (changes or shifts or before.damaged or after.damaged):
                out.print("neither has a finding, and no shift in accuracy shows")
            if any(change.change == "unverified" for change in changes) and not against:
                out.print(f"next: {command('diff', old, new, '--replay')}")
    return int(any(change.change in ("new", "worse") for change in changes))


def _verified(folder: Folder, difference: Difference, change: Change, against: Against) -> Change:
    finding = change.finding
    if change.change != "unverified" or not (successor := difference.successor_of(finding)):
        return change
    tested, device = successor
    if tested.backend != USER:
        against = replace(against, backend=tested.backend)
    elif tested.kernel != finding.kernel:
        against = replace(against, kernel=tested.kernel)
    if not (failure := undamaged_failures(folder, [finding.failure]).get(finding.failure)):
        return change
    (result,) = _replays([failure], replace(against, device=against.device or device))
    kind = (
        "unverified" if result.state == "cannot run" else "unchanged" if result.fails else "fixed"
    )
    return Change(kind, finding, f"on replay, {_words(failure, result)}")
