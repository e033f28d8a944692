"""Sums, means and spreads over one axis, several, or all."""

import torch
from torch import Tensor

from fuzzer.refs.annotations import stored, wide, with_gradient
from fuzzer.refs.catalogue.moments import moments
from fuzzer.refs.catalogue.reduced_axes import KEEPDIM, Dim, length, reduced, squeezed
from fuzzer.refs.choices import Choices
from fuzzer.refs.ops import Composite, Family
from fuzzer.refs.signature import OMIT, axes, centred, one_of, result_dtype, tensor

ops = Family("reductions")

SUMMED = {"input": tensor(), "dim": axes("input"), "keepdim": KEEPDIM, "dtype": result_dtype()}


@ops.composite(Composite(exact_on_integers=True), **SUMMED)
def sum_(
    input: Tensor, dim: Dim = None, keepdim: bool = False, dtype: torch.dtype | None = None
) -> Tensor:
    return input.sum(dim, keepdim)


@ops.composite(**SUMMED)
def mean(
    input: Tensor, dim: Dim = None, keepdim: bool = False, dtype: torch.dtype | None = None
) -> Tensor:
    return input.sum(dim, keepdim) / length(input.shape, dim)


@ops.composite(Composite(exact_on_integers=True), **SUMMED)
def nansum(
    input: Tensor, dim: Dim = None, keepdim: bool = False, dtype: torch.dtype | None = None
) -> Tensor:
    return input.masked_fill(input.isnan(), 0).sum(dim, keepdim)


@ops.composite(**SUMMED)
def nanmean(
    input: Tensor, dim: Dim = None, keepdim: bool = False, dtype: torch.dtype | None = None
) -> Tensor:
    return nansum(input, dim, keepdim) / (~input.isnan()).sum(dim, keepdim)


def _correction(d: Choices, name: str) -> object:
    # With no degree of freedom left, one rounding in the mean decides between NaN and infinity.
    correction = d.pick(name, (0, 1, 2, 0.5))
    return correction if correction < length(d["input"].shape, d["dim"]) else OMIT


SPREAD = {
    "input": centred(tensor()),
    "dim": axes("input"),
    "correction": _correction,
    "keepdim": KEEPDIM,
}


def _shifted_var(x: Tensor, dim: Dim, correction: float, keepdim: bool) -> Tensor:
    """The textbook shift, which makes the mean's sum larger if the first element is an outlier."""
    axes = reduced(dim, x.ndim)
    first = x.detach()[tuple(slice(1 if i in axes else None) for i in range(x.ndim))]
    with wide():
        return var(x - first.nan_to_num(0, 0, 0), dim, correction, keepdim)


def _shifted_std(x: Tensor, dim: Dim, correction: float, keepdim: bool) -> Tensor:
    with wide():
        return _shifted_var(x, dim, correction, keepdim).sqrt()


@ops.composite(Composite(also=[_shifted_var]), **SPREAD)
def var(input: Tensor, dim: Dim = None, correction: float = 1, keepdim: bool = False) -> Tensor:
    _, biased = moments(input, reduced(dim, input.ndim))
    count = length(input.shape, dim)
    with wide():
        return squeezed(biased * count / max(count - correction, 0), dim, keepdim)


@ops.composite(Composite(also=[_shifted_std]), **SPREAD)
def std(input: Tensor, dim: Dim = None, correction: float = 1, keepdim: bool = False) -> Tensor:
    with wide():
        return var(input, dim, correction, keepdim).sqrt()


def _peak(x: Tensor, dims: tuple[int, ...]) -> Tensor | float:
    # A row whose maximum is not finite needs no shift: that maximum is the answer.
    return x.detach().amax(dims, True).nan_to_num(0, 0, 0) if x.numel() else 0.0


def _logsumexp_from_saved_output(x: Tensor, dim: Dim, keepdim: bool) -> Tensor:
    y = stored(logsumexp(x.detach(), dim, keepdim=True))
    return squeezed(with_gradient(x, y, lambda g: g * (x - y).exp()), dim, keepdim)


@ops.composite(
    Composite(also=[_logsumexp_from_saved_output]),
    input=tensor(masks=True),
    dim=axes("input"),
    keepdim=one_of(False, True),
)
def logsumexp(input: Tensor, dim: Dim, keepdim: bool = False) -> Tensor:
    dims = reduced(dim, input.ndim)
    with wide():
        peak = _peak(input, dims)
        return squeezed(peak + (input - peak).exp().sum(dims, True).log(), dim, keepdim)
