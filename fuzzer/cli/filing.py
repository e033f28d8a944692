"""`ulpfuzz repro`, `accept` and `report`: the commands that write for other people."""

import sys
from pathlib import Path

from fuzzer.cli.damage import reporting_damage
from fuzzer.cli.output import command, err, out, write_file
from fuzzer.refs.errors import InputError
from fuzzer.store.campaigns import Campaigns
from fuzzer.triage.block import printable
from fuzzer.triage.findings import find, read_failures
from fuzzer.triage.known import DEFAULT_FILE, accept, read_known


def repro(
    location: str, prefix: str, as_test: bool, as_report: bool, file: str | None, kernel: str | None
) -> int:
    from fuzzer.repro.markdown import bug_report
    from fuzzer.repro.script import script_for

    if kernel and ":" not in kernel:
        raise InputError(f"--kernel {kernel!r} is incomplete; write it as FILE.py:FUNCTION")
    source = Campaigns.open(location)
    with reporting_damage(source, is_text=False):
        finding, failure = find(source, prefix)
        beside = Path(f"{file}.data") if file else None
        script = script_for(failure, as_test, beside, kernel or "")
        data_file = beside.name if beside and script.data else ""
        text = bug_report(finding, failure, script.text, data_file) if as_report else script.text
        if file:
            write_file(file, text)
        else:
            sys.stdout.buffer.write(text.encode(errors="replace"))
        if beside and script.data:
            write_file(beside, script.data)
            err.print(printable(f"its large inputs are in {beside}; keep the two together"))
    return 0


def accept_finding(location: str, prefix: str, reason: str, known: str | None) -> int:
    if not reason.strip():
        raise InputError("--reason is empty; say why this may stay, or where it is tracked")
    source = Campaigns.open(location)
    with reporting_damage(source):
        finding, failure = find(source, prefix)
        others = read_failures(source, [example.failure for example in finding.examples]).values()
        file = Path(known or DEFAULT_FILE).expanduser()
        verb = "updated" if accept(file, [failure, *others], reason.strip()) else "added"
        out.print(printable(f"{verb} {finding.finding} in {file}: {finding.title}"))
        out.print(f"next: commit that file, and {command('run', '--known', str(file))}")
    return 0


def report(locations: list[str], file: str, known: str | None) -> int:
    from fuzzer.report.page import page

    source = Campaigns.open(*locations)
    with reporting_damage(source):
        write_file(file, page(source, read_known(known, or_default=True)))
        out.print(printable(f"wrote {file}"))
    return 0
