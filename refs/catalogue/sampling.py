"""Sampling a token for each row of probabilities."""

import numpy as np
from torch import Tensor

from fuzzer.refs.constrained import holding
from fuzzer.refs.ops import Composite, Family, Results
from fuzzer.refs.rounding import Array
from fuzzer.refs.signature import integers, one_of, tensor

ops = Family("sampling")

_SLACK = 2.0**-12  # on a float32 running sum of up to 2^18 probabilities, and so on each of them


def _kept(inputs: Results) -> tuple[Array, Array]:
    """The least and the most probability of each token. A kernel may keep all ties, or some."""
    order = np.argsort(-inputs["probs"], axis=1, kind="stable")
    p = np.take_along_axis(inputs["probs"], order, 1)
    count, totals = p.shape[1], np.cumsum(p, 1)
    places, k = np.arange(count), min(inputs["top_k"] or count, count)
    differs = np.diff(p, axis=1) != 0
    first = np.maximum.accumulate(places * np.pad(differs, ((0, 0), (1, 0))), 1)
    ends = np.where(np.pad(differs, ((0, 0), (0, 1))), places, count - 1)
    last = np.minimum.accumulate(ends[:, ::-1], 1)[:, ::-1]
    surely, perhaps = last < k, first < k
    if (top_p := inputs["top_p"]) is not None and top_p < 1:
        slack = _SLACK + 2 * np.abs(totals[:, -1:] - 1)
        above, with_ties = (np.take_along_axis(totals, at, 1) - p for at in (first, last))
        surely &= with_ties < top_p * totals[:, k - 1 : k] - slack
        perhaps &= above <= top_p * (p * perhaps).sum(1, keepdims=True) + slack
    least = p * surely / (p * perhaps).sum(1, keepdims=True) * (1 - _SLACK)
    most = p * perhaps / np.maximum((p * surely).sum(1, keepdims=True), p[:, :1]) * (1 + _SLACK)
    back = np.argsort(order, 1)
    return np.take_along_axis(least, back, 1), np.take_along_axis(most, back, 1)


@ops.composite(
    Composite(dtypes={"output": ("int32", "int64")}, distribution=_kept),
    probs=holding("probabilities", tensor("batch vocabulary", grad=False)),
    top_k=integers(1, lambda d: d.size("vocabulary")),
    top_p=one_of(0.5, 0.9, 0.1, 0.99, 1.0),
)
def top_k_top_p_sampling(
    probs: Tensor, top_k: int | None = None, top_p: float | None = None
) -> Tensor:
    """From the `top_k` likeliest, the fewest that have `top_p` of their probability.

    The likeliest is one right answer.
    """
    return probs.argmax(1)
