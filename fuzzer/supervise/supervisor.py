"""One worker: runs batches in a child, and pins a crash or a hang on its case."""

import time
from collections import Counter
from contextlib import closing, suppress
from threading import Event
from typing import Any

from fuzzer.model.failure import Failure
from fuzzer.model.selection import Selection, Survey
from fuzzer.model.verdict import Verdict, fault
from fuzzer.model.work import Batch, Report, Settings, Sighting
from fuzzer.refs.errors import InputError
from fuzzer.supervise.child import Child, Interrupted
from fuzzer.supervise.messages import (
    Broke,
    Died,
    Done,
    FollowUp,
    Ready,
    Refused,
    RunCase,
    Suspected,
)
from fuzzer.supervise.template import SEARCH


class OwnFault(Exception):
    """ulpfuzz itself failed in a child. This is neither a pass nor a finding."""


class Supervisor:
    def __init__(self, settings: Settings, template: str = SEARCH) -> None:
        self._settings, self._template = settings, template
        self._stop = Event()
        self._child: Child | None = None

    def start(self) -> None:
        """Returns once a child has its device, so that a budget is not spent on getting there."""
        self._child = self._child or self._new_child()
        if isinstance(reply := _ask(self._child, Ready(), self._settings.timeout_s), Died):
            raise InputError(
                f"opening device {self._settings.device!r} ended the process ({reply.detail}); "
                "check its driver, or choose another --device"
            )

    def survey(self, selection: Selection) -> Survey:
        with closing(self._new_child()) as child:
            reply = _ask(child, selection, self._settings.timeout_s)
        if isinstance(reply, Died):
            raise _import_fault(
                ", ".join(selection.kernels) or ", ".join(selection.backends) or "torch", reply
            )
        answer: Survey = reply.answer
        return answer

    def run_case(self, request: RunCase) -> Verdict:
        """In a process that has run no other."""
        with closing(self._new_child()) as child:
            reply = _ask(child, request, request.timeout_s)
            called = child.breadcrumb.calls > 0
        if isinstance(reply, Died):
            if not called:
                raise _import_fault(request.kernel.name, reply)
            return fault(request.case, reply.kind, reply.detail)
        verdict: Verdict = reply.answer
        return verdict

    def run(self, batch: Batch) -> Report:
        report, started = Report(), time.monotonic()
        try:
            with suppress(Interrupted):
                if follow_up := self._work(batch, batch, report):
                    self._work(follow_up, batch, report)
        except (OwnFault, InputError) as error:
            self.close()
            report.troubles.append(str(error))
        report.seconds = time.monotonic() - started
        return report

    def interrupt(self) -> None:
        """From any thread: has the running batch hand over what it has."""
        self._stop.set()

    def close(self) -> None:
        if self._child:
            self._child.close()
        self._child = None

    def _work(self, request: Batch | FollowUp, batch: Batch, report: Report) -> FollowUp | None:
        """Adds the child's reports to `report`. If a case ends the child, says which."""
        child = self._child = self._child or self._new_child()
        child.breadcrumb.noted = False
        child.send(request)
        suspect: Failure | None = None
        try:
            for reply in child.replies(self._settings.timeout_s):
                if isinstance(reply, Report):
                    report.add(reply)
                    suspect = None if reply.failures else suspect
                elif isinstance(reply, Suspected):
                    suspect = reply.failure
                elif isinstance(reply, RunCase):
                    child.send(self.run_case(reply))
        except Interrupted:
            self.close()
            raise
        finally:
            if suspect:
                report.failures.append(suspect)
                report.sightings[Sighting("", suspect.finding)] += 1
        if isinstance(_checked(reply), Done):
            return None
        self.close()
        if isinstance(request, FollowUp) and suspect:
            return None
        if recipe := child.breadcrumb.recipe():
            if suspect:  # it died on a smaller variant: the follow-up shrinks in fresh processes
                report.failures.pop()
                report.sightings -= Counter([Sighting("", suspect.finding)])
            return FollowUp(batch, recipe, reply)
        raise OwnFault(f"a worker ended ({reply.detail}) before it ran a case")

    def _new_child(self) -> Child:
        return Child(self._settings, self._stop, self._template)


def _ask(child: Child, request: Any, timeout_s: float) -> Done | Died:
    child.send(request)
    return _checked(next(child.replies(timeout_s)))


def _import_fault(what: str, death: Died) -> InputError:
    return InputError(
        f"importing {what} ended in a {death.kind} ({death.detail}); "
        "run it with `python -X faulthandler` to see where"
    )


def _checked(reply: Done | Died | Refused | Broke) -> Done | Died:
    if isinstance(reply, Refused):
        raise InputError(reply.message)
    if isinstance(reply, Broke):
        raise OwnFault(reply.traceback)
    return reply
