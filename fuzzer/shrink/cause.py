"""Varies one thing at a time about a minimized case, and keeps what the failure needs."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from fuzzer.generate.structure import knob_choice
from fuzzer.generate.values import Draft
from fuzzer.model.case import GRAD_OUTPUT, OUT
from fuzzer.model.failure import Cause
from fuzzer.model.verdict import KINDS, Verdict
from fuzzer.refs.formats import FORMATS
from fuzzer.refs.ops import Pointwise
from fuzzer.shrink import edits
from fuzzer.shrink.shrinker import OutOfBudget, Shrinker
from fuzzer.shrink.values import worst_point

_LAYOUT_WORDS = {
    "stepped": "has a strided last axis",
    "offset": "has a storage offset",
    "padded": "has padded rows",
    "channels_last": "is channels-last",
    "unit_strides": "has odd strides on axes of length 1",
    "as_strided": "is an as_strided view",
    "overlapping": "overlaps itself",
    "huge": "reaches offsets past 2^31",
}
_VERBS = {"exception": "raises", "out_of_bounds": "writes outside", "input_modified": "modifies"}
_FEW = 8  # elements: any case needs some, so this many is no size condition
_GLARING = 16  # times the allowance: below this, an error has crept up and not broken out


@dataclass(frozen=True)
class Need:
    condition: str  # "x is transposed"
    cure: str  # "x is contiguous"
    trigger: str = ""  # set if this condition tells one bug from another


def find_cause(shrinker: Shrinker, shrunk: bool, kind: str) -> Cause:
    """`kind` is the failure's, which the trials that the shrinker sees may not show."""
    draft, verdict = shrinker.draft, shrinker.verdict
    needs: list[Need] = []
    dtypes = [draft.structure.dtype]
    if kind not in ("stateful", "flaky"):
        with suppress(OutOfBudget):
            # In this order, because the first trigger names the finding.
            needs += _layout_needs(shrinker)
            needs += _size_needs(shrinker) if shrunk else ()
            needs += _value_needs(shrinker)
            needs += _argument_needs(shrinker, numerical=any(n.cure == _BENIGN for n in needs))
            needs[:0] = _config_needs(shrinker)  # first in the title, but never the trigger
            others = [t for t in draft.structure.space.dtypes if t not in dtypes]
            dtypes += [t for t in others if shrinker.fails(edits.in_dtype(draft, t))]
    trigger = next((need.trigger for need in needs if need.trigger), "")
    if kind in ("stateful", "flaky"):
        trigger = kind
    elif verdict.symptom == "values" and verdict.position and not trigger:
        trigger = verdict.output
    conditions = " and ".join(need.condition for need in needs[:3])
    title = f"{draft.case.op}: {_symptom(verdict, kind)}" + (f" when {conditions}" if needs else "")
    return Cause(trigger, title, tuple(need.cure for need in needs), tuple(dtypes))


def _symptom(verdict: Verdict, kind: str) -> str:
    if kind == "crash":
        return f"crashes ({verdict.message.partition(':')[0]})"
    if kind in _VERBS:
        return f"{_VERBS[kind]} {verdict.output}"
    words = "inaccurate" if (kind, verdict.severity) == ("wrong_value", "accuracy") else KINDS[kind]
    return words if verdict.output in ("output", "") else f"{words} in {verdict.output}"


def _layout_needs(shrinker: Shrinker) -> Iterator[Need]:
    draft = shrinker.draft
    for name in edits.strided_names(draft):
        if shrinker.clears(edits.contiguous(draft, [name])):
            kind = draft.structure.layouts[name].kind
            words = _LAYOUT_WORDS.get(kind, f"is {kind}")
            yield Need(f"{name} {words}", f"{name} is contiguous", "layout")
    if draft.structure.inplace and not shrinker.fails(edits.plain_call(draft)):
        yield Need("called in place", "not called in place", "inplace")
    plain_out = OUT in draft.values and OUT not in edits.strided_names(draft)
    if plain_out and not shrinker.fails(edits.plain_call(draft)):
        yield Need("out= is given", "out= is not given", "out")


def _size_needs(shrinker: Shrinker) -> Iterator[Need]:
    draft, sizes = shrinker.draft, edits.sizes_of(shrinker.draft)
    if 0 in sizes.values():
        yield Need("a dimension is 0", "no dimension is 0", "empty")
        return
    name = max(sizes, key=sizes.__getitem__, default="")
    size = sizes.get(name, 1)

    def at(length: int) -> Draft:
        return edits.revise(draft, {name: length})

    if size <= 2 or (size <= _FEW and not _is_pointwise(draft)):
        return
    if not shrinker.clears(shorter := at(size - 1)):
        return
    # Under a kernel's limits, the next length down may be further off.
    before = edits.sizes_of(shorter).get(name, size - 1)
    step, what = size - before, _axis_name(draft, shorter)
    if _has_crept_up(draft, shrinker.verdict):
        yield Need(f"{what} is about {size} or more", f"{what} is {before}")
        return
    condition = f"{what} > {before}"
    block = 2 ** int(math.log2(size))
    if not shrinker.fails(at(size + step)) and not shrinker.fails(at(size + 2 * step)):
        condition = f"{what} is {size}"
    elif not shrinker.fails(at(2 * block)):
        while block > 2 and not shrinker.fails(at((size // (block // 2) + 1) * (block // 2))):
            block //= 2
        condition += f" and not a multiple of {block}"
    yield Need(condition, f"{what} is {before}", "size")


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
            yield Need(*(f"{knob.name} is {' or '.join(some)}" for some in (failing, passing)))


def _has_crept_up(draft: Draft, verdict: Verdict) -> bool:
    """Whether rounding errors have added up to this, so that the size is no limit in the code."""
    mismatch = verdict.mismatch
    if verdict.kind == "bias" or mismatch is None or _is_pointwise(draft):
        return verdict.kind == "bias"
    if FORMATS[draft.structure.dtype].bits > 16:
        return mismatch.excess < 2
    # The shrinker would have moved a size bug to float32.
    return (
        mismatch.excess < _GLARING
        or mismatch.rel_linf < 0.05
        or "float32" in draft.structure.space.dtypes
    )


def _axis_name(draft: Draft, resized: Draft) -> str:
    if (changed := edits.changed_axis(draft, resized)) is None:
        return "its size"
    name, axis = changed
    flat = _is_pointwise(draft) and draft.structure.slots[name].ndim == 1
    return f"{name}.numel()" if flat else f"{name}.shape[{axis}]"


def _is_pointwise(draft: Draft) -> bool:
    return isinstance(draft.structure.space.op.facts, Pointwise)


_BENIGN = "the values are near 1"


def _value_needs(shrinker: Shrinker) -> Iterator[Need]:
    draft = shrinker.draft
    if not shrinker.clears(edits.benign(draft)):
        return
    names = edits.float_names(draft)
    needed = [n for n in names if not shrinker.fails(edits.benign(draft, [n]))] or names
    needed = [name for name in needed if name != GRAD_OUTPUT] or needed
    point, mismatch = worst_point(draft, shrinker.verdict), shrinker.verdict.mismatch
    # The gradient of a broadcast operand is a sum, so no one point is to blame.
    is_sum = mismatch and mismatch.expected.size < max(v.size for v in draft.values.values())
    values = point if point and not is_sum else draft.values
    described = [(name, *_describe(np.ravel(values[name]))) for name in needed]
    for group in ("non-finite", "large", "small", ""):
        if found := [
            f"{name} {words}" for name, kind, words in described if kind == group and words
        ]:
            # Harsh finite values only bring a composite's rounding fault to light.
            telling = group == "non-finite" or _is_pointwise(draft)
            yield Need(" and ".join(found[:2]), _BENIGN, group if telling else "")
            return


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
        return "large", f"has a mean ({peak * (values / peak).mean():.3g}) far above its spread"
    if not 1 / 8 < peak < 32 and peak:
        return group, f"{'reaches' if group == 'large' else 'stays within'} {peak:.3g}"
    return group, "is all negative" if (values < 0).all() else ""


def _argument_needs(shrinker: Shrinker, numerical: bool) -> Iterator[Need]:
    draft = shrinker.draft
    structure, mismatch = draft.structure, shrinker.verdict.mismatch
    glaring = mismatch is None or mismatch.excess >= _GLARING
    for name in structure.space.op.defaults:
        if not structure.made.get(f"{name}.given") or shrinker.verdict.output == f"grad_{name}":
            continue
        omitted = edits.revise(draft, {f"{name}.given": 0})
        if shrinker.clears(omitted):
            value = structure.arguments.get(name)
            condition = f"{name} is given" if name in structure.slots else f"{name}={value!r}"
            # A weight or a float can stand in for harsh values, as a large eps does for small ones.
            stands_in = (
                numerical or not glaring if name in structure.slots else _may_be_float(draft, name)
            )
            yield Need(condition, f"{name} is left out", "" if stands_in else name)


def _may_be_float(draft: Draft, name: str) -> bool:
    choice = draft.structure.asked.get(name)
    options = range(choice.low, choice.high + 1)[:8] if choice else ()
    drafts = [draft, *(edits.revise(draft, {name: option}) for option in options)]
    return any(isinstance(d.structure.arguments.get(name), float) for d in drafts)


def reads_gaps(shrinker: Shrinker) -> bool:
    """Whether the result changes with the poison around the tensors."""
    mine = shrinker.verdict.mismatch
    if mine is None or shrinker.verdict.kind == "unwritten":
        return False
    with suppress(OutOfBudget):
        other = shrinker.verdict_of(replace(shrinker.draft, poison=1 - shrinker.draft.poison))
        return not other.failed or (
            other.mismatch is not None
            and not np.array_equal(mine.actual, other.mismatch.actual, equal_nan=True)
        )
    return False
