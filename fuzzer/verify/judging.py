"""From a pair to its verdict. docs/verify.md has the rules and their reasons."""

import copy
import math
import re
import time
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import cast

import torch

from fuzzer.api.guards import Overdue, deadline
from fuzzer.kernels.binding import Declared
from fuzzer.kernels.flat_call import ResultOverwritten, attributes_kept, leaves
from fuzzer.model.failure import Failure
from fuzzer.model.pairs import DURATION_S, Judgement, Pair, untested
from fuzzer.model.report import LEAST_JUDGED
from fuzzer.model.verdict import INTERPRETER_GAP, Verdict
from fuzzer.refs.errors import InputError
from fuzzer.supervise.forks import Fork
from fuzzer.verify.binding import Instance, Setup, Solution
from fuzzer.verify.full_size import NotRun, fault_at_full_size
from fuzzer.verify.launches import may_launch_unseen
from fuzzer.verify.problem import Problem, Sizes, Untestable
from fuzzer.verify.scaling import Scaling, in_words
from fuzzer.verify.searching import Process, Searched, Subject
from fuzzer.verify.source import literals_in
from fuzzer.verify.trial import Choice, choose

_CASES_PER_S = 10  # at most, of the duration: more find little at fixed shapes
_LEAST_PASSED = 6  # cases, of a solution that is too slow for the usual number
_FEW = 4  # cases at each further size
_MOST_MOVES = 3  # to larger sizes, since smaller ones do not suit the solution
_MOST_ELEMENTS = 2**20  # over the inputs, the parameters and every step
_LONG_ELEMENTS = 2**18
_GROWTH = 256  # of the further sizes over the least, on a budget of cases
_LEAST_PATIENCE_S = 60
_SLOW_SHARE = 1 / 20  # of the duration, for one call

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


@dataclass(frozen=True)
class _Built:
    instance: Instance
    choice: Choice
    declared: Declared
    subject: Subject

    @property
    def sizes(self) -> Sizes:
        return self.choice.setup.sizes


class _Unsuited(Exception):
    """The sizes are to blame, and these others are not."""

    def __init__(self, better: _Built) -> None:
        self.better = better


class Judging:
    def __init__(self, pair: Pair, problem: Problem, solution: Solution, process: Process) -> None:
        self._pair, self._problem, self._solution, self._process = pair, problem, solution, process
        self._scaling = Scaling(problem, literals_in(solution.sources, problem.full))
        self._duration_s = pair.duration_s or DURATION_S
        self._patience_s = max(3 * self._duration_s, _LEAST_PATIENCE_S)
        self._patience_s += 6 * process.settings.timeout_s * process.is_guarded
        self._ran: dict[str, None] = {}
        self._notes: dict[str, None] = {}
        self._base: _Built | None = None
        self._settled: Choice | None = None

    def at_its_shapes(self) -> Judgement:
        try:
            judgement = self._judge()
        except Untestable as reason:
            judgement = untested(reason.cause, str(reason))
        except InputError as error:
            judgement = untested("problem", str(error))
        return self._completed(judgement)

    def beyond(self, judgement: Judgement) -> Judgement:
        """Other shapes, layouts and dtypes. A failure there counts only under --general."""
        assert self._base
        is_general, share = self._pair.is_general, 1 if self._pair.is_general else 0.1
        setup = replace(self._base.choice.setup, is_general=True)
        most_s = self._patience_s if is_general else self._share(0.2, 1)
        subject, passed = None, 0
        with suppress(Overdue, Untestable, InputError), deadline(most_s):
            subject = Subject(self._process, *self._base.instance.kernel(setup))
        if subject:
            cases, duration_s = self._pair.cases, self._pair.duration_s
            budget = cases and math.ceil(cases * share), duration_s and duration_s * share
            passed = subject.search(self._pair.seed, *budget, most_s, stops=False).passed
        failures = list(filter(self._process.counts, self._process.report.failures))
        if is_general and failures:
            return self._completed(_failed(failures, "outside the problem's shapes"))
        if is_general and not passed:
            return self._completed(untested("slow", "no case outside its shapes was judged"))
        return judgement

    def _completed(self, judgement: Judgement) -> Judgement:
        notes, launched = list(self._notes), self._process.launches.seen
        if self._base:
            notes += self._base.instance.notes(self._base.choice.setup)
            if self._base.instance.has_modes and not self._base.choice.setup.training:
                notes.append("judged in eval mode, since that is the one that it follows")
            if not launched and may_launch_unseen(self._base.instance.fast):
                launched = None
        if self._solution.may_use_tf32:
            notes.append("its products may round to TF32")
        reason = judgement.reason + "; no custom kernel was launched" * (launched is False)
        sizes = tuple(self._ran)
        return replace(
            judgement, reason=reason, sizes=sizes, notes=tuple(notes), custom_kernels=launched
        )

    def _judge(self) -> Judgement:
        self._base = self._first_built()
        for _ in range(_MOST_MOVES + 1):
            try:
                return self._judge_from(self._base)
            except _Unsuited as unsuited:
                self._base = unsuited.better
        raise Untestable("sizes", "it fails in another way at each size that could be run")

    def _first_built(self) -> _Built:
        sizes = self._scaling.smallest()
        try:
            return self._quick_enough(self._built(sizes))
        except Untestable as reason:
            if reason.cause == "build":  # its constructor may assert on a size
                for other in self._larger(sizes):
                    with suppress(Untestable):
                        return self._built(other)
            raise

    def _quick_enough(self, built: _Built) -> _Built:
        if self._solution.device != "cpu" or not self._solution.is_for_gpu:
            return built
        most_s = self._share(_SLOW_SHARE, 1)
        if built.subject.seconds_for_a_call(most_s) < most_s:
            return built
        with suppress(Untestable):
            return self._built(self._scaling.tiniest(built.sizes))
        return built

    def _built(self, sizes: Sizes) -> _Built:
        instance = Instance(self._pair.problem, self._problem, self._solution, sizes)
        if self._settled and instance.fits(self._settled.setup.partners):
            choice = Choice(replace(self._settled.setup, sizes=sizes))
        else:
            setup, end = Setup(sizes, dtypes=self._process.settings.dtypes), self._in(0.5)
            choice = choose(instance, setup, self._call, lambda: time.monotonic() < end)
            self._settled = choice if choice.is_settled else None
        declared = instance.declared(choice.setup)
        subject = Subject(self._process, *instance.kernel(choice.setup, declared))
        return _Built(instance, choice, declared, subject)

    def _share(self, share: float, least_s: float) -> float:
        """On a budget of cases, the clock only ends what would otherwise never end."""
        duration_s = self._pair.duration_s
        return max(duration_s * share, least_s) if duration_s else self._patience_s

    def _in(self, share: float, least_s: float = 5) -> float:
        return time.monotonic() + self._share(share, least_s)

    def _call(self, error: Callable[[], float]) -> float:
        def tried(is_timed: bool = True) -> float:
            with suppress(Exception, SystemExit), self._solution.running(is_timed):
                return error()
            return math.inf

        if not self._process.is_guarded:
            with suppress(Overdue), deadline(self._patience_s / 4):
                return tried()
        elif self._solution.device == "cpu":
            with closing(Fork(tried)) as fork:
                answer = fork.ask(False, self._process.settings.timeout_s)
            return answer if isinstance(answer, float) else math.inf
        return math.inf

    def _judge_from(self, base: _Built) -> Judgement:
        searched = self._search_base(base)
        if searched.failure:
            return self._confirmed(base, searched)
        if searched.is_all_zero:
            self._ran[in_words(base.sizes, self._scaling.full)] = None
            return Judgement("pass", "", "the reference gives nothing but zeros, and so does it")
        passed = searched.passed
        if _is_repeatable(base.instance):
            twice = base.instance.kernel(replace(base.choice.setup, twice=True), base.declared)
            again = Subject(self._process, *twice).search(
                self._pair.seed, 2, None, self._patience_s
            )
            if again.failure:
                return _failed([again.failure], "on a second call, with other values")
        end = self._in(0.3, 3)
        for sizes in self._further(base):
            if (left_s := end - time.monotonic()) <= 0:
                break
            with suppress(Untestable):
                built = self._built(sizes)
                searched = built.subject.search(
                    self._pair.seed, _FEW, self._pair.duration_s and left_s / 3, left_s + 2
                )
                self._note_run(built, searched)
                passed += searched.passed
                if searched.failure and (judgement := self._confirmed_further(built, searched)):
                    return judgement
        if self._solution.device != "cpu" and (fault := self._fault_at_full_size(base)):
            return Judgement("fail", "full-size", f"at the problem's own sizes {fault}")
        return Judgement("pass", "", f"{passed:,} cases passed, at {len(self._ran)} of its sizes")

    def _further(self, base: _Built) -> Iterator[Sizes]:
        """As large as a call of about a second allows. Small blocks are mostly overhead."""
        growth = max(self._duration_s * _SLOW_SHARE * 2 / base.subject.call_s, 4)
        growth = growth if self._pair.duration_s else _GROWTH
        most = int(min(self._scaling.elements(base.sizes) * growth, _LONG_ELEMENTS))
        met, longest = [base.sizes], self._scaling.longest(base.sizes, most)
        for each in chain(longest, map(partial(self._scaling.largest, most=most), met[:1])):
            if each not in met:
                met.append(each)
                yield each

    def _search_base(self, base: _Built) -> Searched:
        """Returns a failure, or enough cases that passed."""
        pair, end = self._pair, time.monotonic() + self._patience_s
        cases = pair.cases or max(math.ceil(self._duration_s * _CASES_PER_S), LEAST_JUDGED)
        duration_s = pair.duration_s and pair.duration_s * 0.35
        most_s = self._patience_s if duration_s else self._patience_s + 2 * cases
        searched = base.subject.search(pair.seed, cases, duration_s, most_s)
        least, turn = min(_LEAST_PASSED, math.ceil(cases / 2)), 0

        def is_enough() -> bool:
            is_whole = not searched.unproved(self._process.settings.dtypes)
            return searched.is_all_zero or bool(
                searched.failure or (searched.passed >= least and is_whole)
            )

        while not is_enough() and time.monotonic() < end:
            if searched.report.total.cases >= 4 * LEAST_JUDGED or _gap_in(searched):
                break
            turn += 1
            more = base.subject.search(pair.seed + turn, least + 2, None, end - time.monotonic())
            more.report.add(searched.report)
            searched = more
        self._note_run(base, searched)
        if gap := _gap_in(searched):
            raise Untestable("interpreter", f"it {gap}")
        if is_enough():
            return searched
        verdicts = searched.report.total.verdicts
        if verdicts["unsupported"] > verdicts.total() / 2:
            self._move_from_refused(base)
        if verdicts.total() < 2 * least:
            slowness = f"{verdicts.total()} cases took over {self._patience_s:.0f} s"
            raise Untestable("slow", f"it is too slow here: {slowness}")
        why = next(iter(dict(searched.report.unjudged.most_common(1))), "")
        why = why or "the result is zero, or rounding alone can change all of it"
        lacking = " or ".join(searched.unproved(self._process.settings.dtypes))
        count = f"no {lacking} case" if lacking else f"only {searched.passed} cases"
        raise Untestable("inconclusive", f"{count} proved anything: {why}")

    def _move_from_refused(self, base: _Built) -> None:
        for sizes in self._larger(base.sizes):
            with suppress(Untestable):
                built = self._built(sizes)
                if built.subject.search(self._pair.seed, 2, None, self._patience_s / 4).passed:
                    raise _Unsuited(built)

    def _note_run(self, built: _Built, searched: Searched) -> None:
        if searched.passed or searched.failure:
            self._ran[in_words(built.sizes, self._scaling.full)] = None

    def _larger(self, sizes: Sizes) -> Iterator[Sizes]:
        yield from (aligned := self._scaling.aligned(sizes, _MOST_ELEMENTS))
        if (largest := self._scaling.largest(sizes, _MOST_ELEMENTS)) not in (sizes, *aligned):
            yield largest

    def _confirmed_further(self, built: _Built, searched: Searched) -> Judgement | None:
        """The solution is right at smaller sizes, so doubt about these leaves that standing."""
        try:
            return self._confirmed(built, searched)
        except (_Unsuited, Untestable):
            return None

    def _confirmed(self, built: _Built, searched: Searched) -> Judgement:
        """A failure counts once it is seen not to come from the scaling."""
        failure, scaling = cast(Failure, searched.failure), self._scaling
        verdict, where = failure.verdict, in_words(built.sizes, scaling.full)
        if self._solution.device == "cpu" and _asks_for_gpu(failure):
            raise Untestable("interpreter", f"it needs a GPU: {verdict.message}")
        cases = [failure.case, *filter(None, [searched.as_drawn])]
        ran, is_whole, doubt = [built.sizes], True, built.choice.doubt
        end = self._in(1, _LEAST_PATIENCE_S / 3)
        for sizes in self._larger(built.sizes):
            is_last_word = verdict.kind == "hang" or scaling.full in ran
            if is_last_word or (left_s := end - time.monotonic()) <= 0:
                is_whole = is_last_word
                break
            try:
                other = self._built(sizes)
            except Untestable:
                continue
            own = [other.subject.like(case) for case in cases]
            own.append(other.subject.like(failure.case, is_as_given=True))
            verdicts = other.subject.verdicts(own, left_s / 2)
            if verdicts and (_is_alike(verdicts[-1], verdict) or _is_as_far(verdicts, verdict)):
                ran.append(sizes)
            elif verdicts and (
                verdicts[-1].is_error or any(v.status == "passed" for v in verdicts)
            ):
                raise _Unsuited(other)
            else:
                is_whole = False
        self._ran |= dict.fromkeys(in_words(sizes, scaling.full) for sizes in ran)
        if doubt and verdict.symptom == "values":
            raise Untestable("parameters", f"{doubt}; name them as the reference does")
        if scaling.full not in ran and verdict.kind != "hang":
            refuses = verdict.kind == "exception" and verdict.output in _REFUSALS
            has_no_blocks = self._process.launches.seen is False
            is_kept = has_no_blocks or any(map(scaling.keeps_divisibility, ran))
            is_doubtful = verdict.kind in _OVERRUNS or not ran[1:]
            is_doubtful |= not is_whole and verdict.symptom == "values"
            if (refuses or (is_doubtful and not is_kept)) and not self._needs_values(
                built, failure
            ):
                why = f"{failure.cause.title.partition(': ')[2]}, at {where}"
                raise Untestable("sizes", f"it may need its own sizes, which are too large: {why}")
        return _failed([failure], f"at {where}")

    def _needs_values(self, built: _Built, failure: Failure) -> bool:
        """Whether it is right at these sizes on the problem's own inputs and parameters."""
        as_given = built.subject.like(failure.case, is_as_given=True)
        verdicts = built.subject.verdicts([as_given], self._patience_s / 2)
        return any(each.status == "passed" for each in verdicts)

    def _fault_at_full_size(self, base: _Built) -> str:
        full, device = self._scaling.full, torch.device(self._solution.device)
        if in_words(full, full) in self._ran:
            return ""
        try:
            instance = Instance(self._pair.problem, self._problem, self._solution, full)
            if not instance.fits(base.choice.setup.partners):
                raise NotRun("its parameters differ there")
            calling = partial(self._process.calling, self._patience_s)
            fault = fault_at_full_size(instance, base.choice.setup, device, calling)
        except (NotRun, Untestable) as reason:
            self._notes[f"the problem's own sizes were not run: {reason}"] = None
            return ""
        self._ran[in_words(full, full)] = None
        return fault


def _failed(failures: list[Failure], where: str) -> Judgement:
    first = failures[0]
    title = first.cause.title.removeprefix(f"{first.case.op}: ")
    if first.verdict.output == ResultOverwritten.__name__:
        title = first.verdict.message.partition(": ")[2]
    cause = "state" if "second call" in where else first.cause.category
    return Judgement(
        "fail", cause, f"{title}, {where}", tuple(dict.fromkeys(f.finding for f in failures))
    )


def _is_as_far(verdicts: list[Verdict], failed: Verdict) -> bool:
    """A long sum's allowance may hide an error that is still there."""
    error = failed.mismatch.rel_l2 if failed.mismatch else math.nan
    passed = [each.rel_l2 for each in verdicts if each.status == "passed"]
    return bool(passed) and all(error / 2 <= own <= 2 * error for own in passed)


def _is_alike(verdict: Verdict, first: Verdict) -> bool:
    return verdict.is_error and (verdict.symptom, verdict.source) == (first.symptom, first.source)


def _gap_in(searched: Searched) -> str:
    return next((why for why in searched.report.unjudged if why.startswith(INTERPRETER_GAP)), "")


def _asks_for_gpu(failure: Failure) -> bool:
    said = f"{failure.verdict.message} {failure.verdict.source}"
    return failure.verdict.kind == "exception" and bool(re.search("cuda|gpu", said, re.IGNORECASE))


def _is_repeatable(instance: Instance) -> bool:
    """A recurrent reference may keep its state from one call to the next."""
    with attributes_kept(instance.reference), torch.no_grad():
        calls = [instance.reference(*copy.deepcopy(instance.inputs)) for _ in range(2)]
    first, second = ([t.nan_to_num() for _, t in leaves(each)] for each in calls)
    return all(map(torch.equal, first, second))
