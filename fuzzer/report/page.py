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
from fuzzer.refs.errors import InputError
from fuzzer.refs.formats import FORMATS
from fuzzer.report import charts
from fuzzer.repro.script import script_for
from fuzzer.store.campaigns import Campaigns
from fuzzer.store.sweeps import merged
from fuzzer.triage.block import counted, details, printable
from fuzzer.triage.coverage import Tested, Work, read_work, sensitivity, state_of, unproved
from fuzzer.triage.findings import read_failures, read_findings
from fuzzer.triage.known import Known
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
    failures = read_failures(source, [s.finding.failure for s in found[:MOST_DETAILED]])
    work, sweeps = read_work(source), merged(source.read("sweeps").to_pylist())
    runs = source.read("runs").to_pylist()
    dtypes = [t for t in FORMATS if any(t in each.by_dtype for each in work.values())]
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
        verdict=_verdict(found, verdicts, runs),
        severities=Counter(s.finding.severity for s in found if s.status == "new"),
        verdicts=verdicts,
        kernels=len({(tested.kernel, tested.op) for tested in work}),
        entries=[_entry(standing, failures.get(standing.finding.failure)) for standing in found],
        dtypes=dtypes,
        grid=_grid(work, found, dtypes),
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


def _verdict(found: list[Standing], verdicts: Counter[str], runs: list[Any]) -> tuple[str, str]:
    """A style, and the sentence."""
    new = [standing.finding for standing in found if standing.status == "new"]
    latest = {run["campaign"]: run["state"] for run in sorted(runs, key=lambda r: r["started"])}
    so_far = " so far" * any(state != "finished" for state in latest.values())
    if errors := [finding for finding in new if finding.severity == "error"]:
        kernels = counted(len({(finding.kernel, finding.op) for finding in errors}), "kernel")
        return "error", f"{counted(len(errors), 'error')} on ordinary inputs{so_far}, in {kernels}"
    if not (found or verdicts["passed"] + verdicts["failed"]):
        return "edge", f"No case was judged{so_far}"
    headline = f"No {'new ' * (len(new) < len(found))}error on ordinary inputs{so_far}"
    if new:
        return "edge", f"{headline}; {counted(len(new), 'lesser finding')}"
    return "clean", headline


def _entry(standing: Standing, failure: Failure | None) -> _Entry:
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


def _grid(work: dict[Tested, Work], found: list[Standing], dtypes: list[str]) -> list[Any]:
    """For each kernel, a cell for each direction and dtype: its state, and a tip."""
    worst: dict[tuple[Tested, str], str] = {}
    for f in (standing.finding for standing in found if standing.status != "fixed"):
        for dtype in f.dtypes:
            key = Tested(f.kernel, f.backend, f.op, f.direction), dtype
            worst[key] = min(worst.get(key, f.severity), f.severity, key=SEVERITIES.index)
    rows = []
    for kernel in dict.fromkeys(tested[:3] for tested in work):
        cells = []
        for tested in (Tested(*kernel, direction) for direction in ("forward", "backward")):
            own = work.get(tested, Work())
            for dtype in dtypes:
                tally = own.by_dtype.get(dtype)
                state = worst.get((tested, dtype)) or (
                    state_of(tally) if tally else "not asked for"
                )
                state = "clean" if state == "judged" else state
                cases = counted(tally.cases if tally else 0, "case")
                tip = f"{tested.label}, {dtype}: {state}, {cases}"
                if state == "clean" and (caught := sensitivity(own, dtype)):
                    tip += f"; a relative error of {caught} would have been caught"
                cells.append({"state": state, "tip": tip, "target": tested.label})
        rows.append((Tested(*kernel, "").label.strip(), cells))
    return rows


def _place(failure: Failure) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in failure.place.versions.items())
    return f"{failure.place.hardware}: {versions}"
