"""`ulpfuzz run` and `sweep`: checks the input, takes the folder, starts workers, drives them."""

import os
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import cache, partial

from fuzzer.campaign.driver import Driver
from fuzzer.campaign.events import Listener
from fuzzer.campaign.pool import WorkerPool
from fuzzer.campaign.recorder import Recorder
from fuzzer.campaign.regressions import as_replayed, replay_known
from fuzzer.campaign.resume import Checkpoint, plan_of, take_up
from fuzzer.campaign.schedule import Scheduler
from fuzzer.cli.damage import explain_damage
from fuzzer.cli.options import Options
from fuzzer.cli.output import count_findings, err, write_file
from fuzzer.cli.progress import progress
from fuzzer.cli.signals import Signals
from fuzzer.cli.summary import summarize
from fuzzer.cli.workers import join_cluster, why_stopped, worker_source
from fuzzer.cluster.head import Head
from fuzzer.cluster.shipping import pack
from fuzzer.model.selection import Survey
from fuzzer.refs.errors import FAILS_ON_IMPORT, InputError, concerning
from fuzzer.refs.formats import CASE_DTYPES
from fuzzer.store.folder import Folder
from fuzzer.store.lease import Lease
from fuzzer.supervise.supervisor import Supervisor
from fuzzer.supervise.template import SEARCH, SURVEY
from fuzzer.sweep.queue import SweepQueue
from fuzzer.triage.block import counted, printable

_OVERTIME_S = 5  # beyond the timeout, so that a hang in the last call is still seen


def run_campaign(options: Options) -> int:
    """Returns the exit status."""
    with Signals() as signals, ExitStack() as stack:
        if options.junit:  # now, and not after a weekend; and no older run's results stay
            with concerning("junit"):
                write_file(options.junit, b"")
        join = cache(partial(join_cluster, stack, options, signals))
        survey = _survey(options, join)
        unless_begun = stack.enter_context(ExitStack())
        with signals.held(), concerning("out"):
            folder = Folder.create(options.out)
            unless_begun.callback(folder.undo_create)
        lease = stack.enter_context(Lease(folder))
        folder.verify()
        explain_damage(folder.damaged)  # now, and not after a weekend
        to_sweep = options.selection.to_sweep
        checkpoint = take_up(folder, plan_of(survey, options.settings, to_sweep), options.seed)
        listeners = _metrics(stack, options, survey, checkpoint)
        paths = [target.kernel.path for target in survey.targets]
        source = worker_source(stack, options, survey.devices, paths, signals, join)
        pool = stack.enter_context(closing(WorkerPool(source)))
        pool.start()
        stop = signals.defer()
        unless_begun.pop_all()
        _announce(survey, pool, checkpoint, folder, to_sweep)
        replayed = replay_known(pool, options.known, survey, stop.is_set)
        options = replace(options, known=as_replayed(options.known, replayed))
        recorder = Recorder(folder, survey, checkpoint, options.known)
        for each in (each for each in replayed if each.is_as_stored):
            recorder.note_retrial(each.issue.finding, each.accelerator, each.verdict)
        budget, started = checkpoint.left_of(options.budget), time.monotonic()
        budget = replace(budget, overtime_s=options.settings.timeout_s + _OVERTIME_S)
        sweep_queue = SweepQueue(survey, checkpoint.swept, to_sweep)
        scheduler = Scheduler(
            survey.targets,
            budget,
            checkpoint.seed,
            checkpoint.stream,
            checkpoint.experience,
            sweep_queue,
        )
        with progress(options.budget, recorder, sweep_queue) as show:
            listeners.append(show)
            driver = Driver(
                pool, scheduler, recorder, listeners, lambda: stop.is_set() or lease.is_lost
            )
            state = driver.run(budget)
        took_s = checkpoint.spent_s + time.monotonic() - started
        status = summarize(options, survey, recorder, replayed, took_s, checkpoint, folder.damaged)
        if state == "finished":
            return 0 if status == 1 and options.exit_zero else status
        _explain_stop(options, folder, recorder, why_stopped(state, lease, recorder.writer, pool))
        return 130 if stop.is_set() else 2


def _survey(options: Options, join: Callable[[], Head]) -> Survey:
    selection = options.selection
    try:
        return Supervisor(options.settings, SURVEY if options.address else SEARCH).survey(selection)
    except InputError as error:
        if not (options.address and FAILS_ON_IMPORT in str(error)):
            raise
        err.print(printable(f"trying a worker, since here {str(error).rpartition(';')[0]}"))
    head = join()  # a head seldom has a GPU, and many kernel files ask for one on import
    from fuzzer.cluster.workers import RayWorkers, await_placement

    resolved = {text: selection.named(text) for text in selection.kernels}
    bundle = pack(own.path for own in resolved.values() if os.path.isfile(own.path))
    placement = await_placement(head, replace(options.request, devices=selection.devices))
    workers = RayWorkers(head, options.settings, placement, bundle, may_grow=True)
    return workers.survey(replace(selection, resolved=resolved))


def _announce(
    survey: Survey, pool: WorkerPool, checkpoint: Checkpoint, folder: Folder, to_sweep: bool
) -> None:
    kernels = counted(len({target.kernel for target in survey.targets}), "kernel")
    devices = ", ".join(sorted({device.name for device in pool.devices}))
    types = Counter(device.accelerator for device in pool.devices)
    mix = ", ".join(f"{count} {name}" for name, count in sorted(types.items()))
    workers = f"{counted(len(pool.devices), 'worker')} on {devices}"
    workers += f" ({mix})" if len(types) > 1 else ""
    task = (
        f"sweeping {kernels} with {workers}"
        if to_sweep
        else f"fuzzing {kernels} with {workers}, seed {checkpoint.seed}"
    )
    err.print(printable(f"{task}, into {folder.location}"))
    if checkpoint.runs:
        inputs = sum(tally.elements for tally in checkpoint.totals.values())
        done = counted(inputs, "input") if to_sweep else counted(checkpoint.cases, "case")
        work = f"{done} and {checkpoint.spent_s:,.0f} s"
        err.print(f"resuming after {work}, with {count_findings(checkpoint.ledger.findings)}")
    elif checkpoint.stream:
        err.print("the campaign there has finished, so this is a new one, with new cases")


def _explain_stop(options: Options, folder: Folder, recorder: Recorder, reason: str) -> None:
    kept = "all that was found is saved"
    if recorder.unsaved:
        where = f"are in {recorder.rescued}" if recorder.rescued else "could not be stored"
        kept = f"the last {counted(recorder.unsaved, 'failure')} {where}"
    again = f" with --out {folder.location}" if options.out_is_dated else ""
    err.print(printable(f"{reason}; {kept}, and the same command{again} resumes"))


def _metrics(
    stack: ExitStack, options: Options, survey: Survey, checkpoint: Checkpoint
) -> list[Listener]:
    if options.metrics_port is None:
        return []
    from fuzzer.cluster.metrics import Metrics, serving

    metrics = Metrics(survey.targets, options.settings.dtypes or CASE_DTYPES, checkpoint.ledger)
    port = stack.enter_context(serving(metrics, options.metrics_host, options.metrics_port))
    err.print(printable(f"metrics at http://{options.metrics_host}:{port}/metrics"))
    return [metrics]
