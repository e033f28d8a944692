"""The answers that are just as right at a kink, or when an op selects among equal values.

Rows are those of `as_rows`: one row for each run of elements that compete.
"""

import math

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from fuzzer.refs.catalogue.reduced_axes import Dim, length, reduced
from fuzzer.refs.formats import BFLOAT16, FLOAT16, FLOAT32, FLOAT64
from fuzzer.refs.rounding import Array, round_to

# A share is a head gradient over a count. bfloat16, the coarsest dtype, may round the count, the
# quotient and a sum of shares by 2^-8 each, and the fourth covers second-order terms.
_SHARE_ERROR = 4 * 2.0**-8

# A share is divided, rounded, added to others and rounded again.
_ROUNDINGS = 4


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


def between(got: Array, one: Array, other: Array) -> Array:
    """Where `got` lies between two one-sided gradients, give or take their rounding."""
    low, high = np.minimum(one, other), np.maximum(one, other)
    slack_low, slack_high = _slack(got, np.abs(np.stack([low, high])), 1)
    return (low - slack_low <= got) & (got <= high + slack_high)


def shared_among_maxima(got: Array, head: Array, window: Array, element: Array) -> Array:
    """Where `got` is `head` handed out by each window, in any shares, to its maxima.

    `got` and `head` are flat, and `element[i]` is a maximum of `window[i]`. An element must get
    what its windows can give, and elements linked by ties must together get all that theirs give.
    """

    def per_element(terms: Array) -> Array:
        return np.bincount(element, terms, got.size)

    offered, ties = head[window], np.bincount(window)[window]
    low = per_element(np.where(ties > 1, np.minimum(offered, 0), offered))
    high = per_element(np.where(ties > 1, np.maximum(offered, 0), offered))
    terms = np.bincount(element, minlength=got.size)
    slack = _slack(got, per_element(np.abs(offered)), terms)
    possible = (low - slack <= got) & (got <= high + slack)

    nodes = got.size + head.size
    links = coo_array((np.ones(len(window)), (element, got.size + window)), (nodes, nodes))
    count, labels = connected_components(links, directed=False)
    group = labels[: got.size]
    given, mass = (np.bincount(labels[got.size :], h, count) for h in (head, np.abs(head)))
    missing = np.abs(np.bincount(group, got, count) - given)
    conserved = missing <= _slack(got, mass, np.bincount(group, terms, count))
    sound = conserved & (np.bincount(group, ~possible, count) == 0)
    return sound[group] & (per_element(ties > 1) > 0)


def _slack(got: Array, mass: Array, terms: Array | int) -> Array:
    """The rounding error of a sum, in the coarsest format that `got` can have come from."""
    formats = (BFLOAT16, FLOAT16, FLOAT32, FLOAT64)
    fitting = [f for f in formats if np.array_equal(round_to(got, f), got, equal_nan=True)]
    relative = _ROUNDINGS * fitting[0].unit_roundoff + terms * fitting[0].compute.unit_roundoff
    return relative * mass + terms * max(f.smallest_subnormal for f in fitting)
