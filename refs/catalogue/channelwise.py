"""Activations that look along an axis: a gate from its other half, or a slope for each channel."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from fuzzer.refs.annotations import stored
from fuzzer.refs.catalogue.ties import between
from fuzzer.refs.choices import MAX_RANK, Choices
from fuzzer.refs.ops import Composite, Family, Results
from fuzzer.refs.signature import tensor

ops = Family("channelwise")


def _glu_shape(d: Choices) -> list[int]:
    shape = [*d.shape("...", (0, MAX_RANK - 1), least=0)]
    shape.insert(d["dim"] % (len(shape) + 1), 2 * d.size("half"))
    return shape


def _glu_axis(d: Choices, name: str) -> int:
    return d.axis(name, len(d.shape("...", (0, MAX_RANK - 1), least=0)) + 1)


def _glu_from_saved_gate(x: Tensor, dim: int) -> Tensor:
    """The gradient is `y * (1 - y)` of the rounded gate, which cancels as the gate opens."""
    a, b = x.chunk(2, dim)
    gate = stored(1 / (1 + (-b.detach()).exp()))
    return a * (gate + gate * (1 - gate) * (b - b.detach()))


@ops.composite(Composite(also=[_glu_from_saved_gate]), dim=_glu_axis, input=tensor(_glu_shape))
def glu(input: Tensor, dim: int = -1) -> Tensor:
    a, b = input.chunk(2, dim)
    shut = b < 0
    e = torch.where(shut, b, -b).exp()
    return a * torch.where(shut, e / (1 + e), 1 / (1 + e))


def _slopes(weight: Any, rank: int) -> Any:
    return weight.reshape((-1, *(1,) * (rank - 2)) if rank > 1 else ())


def _slope_count(d: Choices) -> tuple[int]:
    per_channel = d["input"].ndim > 1 and d.flag("per_channel")
    return (d["input"].shape[1] if per_channel else 1,)


def _either_slope(got: Results, expected: Results, inputs: Results) -> Results:
    if "grad_input" not in got:
        return {}
    x, head = inputs["input"], inputs["grad_output"]
    sloped = np.asarray(head * _slopes(inputs["weight"], x.ndim))
    return {"grad_input": (x == 0) & between(got["grad_input"], head, sloped)}


@ops.composite(
    Composite(exact_on_integers=True, selects=True, admits=_either_slope),
    input=tensor(empty=False, marks=(0,)),
    weight=tensor(_slope_count),
)
def prelu(input: Tensor, weight: Tensor) -> Tensor:
    return torch.where(input > 0, input, input * _slopes(weight, input.ndim))
