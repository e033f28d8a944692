"""Tells, in a few trials, whether a failed case is of a kind that has been shrunk already.

Shrinking every failure would leave no time to search, and ignoring all failures of a kernel after
its first would hide its second bug. So each is probed for what it needs, coarsely.
"""

from collections.abc import Iterable

import numpy as np

from fuzzer.generate.values import Draft
from fuzzer.model.case import OUT
from fuzzer.model.verdict import Verdict
from fuzzer.shrink import edits
from fuzzer.shrink.shrinker import Shrinker, Trial
from fuzzer.shrink.structure import cut_down
from fuzzer.shrink.values import worst_point

_FEW_ELEMENTS = 16


def fingerprint(draft: Draft, verdict: Verdict, trial: Trial) -> tuple[str, Draft, Verdict]:
    """Also gives the draft rid of what it was seen not to need, with its verdict."""
    shrinker = Shrinker(draft, verdict, trial, lambda: False)
    marks: list[str] = []
    if verdict.kind in ("hang", "out_of_memory"):  # each probe would take seconds
        return coarse_fingerprint(draft, verdict), draft, verdict
    if verdict.severity != "accuracy":
        cut_down(shrinker)
    if verdict.severity == "edge":
        shrinker.attempt(edits.made_ordinary(shrinker.draft))
    if shrinker.verdict.severity == "accuracy":  # too common, and too slight, to probe
        marks.append(_value_class(shrinker))
    else:
        for mark, applies, edit in (
            ("layout", bool(edits.strided_names(draft)), edits.contiguous),
            ("form", draft.structure.inplace or OUT in draft.values, edits.plain_call),
            ("values", True, edits.benign),
            ("arguments", True, _default_arguments),
            ("size", shrinker.draft.structure.elements > _FEW_ELEMENTS, edits.small),
        ):
            if applies and not shrinker.attempt(edit(shrinker.draft)):
                marks.append(_value_class(shrinker) if mark == "values" else mark)
            if marks and marks[0] in ("layout", "form"):
                break
    draft, verdict = shrinker.draft, shrinker.verdict
    marks += ["empty"] if any(not values.size for values in draft.values.values()) else []
    return coarse_fingerprint(draft, verdict, *marks), draft, verdict


def cut(draft: Draft, verdict: Verdict, trial: Trial) -> tuple[Draft, Verdict]:
    shrinker = Shrinker(draft, verdict, trial, lambda: False)
    cut_down(shrinker)
    return shrinker.draft, shrinker.verdict


def coarse_fingerprint(draft: Draft, verdict: Verdict, *marks: str) -> str:
    dtype = draft.structure.dtype
    lines = map(str, verdict.site)
    return " ".join((verdict.symptom, verdict.output, verdict.severity, *marks, *lines, dtype))


def in_other_dtype(key: str, known: Iterable[str]) -> str | None:
    """A known fingerprint that differs from this one only in its dtype."""
    stem = key.rpartition(" ")[0]
    return next((other for other in known if other.rpartition(" ")[0] == stem), None)


def _default_arguments(draft: Draft) -> Draft:
    omitted = {
        f"{name}.given": 0
        for name in draft.structure.space.op.defaults
        if name in draft.structure.arguments
    }
    return edits.revise(draft, omitted)


def _value_class(shrinker: Shrinker) -> str:
    point = worst_point(shrinker.draft, shrinker.verdict)
    values = [(point or shrinker.draft.values)[name] for name in edits.float_names(shrinker.draft)]
    if not all(np.isfinite(v).all() for v in values):
        return "non-finite"
    return "finite" if point is None else "large" if abs(values[0]) > 1 else "small"
