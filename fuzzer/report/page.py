"""Fills the page's templates. Its policy lets it run only its own scripts, and fetch nothing."""

import base64
import gzip
import hashlib
import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from importlib.resources import files
from urllib.parse import urlencode

from jinja2 import Environment, PackageLoader, StrictUndefined, Template
from markupsafe import Markup
from plotly.offline import get_plotlyjs

from fuzzer.model.causes import CAUSES
from fuzzer.model.failure import Failure
from fuzzer.model.verdict import SEVERITIES, STATUSES
from fuzzer.model.version import VERSION
from fuzzer.refs.dtypes import DTYPES, SPELLINGS
from fuzzer.refs.errors import InputError
from fuzzer.report import charts
from fuzzer.report.cells import STATES, barely_tested, columns_of, kernels_of
from fuzzer.report.verdict import headline_of
from fuzzer.repro.script import script_for
from fuzzer.store.campaigns import Campaigns
from fuzzer.store.folder import DAMAGE_ADVICE
from fuzzer.store.rows import Row
from fuzzer.store.sweeps import merged
from fuzzer.triage.block import counted, detail_entries, dtypes_of, printable
from fuzzer.triage.coverage import name_of, out_of_memory_in, read_work
from fuzzer.triage.findings import Finding, read_findings, read_sighted, undamaged_failures
from fuzzer.triage.known import Known
from fuzzer.triage.out_of_memory import MEMORY_ADVICE
from fuzzer.triage.standing import STANDINGS, Standing, standings

MOST_DETAILED = 1000  # findings; the others have only their row
_MOST_SCRIPT_CHARS = 100_000
_SCRIPTS = ("tables.js", "charts.js", "page.js")


@dataclass(frozen=True)
class _Entry:
    standing: Standing
    failure: Failure | None
    script: str = ""
    no_script: str = ""  # why


def page(source: Campaigns, known: Known) -> str:
    found = standings(source, read_findings(source), known)
    failures = undamaged_failures(source, [s.finding.failure for s in found[:MOST_DETAILED]])
    entries = [_entry(s, failures.get(s.finding.failure), i) for i, s in enumerate(found)]
    work, sweeps = read_work(source), merged(source.read("sweeps").to_pylist())
    runs, solutions = source.read("runs").to_pylist(), _solutions(source)
    places = source.read("coverage", ["accelerator"])["accelerator"].unique().to_pylist()
    exhausted, damaged = out_of_memory_in(work), source.damaged
    sighted = read_sighted(source)
    kernels = kernels_of(work, sweeps, found, sighted, bool(damaged))
    own = "\n".join((files(__package__) / name).read_text("utf-8") for name in _SCRIPTS)
    plotly = get_plotlyjs()
    data = {
        "scripts": {e.standing.finding.finding: e.script for e in entries if e.script},
        "maps": {f.finding: charts.error_map(f) for f in failures.values()},
        "accuracy": {printable(kernel.name): charts.accuracy(kernel) for kernel in kernels},
        "binades": charts.binades(sweeps),
        "buckets": charts.BUCKETS,
        "timeline": charts.timeline(found, runs),
    }
    return _template().render(
        location=source.location,
        runs=runs,
        headline=headline_of(found, kernels, runs, solutions, exhausted, len(damaged)),
        hardware=sorted({*places, *(name for s in found for name in s.finding.accelerators)}),
        versions=_versions(runs, failures.values()),
        damaged=damaged,
        exhausted=exhausted,
        causes=_causes(found),
        verdicts=sum((each.total.verdicts for each in work.values()), Counter[str]()),
        swept=sum(cell.swept for kernel in kernels for cell in kernel.cells.values()),
        thin=barely_tested(kernels),
        solutions=solutions,
        entries=entries,
        alike={s.finding.finding: _alike(s.finding, sighted) for s in found},
        titles={s.finding.finding: s.finding.title for s in found},
        kernels=kernels,
        columns=columns_of(kernels),
        keywords=_keywords(found),
        script=own,
        packed={
            "data": _packed(json.dumps(data, separators=(",", ":"))),
            "plotly": _packed(plotly),
        },
        hashes=[
            base64.b64encode(hashlib.sha256(s.encode()).digest()).decode() for s in (own, plotly)
        ],
    )


def _template() -> Template:
    environment = Environment(
        loader=PackageLoader(__package__, "."), autoescape=True, undefined=StrictUndefined
    )
    environment.trim_blocks = environment.lstrip_blocks = True
    environment.filters |= {"text": printable, "grouped": "{:,}".format, "counted": counted}
    environment.filters["breakable"] = _breakable
    environment.globals |= {
        "address": lambda **state: "#" + urlencode({k: printable(v) for k, v in state.items()}),
        "name_of": name_of,
        "dtypes_of": dtypes_of,
        "detail_entries": detail_entries,
        "CAUSES": CAUSES,
        "DAMAGE_ADVICE": DAMAGE_ADVICE,
        "MEMORY_ADVICE": MEMORY_ADVICE,
        "SEVERITIES": SEVERITIES,
        "STANDINGS": STANDINGS,
        "STATES": STATES,
        "STATUSES": STATUSES,
        "VERSION": VERSION,
    }
    return environment.get_template("page.html")


def _breakable(name: str) -> Markup:
    """A long name may go on to the next line after each of its parts."""
    return Markup("<wbr>").join(re.split(r"(?<=[._:/])", printable(name)))


def _packed(text: str) -> str:
    return base64.b64encode(gzip.compress(text.encode(), 6, mtime=0)).decode()


def _entry(standing: Standing, failure: Failure | None, position: int) -> _Entry:
    if not failure and position < MOST_DETAILED:
        return _Entry(standing, None, no_script="Its case is in a damaged file.")
    if not failure:
        reason = f"Only the first {MOST_DETAILED:,} findings have their details here."
        return _Entry(standing, None, no_script=reason)
    try:
        script = script_for(failure).text
    except InputError as error:
        return _Entry(standing, failure, no_script=f"{error}.")
    if len(script) > _MOST_SCRIPT_CHARS:
        return _Entry(standing, failure, no_script="Its inputs are too large for this page.")
    return _Entry(standing, failure, script)


def _alike(finding: Finding, sighted: Mapping[str, Mapping[str, str]]) -> dict[str, str]:
    """The severity in each dtype in which it stands for failed cases, and its own case passes."""
    own = sorted(sighted[finding.finding].items())
    return {dtype: severity for dtype, severity in own if dtype not in finding.severities}


def _solutions(source: Campaigns) -> list[Row]:
    """The latest verdict on each, with the failures first."""
    rows = source.read("solutions").sort_by("time").to_pylist()
    latest = {(row["solution"], row["problem"]): row for row in rows}
    order = ("fail", "untested", "pass")
    return sorted(map(latest.__getitem__, sorted(latest)), key=lambda r: order.index(r["verdict"]))


def _causes(found: list[Standing]) -> dict[str, Counter[str]]:
    """The gravest first. A new finding counts under its severity, any other under its status."""
    counts = defaultdict[str, Counter[str]](Counter)
    for s in found:
        counts[s.finding.cause][s.finding.severity if s.status == "new" else s.status] += 1
    return {cause: counts[cause] for cause in (*CAUSES, *counts) if cause in counts}


def _versions(runs: list[Row], failures: Iterable[Failure]) -> dict[str, list[str]]:
    pairs = [pair for run in runs for pair in run["libraries"] or ()]
    pairs += [pair for failure in failures for pair in failure.place.versions.items()]
    pairs += [("ulpfuzz", run["version"]) for run in runs]
    return {name: sorted({v for n, v in pairs if n == name}) for name in dict(pairs)}


def _keywords(found: list[Standing]) -> dict[str, str]:
    """What the filter takes as a whole word, and not as part of a text: float16 is no bfloat16."""
    words = (*DTYPES, *CAUSES, *SEVERITIES, *STANDINGS, "forward", "backward")
    backends = {standing.finding.backend for standing in found}
    spellings = {
        typed: name for name, own in SPELLINGS.items() for typed in own if not typed.isalpha()
    }
    return {word: word for word in (*words, *backends)} | spellings
