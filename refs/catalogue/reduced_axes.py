"""What torch's `dim` and `keepdim` mean, shared by every op that reduces."""

import math

from torch import Tensor

from fuzzer.refs.signature import one_of, when

Dim = int | tuple[int, ...] | None

# Several of torch's reductions take `keepdim` only beside `dim`.
KEEPDIM = when(lambda d: d["dim"] is not None, one_of(False, True))


def reduced(dim: Dim, rank: int) -> tuple[int, ...]:
    """The axes that `dim` names, in rising order. None and () name them all."""
    if dim is None or dim == () or rank == 0:
        return tuple(range(rank))
    return tuple(sorted(i % rank for i in ((dim,) if isinstance(dim, int) else dim)))


def length(shape: tuple[int, ...], dim: Dim) -> int:
    """How many elements go into each result."""
    return math.prod(shape[i] for i in reduced(dim, len(shape)))


def squeezed(kept: Tensor, dim: Dim, keepdim: bool) -> Tensor:
    """A result that still has its reduced axes, in the shape that `keepdim` asks for."""
    return kept if keepdim else kept.squeeze(reduced(dim, kept.ndim))
