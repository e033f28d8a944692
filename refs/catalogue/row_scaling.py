"""Ops that scale each row by a number of its own."""

import torch
from torch import Tensor

from fuzzer.refs.annotations import wide
from fuzzer.refs.ops import Composite, Family
from fuzzer.refs.signature import tensor

ops = Family("row_scaling")


def _times_reciprocal_root(data: Tensor, scale: Tensor) -> Tensor:
    return data * torch.where(scale > 0, scale.to(data.dtype).rsqrt(), 1).unsqueeze(1)


@ops.composite(
    Composite(composition=_times_reciprocal_root),
    data=tensor("n d"),
    scale=tensor("n", dtypes=("float32", "int32", "int64"), grad=False, marks=(0,)),
)
def square_root_divide(data: Tensor, scale: Tensor) -> Tensor:
    """Row i over the square root of `scale[i]`, where that is positive."""
    with wide():
        root = torch.where(scale > 0, scale, 1).double().sqrt()
    return data / root.unsqueeze(1)
