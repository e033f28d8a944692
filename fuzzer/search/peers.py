"""Runs a failed case on the campaign's other kernels and devices."""

from collections.abc import Sequence
from dataclasses import replace

from fuzzer.model.case import THREADS
from fuzzer.model.failure import Failure, Peer
from fuzzer.model.verdict import at_least
from fuzzer.search.bench import Bench


def with_peers(bench: Bench, failure: Failure, peers: Sequence[Peer]) -> Failure:
    """One that cannot take the case, or cannot be judged on it, is named in neither list."""
    shared = {knob: label for knob, label in failure.case.config.items() if knob == THREADS}
    case = replace(failure.case, config=shared)
    passes, fails = [], []
    for peer in peers:
        if bench.host.stopping:
            break
        verdict = bench.host.isolated(peer, case, bench.settings.timeout_s, True)
        if verdict.failed and at_least(verdict.severity, failure.verdict.severity):
            fails.append(peer.label)
        elif verdict.failed:
            passes.append(f"{peer.label} (but for {verdict.severity})")
        elif verdict.status == "passed":
            passes.append(peer.label)
    cause = replace(failure.cause, passes_on=tuple(passes), fails_on=tuple(fails))
    return replace(failure, cause=cause)
