"""Drives a campaign in this process, on workers of a test's choosing."""

from contextlib import closing

from fuzzer.campaign.driver import Driver
from fuzzer.campaign.pool import WorkerPool
from fuzzer.campaign.recorder import Recorder
from fuzzer.campaign.resume import take_up
from fuzzer.campaign.schedule import Scheduler
from fuzzer.model.selection import Survey
from fuzzer.store.folder import Folder
from fuzzer.sweep.queue import SweepQueue
from fuzzer.triage.known import Known


def survey_of(targets):
    return Survey(targets, ["cpu"], {}, {t.kernel: ("float32",) for t in targets}, "")


def recorder_for(location, targets, seed=0):
    folder, survey = Folder.create(str(location)), survey_of(targets)
    checkpoint = take_up(folder, "plan", seed)
    return Recorder(folder, survey, checkpoint, Known()), checkpoint


class Campaign:
    def __init__(self, location, targets, source, seed=0, survey=None):
        """With a real survey there are sweeps beside the search, as in `ulpfuzz run`."""
        self._sweep_queue = SweepQueue(survey or survey_of(targets), {}, is_whole_job=False)
        self.targets, self.pool, self.events = targets, WorkerPool(source), []
        self.recorder, self._checkpoint = recorder_for(location, targets, seed)

    def run(self, budget, listeners=None, until=lambda: False):
        checkpoint, budget = self._checkpoint, self._checkpoint.left_of(budget)
        scheduler = Scheduler(
            self.targets,
            budget,
            checkpoint.seed,
            checkpoint.stream,
            checkpoint.experience,
            self._sweep_queue,
        )
        listeners = [self.events.append] if listeners is None else listeners
        with closing(self.pool):
            self.pool.start()
            return Driver(self.pool, scheduler, self.recorder, listeners, until).run(budget)

    def told(self, kind):
        return [event for event in self.events if isinstance(event, kind)]
