"""The p-norm of a vector, and the ops that divide by it."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fuzzer.refs.annotations import blurred, stored, wide, with_gradient
from fuzzer.refs.catalogue.ordering import amax, amin
from fuzzer.refs.catalogue.reduced_axes import Dim, reduced, squeezed
from fuzzer.refs.catalogue.ties import as_rows, from_rows, shared_fairly
from fuzzer.refs.choices import MAX_RANK
from fuzzer.refs.formats import BFLOAT16
from fuzzer.refs.ops import Composite, Family
from fuzzer.refs.rounding import Array
from fuzzer.refs.signature import axes, axis, broadcast, floats, one_of, result_dtype, tensor

ops = Family("vector_norms")

# The default `dim` is 1, so there must be one.
VECTORS = tensor(rank=(2, MAX_RANK))

# A norm and `eps` may each be rounded to the coarsest format before they are compared.
_FLOOR_WIDTH = 2 * BFLOAT16.unit_roundoff


def _norm(x: Tensor, p: float, dim: Dim) -> Tensor:
    """The reduced axes are kept."""
    size, dims = x.abs(), reduced(dim, x.ndim)
    if math.isinf(p):
        return (amax if p > 0 else amin)(size, dim, keepdim=True)
    with wide():
        if p == 1 or not x.numel():
            return size.sum(dims, True)
        # In units of the element that weighs most, no power leaves float64's range.
        unit = (torch.amax if p > 0 else torch.amin)(size.detach(), dims, True)
        unit = torch.where(unit.isfinite() & (unit > 0), unit, 1)
        return unit * (size / unit).pow(p).sum(dims, True).pow(1 / p)


def _from_saved_norm(
    x: Tensor, p: float, dim: Dim, keepdim: bool, dtype: torch.dtype | None
) -> Tensor:
    """With a rounded exponent 1/p, and a gradient rebuilt from the rounded output."""
    if math.isinf(p) or p == 1:
        return vector_norm(x, p, dim, keepdim)
    y = _norm(x.detach(), p, dim)
    if p != 2:
        y = blurred(y, (y * y.log().abs()).nan_to_num(0, 0, 0))
    y = stored(y)
    ruled = with_gradient(x, y, lambda g: g * x.sign() * (x.abs() / y).pow(p - 1))
    return squeezed(ruled, dim, keepdim)


def _subgradients(
    got: dict[str, Any], expected: dict[str, Any], inputs: dict[str, Any]
) -> dict[str, Any]:
    """At the kinks: zeros, and ties for the largest or smallest magnitude."""
    p, dim = inputs["ord"], inputs["dim"]
    if "grad_input" not in got or not (math.isinf(p) or p == 1):
        return {}
    x, gradient = as_rows(inputs["input"], dim), as_rows(got["grad_input"], dim)
    head = inputs["grad_output"].reshape(-1, 1)
    right = (x == 0) & (abs(gradient) <= abs(head))
    if math.isinf(p):
        norm = (np.max if p > 0 else np.min)(abs(x), 1, keepdims=True)
        fair = shared_fairly(np.where(x < 0, -gradient, gradient), abs(x), norm, head)
        right = np.where(norm == 0, right, fair)
    return {"grad_input": from_rows(right, inputs["input"].shape, dim)}


@ops.composite(
    Composite(also=[_from_saved_norm], admits=_subgradients),
    input=tensor(empty=False),
    ord=one_of(2, 1, math.inf, 3, -math.inf, 1.5, 0.5, -1, -2),
    dim=axes("input"),
    keepdim=one_of(False, True),
    dtype=result_dtype(),
)
def vector_norm(
    input: Tensor,
    ord: float = 2,
    dim: Dim = None,
    keepdim: bool = False,
    dtype: torch.dtype | None = None,
) -> Tensor:
    return squeezed(_norm(input, ord, dim), dim, keepdim)


def _floored_norm(x: Tensor, p: float, dim: int, eps: float) -> Tensor:
    # A clamp would not do: at a zero vector it multiplies the root's infinite slope by 0.
    with wide():
        small = _norm(x.detach(), p, dim) < eps
        return _norm(x.masked_fill(small, 1), p, dim).masked_fill(small, eps)


def _floor_ratio(x: Array, inputs: dict[str, Any]) -> Array:
    """The norm of each element's vector, over `eps`."""
    norms = np.linalg.norm(x / inputs["eps"], axis=inputs["dim"], keepdims=True)
    return np.broadcast_to(norms, x.shape)


@ops.composite(input=VECTORS, p=one_of(2.0, 1.0, 3.0), dim=axis("input"), eps=floats(1e-12, 0.1))
def normalize(input: Tensor, p: float = 2.0, dim: int = 1, eps: float = 1e-12) -> Tensor:
    return input / _floored_norm(input, p, dim, eps)


def _dot_over_norms(x1: Tensor, x2: Tensor, dim: int, eps: float) -> Tensor:
    x2 = x2.expand_as(x1)
    norms = _floored_norm(x1, 2, dim, eps) * _floored_norm(x2, 2, dim, eps)
    return (x1 * x2).sum(dim) / norms.squeeze(dim)


def _under_the_floor(
    got: dict[str, Any], expected: dict[str, Any], inputs: dict[str, Any]
) -> dict[str, Any]:
    """torch hides the floor from autograd on purpose, so below it the gradient is a convention."""
    right = {}
    for name in ("x1", "x2"):
        if (gradient := got.get(f"grad_{name}")) is not None:
            ratio = _floor_ratio(np.broadcast_to(inputs[name], inputs["x1"].shape), inputs)
            floored = torch.tensor((ratio > 0) & (ratio <= 1 + _FLOOR_WIDTH))
            reached = floored.sum_to_size(gradient.shape).numpy() > 0
            right[f"grad_{name}"] = reached & np.isfinite(gradient)
    return right


@ops.composite(
    Composite(also=[_dot_over_norms], excuses=_under_the_floor),
    x1=VECTORS,
    x2=broadcast(VECTORS),
    dim=axis("x1"),
    eps=floats(1e-12, 1e-5),
)
def cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    x2 = x2.expand_as(x1)
    return (normalize(x1, 2, dim, eps) * normalize(x2, 2, dim, eps)).sum(dim)
