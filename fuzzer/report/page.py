"""Fills the page's template. Its policy lets it run only its own scripts, and fetch nothing."""

import base64
import hashlib
from collections import Counter
from dataclasses import dataclass
from importlib.resources import files
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from plotly.offline import get_plotlyjs

from fuzzer.model.failure import Failure
from fuzzer.model.verdict import SEVERITIES
from fuzzer.model.version import VERSION
from fuzzer.refs.dtypes import DTYPES
from fuzzer.refs.errors import InputError
from fuzzer.report import charts
from fuzzer.repro.script import script_for
from fuzzer.store.campaigns import Campaigns
from fuzzer.store.folder import DAMAGE_ADVICE
from fuzzer.store.sweeps import merged
from fuzzer.triage.block import counted, details, printable
from fuzzer.triage.coverage import (
    Tested,
    Work,
    out_of_memory_in,
    read_work,
    sensitivity,
    state_of,
    unproved,
)
from fuzzer.triage.findings import read_findings, undamaged_failures
from fuzzer.triage.known import Known
from fuzzer.triage.out_of_memory import MEMORY_ADVICE, OutOfMemory
from fuzzer.triage.standing import Standing, standings
from fuzzer.triage.sweeps import sweep_lines

MOST_DETAILED = 1000  # findings; the others have only their row
_MOST_SCRIPT_CHARS = 100_000


@dataclass(frozen=True)
class _Entry:
    standing: Standing
    details: str = ""
    script: str = ""
    no_script: str = ""  # why


def page(source: Campaigns, known: Known) -> str:
    found = standings(source, read_findings(source), known)
    failures = undamaged_failures(source, [s.finding.failure for s in found[:MOST_DETAILED]])
    work, sweeps = read_work(source), merged(source.read("sweeps").to_pylist())
    runs = source.read("runs").to_pylist()
    exhausted, damaged = out_of_memory_in(work), source.damaged
    dtypes = [t for t in DTYPES if any(t in each.by_dtype for each in work.values())]
    verdicts = sum((each.total.verdicts for each in work.values()), Counter[str]())
    scripts = [get_plotlyjs(), (files(__package__) / "page.js").read_text("utf-8")]
    environment = Environment(
        loader=PackageLoader(__package__, "."), autoescape=True, undefined=StrictUndefined
    )
    environment.trim_blocks = environment.lstrip_blocks = True
    environment.filters |= {"text": printable, "grouped": "{:,}".format}
    return environment.get_template("page.html").render(
        version=VERSION,
        location=source.location,
        runs=runs,
        seconds=sum(run["seconds"] for run in runs),
        verdict=_verdict(found, verdicts, runs, exhausted, len(damaged)),
        damaged=damaged,
        damage_advice=DAMAGE_ADVICE,
        exhausted=exhausted,
        memory_advice=MEMORY_ADVICE,
        severities=Counter(s.finding.severity for s in found if s.status == "new"),
        verdicts=verdicts,
        kernels=len({(tested.kernel, tested.op) for tested in work}),
        entries=[_entry(s, failures.get(s.finding.failure), i) for i, s in enumerate(found)],
        dtypes=dtypes,
        grid=_grid(work, found, dtypes, exhausted, bool(damaged)),
        gaps=unproved(work),
        sweeps=[line for line in sweep_lines(sweeps) if line.is_exhaustive],
        places=sorted({_place(failure) for failure in failures.values()}),
        data={
            "maps": {f.finding: charts.error_map(f) for f in failures.values()},
            "targets": charts.accuracy(work, sweeps),
            "binades": charts.binades(sweeps),
            "buckets": charts.BUCKETS,
            "timeline": charts.timeline(found, runs),
        },
        scripts=scripts,
        hashes=[base64.b64encode(hashlib.sha256(s.encode()).digest()).decode() for s in scripts],
    )


def _verdict(
    found: list[Standing],
    verdicts: Counter[str],
    runs: list[Any],
    exhausted: list[OutOfMemory],
    damaged_files: int,
) -> tuple[str, str]:
    """A style, and the sentence."""
    new = [standing.finding for standing in found if standing.status == "new"]
    latest = {run["campaign"]: run["state"] for run in sorted(runs, key=lambda r: r["started"])}
    so_far = " so far" * any(state != "finished" for state in latest.values())
    damage = counted(damaged_files, "damaged file")
    if errors := [finding for finding in new if finding.severity == "error"]:
        kernels = counted(len({(finding.kernel, finding.op) for finding in errors}), "kernel")
        headline = f"{counted(len(errors), 'error')} on ordinary inputs{so_far}, in {kernels}"
        return "error", f"{headline}; {damage}" if damaged_files else headline
    if damaged_files:
        return "error", f"The results are incomplete: {damage}"
    if verdicts["failed"] and not found:
        return "edge", f"{counted(verdicts['failed'], 'case')} failed, and no finding is stored"
    memory = f"{counted(len(exhausted), 'kernel')} ran out of memory"
    if any(each.is_too_often for each in exhausted):
        return "edge", f"Not fully tested: {memory}"
    if not (found or verdicts["passed"] + verdicts["failed"]):
        return "edge", f"No case was judged{so_far}"
    headline = f"No {'new ' * (len(new) < len(found))}error on ordinary inputs{so_far}"
    remarks = [counted(len(new), "lesser finding")] * bool(new) + [memory] * bool(exhausted)
    return "edge" if remarks else "clean", "; ".join((headline, *remarks))


def _entry(standing: Standing, failure: Failure | None, position: int) -> _Entry:
    if not failure and position < MOST_DETAILED:
        return _Entry(standing, no_script="Its case is in a damaged file.")
    if not failure:
        return _Entry(standing, no_script=f"Only the first {MOST_DETAILED:,} have their details.")
    text = "\n".join(line[2:] for line in details(standing.finding, failure))
    try:
        script = script_for(failure).text
    except InputError as error:
        return _Entry(standing, text, no_script=str(error))
    if len(script) > _MOST_SCRIPT_CHARS:
        return _Entry(standing, text, no_script="Its inputs are too large for this page.")
    return _Entry(standing, text, script)


def _grid(
    work: dict[Tested, Work],
    found: list[Standing],
    dtypes: list[str],
    exhausted: list[OutOfMemory],
    is_damaged: bool,
) -> list[Any]:
    """For each kernel, a cell for each direction and dtype: its state, and a tip."""
    worst: dict[tuple[Tested, str], str] = {}
    for f in (standing.finding for standing in found if standing.status != "fixed"):
        for dtype in f.dtypes:
            key = Tested(f.kernel, f.backend, f.op, f.direction), dtype
            worst[key] = min(worst.get(key, f.severity), f.severity, key=SEVERITIES.index)
    memory = {(each.kernel, each.op): each.message for each in exhausted}
    rows = []
    for kernel in dict.fromkeys(tested[:3] for tested in work):
        cells = []
        for tested in (Tested(*kernel, direction) for direction in ("forward", "backward")):
            own = work.get(tested, Work())
            doubt = "a file is damaged" if is_damaged else memory.get((tested.kernel, tested.op))
            for dtype in dtypes:
                tally = own.by_dtype.get(dtype)
                state = worst.get((tested, dtype)) or (
                    state_of(tally) if tally else "not asked for"
                )
                if is_judged := state == "judged":
                    state = "inconclusive" if doubt else "clean"
                cases = counted(tally.cases if tally else 0, "case")
                tip = f"{tested.label}, {dtype}: {state}, {cases}"
                if is_judged and doubt:
                    tip += f"; {doubt}"
                if state == "clean" and (caught := sensitivity(own, dtype)):
                    tip += f"; a relative error of {caught} would have been caught"
                cells.append({"state": state, "tip": tip, "target": tested.label})
        rows.append((Tested(*kernel, "").label.strip(), cells))
    return rows


def _place(failure: Failure) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in failure.place.versions.items())
    return f"{failure.place.hardware}: {versions}"
