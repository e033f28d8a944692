"""From a pair to its verdict. docs/verify.md has the rules and their reasons."""

import copy
import math
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain

import torch

from fuzzer.api.guards import Overdue, deadline
from fuzzer.kernels.flat_call import ResultOverwritten, attributes_kept, is_unchanged, leaves
from fuzzer.model.failure import Failure
from fuzzer.model.pairs import Judgement, Pair, untested
from fuzzer.model.report import LEAST_JUDGED
from fuzzer.model.verdict import INTERPRETER_GAP
from fuzzer.refs.errors import InputError
from fuzzer.verify.binding import Instance, Solution
from fuzzer.verify.building import SLOW_SHARE, Builder, Built
from fuzzer.verify.confirming import Unsuited, confirm
from fuzzer.verify.full_size import NotRun, fault_at_full_size
from fuzzer.verify.launches import may_launch_unseen
from fuzzer.verify.problem import Problem, Sizes, Untestable
from fuzzer.verify.scaling import in_words
from fuzzer.verify.searching import Process, Searched, Subject

_CASES_PER_S = 10  # at most, of the duration: more find little at fixed shapes
_LEAST_PASSED = 6  # cases, of a solution that is too slow for the usual number
_FEW = 4  # cases at each further size
_MOST_MOVES = 3  # to larger sizes, since smaller ones do not suit the solution
_LONG_ELEMENTS = 2**18
_GROWTH = 256  # of the further sizes over the least, on a budget of cases


class Judging:
    def __init__(self, pair: Pair, problem: Problem, solution: Solution, process: Process) -> None:
        self._pair, self._problem, self._solution, self._process = pair, problem, solution, process
        self._builder = Builder(pair, problem, solution, process)
        self._ran: dict[str, None] = {}
        self._notes: dict[str, None] = {}
        self._base: Built | None = None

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
        most_s = self._builder.patience_s if is_general else self._builder.share(0.2, 1)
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
        self._base = self._builder.first()
        for _ in range(_MOST_MOVES + 1):
            try:
                return self._judge_from(self._base)
            except Unsuited as unsuited:
                self._base = unsuited.better
        raise Untestable("sizes", "it fails in another way at each size that could be run")

    def _judge_from(self, base: Built) -> Judgement:
        searched = self._search_base(base)
        if searched.failure:
            return self._confirmed(base, searched)
        if searched.is_all_zero:
            self._ran[in_words(base.sizes, self._builder.scaling.full)] = None
            return Judgement("pass", "", "the reference gives nothing but zeros, and so does it")
        passed = searched.passed
        if _is_repeatable(base.instance):
            twice = base.instance.kernel(replace(base.choice.setup, twice=True), base.declared)
            again = Subject(self._process, *twice).search(
                self._pair.seed, 2, None, self._builder.patience_s
            )
            if again.failure:
                return _failed([again.failure], "on a second call, with other values")
        end = self._builder.end_in(0.3, 3)
        for sizes in self._further(base):
            if (left_s := end - time.monotonic()) <= 0:
                break
            with suppress(Untestable):
                built = self._builder.at(sizes)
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

    def _further(self, base: Built) -> Iterator[Sizes]:
        """As large as a call of about a second allows. Small blocks are mostly overhead."""
        growth = max(self._builder.duration_s * SLOW_SHARE * 2 / base.subject.call_s, 4)
        growth = growth if self._pair.duration_s else _GROWTH
        most = int(min(self._builder.scaling.elements(base.sizes) * growth, _LONG_ELEMENTS))
        met, longest = [base.sizes], self._builder.scaling.longest(base.sizes, most)
        for each in chain(longest, map(partial(self._builder.scaling.largest, most=most), met[:1])):
            if each not in met:
                met.append(each)
                yield each

    def _search_base(self, base: Built) -> Searched:
        """Returns a failure, or enough cases that passed."""
        pair, end = self._pair, time.monotonic() + self._builder.patience_s
        cases = pair.cases or max(math.ceil(self._builder.duration_s * _CASES_PER_S), LEAST_JUDGED)
        duration_s = pair.duration_s and pair.duration_s * 0.35
        most_s = self._builder.patience_s if duration_s else self._builder.patience_s + 2 * cases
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
            slowness = f"{verdicts.total()} cases took over {self._builder.patience_s:.0f} s"
            raise Untestable("slow", f"it is too slow here: {slowness}")
        why = next(iter(dict(searched.report.unjudged.most_common(1))), "")
        why = why or "the result is zero, or rounding alone can change all of it"
        lacking = " or ".join(searched.unproved(self._process.settings.dtypes))
        count = f"no {lacking} case" if lacking else f"only {searched.passed} cases"
        raise Untestable("inconclusive", f"{count} proved anything: {why}")

    def _move_from_refused(self, base: Built) -> None:
        for sizes in self._builder.larger(base.sizes):
            with suppress(Untestable):
                built = self._builder.at(sizes)
                if built.subject.search(
                    self._pair.seed, 2, None, self._builder.patience_s / 4
                ).passed:
                    raise Unsuited(built)

    def _note_run(self, built: Built, searched: Searched) -> None:
        if searched.passed or searched.failure:
            self._ran[in_words(built.sizes, self._builder.scaling.full)] = None

    def _confirmed_further(self, built: Built, searched: Searched) -> Judgement | None:
        """The solution is right at smaller sizes, so doubt about these leaves that standing."""
        try:
            return self._confirmed(built, searched)
        except (Unsuited, Untestable):
            return None

    def _confirmed(self, built: Built, searched: Searched) -> Judgement:
        failure = confirm(self._builder, built, searched, self._solution, self._process, self._ran)
        return _failed([failure], f"at {in_words(built.sizes, self._builder.scaling.full)}")

    def _fault_at_full_size(self, base: Built) -> str:
        full, device = self._builder.scaling.full, torch.device(self._solution.device)
        if in_words(full, full) in self._ran:
            return ""
        try:
            instance = Instance(self._pair.problem, self._problem, self._solution, full)
            if not instance.fits(base.choice.setup.partners):
                raise NotRun("its parameters differ there")
            calling = partial(self._process.calling, self._builder.patience_s)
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


def _gap_in(searched: Searched) -> str:
    return next((why for why in searched.report.unjudged if why.startswith(INTERPRETER_GAP)), "")


def _is_repeatable(instance: Instance) -> bool:
    """A recurrent reference may keep its state from one call to the next."""
    with attributes_kept(instance.reference), torch.no_grad():
        calls = [instance.reference(*copy.deepcopy(instance.inputs)) for _ in range(2)]
    first, second = ([t for _, t in leaves(each)] for each in calls)
    return all(map(is_unchanged, first, second))
