"""Which gradients are right at a kink, or where several elements share a maximum."""

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from fuzzer.refs.formats import BFLOAT16, FLOAT16, FLOAT32, FLOAT64
from fuzzer.refs.rounding import Array, round_to

# A share is divided, rounded, added to others and rounded again.
_ROUNDINGS = 4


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
