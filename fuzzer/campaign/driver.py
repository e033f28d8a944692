"""The campaign's loop. It prints nothing: listeners get its events."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass
from threading import Event

from fuzzer.campaign.pool import Worker
from fuzzer.campaign.recorder import Recorder
from fuzzer.campaign.schedule import Budget, Scheduler
from fuzzer.model.failure import Target
from fuzzer.model.work import Batch, Report, Settings

_TICK_S = 0.2


@dataclass(frozen=True)
class BatchDone:
    target: Target
    report: Report


Listener = Callable[[BatchDone], None]


def drive(
    targets: list[Target],
    workers: Sequence[Worker],
    budget: Budget,
    seed: int,
    recorder: Recorder,
    listeners: Sequence[Listener],
    stop: Event,
) -> None:
    """Runs until the budget is spent or `stop` is set. Either way, all that was found is saved."""
    scheduler = Scheduler(targets, budget, len(workers), seed)
    deadline = time.monotonic() + budget.duration_s
    idle = list(workers)
    running: dict[Future[Report], tuple[Worker, Batch]] = {}
    try:
        while True:
            while idle and not stop.is_set():
                if (batch := scheduler.next_batch(deadline - time.monotonic())) is None:
                    break
                worker = idle.pop()
                running[worker.submit(batch)] = worker, batch
            if not running:
                return
            if stop.is_set():
                for worker, _ in running.values():
                    worker.interrupt()
            for future in wait(running, _TICK_S, FIRST_COMPLETED).done:
                worker, batch = running.pop(future)
                try:
                    report = future.result()
                    idle.append(worker)
                except ConnectionError as error:  # the others carry on
                    report = Report(troubles=[f"a worker was lost: {error}"])
                scheduler.settle(batch, report)
                recorder.record(
                    batch.target, Settings(worker.device).on(batch.target.device).device, report
                )
                for listener in listeners:
                    listener(BatchDone(batch.target, report))
    finally:
        recorder.flush()
