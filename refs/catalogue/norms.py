"""Normalization over the trailing dimensions or over groups of channels."""

from functools import partial

from torch import Tensor

from fuzzer.refs.catalogue.moments import moments, standardize, standardize_folded
from fuzzer.refs.choices import Choices
from fuzzer.refs.ops import Composite, Family, Function
from fuzzer.refs.signature import derived, floats, tensor

ops = Family("norms")

EPS = floats(1e-12, 0.1)


def _row(d: Choices) -> tuple[int, ...]:
    return d.shape("row", (1, 3))


def _layer_norm(
    apply: Function,
    x: Tensor,
    shape: tuple[int, ...],
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
) -> Tensor:
    mean, variance = moments(x, tuple(range(-len(shape), 0)))
    return apply(x, mean, (variance + eps).rsqrt(), weight, bias)


@ops.composite(
    Composite(also=[partial(_layer_norm, standardize_folded)]),
    input=tensor(lambda d: d.shape("...", (0, 3), least=0) + _row(d)),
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
