"""Has a solution judged, or its stored failure replayed, in a sandbox."""

import json
import os
from collections.abc import Iterator
from dataclasses import replace
from threading import Event
from typing import Any

from fuzzer.model.failure import Failure, KernelRef
from fuzzer.model.pairs import DURATION_S, Judgement, Pair, untested
from fuzzer.model.report import Report
from fuzzer.model.verdict import KINDS
from fuzzer.model.work import Settings
from fuzzer.supervise.answers import merged, report_in
from fuzzer.supervise.messages import Died
from fuzzer.supervise.sandbox import Ending, has_sandbox, run_apart
from fuzzer.supervise.watchdog import STUCK_S

_MODULE = "fuzzer.verify.sandboxed"
_DURATIONS = 12  # that one attempt may take, besides the time for compiling
_S_PER_CASE = 2  # on a budget of cases
_STAGES = {"problem": "loading the problem", "import": "importing it"}


def judge_pair(pair: Pair, settings: Settings, stop: Event) -> Report:
    """Guarding each call would double the time, so only a second attempt does it."""
    budget_s = pair.duration_s or max(DURATION_S, (pair.cases or 0) * _S_PER_CASE)
    most_s, first = STUCK_S + _DURATIONS * budget_s, None
    for is_guarded in (False, True):
        files = _files(pair.problem, pair.solution)
        ending = run_apart(_MODULE, (pair, is_guarded), files, settings, stop, most_s)
        report, stage = _read(ending)
        death = ending.death or Died("crash", "exit status 0")
        if report.judgement or stage in _STAGES:
            break
        first = first or death
    judgement = report.judgement or _of_death(death, stage)
    if first and judgement.verdict == "pass":
        judgement = untested("flaky", f"its process ended once ({first.detail}), but not again")
    report.judgement = replace(judgement, is_sandboxed=has_sandbox())
    return report


def replay_apart(failure: Failure, kernel: KernelRef, settings: Settings) -> dict[str, Any]:
    files = _files(json.loads(kernel.problem)["problem"], kernel.path)
    ending = run_apart(_MODULE, (failure, kernel), files, settings, Event(), 2 * STUCK_S)
    return merged(ending.lines)


def _files(*paths: str) -> Iterator[str]:
    for path in paths:
        yield from (path, os.path.dirname(path))


def _read(ending: Ending) -> tuple[Report, str]:
    """With the stage that it had reached."""
    if not ending.lines:
        reason = f"its process did not start: {ending.log.rpartition(chr(10))[2]}"
        return Report(judgement=untested("ulpfuzz", reason)), ""
    try:
        answer = merged(ending.lines)
        return report_in(answer) if "judgement" in answer else Report(), str(answer["stage"])
    except Exception as error:  # the solution may have written anything there
        return Report(
            judgement=untested("tampering", f"its answer is garbled ({error!r:.200})")
        ), ""


def _of_death(death: Died, stage: str) -> Judgement:
    ended = f"{KINDS.get(death.kind, 'does not finish')} ({death.detail})"
    if stage in _STAGES:
        return untested(stage, f"while {_STAGES[stage]}, the process {ended}")
    return untested(death.kind, f"the process that judges it {ended}")
