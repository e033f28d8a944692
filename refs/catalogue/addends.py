"""A bias, or another addend of a sum of products."""

from collections.abc import Callable

from torch import Tensor

from fuzzer.refs.precision import MODEL, blurred, exactly


def plus_addend(products: Tensor, addend: Tensor, terms: Callable[[], Tensor]) -> Tensor:
    """BLAS starts its accumulator at the addend, so that every term is rounded at that size.

    `terms` gives, for each result, the most of them that can be other than zero.
    """
    total = products + addend
    if MODEL.get() is None:
        return total
    with exactly():
        roundings = (addend.detach().abs() * terms() / 2).expand_as(total)
    return blurred(total, roundings)
