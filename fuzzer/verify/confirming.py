"""A failure counts once it is seen not to come from the scaling."""

import math
import re
import time
from typing import cast

from fuzzer.model.failure import Failure
from fuzzer.model.verdict import Verdict
from fuzzer.verify.binding import Solution
from fuzzer.verify.building import LEAST_PATIENCE_S, Builder, Built
from fuzzer.verify.problem import Untestable
from fuzzer.verify.scaling import in_words
from fuzzer.verify.searching import Process, Searched

# What a solution does when it is given sizes that it was not written for.
_REFUSALS: tuple[str, ...] = (
    "AssertionError",
    "ValueError",
    "RuntimeError",
    "IndexError",
    "ZeroDivisionError",
)
_REFUSALS += ("InterpreterError", "CompilationError")  # of a branch for other sizes
_OVERRUNS = ("stray_access", "out_of_bounds", "gap_read", "unwritten", "race", "crash")


class Unsuited(Exception):
    """The sizes are to blame, and these others are not."""

    def __init__(self, better: Built) -> None:
        self.better = better


def confirm(
    builder: Builder,
    built: Built,
    searched: Searched,
    solution: Solution,
    process: Process,
    ran_at: dict[str, None],
) -> Failure:
    """The failure, or else it raises. Adds the sizes that showed it to `ran_at`, in words."""
    failure, scaling = cast(Failure, searched.failure), builder.scaling
    verdict, where = failure.verdict, in_words(built.sizes, scaling.full)
    if solution.device == "cpu" and _asks_for_gpu(failure):
        raise Untestable("interpreter", f"it needs a GPU: {verdict.message}")
    cases = [failure.case, *filter(None, [searched.as_drawn])]
    ran, is_whole, doubt = [built.sizes], True, built.choice.doubt
    end = builder.end_in(1, LEAST_PATIENCE_S / 3)
    for sizes in builder.larger(built.sizes):
        is_last_word = verdict.kind == "hang" or scaling.full in ran
        if is_last_word or (left_s := end - time.monotonic()) <= 0:
            is_whole = is_last_word
            break
        try:
            other = builder.at(sizes)
        except Untestable:
            continue
        own = [other.subject.like(case) for case in cases]
        own.append(other.subject.like(failure.case, is_as_given=True))
        verdicts = other.subject.verdicts(own, left_s / 2)
        if verdicts and (_is_alike(verdicts[-1], verdict) or _is_as_far(verdicts, verdict)):
            ran.append(sizes)
        elif verdicts and (verdicts[-1].is_error or any(v.status == "passed" for v in verdicts)):
            raise Unsuited(other)
        else:
            is_whole = False
    ran_at |= dict.fromkeys(in_words(sizes, scaling.full) for sizes in ran)
    if doubt and verdict.symptom == "values":
        raise Untestable("parameters", f"{doubt}; name them as the reference does")
    if scaling.full not in ran and verdict.kind != "hang":
        refuses = verdict.kind == "exception" and verdict.output in _REFUSALS
        has_no_blocks = process.launches.seen is False
        is_kept = has_no_blocks or any(map(scaling.keeps_divisibility, ran))
        is_doubtful = verdict.kind in _OVERRUNS or not ran[1:]
        is_doubtful |= not is_whole and verdict.symptom == "values"
        if (refuses or (is_doubtful and not is_kept)) and not _needs_values(
            builder, built, failure
        ):
            why = f"{failure.cause.title.partition(': ')[2]}, at {where}"
            raise Untestable("sizes", f"it may need its own sizes, which are too large: {why}")
    return failure


def _needs_values(builder: Builder, built: Built, failure: Failure) -> bool:
    """Whether it is right at these sizes on the problem's own inputs and parameters."""
    as_given = built.subject.like(failure.case, is_as_given=True)
    verdicts = built.subject.verdicts([as_given], builder.patience_s / 2)
    return any(each.status == "passed" for each in verdicts)


def _is_as_far(verdicts: list[Verdict], failed: Verdict) -> bool:
    """A long sum's allowance may hide an error that is still there."""
    error = failed.mismatch.rel_l2 if failed.mismatch else math.nan
    passed = [each.rel_l2 for each in verdicts if each.status == "passed"]
    return bool(passed) and all(error / 2 <= own <= 2 * error for own in passed)


def _is_alike(verdict: Verdict, first: Verdict) -> bool:
    return verdict.is_error and (verdict.symptom, verdict.source) == (first.symptom, first.source)


def _asks_for_gpu(failure: Failure) -> bool:
    said = f"{failure.verdict.message} {failure.verdict.source}"
    return failure.verdict.kind == "exception" and bool(re.search("cuda|gpu", said, re.IGNORECASE))
