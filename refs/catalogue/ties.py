"""The answers that are just as right when an op selects among equal values.

Arrays here are matrices from `as_rows`: one row for each run of elements that compete.
"""

import math

import numpy as np

from fuzzer.refs.catalogue.reduced_axes import Dim, length, reduced
from fuzzer.refs.rounding import Array

# A share is a head gradient over a count. bfloat16, the coarsest dtype, may round the count, the
# quotient and a sum of shares by 2^-8 each, and the fourth covers second-order terms.
_SHARE_ERROR = 4 * 2.0**-8


def as_rows(array: Array, dim: Dim) -> Array:
    dims = reduced(dim, array.ndim)
    moved = np.moveaxis(array, dims, range(-len(dims), 0))
    return moved.reshape(math.prod(moved.shape[: array.ndim - len(dims)]), length(array.shape, dim))


def from_rows(rows: Array, shape: tuple[int, ...], dim: Dim) -> Array:
    """Undoes `as_rows` for an array of this shape."""
    dims = reduced(dim, len(shape))
    order = [i for i in range(len(shape)) if i not in dims] + list(dims)
    return rows.reshape([shape[i] for i in order]).transpose(np.argsort(order))


def same(a: Array, b: Array) -> Array:
    return (a == b) | (np.isnan(a) & np.isnan(b))


def point_at(indices: Array, x: Array, values: Array) -> Array:
    """Where an index is in range and finds its value in `x`."""
    inside = (indices >= 0) & (indices < x.shape[1])
    return inside & same(np.take_along_axis(x, np.where(inside, indices, 0), 1), values)


def distinct(indices: Array) -> Array:
    """Where no other index in the row is equal."""
    groups = _groups(indices)
    return np.bincount(groups.ravel())[groups] == 1


def shared_fairly(gradient: Array, x: Array, values: Array, head: Array) -> Array:
    """Where equal elements of `x` divide up the head gradients of the `values` equal to them.

    The shares must add up to those head gradients, and neither sign may exceed its part in them.
    Elements with no equal are left to the oracle, which is far stricter.
    """
    groups = _groups(np.concatenate([x, values], 1))
    takers, givers = groups[:, : x.shape[1]], groups[:, x.shape[1] :]

    def taken(weights: Array) -> Array:
        return np.bincount(takers.ravel(), weights.ravel(), groups.size)

    def given(weights: Array) -> Array:
        return np.bincount(givers.ravel(), weights.ravel(), groups.size)

    with np.errstate(all="ignore"):
        ties, size = taken(np.ones_like(x)), given(abs(head))
        # Each share may also underflow, and soonest if the case could be a float16 one.
        in_float16 = all(same(a.astype(np.float16), a).all() for a in (x, head, gradient))
        underflow = np.where(size > 0, ties, 0) * 2.0 ** (-25 if in_float16 else -126)
        slack = _SHARE_ERROR * size + underflow
        fair = (abs(taken(gradient) - given(head)) <= slack) & (
            taken(abs(gradient)) <= size + slack
        )
    return (fair & (ties > 1))[takers]


def _groups(rows: Array) -> Array:
    """Labels below `rows.size`, equal just where the row and the value are equal."""
    order = np.argsort(rows, 1)
    ordered = np.take_along_axis(rows, order, 1)
    starts = np.ones(rows.shape, bool)
    starts[:, 1:] = ordered[:, 1:] != ordered[:, :-1]
    labels = np.empty(rows.shape, np.int64)
    np.put_along_axis(labels, order, starts.cumsum().reshape(rows.shape) - 1, 1)
    return labels
