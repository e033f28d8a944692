"""`ulpfuzz triage` and `show`. Neither imports torch."""

import re
from collections import Counter

import pyarrow.compute as pc

from fuzzer.cli.damage import reporting_damage
from fuzzer.cli.flags import Names
from fuzzer.cli.output import (
    command,
    count_findings,
    out,
    print_block,
    print_headline,
    print_json,
    print_out_of_memory,
)
from fuzzer.model.causes import CAUSES
from fuzzer.model.quantities import listed
from fuzzer.model.verdict import SEVERITIES, STATUSES
from fuzzer.refs.dtypes import any_dtype, is_float
from fuzzer.refs.errors import known_word
from fuzzer.store.campaigns import Campaigns
from fuzzer.store.sweeps import merged
from fuzzer.triage.block import counted, dump, printable
from fuzzer.triage.coverage import (
    Tested,
    Work,
    out_of_memory_in,
    read_work,
    sensitivity,
    state_of,
    unproved,
)
from fuzzer.triage.findings import Finding, find, read_findings
from fuzzer.triage.known import read_known
from fuzzer.triage.listing import listing
from fuzzer.triage.progress import changed_settings, changed_state, plan_lines, read_progress
from fuzzer.triage.standing import STANDINGS, Filter, Standing, standings
from fuzzer.triage.sweeps import sweep_json, sweep_table

_SHOWN = 6  # of each kind of gap, and of the clean kernels


def filter_from(
    ops: Names,
    backends: Names,
    devices: Names,
    dtypes: Names,
    severities: Names,
    statuses: Names,
    causes: Names,
) -> Filter:
    return Filter(
        listed(ops),
        listed(backends),
        tuple(name.strip() for text in devices or () for name in text.split(",")),
        tuple(map(any_dtype, listed(dtypes))),
        tuple(known_word("severity", name, SEVERITIES) for name in listed(severities)),
        tuple(known_word("status", name, STANDINGS) for name in listed(statuses)),
        tuple(
            known_word("cause", re.sub(r"[\s_]+", "-", name), tuple(CAUSES))
            for name in listed(causes)
        ),
    )


def triage(
    locations: list[str], wanted: Filter, known: str | None, as_json: bool, in_full: bool
) -> int:
    source = Campaigns.open(*locations)
    with reporting_damage(source, is_text=not as_json):
        _triage(source, wanted, known, as_json, in_full)
    return 0


def _triage(
    source: Campaigns, wanted: Filter, known: str | None, as_json: bool, in_full: bool
) -> None:
    findings = read_findings(source)
    every = standings(source, findings, read_known(known, or_default=True))
    chosen = list(filter(wanted.admits, every))
    if as_json:
        print_json(standing.as_json() for standing in chosen)
        return
    several = len({place for s in every for place in (*s.fails_on, *s.passes_on)}) > 1
    for entry in listing(chosen, in_full or bool(wanted.causes)):
        if isinstance(entry, str):
            out.print(printable(entry), style="bold")
        else:
            print_headline(entry.finding, name_kernel=True, remark=_remark(entry, several))
    work = read_work(source, wanted)
    counts = sum((each.total.verdicts for each in work.values()), Counter[str]())
    verdicts = ", ".join(f"{counts[status]:,} {status}" for status in STATUSES)
    found = count_findings([standing.finding for standing in chosen])
    out.print(f"{found} in {counted(counts.total(), 'case')}: {verdicts}")
    if hidden := len(every) - len(chosen):
        out.print(f"the filters hide {counted(hidden, 'finding')}")
    _print_coverage(work, findings, None if in_full else _SHOWN, bool(source.damaged))
    _print_plans(source, work, None if in_full else 0)
    if chosen:
        first = chosen[0].finding
        out.print(f"next: {command('show', source.home_of(first.failure), first.finding)}")


def sweeps(locations: list[str], wanted: Filter, as_json: bool) -> int:
    source = Campaigns.open(*locations)
    with reporting_damage(source, is_text=not as_json):
        every = merged(source.read("sweeps").to_pylist())
        chosen = {
            s: swept
            for s, swept in every.items()
            if s.exhaustive and wanted.admits_work(s.op, s.backend, [s.dtype], [s.accelerator])
        }
        if as_json:
            print_json(sweep_json(*each) for each in chosen.items())
        else:
            out.print("\n".join(sweep_table(chosen, in_full=True)) or "nothing was swept")
    return 0


def _remark(standing: Standing, name_places: bool) -> str:
    parts = [standing.status] * (standing.status != "new")
    if name_places and standing.status != "fixed":
        parts.append(places_of(standing))
    return "; ".join(parts)


def places_of(standing: Standing) -> str:
    sides = ("fails on", standing.fails_on), ("passes on", standing.passes_on)
    return "; ".join(f"{verb} {', '.join(places)}" for verb, places in sides if places)


def _print_plans(source: Campaigns, work: dict[Tested, Work], most: int | None) -> None:
    live = {
        (t.kernel, t.op, t.direction)
        for t, own in work.items()
        if state_of(own.total) != "unsupported"
    }
    progress = {place: own for place, own in read_progress(source).items() if place[1] in live}
    for line in plan_lines(progress, len(live), most):
        out.print(line)
    incidents = source.read("incidents", where=pc.field("kind") == "process_state").to_pylist()
    for each in changed_settings((row["place"], row["message"]) for row in incidents).items():
        out.print(printable(changed_state(*each)))


def _print_coverage(
    work: dict[Tested, Work], findings: list[Finding], most: int | None, is_damaged: bool
) -> None:
    cut = False
    for state, labels in unproved(work).items():
        rest = f" and {len(labels) - most:,} more" if most and len(labels) > most else ""
        out.print(printable(f"not proved, {state}: {'; '.join(labels[:most])}{rest}"))
        cut |= bool(rest)
    faulty = {(f.kernel, f.backend, f.op, f.direction) for f in findings}
    print_out_of_memory(exhausted := out_of_memory_in(work))
    doubted = {(each.kernel, each.op) for each in exhausted}
    clean = [
        (t, own)
        for t, own in work.items()
        if not (is_damaged or t in faulty or (t.kernel, t.op) in doubted)
        and not own.total.verdicts["failed"]  # its findings may have gone with a damaged file
        and sensitivity(own)
    ]
    for tested, own in clean[:most]:
        cases = counted(own.total.verdicts["passed"], "case")
        caught = f"a relative error of {sensitivity(own)} would have been caught"
        out.print(printable(f"clean: {tested.label} passed {cases}; {caught}"))
    if cut or len(clean[:most]) < len(clean):
        out.print("--all lists every gap and every clean kernel")


def show(location: str, prefix: str, full: bool, known: str | None) -> int:
    source = Campaigns.open(location)
    with reporting_damage(source):
        _show(source, location, prefix, full, known)
    return 0


def _show(source: Campaigns, location: str, prefix: str, full: bool, known: str | None) -> None:
    finding, failure = find(source, prefix)
    (standing,) = standings(source, [finding], read_known(known, or_default=True))
    print_block(finding, failure)
    entries = []
    if (mismatch := failure.verdict.mismatch) and is_float(mismatch.dtype):
        norms = f"L1 {mismatch.rel_l1:.3g}, L2 {mismatch.rel_l2:.3g}, Linf {mismatch.rel_linf:.3g}"
        entries.append(("norms", f"relative {norms}"))
    entries.append(("devices", places_of(standing)))
    if standing.status != "new":
        entries.append((standing.status, standing.reason or "its case passed on its last replay"))
    versions = ", ".join(f"{name} {version}" for name, version in failure.place.versions.items())
    entries.append(("with", f"{failure.place.hardware}; {versions}"))
    entries.append(("next", f"{command('repro', location, finding.finding)} > bug.py"))
    out.print("\n".join(printable(f"  {label:<10}{text}") for label, text in entries))
    if full:
        print("\n" + "\n".join(dump(failure)))
