"""Moves a failing draft's values toward simple, ordinary numbers."""

import math
from collections.abc import Iterator
from itertools import islice, product
from typing import Any

import numpy as np

from fuzzer.generate.values import Draft
from fuzzer.model.verdict import Verdict
from fuzzer.refs.ops import Pointwise
from fuzzer.refs.rounding import Array
from fuzzer.shrink.edits import benign, exact_names, float_names, with_values, without
from fuzzer.shrink.shrinker import Shrinker
from fuzzer.shrink.structure import LARGE

_ONE_BY_ONE = 12  # elements: a larger tensor is simplified as a whole


def worst_point(draft: Draft, verdict: Verdict) -> dict[str, Array] | None:
    """For a pointwise op, the inputs at the worst element."""
    if not verdict.mismatch or not isinstance(draft.structure.space.op.facts, Pointwise):
        return None
    shape = np.broadcast_shapes(*(values.shape for values in draft.values.values()))
    worst = verdict.mismatch.worst[: len(shape)]  # a complex result has an axis for its parts
    worst = (0,) * (len(shape) - len(worst)) + worst
    if 0 in shape:
        return None
    return {name: np.broadcast_to(values, shape)[worst] for name, values in draft.values.items()}


def plant(shrinker: Shrinker) -> None:
    """Gives the draft values that go on failing when its shape changes."""
    mild = shrinker.attempt(benign(shrinker.draft))
    # Even among benign values it may be one that matters, but slow trials cannot afford to ask.
    slow = shrinker.draft.structure.elements > LARGE or not shrinker.verdict.mismatch
    shrinker.values_matter = not (mild and slow)
    point = worst_point(shrinker.draft, shrinker.verdict)
    if (point and shrinker.attempt(with_values(shrinker.draft, point))) or mild:
        return
    shrinker.attempt(without(shrinker.draft, lambda _, values: ~np.isfinite(values)))
    for name in float_names(shrinker.draft):
        shrinker.attempt(benign(shrinker.draft, [name]))


def simplify_values(shrinker: Shrinker) -> None:
    names = float_names(shrinker.draft)[::-1]  # cotangents and weights first: 1 hides them best
    for name in names:
        _simplify_whole(shrinker, name)
    for name in names:
        if shrinker.draft.values[name].size <= _ONE_BY_ONE:
            for index in np.ndindex(shrinker.draft.values[name].shape):
                _simplify_element(shrinker, name, index)
    for name in exact_names(shrinker.draft):
        _simplify_exact(shrinker, name)


def _simplify_exact(shrinker: Shrinker, name: str) -> None:
    """Indices, codes, and the tensors of a case that is not in floats."""

    def attempt(values: Array) -> bool:
        return _worth_trying(shrinker, with_values(shrinker.draft, {name: values}))

    values = shrinker.draft.values[name]
    if not values.size or any(attempt(np.full((), v, values.dtype)) for v in (0, 1)):
        return
    if (values == values.flat[0]).all() or attempt(values.ravel()[:1].reshape(())):
        any(attempt(np.asarray(v)) for v in _simpler_exact(shrinker.draft.values[name].flat[0]))
        return
    for index in np.ndindex(values.shape) if values.size <= _ONE_BY_ONE else ():
        for simple in _simpler_exact(shrinker.draft.values[name][index]):
            changed = shrinker.draft.values[name].copy()
            changed[index] = simple
            if attempt(changed):
                break


def _simpler_exact(value: Any) -> Iterator[Any]:
    if np.iscomplexobj(value):
        parts = (
            [*islice(_simpler(part), 2), float(f"{part:.1g}"), part]
            for part in (value.real, value.imag)
        )
        yield from (complex(*pair) for pair in product(*parts) if complex(*pair) != value)
        return
    whole, sign = abs(int(value)), 1 if value >= 0 else -1
    powers = (2**k + step for k in (7, 8, 15, 16, 24, 31, 32, 53) for step in (0, 1))
    yield from (sign * n for n in (0, 1, 2, 3, *powers) if n < whole)


def _simplify_whole(shrinker: Shrinker, name: str) -> None:
    values = shrinker.draft.values[name]
    if not values.size:
        return
    counting = 1.0 + np.arange(values.size).reshape(values.shape) % 16
    options = [np.asarray(1.0), np.asarray(0.0), counting, np.asarray(-1.0)]
    if (values == values.flat[0]).all() and values.size > 1:
        options += [np.asarray(v) for v in _simpler(float(values.flat[0]))]
    options += [_to_digits(values, digits) for digits in (1, 2, 3)]
    for option in options:
        if _worth_trying(shrinker, with_values(shrinker.draft, {name: option})):
            return


def _simplify_element(shrinker: Shrinker, name: str, index: tuple[int, ...]) -> None:
    values = shrinker.draft.values[name]
    for simple in _simpler(float(values[index])):
        changed = values.copy()
        changed[index] = simple
        if _worth_trying(shrinker, with_values(shrinker.draft, {name: changed})):
            return


def _worth_trying(shrinker: Shrinker, candidate: Draft) -> bool:
    """Takes the candidate unless it turns a glaring failure into a marginal one."""
    if not shrinker.fails(candidate):
        return False
    now, then = shrinker.verdict.mismatch, shrinker.verdict_of(candidate).mismatch
    if now and then and then.excess < min(now.excess / 2, 4):
        return False
    return shrinker.attempt(candidate)


def _simpler(value: float) -> Iterator[float]:
    """From the simplest up to the value itself."""
    if value in (0, 1):
        return
    yield from (1.0, 0.0)
    if not math.isfinite(value):
        yield from (v for v in (-1.0, math.copysign(1024, value)) if not math.isnan(value))
        return
    if abs(value) > 1 and value % 1:  # the fraction may be all that matters
        yield from (math.fmod(value, 1), math.fmod(value, 2))
    exponent = math.frexp(value)[1] - 1
    for step in (0, 1, 2, 3, 4, 6, 8, 10, 12, 16, 20, 24, 30, 48, 64, 100, 512):
        if step <= abs(exponent):
            yield math.copysign(2.0 ** math.copysign(step, exponent), value)
    yield from filter(math.isfinite, (float(f"{value:.{digits}g}") for digits in (1, 2, 3, 4)))


@np.errstate(all="ignore")
def _to_digits(values: Array, digits: int) -> Array:
    """On one decimal grid for the whole tensor, as fine as its spread calls for."""
    finite = values[np.isfinite(values)]
    spread = (np.ptp(finite) or np.abs(finite).max()) if finite.size else 0
    if not 0 < spread < math.inf:
        return values
    grid = 10.0 ** (math.floor(math.log10(spread)) + 1 - digits)
    rounded = np.rint(values / grid) * grid
    return np.where(np.isfinite(rounded), rounded, values)
