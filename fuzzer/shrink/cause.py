"""Varies one thing at a time about a minimized case, and keeps what the failure needs."""

import math
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np

from fuzzer.generate.structure import knob_choice
from fuzzer.generate.values import Draft
from fuzzer.model.case import GRAD_OUTPUT, OUT, THREADS
from fuzzer.model.causes import Need, evident_cause
from fuzzer.model.failure import PASSED, Cause
from fuzzer.model.verdict import KINDS, Verdict, at_least
from fuzzer.refs.dtypes import DTYPES, is_float, is_half
from fuzzer.refs.ops import Pointwise
from fuzzer.shrink import edits
from fuzzer.shrink.classify import Evidence
from fuzzer.shrink.shrinker import OutOfBudget, Shrinker
from fuzzer.shrink.size_needs import GLARING, size_needs
from fuzzer.shrink.values import worst_point

_LAYOUT_WORDS = {
    "stepped": "has a strided last axis",
    "offset": "has a storage offset",
    "padded": "has padded rows",
    "channels_last": "is channels-last",
    "unit_strides": "has odd strides on axes of length 1",
    "as_strided": "is an as_strided view",
    "overlapping": "overlaps itself",
    "sliced": "is a slice of a wider buffer",
    "huge": "reaches offsets past 2^31",
}
_VERBS = {"exception": "raises", "out_of_bounds": "writes outside", "input_modified": "modifies"}
_BENIGN = "the values are near 1"
_MEAN = "has a mean"
_MOST_CONDITIONS = 3
_RERUNS, _OVER_NOISE = 6, 4
# The classes of cause that the other keys do not tell apart.
_OF_ROUNDING = ("tf32", "half-accumulator", "half-overflow", "unstable-formula", "precision")


@dataclass(frozen=True)
class Experiments:
    shrinker: Shrinker
    at_any_severity: Shrinker  # at the same case
    declaring: Callable[[str, Draft], Verdict]  # a trial with this `precision` declared


def find_cause(experiments: Experiments, shrunk: bool, kind: str) -> Cause:
    """`kind` is the failure's, which the trials that the shrinker sees may not show."""
    shrinker = experiments.shrinker
    draft, verdict = shrinker.draft, shrinker.verdict
    needs: list[Need] = []
    keys: list[str] = []
    severities: dict[str, str] = {draft.structure.dtype: verdict.severity}
    cause = evident_cause(kind)
    with suppress(OutOfBudget):
        needs += _thread_need(shrinker)
        needs += _unread_need(shrinker)
    if is_unread := any(need.trigger == "unread" for need in needs):
        cause = "memory"
    if draft.structure.space.op.samples and kind in ("wrong_value", "invalid_index"):
        # Any change gives other random numbers, so what passes then says nothing.
        cause, needs = "logic" if cause == "unclassified" else cause, []
    elif kind not in ("stateful", "flaky"):
        with suppress(OutOfBudget):
            # In this order, because the first trigger is part of the finding's id.
            needs += _layout_needs(shrinker)
            needs += () if is_unread else size_needs(shrinker, shrunk)
            tensors = _needed_values(shrinker)
            values, need = _value_need(shrinker, tensors)
            needs += need
            needs += _argument_needs(shrinker, bool(need), " ".join(n.condition for n in needs))
            if cause == "unclassified":
                evidence = Evidence(
                    experiments.at_any_severity, needs, values, tensors, experiments.declaring
                )
                cause = evidence.cause()
                if cause in _OF_ROUNDING:  # round lengths only make its sums exact
                    needs = [need for need in needs if need.kind != "pattern"]
                keys += [cause] if cause in _OF_ROUNDING else _dtype_keys(evidence)
            needs[:0] = _config_needs(shrinker)  # first in the title, but never the trigger
            severities |= _severities(experiments.at_any_severity)
            needs += _integer_needs(shrinker)
    trigger = kind if kind in ("stateful", "flaky") else _trigger(needs, verdict)
    if trigger in ("layout", "empty", "unread", "threads"):  # these show in many ways
        keys = [need.key for need in needs if need.trigger == trigger]
    else:
        # How large the values must be for a rounding fault to show differs from case to case.
        ignored = ("", "large") if cause in _OF_ROUNDING else ("",)
        keys += [need.key for need in needs if verdict.is_error and need.key not in ignored]
        keys += [trigger] if trigger not in ("", "size") else []
    conditions = " and ".join(need.condition for need in needs[:_MOST_CONDITIONS])
    title = f"{draft.case.op}: {_symptom(verdict, kind)}" + (f" when {conditions}" if needs else "")
    has_own = any(t.dtype == draft.structure.dtype for t in draft.case.inputs.values())
    if not has_own and "out_dtype" not in draft.case.arguments:
        severities = {t.dtype: verdict.severity for t in draft.case.inputs.values()}
    return Cause(
        trigger,
        title,
        tuple(need.cure for need in needs),
        tuple(
            t for t, own in severities.items() if own != PASSED and at_least(own, verdict.severity)
        ),
        category=cause,
        needs=tuple(sorted(set(keys))),
        severities=severities,
    )


def _trigger(needs: list[Need], verdict: Verdict) -> str:
    is_later_result = verdict.symptom == "values" and verdict.position > 0
    return next((need.trigger for need in needs if need.trigger), verdict.output * is_later_result)


def _severities(shrinker: Shrinker) -> Iterator[tuple[str, str]]:
    """Of this very case in each other dtype that takes it."""
    for other in edits.in_other_dtypes(shrinker.draft):
        verdict = shrinker.verdict_of(other)
        if verdict.failed and verdict.symptom == shrinker.verdict.symptom:
            yield other.structure.dtype, verdict.severity
        elif verdict.status == "passed":
            yield other.structure.dtype, PASSED


def _dtype_keys(evidence: Evidence) -> list[str]:
    """For a slip that only a half type's code has."""
    structure = evidence.shrinker.draft.structure
    if not is_float(structure.dtype):  # its code shares nothing with the floats'
        return [DTYPES[structure.dtype].kind]
    others = [t for t in structure.space.usual_dtypes if t not in (structure.dtype, "float64")]
    having = [dtype for dtype in others if evidence.is_in(dtype)]
    if not is_half(structure.dtype) or "float32" in having or having == others:
        return []
    return ["half" if having else structure.dtype]


def _symptom(verdict: Verdict, kind: str) -> str:
    if kind == "crash":
        return f"crashes ({verdict.message.partition(':')[0]})"
    if kind in _VERBS:
        return f"{_VERBS[kind]} {verdict.output}"
    words = "inaccurate" if (kind, verdict.severity) == ("wrong_value", "accuracy") else KINDS[kind]
    return words if verdict.output in ("output", "") else f"{words} in {verdict.output}"


def _thread_need(shrinker: Shrinker) -> Iterator[Need]:
    count = shrinker.draft.structure.config.get(THREADS)
    if count and shrinker.clears(edits.on_one_thread(shrinker.draft)):
        yield Need(f"it runs on {count} threads", "it runs on one thread", "threads", "threads")


def _unread_need(shrinker: Shrinker) -> Iterator[Need]:
    draft = shrinker.draft
    if draft.unread_masks and shrinker.clears(edits.without_unread_nan(draft)):
        names = " and ".join(draft.unread_masks)
        condition = f"elements of {names} that the op does not read are NaN"
        yield Need(condition, "those elements are numbers", "unread", "unread")


def _layout_needs(shrinker: Shrinker) -> Iterator[Need]:
    draft = shrinker.draft
    for name in edits.strided_names(draft):
        if shrinker.clears(edits.contiguous(draft, [name])):
            kind = draft.structure.layouts[name].kind
            words = _LAYOUT_WORDS.get(kind, f"is {kind}")
            is_plain = name == next(iter(draft.values)) or _needs_unlike_strides(shrinker, name)
            key = "layout" if is_plain else f"layout {name}"
            yield Need(f"{name} {words}", f"{name} is contiguous", "layout", key)
    if draft.structure.inplace and not shrinker.fails(edits.plain_call(draft)):
        yield Need("called in place", "not called in place", "inplace", "inplace")
    plain_out = OUT in draft.values and OUT not in edits.strided_names(draft)
    if plain_out and not shrinker.fails(edits.plain_call(draft)):
        yield Need("out= is given", "out= is not given", "out", "out")


def _needs_unlike_strides(shrinker: Shrinker, name: str) -> bool:
    """Whether it passes with the first tensor laid out alike, whose strides may serve for both."""
    draft, first = shrinker.draft, next(iter(shrinker.draft.values))
    copied = {
        f"{first}.{k}": draft.structure.made.get(f"{name}.{k}", 0) for k in ("layout", "twist")
    }
    alike = edits.revise(draft, copied)
    layouts = alike.structure.layouts
    return layouts[first] == layouts[name] and shrinker.clears(alike)


def _config_needs(shrinker: Shrinker) -> Iterator[Need]:
    """A fault that a larger block meets only in a larger case is that block's as well."""
    draft, sizes = shrinker.draft, edits.sizes_of(shrinker.draft)
    longest = max(sizes, key=sizes.__getitem__, default="")
    size = sizes.get(longest, 0)
    lengths = [size, *((size - 1) * 2**k + 1 for k in range(1, 6) if 1 < size < 2**14 >> k)]
    for knob in draft.structure.space.kernel.knobs:
        failing: list[str] = []
        passing: list[str] = []
        for index, label in enumerate(knob.settings):
            tries = (
                edits.revise(draft, {knob_choice(knob.name): index, longest: n}) for n in lengths
            )
            (failing if any(map(shrinker.fails, tries)) else passing).append(label)
        if passing:
            condition, cure = (f"{knob.name} is {' or '.join(some)}" for some in (failing, passing))
            yield Need(condition, cure)


def _needed_values(shrinker: Shrinker) -> list[str]:
    """The tensors whose values matter."""
    draft = shrinker.draft
    if not (edits.float_names(draft) and shrinker.clears(edits.benign(draft))):
        return []
    names = edits.float_names(draft)
    needed = [n for n in names if shrinker.clears(edits.benign(draft, [n]))] or names
    return [name for name in needed if name != GRAD_OUTPUT] or needed


def _value_need(shrinker: Shrinker, needed: list[str]) -> tuple[str, list[Need]]:
    """The class of those values, and the need if there are words for it."""
    draft, mismatch = shrinker.draft, shrinker.verdict.mismatch
    point = worst_point(draft, shrinker.verdict)
    # The gradient of a broadcast operand is a sum, so no one point is to blame.
    is_sum = mismatch and mismatch.expected.size < max(v.size for v in draft.values.values())
    values = point if point and not is_sum else draft.values
    if all((values[name] == 1).all() for name in needed):  # so it is another element's doing
        values = draft.values
    described = [(name, *_describe(np.ravel(values[name]))) for name in needed]
    for group in ("non-finite", "large", "small", ""):
        if found := [(name, words) for name, kind, words in described if kind == group and words]:
            # Harsh finite values only bring a composite's rounding fault to light.
            telling = group == "non-finite" or isinstance(draft.structure.space.op.facts, Pointwise)
            key = group if telling or _needs_magnitude(shrinker, [n for n, _ in found]) else ""
            condition = " and ".join(" ".join(each) for each in found[:2])
            return group, [
                Need(
                    condition,
                    _BENIGN,
                    group if telling else "",
                    key,
                    "mean" if _MEAN in condition else "",
                )
            ]
    return "", []


def _integer_needs(shrinker: Shrinker) -> Iterator[Need]:
    """A negative id or value, or a large value where the op computes in integers."""
    draft = shrinker.draft
    for name in edits.exact_names(draft):
        values, meta = draft.values[name], draft.structure.metas[name]
        if DTYPES[dtype := str(meta.dtype)].kind != "integer" or not values.size:
            continue
        positive = np.minimum(np.abs(values), int(meta.within[1]) if meta.within else 2**62)
        verb, low, high = "is" if values.size == 1 else "has", values.min(), values.max()
        if low < 0 and shrinker.clears(edits.with_values(draft, {name: positive})):
            yield Need(f"{name} {verb} {low}", f"{name} has no negative value")
        elif (
            high > 1
            and dtype == draft.structure.dtype
            and shrinker.clears(edits.with_values(draft, {name: np.minimum(values, 1)}))
        ):
            yield Need(f"{name} {verb} {high}", f"{name} has no value over 1")


def _needs_magnitude(shrinker: Shrinker, names: list[str]) -> bool:
    draft = shrinker.draft
    large = [name for name in names if edits.peak_of(draft, name) >= edits.LARGE_VALUE]
    if not (large and shrinker.verdict.is_error):
        return False
    return not shrinker.verdict_of(edits.near_one(draft, large)).is_unexplained


def _describe(values: np.ndarray) -> tuple[str, str]:
    """A class of values, and words for them. No words if there is nothing to remark."""
    if not values.size:
        return "", ""
    if not np.isfinite(values).all():
        special = "NaN" if np.isnan(values).any() else f"{values[np.isinf(values)][0]:g}"
        return "non-finite", f"{'is' if values.size == 1 else 'has'} {special}"
    peak = float(np.abs(values).max())
    group = "large" if peak > 1 else "small" if 0 < peak < 1 else ""
    if (values == values[0]).all():
        verb = "is all" if values.size > 1 else "is"
        return group, "" if values[0] == 1 else f"{verb} {values[0]:.6g}"
    if np.ptp(values / peak) < 1 / 8:
        return "large", f"{_MEAN} ({peak * (values / peak).mean():.3g}) far above its spread"
    if not 1 / 8 < peak < 32 and peak:
        return group, f"{'reaches' if group == 'large' else 'stays within'} {peak:.3g}"
    return group, "is all negative" if (values < 0).all() else ""


def _argument_needs(shrinker: Shrinker, numerical: bool, said: str) -> Iterator[Need]:
    """`said` has the conditions so far. One about a tensor says already that it is given."""
    draft = shrinker.draft
    structure, mismatch = draft.structure, shrinker.verdict.mismatch
    glaring = mismatch is None or mismatch.excess >= GLARING
    for name in structure.space.op.defaults:
        if not structure.made.get(f"{name}.given") or shrinker.verdict.output == f"grad_{name}":
            continue
        omitted = edits.revise(draft, {f"{name}.given": 0})
        tried = (omitted, edits.benign(omitted))
        if re.search(rf"\b{name}[ .]", said) or not all(map(shrinker.clears, tried)):
            continue
        # A weight or a float can stand in for harsh values, as a large eps does for small ones.
        if name in structure.metas:
            condition = f"{name} is given"
            trigger = key = "" if numerical or not glaring else name
        else:
            condition = f"{name}={structure.arguments.get(name)!r}"
            trigger = key = "" if _may_be_float(draft, name) else name
            if not (trigger or numerical or shrinker.fails(edits.scaled(omitted, 2.0**-8))):
                key = name * glaring
        yield Need(condition, f"{name} is left out", trigger, key)


def _may_be_float(draft: Draft, name: str) -> bool:
    choice = draft.structure.asked.get(name)
    options = range(choice.low, choice.high + 1)[:8] if choice else ()
    drafts = [draft, *(edits.revise(draft, {name: option}) for option in options)]
    return any(isinstance(d.structure.arguments.get(name), float) for d in drafts)


def reads_gaps(shrinker: Shrinker) -> bool:
    """Whether the result changes with the poison around the tensors, more than between calls."""
    mine = shrinker.verdict.mismatch
    if mine is None or shrinker.verdict.kind == "unwritten":
        return False

    def change(verdict: Verdict) -> float:
        if verdict.failed and verdict.mismatch is None:
            return 0
        other = verdict.mismatch.actual if verdict.failed and verdict.mismatch else mine.expected
        if other.shape != mine.actual.shape:
            return math.inf
        differs = (other != mine.actual) & ~(np.isnan(other) & np.isnan(mine.actual))
        most = float(np.abs(other[differs] - mine.actual[differs]).max(initial=0))
        return math.inf if math.isnan(most) else most

    with suppress(OutOfBudget):
        by_poison = change(
            shrinker.verdict_of(replace(shrinker.draft, poison=1 - shrinker.draft.poison))
        )
        # Atomic additions come in another order each time.
        reruns = islice(shrinker.reruns(), _RERUNS)
        return by_poison > 0 and all(by_poison > _OVER_NOISE * change(again) for again in reruns)
    return False
