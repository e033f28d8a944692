"""What a running campaign shows: a live bar on a terminal, a line now and then in a log."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from fuzzer.campaign.events import Event, Incident, Listener, Stored, Tick
from fuzzer.campaign.recorder import Recorder
from fuzzer.campaign.schedule import Budget
from fuzzer.cli.output import count_severities, err
from fuzzer.sweep.queue import SweepQueue
from fuzzer.triage.block import counted, printable

_LOG_EVERY_S = (10, 600)  # at first, and at most
_WORDS = {
    "quarantine": "quarantined {}: {}",
    "refusal": "refused {}: {}",
    "worker_lost": "lost the worker on {}: {}",
    "storage": "{}{}",
}


@contextmanager
def progress(budget: Budget, recorder: Recorder, sweep_queue: SweepQueue) -> Iterator[Listener]:
    columns = SpinnerColumn(), TimeElapsedColumn(), BarColumn(20), TextColumn("{task.description}")
    bar = Progress(*columns, console=err, transient=True, disable=not err.is_terminal)
    task = bar.add_task("starting", total=1)
    started = logged = time.monotonic()
    found, at_work = count_severities(recorder.ledger.counts()), None

    def show(tick: Tick) -> None:
        nonlocal logged, at_work
        now, total, seconds = time.monotonic(), recorder.total, recorder.seconds
        before, at_work = at_work, tick.workers.get("idle", 0) + tick.workers.get("busy", 0)
        if before not in (None, at_work):
            err.print(f"{counted(at_work, 'worker')} now")
        status = f"{total.cases:,} cases, {total.elements:,} elements, {found}"
        done = max(seconds / budget.duration_s, total.cases / budget.cases)
        if sweep_queue.is_whole_job:
            done, left_s = sweep_queue.progress(at_work)
            left = f", about {timedelta(seconds=round(left_s))} left" if left_s < math.inf else ""
            status = f"{done:.1%} swept{left}, {found}"
        bar.update(task, completed=min(done, math.nextafter(1, 0)), description=status)
        pause_s = min(max((now - started) / 20, _LOG_EVERY_S[0]), _LOG_EVERY_S[1])
        if not err.is_terminal and now - logged >= pause_s:
            err.print(f"{seconds:.0f} s: {status}")
            logged = now

    def listen(event: Event) -> None:
        nonlocal found
        match event:
            case Stored(failure=failure, is_news=is_news):
                found = count_severities(recorder.ledger.counts())
                if is_news and failure.verdict.severity == "error":
                    err.print(printable(f"found {failure.finding}  {failure.cause.title}"))
            case Incident(kind=kind) if kind in _WORDS and recorder.incidents[kind][event] == 1:
                err.print(printable(_WORDS[kind].format(event.place, event.message)))
            case Tick():
                show(event)

    if bar.disable:
        yield listen
        return
    with bar:
        yield listen
