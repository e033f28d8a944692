"""Tells, in a few trials, whether a failed case is of a kind that has been shrunk already.

Shrinking every failure would leave no time to search, and ignoring all failures of a kernel after
its first would hide its second bug. So each is probed for what it needs, coarsely. The shrinker
then keeps those needs, or it would slide from this bug to whichever has the smaller case.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from fuzzer.generate.values import Draft
from fuzzer.model.case import OUT, THREADS
from fuzzer.model.verdict import Verdict
from fuzzer.shrink import edits
from fuzzer.shrink.shrinker import Guard, Shrinker, Trial
from fuzzer.shrink.structure import LARGE, cut_down
from fuzzer.shrink.values import worst_point

_FEW_ELEMENTS = 16
_SOME_ELEMENTS = 128
_SIZE_CLASSES = ("short", "medium", "long")

Edit = Callable[[Draft], Draft]


@dataclass
class Probed:
    """A failed case, rid of what it was seen not to need."""

    fingerprint: str
    draft: Draft
    verdict: Verdict
    guards: list[Guard] = field(default_factory=list)


def probe(draft: Draft, verdict: Verdict, trial: Trial) -> Probed:
    if verdict.kind in ("hang", "out_of_memory"):  # each probe would take seconds
        return Probed(coarse_fingerprint(draft, verdict), draft, verdict)
    shrinker = Shrinker(draft, verdict, trial, lambda: False)
    if verdict.reason:  # most are the fringe of an error that plain values show
        plainer = (edit(draft) for edit in (edits.made_ordinary, edits.benign))
        shrinker.first(each for each in plainer if shrinker.verdict_of(each).is_error)
    marks: list[str] = []
    guards: list[Guard] = []
    if shrinker.verdict.is_error:
        _probe_error(shrinker, marks, guards)
    else:  # too common, and too slight, to probe
        marks.append(_value_class(shrinker))
        if verdict.reason:  # each class of size gets a chance to be made decisive
            elements = draft.structure.elements
            marks.append(_SIZE_CLASSES[(elements > _SOME_ELEMENTS) + (elements > LARGE)])
    draft, verdict = shrinker.draft, shrinker.verdict
    marks += ["empty"] if any(not values.size for values in draft.values.values()) else []
    return Probed(coarse_fingerprint(draft, verdict, *marks), draft, verdict, guards)


def _probe_error(shrinker: Shrinker, marks: list[str], guards: list[Guard]) -> None:
    for mark, is_there, cure in (
        ("threads", THREADS in shrinker.draft.structure.config, edits.on_one_thread),
        ("unread", shrinker.draft.unread, edits.without_unread_nan),
    ):
        if is_there and not shrinker.attempt(cure(shrinker.draft)):
            marks.append(mark)
            if mark == "unread":
                return
    shrinker.attempt(edits.contiguous(shrinker.draft))
    if shrinker.verdict.kind == "crash":  # each probe takes a new process
        if edits.strided_names(shrinker.draft):
            marks.append("layout")
            guards.append(partial(_is_same_bug, "layout", edits.contiguous, {}))
        return
    shrinker.attempt(edits.in_dtype(shrinker.draft, shrinker.draft.structure.space.dtypes[0]))
    is_halved = not edits.strided_names(shrinker.draft) and _halve(shrinker)
    if not is_halved:
        cut_down(shrinker)
    for mark, edit in _cures(shrinker.draft):
        if shrinker.attempt(cured := edit(shrinker.draft)):
            continue
        marks.append(_value_class(shrinker) if mark == "values" else mark)
        if not shrinker.verdict_of(cured).is_unexplained:  # or the bug was only harder to see
            sizes = edits.sizes_of(shrinker.draft)
            guards.append(partial(_is_same_bug, mark, edit, sizes))
        if mark.startswith(("layout", "form")):
            return
    sizes = edits.sizes_of(shrinker.draft)
    if is_halved and (volume := math.prod(sizes.values())) > _FEW_ELEMENTS:
        marks += ["size", str(volume), max(sizes, key=sizes.__getitem__).partition("[")[0]]
        guards.append(partial(_is_past, volume >> sum(size > 1 for size in sizes.values())))
    elif shrinker.draft.structure.elements > _FEW_ELEMENTS:
        marks += [] if shrinker.attempt(edits.small(shrinker.draft)) else ["size"]
        if shrinker.draft.structure.elements > _FEW_ELEMENTS:
            guards.clear()  # its arguments and values may only have suited these sizes


def _halve(shrinker: Shrinker) -> bool:
    """If it needs only its size: down through the powers of two, where no tail has a say."""
    draft = shrinker.draft
    if draft.structure.elements <= _FEW_ELEMENTS or shrinker.verdict.kind == "exception":
        return False
    if not shrinker.attempt(edits.benign(edits.in_powers_of_two(draft, math.floor))):
        return False
    sizes = edits.sizes_of(shrinker.draft)
    least = edits.revise(shrinker.draft, dict.fromkeys(sizes, 1))
    longest = max(sizes, key=sizes.__getitem__, default="")
    between = (edits.revise(least, {longest: n}) for n in edits.BLOCKS if n < sizes.get(longest, 1))
    if shrinker.fails(least) and all(map(shrinker.fails, between)) and shrinker.attempt(least):
        return True
    for name in sorted(sizes, key=sizes.__getitem__):
        for divisor in (4, 2):
            while (size := edits.sizes_of(shrinker.draft).get(name, 0)) >= divisor:
                # One of the two halves has the value that it needs, if it needs one after all.
                ends = (False, True) if divisor == 2 else (False,)
                cuts = (edits.revise(shrinker.draft, {name: size // divisor}, end) for end in ends)
                if not shrinker.first(c for c in cuts if edits.sizes_of(c).get(name, 0) < size):
                    break
    return True


def _cures(draft: Draft) -> Iterator[tuple[str, Edit]]:
    structure = draft.structure
    for name in edits.strided_names(draft):
        yield f"layout:{name}", partial(edits.contiguous, names=[name])
    if structure.inplace or OUT in draft.values:
        yield "form", edits.plain_call
    yield "values", edits.benign
    for name in structure.space.op.defaults:
        if structure.made.get(f"{name}.given"):
            yield f"given:{name}", partial(edits.revise, changes={f"{name}.given": 0})


def _is_same_bug(
    mark: str, cure: Edit, sizes: dict[str, int], shrinker: Shrinker, candidate: Draft
) -> bool:
    """It may do without an argument or its values, unless only its new sizes make up for that."""
    if not shrinker.fails(cured := cure(candidate)):
        return True
    if mark.startswith(("layout", "form")):
        return False
    if mark == "values":
        sizes = {name: max(size, _FEW_ELEMENTS) for name, size in edits.sizes_of(cured).items()}
        resized = edits.in_powers_of_two(edits.revise(cured, sizes), math.ceil)
        return shrinker.verdict_of(cure(resized)).failed
    resized = edits.revise(cured, sizes)
    return any(shrinker.verdict_of(each).failed for each in (resized, edits.benign(resized)))


def _is_past(volume: int, shrinker: Shrinker, candidate: Draft) -> bool:
    if math.prod(edits.sizes_of(candidate).values()) <= volume:
        return False
    return shrinker.fails(edits.benign(edits.in_powers_of_two(candidate, math.ceil)))


def cut(probed: Probed, trial: Trial) -> Probed:
    shrinker = Shrinker(probed.draft, probed.verdict, trial, lambda: False, probed.guards)
    cut_down(shrinker)
    return Probed(probed.fingerprint, shrinker.draft, shrinker.verdict, probed.guards)


def coarse_fingerprint(draft: Draft, verdict: Verdict, *marks: str) -> str:
    dtype = draft.structure.dtype
    lines = map(str, verdict.site)
    return " ".join((verdict.symptom, verdict.output, verdict.severity, *marks, *lines, dtype))


def kindred(key: str, known: Iterable[str], of_any_size: bool = False) -> str | None:
    """A known fingerprint that differs from this one only in its dtype."""

    def stem(fingerprint: str) -> list[str]:
        words = fingerprint.split()[:-1]
        return ["" if of_any_size and word in _SIZE_CLASSES else word for word in words]

    return next((other for other in known if stem(other) == stem(key)), None)


def _value_class(shrinker: Shrinker) -> str:
    point = worst_point(shrinker.draft, shrinker.verdict)
    values = [(point or shrinker.draft.values)[name] for name in edits.float_names(shrinker.draft)]
    if not all(np.isfinite(v).all() for v in values):
        return "non-finite"
    if point is not None and values:
        return "large" if abs(values[0]) > 1 else "small"
    is_large = any(np.abs(v).max(initial=0) >= edits.LARGE_VALUE for v in values)
    return "large" if is_large and shrinker.verdict.is_error else "finite"
