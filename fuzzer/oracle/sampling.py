"""An op that draws one outcome for each row: each must be possible, and all together likely.

A row's outcome falls into a class, such as "the likeliest", with a known probability, and rows are
independent. So the number that do has Chernoff's bound, whatever the rows' distributions are.
"""

import math
from collections.abc import Iterator

import numpy as np
from scipy.special import rel_entr

from fuzzer.model.case import OUTPUT, Case
from fuzzer.model.verdict import Verdict, fault
from fuzzer.oracle.variants import exact_mismatch
from fuzzer.refs.ops import Composite, Op
from fuzzer.refs.rounding import Array

FALSE_ALARMS = 1e-12
"""The most that a sound sampler's chance is, of failing the test of frequencies on one case."""

_MOST_CLASSES = 64


def judge_samples(op: Op, case: Case, got: Array, dtype: str) -> Verdict:
    assert isinstance(op.facts, Composite) and op.facts.distribution
    inputs = op.defaults | case.arguments | {name: t.values for name, t in case.tensors.items()}
    least, most = op.facts.distribution(inputs)
    if ((got < 0) | (got >= most.shape[-1])).any():
        at = int(np.flatnonzero((got < 0) | (got >= most.shape[-1]))[0])
        message = f"element {at} of {OUTPUT} is {got.flat[at]}, outside 0 to {most.shape[-1] - 1}"
        return fault(case, "invalid_index", message, OUTPUT)
    message, wrong = (
        "it is outside the kept set",
        np.take_along_axis(most, got[:, None], 1)[:, 0] == 0,
    )
    for words, members in _classes(most) if not wrong.any() else ():
        is_in = np.take_along_axis(members, got[:, None], 1)[:, 0]
        low = np.maximum((least * members).sum(1), 1 - (most * ~members).sum(1)).mean()
        high = np.minimum((most * members).sum(1), 1 - (least * ~members).sum(1)).mean()
        share = float(is_in.mean())
        nearest = float(np.clip(np.clip(share, low, high), 1e-7, 1 - 1e-7))
        divergence = rel_entr(share, nearest) + rel_entr(1 - share, 1 - nearest)
        if len(got) * divergence > math.log(2 * _MOST_CLASSES / FALSE_ALARMS):
            message = f"{is_in.sum():,} of {len(got):,} rows drew {words}, "
            message += f"where about {nearest * len(got):,.0f} should"
            wrong = is_in if share > nearest else ~is_in
            break
    if not wrong.any():
        return Verdict("passed" if (most == 0).any() or len(got) > 64 else "inconclusive")
    likeliest = most.argmax(1)
    mismatch = exact_mismatch(dtype, got, np.where(wrong, likeliest, got), wrong)
    return Verdict("failed", "wrong_value", "error", OUTPUT, message=message, mismatch=mismatch)


def _classes(most: Array) -> Iterator[tuple[str, Array]]:
    """They follow from the probabilities alone, and are fewer than `_MOST_CLASSES`."""
    count = most.shape[1]
    ranks = np.argsort(np.argsort(-most, axis=1, kind="stable"), axis=1)
    for top in (2**k for k in range(24) if 2**k < count):
        yield f"one of their {top} likeliest" if top > 1 else "their likeliest", ranks < top
    positions = np.broadcast_to(np.arange(count), most.shape)
    for end in sorted({count * eighth // 8 for eighth in range(1, 8)} - {0}):
        yield f"an index below {end}", positions < end
