"""A case: one concrete call of a kernel."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from fuzzer.refs.dtypes import DTYPES
from fuzzer.refs.rounding import Array, held_by

Direction = Literal["forward", "backward"]
DIRECTIONS: tuple[Direction, ...] = ("forward", "backward")

OUT = "out"  # the tensor passed as `out=`
OUTPUT = "output"  # an op's result, if it has only one
GRAD_OUTPUT = "grad_output"  # the cotangent of the first result
THREADS = "the number of threads"  # in a case's config, unless it is one

DTYPE_ARGUMENTS = ("dtype", "out_dtype")

ORDINARY = (2.0**-30, 2.0**30)


def is_buffer(name: str) -> bool:
    """Whether the tensor of this name is there to receive a result."""
    return name.partition(".")[0] == OUT


def gradient_of(parameter: str) -> str:
    return f"grad_{parameter}"


def contiguous_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(max(n, 1) for n in shape[i + 1 :]) for i in range(len(shape)))


@dataclass(frozen=True)
class Layout:
    """Where a tensor's elements lie in its storage, counted in elements."""

    kind: str
    strides: tuple[int, ...]
    offset: int = 0

    def span(self, shape: tuple[int, ...]) -> int:
        """The length of storage that a tensor of this shape needs."""
        if 0 in shape:
            return self.offset
        return self.offset + 1 + sum((n - 1) * s for n, s in zip(shape, self.strides, strict=True))


@dataclass(frozen=True)
class Operand:
    """A tensor of a case. `values` are exact in `dtype`, and in row-major order."""

    dtype: str
    values: Array
    layout: Layout
    grad: bool = False  # its gradient is judged
    masks: bool = False  # -inf is ordinary in it
    as_scalar: bool = False  # passed as a Python number

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    def unusual(self) -> Array:
        """Which values are not ordinary."""
        if DTYPES[self.dtype].kind not in ("float", "complex"):
            return np.zeros(self.shape, bool)
        size = np.abs(self.values)
        ordinary = (size == 0) | ((size >= ORDINARY[0]) & (size <= ORDINARY[1]))
        return np.asarray(~(ordinary | (self.masks & (self.values == -np.inf))))


@dataclass(frozen=True)
class Case:
    op: str
    direction: Direction
    dtype: str
    result_dtype: str
    tensors: dict[str, Operand]  # the op's, then output buffers and cotangents
    arguments: dict[str, Any]
    inplace: bool = False
    poison: int = 0  # which of two patterns fills the memory around each tensor
    earlier: tuple["Case", ...] = ()  # calls that must come first
    config: dict[str, str] = field(default_factory=dict)  # the label of each knob's setting

    @property
    def inputs(self) -> dict[str, Operand]:
        """The op's own tensor arguments."""
        return {
            name: operand
            for name, operand in self.tensors.items()
            if not is_buffer(name) and not name.startswith(GRAD_OUTPUT)
        }

    def in_dtype(self, dtype: str) -> "Case":
        """The same call, with its values rounded to that dtype."""

        def cast(operand: Operand) -> Operand:
            if operand.dtype != self.dtype or operand.as_scalar:
                return operand
            return replace(operand, dtype=dtype, values=held_by(operand.values, dtype))

        follows = self.arguments.get("out_dtype") == self.dtype
        return replace(
            self,
            dtype=dtype,
            arguments=self.arguments | {"out_dtype": dtype} if follows else self.arguments,
            result_dtype=dtype if self.result_dtype == self.dtype else self.result_dtype,
            tensors={name: cast(operand) for name, operand in self.tensors.items()},
            earlier=tuple(case.in_dtype(dtype) for case in self.earlier),
        )

    @property
    def numel(self) -> int:
        """Of the largest input."""
        return max((operand.values.size for operand in self.inputs.values()), default=0)

    @property
    def is_ordinary(self) -> bool:
        return not any(operand.unusual().any() for operand in self.tensors.values())
