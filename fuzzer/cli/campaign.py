"""`ulpfuzz run`: checks the input, starts the workers, and tells how it went."""

import os
import time
from collections.abc import Sequence
from concurrent.futures import wait
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace

from fuzzer.campaign.driver import Listener, drive
from fuzzer.campaign.pool import LocalWorker, Worker
from fuzzer.campaign.recorder import Recorder
from fuzzer.campaign.schedule import Budget
from fuzzer.cli.output import (
    command,
    count_findings,
    err,
    out,
    print_block,
    print_headline,
)
from fuzzer.cli.progress import progress
from fuzzer.cli.signals import Signals
from fuzzer.model.failure import Peer, Target
from fuzzer.model.selection import Selection, Survey
from fuzzer.model.verdict import at_least
from fuzzer.model.work import Settings
from fuzzer.refs.errors import InputError
from fuzzer.refs.formats import CASE_DTYPES
from fuzzer.store.folder import Folder
from fuzzer.supervise.supervisor import Supervisor
from fuzzer.triage.block import counted, narrowing_lines, printable

_BLOCKS, _HEADLINES = 5, 20  # how many findings the summary shows in full, and in one line
_START_S = 300


@dataclass(frozen=True)
class Options:
    selection: Selection
    settings: Settings
    budget: Budget
    seed: int
    out: str
    address: str | None
    no_ray: bool
    workers: int | None
    metrics_host: str
    metrics_port: int | None
    fail_on: str


def run_campaign(options: Options) -> int:
    """Returns the exit status."""
    with Signals() as signals, ExitStack() as stack:
        survey = Supervisor(options.settings).survey(options.selection)
        with ExitStack() as unless_begun:
            with signals.held():
                folder = Folder.create(options.out)
                unless_begun.callback(folder.undo_create)
            listeners = _metrics(stack, options, survey.targets)
            workers = _start_workers(stack, options, survey, signals)
            stop = signals.defer()
            unless_begun.pop_all()
        kernels = counted(len({target.kernel for target in survey.targets}), "kernel")
        devices = ", ".join(sorted({worker.device for worker in workers}))
        err.print(
            f"fuzzing {kernels} with {counted(len(workers), 'worker')} on {devices}, "
            f"seed {options.seed}, into {printable(options.out)}"
        )
        recorder, started = Recorder(folder, options.seed), time.monotonic()
        with progress(options.budget, recorder) as show:
            listeners.append(show)
            drive(survey.targets, workers, options.budget, options.seed, recorder, listeners, stop)
        interrupted = stop.is_set()
        if interrupted:
            err.print("interrupted; all that was found is saved")
        status = _summarize(options, survey, recorder, time.monotonic() - started)
    return 130 if interrupted else status


def _metrics(stack: ExitStack, options: Options, targets: list[Target]) -> list[Listener]:
    if options.metrics_port is None:
        return []
    from fuzzer.cluster.metrics import Metrics, serving

    metrics = Metrics(targets, options.settings.dtypes or CASE_DTYPES)
    port = stack.enter_context(serving(metrics, options.metrics_host, options.metrics_port))
    err.print(f"metrics at http://{options.metrics_host}:{port}/metrics")
    return [metrics]


def _start_workers(
    stack: ExitStack, options: Options, survey: Survey, signals: Signals
) -> Sequence[Worker]:
    devices = survey.devices
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    count = options.workers or (cores if devices == ["cpu"] else len(devices)) or 1
    # Shrinking one failure may take half of a target's share of the time.
    share_s = options.budget.duration_s * count / len(survey.targets)
    settings = replace(options.settings, shrink_s=min(max(share_s / 2, 1), 5))
    workers: Sequence[Worker]
    if options.no_ray:
        workers = [LocalWorker(settings, devices[i % len(devices)]) for i in range(count)]
    else:
        workers = _ray_workers(stack, options, survey, settings, signals)
    for worker in workers:
        stack.enter_context(closing(worker))
    started, waiting = wait([worker.start() for worker in workers], _START_S)
    for future in started:
        error = future.exception()
        if isinstance(error, InputError):
            raise InputError(f"a worker could not start: {error}")
        if isinstance(error, ConnectionError) and options.address:
            raise InputError(f"a worker could not start: {error}; is ulpfuzz installed there?")
        future.result()
    if waiting:
        raise InputError(
            f"{len(waiting)} of {len(workers)} workers got no device within {_START_S} s; "
            "other jobs may hold them, so try fewer --workers"
        )
    return workers


def _ray_workers(
    stack: ExitStack, options: Options, survey: Survey, settings: Settings, signals: Signals
) -> Sequence[Worker]:
    from fuzzer.cluster.session import embedded_ray, joined_ray
    from fuzzer.cluster.shipping import Parcel, pack

    parcel = pack(t.kernel.path for t in survey.targets) if options.address else Parcel()
    if options.address:
        stack.enter_context(joined_ray(options.address))
    else:
        with signals.held():
            stack.enter_context(embedded_ray(survey.devices))
    signals.install()  # Ray has put in a SIGTERM handler of its own
    from fuzzer.cluster.actors import ray_workers  # imports Ray, so only now

    return ray_workers(settings, next(iter(survey.devices), None), options.workers, parcel)


def _summarize(options: Options, survey: Survey, recorder: Recorder, took_s: float) -> int:
    findings, total = recorder.findings, recorder.total
    for finding in findings[:_BLOCKS]:
        print_block(finding, recorder.failures[finding.failure])
        out.print()
    for finding in findings[_BLOCKS : _BLOCKS + _HEADLINES]:
        print_headline(finding, name_kernel=True)
    if (more := len(findings) - _BLOCKS - _HEADLINES) > 0:
        out.print(f"... and {more} more")
    verdicts = ", ".join(f"{count:,} {status}" for status, count in total.verdicts.most_common())
    work = f"{counted(total.cases, 'case')}, {took_s:.0f} s"
    out.print(f"{count_findings(findings)} in {work}{': ' if verdicts else ''}{verdicts}")
    tallies = [(target, recorder.by_target[target]) for target in survey.targets]
    for label, names in (
        ("not reached", [_name(t) for t, tally in tallies if not tally.cases]),
        ("unsupported", [_name(t) for t, y in tallies if 0 < y.cases == y.verdicts["unsupported"]]),
    ):
        if names:
            rest = f" and {len(names) - 4} more" if len(names) > 4 else ""
            out.print(f"{label}: {', '.join(names[:4])}{rest}")
    for kernel, narrowings in survey.narrowings.items():
        if lines := narrowing_lines(narrowings, recorder.unjudged[kernel]):
            out.print("\n".join((printable(kernel), *lines)))
    for trouble, target in {text: t for t, text in recorder.troubles.items()}.items():
        err.print(f"ulpfuzz itself failed on {_name(target)}, and lost a batch:")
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
    return 2 if recorder.troubles else 0


def _name(target: Target) -> str:
    return printable(f"{Peer(target.kernel, target.device).label} {target.direction}")
