"""Running sums, plain and in logarithms."""

import torch
from torch import Tensor

from fuzzer.refs.annotations import blurred, stored, wide, with_gradient
from fuzzer.refs.ops import Composite, Family
from fuzzer.refs.signature import axis, result_dtype, tensor

ops = Family("scans")


@ops.composite(
    Composite(exact_on_integers=True), input=tensor(), dim=axis("input"), dtype=result_dtype()
)
def cumsum(input: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    return input.cumsum(dim)


def _recurrence(a: Tensor, b: Tensor) -> Tensor:
    """`s[i] = a[i] * s[i-1] + b[i]` down the first axis, by halving: linear work, in few calls."""
    count = len(b)
    if count < 2:
        return b
    a0, a1, b0, b1 = a[0:-1:2], a[1::2], b[0:-1:2], b[1::2]
    odd = _recurrence(a1 * a0, a1 * b0 + b1)
    even = a[2::2] * odd[: (count - 1) // 2] + b[2::2]
    s = b.clone()
    s[1::2], s[2::2] = odd, even
    return s


def _running_logsumexp(x: Tensor, dim: int, stepwise: bool = False) -> Tensor:
    """Each partial sum is kept relative to its own running maximum, so none underflows."""
    with wide():
        rows = torch.atleast_1d(x).transpose(dim, 0)
        peak = rows.detach().cummax(0).values
        rescale = (peak.roll(1, 0) - peak).clamp_max(0).exp().nan_to_num(1)
        shift = peak.nan_to_num(0, 0, 0)
        total = _recurrence(rescale, (rows - shift).exp())
        y = shift + total.log()
        if stepwise:
            # A chain of logaddexp rounds every partial result at its own size. That is a relative
            # error in its sum, which stays in each later sum in proportion.
            errors = (total * (y.abs() + 1)).nan_to_num(0, 0, 0)
            y = blurred(y, (_recurrence(rescale, errors) / total).nan_to_num(0, 0, 0))
        return y.transpose(dim, 0).reshape(x.shape)


def _in_logarithms(x: Tensor, dim: int) -> Tensor:
    """A chain of logaddexp, and the same chain backwards from the rounded output."""
    y = stored(_running_logsumexp(x.detach(), dim, stepwise=True))

    def positive_part(head: Tensor) -> Tensor:
        terms = stored(stored(head.clamp_min(0).log()) - y).flip(dim)
        return (x + stored(_running_logsumexp(terms, dim, stepwise=True)).flip(dim)).exp()

    return with_gradient(x, y, lambda g: positive_part(g) - positive_part(-g))


@ops.composite(Composite(also=[_in_logarithms]), input=tensor(masks=True), dim=axis("input"))
def logcumsumexp(input: Tensor, dim: int) -> Tensor:
    return _running_logsumexp(input, dim)
