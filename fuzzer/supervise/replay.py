"""Runs stored cases against today's kernels, each in fresh processes."""

from dataclasses import dataclass, replace

from fuzzer.model.failure import Failure, KernelRef
from fuzzer.model.verdict import Verdict
from fuzzer.model.work import Settings
from fuzzer.refs.errors import InputError
from fuzzer.supervise.answers import unpacked
from fuzzer.supervise.messages import RunCase
from fuzzer.supervise.solutions import replay_apart
from fuzzer.supervise.supervisor import Supervisor
from fuzzer.supervise.template import REPLAY

_STEADY_TRIES = 3
_RATE_TRIES = 20
_FLAKY_TRIES = 60  # misses a failure of one call in ten twice in a thousand times


@dataclass(frozen=True)
class Replay:
    state: str  # "still failing", "flaky", "fixed" or "cannot run"
    verdict: Verdict  # of a run that failed, if one did
    failed: int = 0
    tries: int = 0
    sanitizer: str = ""  # what that said, if it was asked

    @property
    def fails(self) -> bool:
        return self.failed > 0


def replay(failure: Failure, kernel: KernelRef, settings: Settings) -> Replay:
    """A solution is other people's code, so it runs in a sandbox."""
    if not kernel.problem:
        return replay_here(failure, kernel, settings)
    answer = replay_apart(failure, kernel, settings)
    if "state" not in answer:
        return Replay("cannot run", Verdict("unsupported", message="its sandbox gave no answer"))
    plain = Verdict(answer["status"], message=str(answer["message"]))
    verdict = next((each.verdict for each in unpacked(answer["failures"])), plain)
    return Replay(str(answer["state"]), verdict, int(answer["failed"]), int(answer["tries"]))


def replay_here(failure: Failure, kernel: KernelRef, settings: Settings) -> Replay:
    """A case that now fails less gravely than it did counts as fixed."""
    supervisor, case = Supervisor(settings, REPLAY), failure.case
    was_flaky = failure.reproduced < failure.tries or failure.verdict.kind == "flaky"
    verdicts: list[Verdict] = []
    failing: list[Verdict] = []
    while len(verdicts) < _tries(was_flaky, len(verdicts), failing):
        # Some kernels never fail on their first call in a process.
        earlier = case.earlier + (case,) * (len(verdicts) % 8 * was_flaky)
        try:
            request = RunCase(kernel, replace(case, earlier=earlier), settings.timeout_s)
            verdict = supervisor.run_case(request)
        except InputError as error:
            verdict = Verdict("unsupported", message=str(error))
        if verdict.status == "unsupported" or (
            verdict.status == "inconclusive" and verdict.message
        ):
            return Replay("cannot run", verdict)
        verdicts.append(verdict)
        if verdict.is_as_grave(failure.verdict.severity, by_format_1=not failure.cause.category):
            failing.append(verdict)
    state = "fixed" if not failing else "flaky" if len(failing) < len(verdicts) else "still failing"
    return Replay(state, (failing or verdicts)[0], len(failing), len(verdicts))


def _tries(was_flaky: bool, done: int, failing: list[Verdict]) -> int:
    if not failing:
        return _FLAKY_TRIES if was_flaky else _STEADY_TRIES
    if failing[0].kind == "hang":  # each takes a whole timeout
        return done
    return _RATE_TRIES if was_flaky or len(failing) < done else _STEADY_TRIES
