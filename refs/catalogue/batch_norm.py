"""Batch normalization of (N, C) inputs with up to three spatial dimensions."""

import math
from functools import partial

from torch import Tensor

from fuzzer.refs.annotations import wide
from fuzzer.refs.catalogue.moments import (
    inverse_deviation,
    moments,
    standardize,
    standardize_folded,
)
from fuzzer.refs.catalogue.norms import EPS
from fuzzer.refs.choices import Choices
from fuzzer.refs.ops import Composite, Family, Function
from fuzzer.refs.signature import Range, Spec, TensorMeta, centred, floats, one_of, tensor, when

ops = Family("batch_norm")

Results = tuple[Tensor | None, ...]

SAVED = ("save_mean", "save_invstd")
RUNNING = ("running_mean", "running_var")


def _batch(d: Choices) -> tuple[int, ...]:
    spatial = d.shape("spatial", (0, 3))
    # An unbiased variance needs two values for each channel.
    least = 2 if d["training"] and math.prod(spatial) == 1 else 1
    return d.size("n", least), d.size("c"), *spatial


def _per_channel(grad: bool = True, within: Range | None = None) -> Spec:
    def spec(d: Choices, name: str) -> TensorMeta:
        # Mixed-precision training keeps all four per-channel tensors in float32.
        half = d["case.dtype"] in ("float16", "bfloat16")
        widened = half and "mixed" in d.extras and d.flag("parameters.float32")
        return TensorMeta((d.size("c"),), "float32" if widened else None, grad, within)

    return spec


def _tracked(d: Choices) -> bool:
    return not d["training"] or d.flag("tracked")


COMMON = {
    "training": one_of(True, False),
    "input": centred(tensor(_batch)),
    "running_mean": when(_tracked, _per_channel(grad=False), None),
    "running_var": when(_tracked, _per_channel(grad=False, within=(0, math.inf)), None),
    "momentum": floats(0, 1),
    "eps": EPS,
}


def _native(
    apply: Function,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> Results:
    if training:
        mean, variance = (m.flatten() for m in moments(x, (0, *range(2, x.ndim))))
    else:
        assert running_mean is not None and running_var is not None
        mean, variance = running_mean, running_var
    rstd = inverse_deviation(variance, eps)
    column = (-1,) + (1,) * (x.ndim - 2)
    y = apply(x, *(t if t is None else t.reshape(column) for t in (mean, rstd, weight, bias)))
    if not training:
        return y, None, None, running_mean, running_var
    if running_mean is not None and running_var is not None:
        count = x.numel() // x.shape[1]
        with wide():
            unbiased = variance.detach() * (count / (count - 1))
            running_mean = (1 - momentum) * running_mean + momentum * mean.detach()
            running_var = (1 - momentum) * running_var + momentum * unbiased
    return y, mean.detach(), rstd.detach(), running_mean, running_var


def _functional(
    apply: Function,
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> Results:
    y, _, _, *running = _native(
        apply, x, weight, bias, running_mean, running_var, training, momentum, eps
    )
    return y, *running


@ops.composite(
    Composite(
        outputs=("output", *RUNNING),
        statistics=RUNNING,
        also=[partial(_functional, standardize_folded)],
    ),
    **COMMON,
    weight=_per_channel(),
    bias=_per_channel(),
)
def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Results:
    return _functional(
        standardize, input, running_mean, running_var, weight, bias, training, momentum, eps
    )


@ops.composite(
    Composite(
        outputs=("output", *SAVED, *RUNNING),
        statistics=(*SAVED, *RUNNING),
        also=[partial(_native, standardize_folded)],
    ),
    **COMMON,
    weight=when(lambda d: d.flag("weight.given"), _per_channel(), None),
    bias=when(lambda d: d.flag("bias.given"), _per_channel(), None),
)
def native_batch_norm(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> Results:
    return _native(
        standardize, input, weight, bias, running_mean, running_var, training, momentum, eps
    )
