"""`ulpfuzz verify`: checks the input, has each pair judged once, and prints the verdicts."""

import math
import os
import secrets
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import cache, partial

from fuzzer.campaign.pool import WorkerPool
from fuzzer.campaign.verification import Verification, digest_of, solution_row, stored_verdicts
from fuzzer.cli.damage import explain_damage
from fuzzer.cli.options import Given, Options, options_from
from fuzzer.cli.output import command, err, out, print_block, print_headline, print_json, write_file
from fuzzer.cli.pairs_file import read_pairs
from fuzzer.cli.signals import Signals
from fuzzer.cli.workers import join_cluster, why_stopped, worker_source
from fuzzer.model.pairs import DURATION_S, PAIR_VERDICTS, Pair, untested
from fuzzer.model.selection import Survey
from fuzzer.model.sources import MOST_BYTES
from fuzzer.refs.errors import InputError, concerning
from fuzzer.store.folder import Folder
from fuzzer.store.lease import Lease
from fuzzer.store.rows import Row
from fuzzer.supervise.supervisor import Supervisor
from fuzzer.supervise.template import SURVEY
from fuzzer.triage.block import counted, printable
from fuzzer.triage.findings import Finding, read_failures, read_findings
from fuzzer.triage.junit import Outcome, junit_xml

_IN_FULL_TO = 8  # solutions: for more, each gets one line
_STYLES = {"pass": "green", "fail": "bold red", "untested": "yellow"}
_PUBLIC = (
    "solution verdict reason problem cause sizes notes custom_kernels sandboxed judged seconds"
)
_OF_FINDING = "finding title severity kind cause dtypes"
_UNCONFINED = (
    "bubblewrap does not work on this worker, so solutions run with your rights, and no sandbox"
)


def verify(
    given: Given, files: list[str], pairs_file: str | None, is_general: bool, as_json: bool
) -> int:
    options, began = options_from(given), time.monotonic()
    pairs = _pairs(options, "duration" in given, _named(files, pairs_file), is_general)
    settings = replace(options.settings, shown_from=options.fail_on)
    options = replace(
        options, settings=settings, budget=replace(options.budget, duration_s=math.inf)
    )
    with Signals() as signals, ExitStack() as stack:
        if options.junit:
            with concerning("junit"):
                write_file(options.junit, b"")
        selection = replace(options.selection, only_devices=True)
        survey = Supervisor(settings, SURVEY).survey(selection)
        with signals.held(), concerning("out"):
            folder = Folder.create(options.out)
        lease = stack.enter_context(Lease(folder))
        folder.verify()
        explain_damage(folder.damaged)
        rows, digests = stored_verdicts(folder), dict[Pair, str]()
        for pair in pairs:
            if problem := next(_unreadable(pair), None):
                digests[pair] = digest = f"unreadable {len(digests)}"
                rows[digest] = solution_row(pair, untested("file", problem))
            else:
                digests[pair] = digest_of(pair, settings, survey.devices, options.seed)
        left = {digest: pair for pair, digest in digests.items() if digest not in rows}
        if kept := sum("digest" in rows.get(digest, ()) for digest in digests.values()):
            err.print(
                f"resuming: {kept:,} of {counted(len(pairs), 'solution')} have a verdict there"
            )
        state = "finished"
        if left:
            state = _judge(stack, options, signals, survey, lease, folder, left, rows)
        judged = [rows[digest] for digest in digests.values() if digest in rows]
        _print(folder, judged, as_json)
        if options.junit:
            outcomes = list(map(_outcome, judged))
            xml = junit_xml(outcomes, time.monotonic() - began, folder.damaged)
            write_file(options.junit, xml)
    if state != "finished":
        again = f" with --out {folder.location}" * options.out_is_dated
        err.print(
            printable(
                f"{state}; the verdicts so far are saved, and the same command{again} resumes"
            )
        )
        return 130 if state == "interrupted" else 2
    verdicts = {row["verdict"] for row in judged}
    return 1 if "fail" in verdicts and not options.exit_zero else 2 * ("untested" in verdicts)


def _named(files: list[str], pairs_file: str | None) -> list[tuple[str, str, str]]:
    if pairs_file and files:
        raise InputError("--pairs names the files; leave out the others")
    if pairs_file:
        return read_pairs(pairs_file)
    if len(files) < 2:
        raise InputError("verify needs a problem and a solution; give both, or --pairs FILE.csv")
    problem, *solutions = (os.path.abspath(os.path.expanduser(file)) for file in files)
    if not os.path.isfile(problem):
        raise InputError(f"the problem {files[0]} is no file; check the path")
    return [(problem, path, name) for path, name in zip(solutions, files[1:], strict=True)]


def _pairs(
    options: Options, has_duration: bool, named: list[tuple[str, str, str]], is_general: bool
) -> list[Pair]:
    if has_duration and math.isinf(options.budget.duration_s):
        raise InputError("--duration is for each solution; give a time, such as 1m")
    cases = None if math.isinf(options.budget.cases) else int(options.budget.cases)
    duration_s = options.budget.duration_s if has_duration else None if cases else DURATION_S
    seed = secrets.randbelow(10**9) if options.seed is None else options.seed
    return [Pair(*files, seed, duration_s, cases, is_general) for files in dict.fromkeys(named)]


def _unreadable(pair: Pair) -> Iterator[str]:
    for path in (pair.problem, pair.solution):
        if not (os.path.isfile(path) and os.access(path, os.R_OK)):
            yield f"{path} does not exist, or cannot be read"
        elif os.path.getsize(path) > MOST_BYTES:
            yield f"{path} is over {MOST_BYTES >> 20} MiB"


def _judge(
    stack: ExitStack,
    options: Options,
    signals: Signals,
    survey: Survey,
    lease: Lease,
    folder: Folder,
    pairs: dict[str, Pair],
    rows: dict[str, Row],
) -> str:
    """Adds to `rows`, and says how it ended."""
    if not options.address and not options.request.workers and len(pairs) == 1:
        options = replace(options, no_ray=True, request=replace(options.request, workers=1))
    join = cache(partial(join_cluster, stack, options, signals))
    paths = [path for pair in pairs.values() for path in (pair.problem, pair.solution)]
    source = worker_source(stack, options, survey.devices, paths, signals, join)
    pool = stack.enter_context(closing(WorkerPool(source)))
    pool.start()
    stop, seed = signals.defer(), next(iter(pairs.values())).seed
    task = (
        f"verifying {counted(len(pairs), 'solution')} with {counted(len(pool.devices), 'worker')}"
    )
    err.print(printable(f"{task}, seed {seed}, into {folder.location}"))
    verification = Verification(
        folder, seed, survey.versions, lambda problem: err.print(printable(problem))
    )
    state = verification.run(
        pool, pairs, lambda: stop.is_set() or lease.is_lost, _teller(len(pairs))
    )
    rows |= verification.rows
    return state if state == "finished" else why_stopped(state, lease, verification.writer, pool)


def _teller(total: int) -> Callable[[Row], None]:
    told: Counter[bool] = Counter()

    def tell(row: Row) -> None:
        told[is_unconfined := not row["sandboxed"] and row["cause"] != "worker"] += 1
        if is_unconfined and told[True] == 1:
            err.print(_UNCONFINED)
        if total > 1:
            err.print(
                printable(f"{told.total():,} of {total:,}: {row['verdict']} {row['solution']}")
            )

    return tell


def _print(folder: Folder, rows: list[Row], as_json: bool) -> None:
    findings = {finding.finding: finding for finding in read_findings(folder)}
    own = [[findings[id_] for id_ in row["findings"] if id_ in findings] for row in rows]
    if as_json:
        print_json(_as_json(*each) for each in zip(rows, own, strict=True))
        return
    for row, found in zip(rows, own, strict=True):
        line = f"{row['verdict'].upper():<9} {row['solution']}: {row['reason']}"
        out.print(printable(line), style=_STYLES[row["verdict"]])
        if len(rows) <= _IN_FULL_TO:
            _print_details(folder, row, found)
    if len(rows) > 1:
        for verdict in PAIR_VERDICTS:
            causes = Counter(row["cause"] for row in rows if row["verdict"] == verdict)
            by_cause = ", ".join(f"{n:,} {cause}" for cause, n in causes.most_common() if cause)
            out.print(printable(f"{causes.total():,} {verdict}" + f": {by_cause}" * bool(by_cause)))
    if failing := next((row["failing"][0] for row in rows if row["failing"]), None):
        out.print(f"next: {command('repro', folder.location, failing)}")


def _print_details(folder: Folder, row: Row, found: list[Finding]) -> None:
    for label, lines in (("sizes", row["sizes"]), ("note", row["notes"])):
        for i, line in enumerate(lines):
            out.print(printable(f"  {label * (i == 0):<10}{line}"))
    for finding in found:
        if finding.finding == next(iter(row["failing"]), None):
            print_block(finding, read_failures(folder, [finding.failure])[finding.failure])
        else:
            is_listed = finding.severity == "error" and finding.finding not in row["failing"]
            print_headline(finding, remark="only --general counts this" * is_listed)


def _as_json(row: Row, found: list[Finding]) -> Row:
    findings = [
        {name: getattr(finding, name) for name in _OF_FINDING.split()}
        | {"fails": finding.finding in row["failing"]}
        for finding in found
    ]
    return {name: row[name] for name in _PUBLIC.split()} | {"findings": findings}


def _outcome(row: Row) -> Outcome:
    return Outcome(
        row["solution"],
        os.path.basename(row["problem"]),
        row["judged"],
        failures=[[row["reason"]]] * (row["verdict"] == "fail"),
        remarks=[*row["sizes"], *row["notes"]],
        shortfall=row["reason"] * (row["verdict"] == "untested"),
    )
