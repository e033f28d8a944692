"""Drives a campaign in this process, on workers of a test's choosing."""

from contextlib import closing

from fuzzer.campaign.agenda import Agenda
from fuzzer.campaign.crew import Crew
from fuzzer.campaign.driver import Driver
from fuzzer.campaign.recorder import Recorder
from fuzzer.campaign.resume import take_up
from fuzzer.campaign.schedule import Scheduler
from fuzzer.model.selection import Survey
from fuzzer.store.folder import Folder
from fuzzer.triage.known import Known


def survey_of(targets):
    return Survey(targets, ["cpu"], {}, {t.kernel: ("float32",) for t in targets}, "")


def recorder_for(location, targets, seed=0):
    folder, survey = Folder.create(str(location)), survey_of(targets)
    outset = take_up(folder, "plan", seed)
    return Recorder(folder, survey, outset, Known()), outset


class Campaign:
    def __init__(self, location, targets, pool, seed=0, survey=None):
        """With a real survey there are sweeps beside the search, as in `ulpfuzz run`."""
        self._agenda = Agenda(survey or survey_of(targets), {}, is_whole_job=False)
        self.targets, self.crew, self.events = targets, Crew(pool), []
        self.recorder, self._outset = recorder_for(location, targets, seed)

    def run(self, budget, listeners=None, until=lambda: False):
        outset, budget = self._outset, self._outset.left_of(budget)
        scheduler = Scheduler(
            self.targets, budget, outset.seed, outset.stream, outset.experience, self._agenda
        )
        listeners = [self.events.append] if listeners is None else listeners
        with closing(self.crew):
            self.crew.muster()
            return Driver(self.crew, scheduler, self.recorder, listeners, until).run(budget)

    def told(self, kind):
        return [event for event in self.events if isinstance(event, kind)]
