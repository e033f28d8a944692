"""Softmax, its logarithm, and softmin."""

import torch
from torch import Tensor

from fuzzer.refs.annotations import stored, wide, with_gradient
from fuzzer.refs.ops import Composite, Family
from fuzzer.refs.signature import axis, result_dtype, tensor

ops = Family("softmax")


def shifted(x: Tensor, dim: int) -> Tensor:
    """`x` less its row's maximum, so that no exponential overflows."""
    with wide():
        return x - x.detach().amax(dim, keepdim=True) if x.numel() else x


def through_logsumexp(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    """log_softmax as `x - logsumexp(x)`, which rounds at the size of the logits."""
    with wide():
        peak = x.detach().amax(dim, keepdim=True) if x.numel() else 0.0
        return x - (peak + (x - peak).exp().sum(dim, keepdim=True).log())


def _as_exponential(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    """softmax through the logsumexp, with its gradient rebuilt from the rounded output."""
    y = stored(through_logsumexp(x.detach(), dim).exp())
    return with_gradient(x, y, lambda g: y * (g - (g * y).sum(dim, keepdim=True)))


@ops.composite(
    Composite(also=[_as_exponential]),
    input=tensor(masks=True),
    dim=axis("input"),
    dtype=result_dtype(),
)
def softmax(input: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    e = shifted(input, dim).exp()
    return e / e.sum(dim, keepdim=True)


@ops.composite(
    Composite(also=[through_logsumexp]),
    input=tensor(masks=True),
    dim=axis("input"),
    dtype=result_dtype(),
)
def log_softmax(input: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    z = shifted(input, dim)
    return z - z.exp().sum(dim, keepdim=True).log()


@ops.composite(
    Composite(also=[lambda x, dim, dtype: _as_exponential(-x, dim)]),
    input=tensor(),
    dim=axis("input"),
    dtype=result_dtype(),
)
def softmin(input: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    return softmax(-input, dim)
