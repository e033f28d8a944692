"""A pointwise op's reference on one case, and at points near it."""

from functools import cached_property
from typing import Any

import numpy as np

from fuzzer.model.case import GRAD_OUTPUT, OUTPUT, Case, gradient_of
from fuzzer.oracle.reference import reference_arguments
from fuzzer.refs.dtypes import holds_floats
from fuzzer.refs.ops import Function, Op, Pointwise
from fuzzer.refs.rounding import Array

Point = list[Any]  # every argument, in the order of the call


class Formula:
    def __init__(self, op: Op, facts: Pointwise, case: Case) -> None:
        self.op, self.facts, self.case = op, facts, case
        self.backward = case.direction == "backward"
        self.operands = [name for name in op.parameters if name in case.tensors]
        values = {name: case.tensors[name].values for name in self.operands}
        self.point = reference_arguments(op, case.arguments, values)
        self.shape = np.broadcast_shapes(*(v.shape for v in values.values()))
        self.operand_of = {gradient_of(n): n for n in self.operands if case.tensors[n].grad}
        self.head: Any = case.tensors[GRAD_OUTPUT].values if self.backward else 1.0
        self.terms = self.terms_at(self.point)

    def terms_at(self, point: Point) -> dict[str, Array]:
        """Each result's elements, before the gradient of a broadcast operand is summed."""
        if not self.backward:
            return {OUTPUT: self.value_at(point)}
        return {name: self._full(self.head * s) for name, s in self.slopes_at(point).items()}

    def value_at(self, point: Point, reference: Function | None = None) -> Array:
        return self._full((reference or self.op.reference)(*point))

    def slopes_at(self, point: Point) -> dict[str, Array]:
        assert self.facts.derivative
        slopes = self.by_gradient(self.facts.derivative(*point))
        return {name: self._full(slope) for name, slope in slopes.items() if slope is not None}

    def by_gradient(self, values: Any) -> dict[str, Any]:
        """From one value for all operands, or a tuple with one for each."""
        if not isinstance(values, tuple):
            return dict.fromkeys(self.operand_of, values)
        # An optional operand that is left out still has its place in the tuple.
        names = self.operands if len(values) == len(self.operands) else self.op.parameters
        return {name: values[names.index(operand)] for name, operand in self.operand_of.items()}

    @cached_property
    def floats(self) -> list[int]:
        """The positions of the float tensors and the float arguments."""
        return [i for i, v in enumerate(self.point) if holds_floats(np.asarray(v))]

    def summed(self, name: str, terms: Array) -> Array:
        """Over the axes along which the gradient's operand was broadcast."""
        shape = self.case.tensors[self.operand_of[name]].shape if self.backward else self.shape
        if shape == self.shape:
            return terms
        padded = (1,) * (len(self.shape) - len(shape)) + shape
        axes = tuple(i for i, n in enumerate(padded) if n == 1)
        return np.asarray(terms.sum(axes)).reshape(shape)

    def _full(self, values: Any) -> Array:
        array = np.asarray(values, np.float64)
        return array if array.shape == self.shape else np.broadcast_to(array, self.shape)


def moved(point: Point, position: int, value: Any) -> Point:
    return [value if i == position else v for i, v in enumerate(point)]
