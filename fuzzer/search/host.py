"""What the search needs from the process that supervises it."""

from contextlib import AbstractContextManager
from typing import Protocol

from fuzzer.model.case import Case
from fuzzer.model.failure import Failure, Peer
from fuzzer.model.report import Report
from fuzzer.model.verdict import Verdict
from fuzzer.model.work import Recipe


class Host(Protocol):
    is_expendable: bool  # this process may crash, so no case needs a dry run

    @property
    def stopping(self) -> bool:
        """The campaign is being interrupted."""

    def note(self, recipe: Recipe) -> None:
        """The case that is about to run, in case it takes the process down."""
        return

    def note_fill(self, fill: int) -> None:
        """Another fill of the last recipe."""
        return

    def in_kernel(self, extra_s: float) -> AbstractContextManager[None]:
        """Around each call of a kernel, so that a hang can be told from slow judging."""

    def exhausted(self, error: BaseException) -> None:
        """The kernel got no memory. Earlier calls may hold it, so a host may end this process."""
        return

    def suspect(self, failure: Failure) -> None:
        """A failure to keep if the process dies before it reports a shrunk one."""
        return

    def report(self, report: Report) -> None: ...

    def dry_run(self, case: Case) -> Verdict | None:
        """The crash or hang that the case would end in, if this process must not risk one."""

    def isolated(self, where: Peer, case: Case, timeout_s: float, thorough: bool) -> Verdict:
        """Runs the case in a process that has run no other."""
