"""Tries to make a lesser failure decisive.

It is often the fringe of a plain bug. Realistic values come first, and then whatever makes the
error larger against its allowance is kept: like signs, longer sums, weight on the ends.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

import numpy as np

from fuzzer.generate.values import Draft, ordinary
from fuzzer.model.realism import most_realistic
from fuzzer.model.verdict import Verdict
from fuzzer.refs.dtypes import is_float
from fuzzer.refs.formats import FORMATS
from fuzzer.refs.rounding import Array
from fuzzer.shrink import edits
from fuzzer.shrink.shrinker import MARGINAL, OutOfBudget, Shrinker
from fuzzer.shrink.structure import LARGE
from fuzzer.shrink.values import worst_point

_ROUNDS = 3
_UNREALISTIC = 1e-9  # such a case is a poorer start than any realistic one
_PROGRESS = 1.5  # a smaller gain is luck
_LONGER = 16
_CONSTANTS = (1.37, 0.77)  # equal terms round alike; these fill the significand


def amplify(shrinker: Shrinker) -> tuple[Draft, Verdict] | None:
    """An `error` with the same symptom, if one is found."""
    best, symptom = shrinker.draft, shrinker.verdict.symptom
    if not is_float(best.structure.dtype):
        return None

    def promise(draft: Draft) -> float:
        verdict = shrinker.verdict_of(draft)
        if not verdict.is_unexplained or verdict.symptom != symptom:
            return 0
        if verdict.is_error:
            return np.inf
        return _UNREALISTIC if verdict.severity == "edge" else min(verdict.grossness, 1)

    with suppress(OutOfBudget):
        for start in _starts(best, shrinker.verdict):
            if promise(best := max(best, start, key=promise)) == np.inf:
                break
        for _ in range(_ROUNDS):
            before = best
            for move in _moves(before):
                if not _UNREALISTIC < promise(best) < np.inf:
                    break
                if promise(candidate := move(best)) > _PROGRESS * promise(best):
                    best = candidate
            if best is before:
                break
    return (best, shrinker.verdict_of(best)) if promise(best) == np.inf else None


def _starts(draft: Draft, verdict: Verdict) -> Iterator[Draft]:
    yield draft
    if point := worst_point(draft, verdict):
        draft = edits.with_values(draft, point)
    top, names = FORMATS[draft.structure.dtype].largest, edits.float_names(draft)
    tame = edits.made_ordinary(draft)
    clipped = edits.map_values(draft, lambda _, v: np.where(np.isfinite(v), ordinary(v, top), v))
    yield from (tame, mild := edits.benign(draft))
    if verdict.severity == "edge":
        yield from (_realistic(edits.made_ordinary(clipped), name) for name in ("", *names))
    yield from (edits.made_ordinary(d) for d in edits.in_other_dtypes(draft))
    yield edits.map_values(mild, lambda _, values: np.abs(values))
    yield edits.map_values(mild, lambda _, values: np.sign(values))  # sums of these are exact
    sizes = edits.sizes_of(draft)
    longer = _lengthened(max(sizes, key=sizes.__getitem__), draft) if sizes else draft
    for constant in _CONSTANTS:
        yield edits.with_values(longer, dict.fromkeys(names, np.asarray(constant)))
    if draft.structure.elements > LARGE:
        return
    for alone in names if len(names) > 2 else ():  # nothing then hides its part, or a small eps
        yield edits.scaled(mild, 0, set(names) - {alone})
    for power in (4, -4, 10, -10, 20, -20):
        yield edits.made_ordinary(edits.scaled(tame, 2.0**power, names[:1]))


def _realistic(draft: Draft, favoured: str) -> Draft:
    """One tensor stays as large, or as small, as it may. The others are scaled to about 1."""
    most, others = most_realistic(draft.structure.dtype), set(edits.float_names(draft)) - {favoured}
    if peak := edits.peak_of(draft, favoured) if favoured else 0:
        draft = edits.scaled(draft, min(max(peak, 64 / most), most) / peak, [favoured])
    return edits.made_ordinary(edits.near_one(draft, others))


def sharpen(shrinker: Shrinker) -> bool:
    """An error that only just counts may be glaring on other values, and shrink further."""
    before = shrinker.verdict
    if not before.is_error or before.grossness > MARGINAL:
        return False
    candidates = (emphasis(shrinker.draft) for emphasis in _emphases(shrinker.draft))
    return shrinker.first(
        each for each in candidates if shrinker.verdict_of(each).grossness > 2 * before.grossness
    )


def _emphases(draft: Draft) -> Iterator[Callable[[Draft], Draft]]:
    if sizes := edits.sizes_of(draft):
        longest = max(sizes, key=sizes.__getitem__)
        yield from (partial(_along, longest, each) for each in (_last_alone, _last_raised, _tilted))


def _moves(draft: Draft) -> Iterator[Callable[[Draft], Draft]]:
    yield partial(edits.map_values, change=lambda _, values: np.abs(values))
    sizes = edits.sizes_of(draft)
    longest_first = sorted(sizes, key=sizes.__getitem__, reverse=True)
    yield from (partial(_lengthened, name) for name in longest_first)
    yield from _emphases(draft)
    for name in longest_first[1:]:  # a harmless neighbour may be what dwarfs the error
        yield from (partial(edits.revise, changes={name: 1}, keep_end=end) for end in (False, True))
    for name in edits.float_names(draft):
        yield from (partial(edits.scaled, factor=factor, names=[name]) for factor in (16, 1 / 16))


def _lengthened(name: str, draft: Draft) -> Draft:
    """The other axes give way, so that a trial stays quick."""
    sizes, size = edits.sizes_of(draft), edits.sizes_of(draft).get(name, 1)
    if draft.structure.elements * _LONGER > LARGE:
        draft = edits.revise(draft, {other: 1 for other in sizes if other != name})
    longer = (edits.revise(draft, {name: size * times}) for times in (_LONGER, 4, 2))
    return next((other for other in longer if other is not draft), draft)


def _along(name: str, change: Callable[[Array], Array], draft: Draft) -> Draft:
    """Changes each tensor that has this dimension, with that as its last axis."""
    size = edits.sizes_of(draft).get(name, 0)
    axes = edits.changed_axes(draft, edits.revise(draft, {name: max(size // 2, 1)}))

    def changed(tensor: str, values: Array) -> Array:
        return np.moveaxis(change(np.moveaxis(values, axes[tensor], -1).copy()), -1, axes[tensor])

    names = [n for n in edits.float_names(draft) if n in axes and draft.values[n].size]
    return edits.map_values(draft, changed, names)


def _last_alone(values: Array) -> Array:
    values[..., :-1] /= 256
    return values


def _last_raised(values: Array) -> Array:
    values[..., -1] = np.abs(values[..., -1]) + 8
    return values


def _tilted(values: Array) -> Array:
    """Blocks then differ in their means and their maxima."""
    return np.asarray(values + np.linspace(-4, 4, values.shape[-1]))
