"""Runs a failed case on the campaign's other kernels and devices."""

from collections.abc import Sequence
from dataclasses import replace

from fuzzer.model.case import THREADS
from fuzzer.model.failure import Failure, Peer
from fuzzer.model.verdict import at_least
from fuzzer.search.runner import Runner


def with_peers(runner: Runner, failure: Failure, peers: Sequence[Peer]) -> Failure:
    """One that cannot take the case, or cannot be judged on it, is named in neither list."""
    shared = {knob: label for knob, label in failure.case.config.items() if knob == THREADS}
    case = replace(failure.case, config=shared)
    passes, fails = [], []
    for peer in peers:
        if runner.host.stopping:
            break
        verdict = runner.host.isolated(peer, case, runner.settings.timeout_s, True)
        if verdict.failed and at_least(verdict.severity, failure.verdict.severity):
            fails.append(peer.label)
        elif verdict.failed:
            passes.append(f"{peer.label} (but for {verdict.severity})")
        elif verdict.status == "passed":
            passes.append(peer.label)
    cause = replace(failure.cause, passes_on=tuple(passes), fails_on=tuple(fails))
    return replace(failure, cause=cause)
