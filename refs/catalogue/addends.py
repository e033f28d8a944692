"""A bias, or another addend of a sum of products."""

from collections.abc import Callable

from torch import Tensor

from fuzzer.refs.annotations import blurred_by


def plus_addend(products: Tensor, addend: Tensor, terms: Callable[[], Tensor]) -> Tensor:
    """BLAS starts its accumulator at the addend, so that every term is rounded at that size.

    `terms` gives, for each result, the most of them that can be other than zero.
    """
    total = products + addend
    return blurred_by(total, lambda: (addend.detach().abs() * terms() / 2).expand_as(total))
