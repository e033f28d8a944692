"""Tensors whose values constrain each other. A repair makes any values valid, and keeps valid ones.

So such a tensor is filled, cut and shrunk like any other.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from fuzzer.refs.choices import Choices
from fuzzer.refs.rounding import Array
from fuzzer.refs.signature import Spec, TensorMeta

_SUM_SLACK = 2**-7  # a row that was rounded to bfloat16 is left as it is


def _offsets(meta: TensorMeta, values: Array) -> Array:
    assert meta.within
    rising = np.sort(values, axis=-1)
    rising[..., 0], rising[..., -1] = meta.within
    return rising


def _ends(meta: TensorMeta, values: Array) -> Array:
    assert meta.within
    rising = np.sort(values, axis=-1)
    rising[..., -1] = meta.within[1]
    return rising


def _distinct(meta: TensorMeta, values: Array) -> Array:
    """A repeat gives way to the next unused number. Negative ones mean "none", and may repeat."""
    assert meta.within
    low, high = max(int(meta.within[0]), 0), int(meta.within[1])
    rows = values.reshape(-1, values.shape[-1]).copy()
    ordered = np.sort(rows, axis=1)
    for row in np.flatnonzero(((ordered[:, 1:] == ordered[:, :-1]) & (ordered[:, 1:] >= 0)).any(1)):
        is_repeat = rows[row] >= 0
        is_repeat[np.unique(rows[row], return_index=True)[1]] = False
        count, start = int(is_repeat.sum()), rows[row][is_repeat][0] - low
        following = low + (start + np.arange(min(2 * rows.shape[1], high - low + 1))) % (
            high - low + 1
        )
        unused = following[~np.isin(following, rows[row])][:count]
        rows[row][is_repeat] = np.concatenate([unused, np.full(count - len(unused), -1)])
    return rows.reshape(values.shape)


def _probabilities(meta: TensorMeta, values: Array) -> Array:
    totals = values.sum(-1, keepdims=True)
    scaled = np.where(totals > 0, values / np.where(totals > 0, totals, 1), 1 / values.shape[-1])
    slack = _SUM_SLACK if meta.dtype != "float32" else 2**-20
    return np.where(np.abs(totals - 1) <= slack, values, scaled)


def _unit(meta: TensorMeta, values: Array) -> Array:
    norms = np.linalg.norm(values, axis=-1, keepdims=True)
    scaled = np.where(norms > 0, values / np.where(norms > 0, norms, 1), values.shape[-1] ** -0.5)
    return np.where(np.abs(norms - 1) <= _SUM_SLACK, values, scaled)


REPAIRS: dict[str, Callable[[TensorMeta, Array], Array]] = {
    "offsets": _offsets,
    "ends": _ends,
    "distinct": _distinct,
    "probabilities": _probabilities,
    "unit": _unit,
}
"""Each works along the last axis."""

_RANGES = {"probabilities": (0, 1), "unit": (-1, 1)}


def holding(what: str, spec: Spec) -> Spec:
    def constrained(d: Choices, name: str) -> TensorMeta:
        meta: TensorMeta = spec(d, name)
        meta = replace(meta, within=_RANGES.get(what, meta.within))
        return replace(meta, repair=partial(REPAIRS[what], meta))

    return constrained


def in_buffer(buffer: str, spec: Spec) -> Spec:
    return lambda d, name: replace(spec(d, name), buffer=buffer)
