"""Normalization over the trailing dimensions or over groups of channels."""

import math
from functools import partial

import torch
from torch import Tensor

from fuzzer.refs.annotations import wide
from fuzzer.refs.catalogue.moments import (
    inverse_deviation,
    moments,
    standardize,
    standardize_folded,
)
from fuzzer.refs.choices import Choices
from fuzzer.refs.ops import Composite, Family, Function
from fuzzer.refs.signature import centred, derived, floats, tensor

ops = Family("norms")

EPS = floats(1e-12, 0.1)


def _row(d: Choices) -> tuple[int, ...]:
    return d.shape("row", (1, 3))


ROWS = tensor(lambda d: d.shape("...", (0, 3), least=0) + _row(d))


def _layer_norm(
    apply: Function,
    x: Tensor,
    shape: tuple[int, ...],
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
) -> Tensor:
    mean, variance = moments(x, tuple(range(-len(shape), 0)))
    return apply(x, mean, inverse_deviation(variance, eps), weight, bias)


@ops.composite(
    Composite(also=[partial(_layer_norm, standardize_folded)]),
    input=centred(ROWS),
    normalized_shape=derived(_row),
    weight=tensor(_row),
    bias=tensor(_row),
    eps=EPS,
)
def layer_norm(
    input: Tensor,
    normalized_shape: tuple[int, ...],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    return _layer_norm(standardize, input, normalized_shape, weight, bias, eps)


def _row_and_insist_on_eps(d: Choices) -> tuple[int, ...]:
    # torch's default follows the dtype, which a reference never sees, and kernels differ on
    # whether that is the input's or the accumulator's. Making this choice has `eps` passed.
    d.integer("eps.given", 1, 1)
    return _row(d)


@ops.composite(
    input=ROWS, normalized_shape=derived(_row_and_insist_on_eps), weight=tensor(_row), eps=EPS
)
def rms_norm(
    input: Tensor,
    normalized_shape: tuple[int, ...],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Tensor:
    """A kernel with no `eps` parameter is taken to use float32's machine epsilon."""
    with wide():
        power = input.square().mean(tuple(range(-len(normalized_shape), 0)), keepdim=True)
    rstd = inverse_deviation(power, torch.finfo(torch.float32).eps if eps is None else eps)
    return input * rstd if weight is None else input * rstd * weight


def _group_norm(
    apply: Function, x: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float
) -> Tensor:
    channels = (groups, x.shape[1] // groups)
    grouped = x.reshape(len(x), *channels, math.prod(x.shape[2:]))
    mean, variance = moments(grouped, (2, 3))
    affine = (t if t is None else t.reshape(*channels, 1) for t in (weight, bias))
    return apply(grouped, mean, inverse_deviation(variance, eps), *affine).reshape(x.shape)


def _grouped_channels(d: Choices) -> tuple[int]:
    return (d.size("groups") * d.size("group"),)


def _grouped_batch(d: Choices) -> tuple[int, ...]:
    spatial = d.shape("spatial", (0, 3))
    # torch refuses a batch that has just one value for each group.
    least = 2 if d.size("group") * math.prod(spatial) == 1 else 0
    return d.size("n", least), *_grouped_channels(d), *spatial


@ops.composite(
    Composite(also=[partial(_group_norm, standardize_folded)]),
    input=centred(tensor(_grouped_batch)),
    num_groups=derived(lambda d: d.size("groups")),
    weight=tensor(_grouped_channels),
    bias=tensor(_grouped_channels),
    eps=EPS,
)
def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    return _group_norm(standardize, input, num_groups, weight, bias, eps)


def _instances(d: Choices) -> tuple[int, ...]:
    outer = d.shape("spatial", (0, 2))
    # torch refuses instances of one element.
    return d.size("n"), d.size("c"), *outer, d.size("width", 2 if math.prod(outer) == 1 else 1)


def _instance_norm(
    apply: Function, x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> Tensor:
    return _group_norm(apply, x, x.shape[1], weight, bias, eps)


@ops.composite(
    Composite(also=[partial(_instance_norm, standardize_folded)]),
    input=centred(tensor(_instances)),
    weight=tensor("c"),
    bias=tensor("c"),
    eps=EPS,
)
def instance_norm(
    input: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    return _instance_norm(standardize, input, weight, bias, eps)
