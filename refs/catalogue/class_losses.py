"""Losses whose target is the index of a class."""

from functools import partial

import numpy as np
from torch import Tensor

from fuzzer.refs.annotations import stored, wide
from fuzzer.refs.catalogue.losses import REDUCTION, WEIGHTS
from fuzzer.refs.catalogue.softmax import log_softmax, through_logsumexp
from fuzzer.refs.choices import Choices
from fuzzer.refs.ops import Composite, Family, Function, Results
from fuzzer.refs.rounding import Array
from fuzzer.refs.signature import TensorMeta, floats, one_of, tensor

ops = Family("class_losses")


def _samples(d: Choices) -> tuple[int, ...]:
    """Mostly one batch dimension; at times none, or further ones that follow the classes."""
    rank = d.pick("samples.rank", (1, 1, 1, 1, 1, 0, 2, 3))
    return tuple(d.size(f"samples[{i}]", least=1 if i else 0) for i in range(rank))


def _scores(d: Choices, name: str) -> TensorMeta:
    samples = _samples(d)
    # Smoothing gives every class some weight, so a masked one makes the loss infinite.
    masks = not d.parameters.get("label_smoothing")
    return TensorMeta((*samples[:1], d.size("classes"), *samples[1:]), masks=masks)


def _classes(d: Choices, name: str) -> TensorMeta:
    count, ignored = d.size("classes"), d["ignore_index"]
    # A kernel that takes no `ignore_index` must not meet its default among the targets.
    if "ignore_index" not in d.made or ignored >= 0:
        return TensorMeta(_samples(d), "int64", within=(0, count - 1))

    def repair(target: Array) -> Array:
        """One in three of the negative values is ignored, and the others wrap around."""
        return np.where((target < 0) & ((target - ignored) % 3 == 0), ignored, target % count)

    return TensorMeta(_samples(d), "int64", within=(min(ignored, -count), count - 1), repair=repair)


_SPECS = {
    "ignore_index": one_of(-100, 0, -1, 1),
    "input": _scores,
    "target": _classes,
    "weight": tensor("classes", within=WEIGHTS, grad=False),
    "reduction": REDUCTION,
}


def _class_axis(x: Tensor) -> int:
    return min(x.ndim - 1, 1)


def _likelihood_loss(
    log_p: Tensor,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    reduction: str,
    smoothing: float = 0.0,
) -> Tensor:
    log_p = log_p.movedim(_class_axis(log_p), -1)
    ignored = target == ignore_index
    index = target.masked_fill(ignored, 0)
    losses = -log_p.gather(-1, index[..., None]).squeeze(-1)
    if weight is not None:
        losses = losses * weight.take(index)
    if smoothing:
        uniform = -(log_p if weight is None else log_p * weight).mean(-1)
        losses = (1 - smoothing) * losses + smoothing * stored(uniform)
    losses = losses.masked_fill(ignored, 0)
    if reduction == "none":
        return losses
    total = stored(losses).sum()
    if reduction == "sum":
        return total
    if weight is None:
        return total / (~ignored).sum()
    with wide():
        return total / stored(weight.take(index).masked_fill(ignored, 0).sum())


def mean_of_nothing(got: Results, expected: Results, inputs: Results) -> Results:
    """With no weight on any sample the mean is 0/0: it and its gradient may be 0 or NaN."""
    counted = inputs["target"][inputs["target"] != inputs["ignore_index"]]
    weights = np.ones(counted.shape) if inputs["weight"] is None else inputs["weight"][counted]
    if inputs["reduction"] != "mean" or weights.any():
        return {}
    return {name: np.isnan(value) | (value == 0) for name, value in got.items()}


@ops.composite(Composite(excuses=mean_of_nothing), **_SPECS)
def nll_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: None = None,
    ignore_index: int = -100,
    reduce: None = None,
    reduction: str = "mean",
) -> Tensor:
    return _likelihood_loss(input, target, weight, ignore_index, reduction)


def cross_entropy_through(
    normalize: Function,
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    size_average: None,
    ignore_index: int,
    reduce: None,
    reduction: str,
    smoothing: float,
) -> Tensor:
    log_p = stored(normalize(x, _class_axis(x)))
    return _likelihood_loss(log_p, target, weight, ignore_index, reduction, smoothing)


@ops.composite(
    Composite(also=[partial(cross_entropy_through, through_logsumexp)], excuses=mean_of_nothing),
    label_smoothing=floats(0, 0.9),
    **_SPECS,
)
def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: None = None,
    ignore_index: int = -100,
    reduce: None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    log_p = stored(log_softmax(input, _class_axis(input)))
    return _likelihood_loss(log_p, target, weight, ignore_index, reduction, label_smoothing)
