"""What a running campaign shows: a live bar on a terminal, a line now and then in a log."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from fuzzer.campaign.driver import BatchDone, Listener
from fuzzer.campaign.recorder import Recorder
from fuzzer.campaign.schedule import Budget
from fuzzer.cli.output import count_findings, err
from fuzzer.triage.block import printable

_LOG_EVERY_S = 10


@contextmanager
def progress(budget: Budget, recorder: Recorder) -> Iterator[Listener]:
    columns = SpinnerColumn(), TimeElapsedColumn(), BarColumn(20), TextColumn("{task.description}")
    bar = Progress(*columns, console=err, transient=True, disable=not err.is_terminal)
    task = bar.add_task("starting", total=1)
    started = logged = time.monotonic()
    announced: set[str] = set()
    found = count_findings([])

    def listen(event: BatchDone) -> None:
        nonlocal logged, found
        for failure in event.report.failures:
            if failure.verdict.severity == "error" and failure.finding not in announced:
                announced.add(failure.finding)
                err.print(printable(f"found {failure.finding}  {failure.cause.title}"))
            found = count_findings(recorder.findings)
        now, total = time.monotonic(), recorder.total
        status = f"{total.cases:,} cases, {total.elements:,} elements, {found}"
        done = max((now - started) / budget.duration_s, total.cases / budget.cases)
        bar.update(task, completed=min(done, math.nextafter(1, 0)), description=status)
        if not err.is_terminal and now - logged >= _LOG_EVERY_S:
            err.print(f"{now - started:.0f} s: {status}")
            logged = now

    if bar.disable:
        yield listen
        return
    with bar:
        yield listen
