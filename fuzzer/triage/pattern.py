"""Where in a result its wrong elements lie."""

import numpy as np

from fuzzer.model.verdict import Mismatch
from fuzzer.refs.dtypes import is_float
from fuzzer.refs.formats import FORMATS
from fuzzer.refs.rounding import Array, ulp_error


@np.errstate(all="ignore")
def wrong_elements(mismatch: Mismatch) -> Array:
    got, expected = mismatch.actual, mismatch.expected
    if not is_float(mismatch.dtype):
        return np.asarray((got != expected) & ~(np.abs(got * 1.0 - expected) < mismatch.allowance))
    differs = ulp_error(got, expected, FORMATS[mismatch.dtype]) != 0
    is_within = np.abs(got - expected) <= mismatch.allowance
    return np.asarray(differs & ~is_within & ~np.isinf(mismatch.allowance))


def describe_pattern(wrong: Array) -> str:
    count, size = int(wrong.sum()), wrong.size
    if not count:
        return "in no one element: the errors are too large, or lean one way, taken together"
    if count == size:
        return "in the only element" if size == 1 else f"everywhere, in all {size:,} elements"
    return f"in {count:,} of {size:,} elements: {_shape_of(wrong)}"


def _shape_of(wrong: Array) -> str:
    marks = [
        np.flatnonzero(wrong.any(tuple(other for other in range(wrong.ndim) if other != axis)))
        for axis in range(wrong.ndim)
    ]
    narrowed = [axis for axis, marked in enumerate(marks) if len(marked) < wrong.shape[axis]]
    is_box = wrong.sum() == np.prod([len(marked) for marked in marks])
    is_flat = sum(length > 1 for length in wrong.shape) == 1
    flat = _run(np.flatnonzero(wrong), wrong.size, "element")
    if is_flat or (flat and not is_box):
        return flat or "scattered"
    nouns = {wrong.ndim - 1: "column", wrong.ndim - 2: "row"}
    runs = [_run(marks[a], wrong.shape[a], nouns.get(a, f"axis-{a} slice")) for a in narrowed]
    if not any(runs):
        return "scattered"
    return ("" if is_box and all(runs) else "some of ") + " of ".join(filter(None, runs[::-1]))


def _run(marked: Array, length: int, noun: str) -> str:
    """Words for a set of indices, if it has a shape."""
    first, last, count = int(marked[0]), int(marked[-1]), len(marked)
    if count == 1:
        return f"the last {noun}" if last == length - 1 else f"{noun} {first:,}"
    if last - first + 1 == count:
        if last == length - 1:
            return f"the last {count:,} {noun}s, from {first:,} on"
        return f"{noun}s {first:,} to {last:,}"
    steps = np.unique(np.diff(marked))
    return f"one {noun} in {steps[0]}, from {first:,} on" if len(steps) == 1 and count > 2 else ""
