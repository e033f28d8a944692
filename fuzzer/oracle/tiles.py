"""Cuts a model-sized call into tiles, and finds the ones that are furthest from the reference.

The reference is evaluated block by block on the tensors' own device. Only those tiles reach the
host, each as a small case for the whole oracle.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import product
from typing import Any

import torch
from torch import Tensor

from fuzzer.execute.buffers import DTYPE_NAMES, read_bits
from fuzzer.execute.devices import holds
from fuzzer.execute.run import Outcome, Result
from fuzzer.model.case import (
    GRAD_OUTPUT,
    OUTPUT,
    Case,
    Layout,
    Operand,
    contiguous_strides,
    gradient_of,
)
from fuzzer.oracle.reference import reference_arguments
from fuzzer.refs.ops import Composite, Op, Tiling

Cuts = dict[str, slice]

_TILED_FROM = 2**21  # elements in one tensor or step: judging that whole would take a gigabyte
_TILE = 16
_WORST_TILES = 8
_BYTES_PER_ELEMENT = 64  # of a block's largest tensor: the reference holds several in float64


class Tiles:
    """Of one call. Of `case` only the shapes count, and not the values."""

    def __init__(self, op: Op, tiling: Tiling, case: Case) -> None:
        self._op, self._tiling, self.case = op, tiling, case
        shapes = {name: operand.shape for name, operand in case.inputs.items()}
        self._axes = {name: self._named(name, len(shape)) for name, shape in shapes.items()}
        found: dict[str, set[int]] = {}
        for name, shape in shapes.items():
            for axis, length in zip(self._axes[name][::-1], shape[::-1], strict=False):
                found.setdefault(axis, set()).add(length)
        self._lengths = {axis: max(lengths) for axis, lengths in found.items()}
        self._batch = sorted((axis for axis in found if axis[0] == "-"), key=int)
        # Not for a vector in place of a matrix, nor for heads that share keys.
        self.is_regular = all(
            lengths <= {1, max(lengths)} - {0} for lengths in found.values()
        ) and all(len(self._axes[name]) == len(shape) for name, shape in shapes.items())
        self._axes[OUTPUT] = self._axes[GRAD_OUTPUT] = [*self._batch, *tiling.axes[OUTPUT].split()]
        self.shapes = {OUTPUT: self._shape(self._axes[OUTPUT])}
        self._operand_of = {gradient_of(name): name for name, t in case.inputs.items() if t.grad}
        for result, name in self._operand_of.items():
            self._axes[result], self.shapes[result] = self._axes[name], shapes[name]
        self.results = list(self._operand_of) if case.direction == "backward" else [OUTPUT]
        steps = [self._shape([*self._batch, *tiling.largest_step.split()]), self.shapes[OUTPUT]]
        self.elements = max(map(math.prod, (*steps, *shapes.values())))

    def _named(self, name: str, rank: int) -> list[str]:
        last = self._tiling.axes[name].split()
        return [*map(str, range(len(last) - rank, 0)), *last]

    def _shape(self, axes: list[str]) -> tuple[int, ...]:
        return tuple(self._lengths.get(axis, 1) for axis in axes)

    def index(self, name: str, shape: tuple[int, ...], cuts: Cuts) -> tuple[slice, ...]:
        pairs = zip(self._axes[name], shape, strict=True)
        return tuple(cuts.get(axis, slice(None)) if n > 1 else slice(None) for axis, n in pairs)

    def worst(
        self, name: str, tensors: Mapping[str, Tensor], got: Tensor, memory: int
    ) -> list[Cuts]:
        """There are none of a result that cannot be tiled."""
        if name not in self._tiling.cuts:
            return []
        length = (
            max(memory // _BYTES_PER_ELEMENT // max(self._lengths.values()) // _TILE, 1) * _TILE
        )
        blocks, peaks = list(self._blocks(name, length)), []
        for cuts in blocks:
            expected = self._expected(name, tensors, cuts)
            peaks.append(
                _peak(self._sliced(name, got, cuts).to(expected.device).double(), expected)
            )
        ranked = sorted(
            zip(torch.stack(peaks).tolist(), range(len(blocks)), strict=True), reverse=True
        )
        return [self._tile(name, blocks[i], int(at)) for (_, at), i in ranked[:_WORST_TILES]]

    def _blocks(self, name: str, length: int) -> Iterator[Cuts]:
        own = dict(zip(self._axes[name], self.shapes[name], strict=True))
        steps = dict.fromkeys(self._batch, 1) | dict.fromkeys(
            self._tiling.cuts[name].split(), length
        )
        # The result does not depend on an axis that may be sliced and that it lacks.
        slices = {
            axis: [slice(at, min(at + step, own[axis])) for at in range(0, own[axis], step)]
            if axis in own
            else [slice(0, 1)]
            for axis, step in steps.items()
            if own.get(axis) == self._lengths[axis] or (axis not in own and axis not in self._batch)
        }
        return (dict(zip(slices, each, strict=True)) for each in product(*slices.values()))

    def _tile(self, name: str, block: Cuts, flat: int) -> Cuts:
        """The one around an element of the block."""
        tile = dict(block)
        for axis, length in zip(self._axes[name][::-1], self.shapes[name][::-1], strict=True):
            cut = block.get(axis, slice(0, length))
            flat, at = divmod(flat, cut.stop - cut.start)
            if axis in block:
                start = cut.start + at // _TILE * _TILE
                tile[axis] = slice(start, min(start + _TILE, cut.stop))
        return tile

    def _sliced(self, name: str, tensor: Tensor, cuts: Cuts) -> Tensor:
        return tensor.detach()[self.index(name, tensor.shape, cuts)]

    def _call(
        self, tensors: Mapping[str, Tensor], cuts: Cuts
    ) -> tuple[dict[str, Tensor], dict[str, Any]]:
        sliced = {n: self._sliced(n, t, cuts) for n, t in tensors.items() if n in self._axes}
        arguments = dict(self.case.arguments)
        if self._tiling.sliced:
            arguments |= self._tiling.sliced(arguments, cuts, self._lengths)
        masks = {n: arguments.pop(n) for n, v in list(arguments.items()) if isinstance(v, Tensor)}
        return sliced | masks, arguments

    def _expected(self, name: str, tensors: Mapping[str, Tensor], cuts: Cuts) -> Tensor:
        sliced, arguments = self._call(tensors, cuts)
        device = next(iter(sliced.values())).device
        device = device if holds(device, torch.float64) else torch.device("cpu")
        wide = {n: _widened(t.to(device)) for n, t in sliced.items()}
        leaf = wide[self._operand_of[name]].requires_grad_() if name != OUTPUT else None
        output: Tensor = self._op.reference(*reference_arguments(self._op, arguments, wide))
        return output if leaf is None else torch.autograd.grad(output, leaf, wide[GRAD_OUTPUT])[0]

    def small_case(
        self, name: str, tensors: Mapping[str, Tensor], results: Mapping[str, Tensor], cuts: Cuts
    ) -> tuple[Case, Outcome]:
        """On the host, with that one result to be judged."""
        sliced, arguments = self._call(tensors, cuts)
        operands = {}
        for own, tensor in sliced.items():
            values = _widened(tensor.cpu()).numpy()
            layout = Layout("contiguous", contiguous_strides(tensor.shape))
            like = self.case.tensors.get(own, Operand("bool", values, layout))
            operands[own] = replace(
                like, values=values, layout=layout, grad=gradient_of(own) == name
            )
        tiles = {n: self._sliced(n, t, cuts) for n, t in results.items() if n in (name, OUTPUT)}
        outcome = Outcome({n: Result(DTYPE_NAMES[t.dtype], read_bits(t)) for n, t in tiles.items()})
        return replace(self.case, tensors=operands, arguments=arguments), outcome


def tiles_of(op: Op, case: Case, least: int = _TILED_FROM) -> Tiles | None:
    """If the call is that large, and can be tiled."""
    if not (isinstance(op.facts, Composite) and op.facts.tiling):
        return None
    if sum(t.values.size for t in case.tensors.values()) ** 2 < least:  # no step is larger
        return None
    tiles = Tiles(op, op.facts.tiling, case)
    return tiles if tiles.is_regular and tiles.elements >= least else None


def _widened(tensor: Tensor) -> Tensor:
    return tensor.double() if tensor.is_floating_point() else tensor


def _peak(got: Tensor, expected: Tensor) -> Tensor:
    """The largest error against the size of its row, and its place."""
    size = expected.abs().nan_to_num_(0, 0)
    errors = (got - expected).abs_().div_(size.add_(size.mean(-1, keepdim=True)))
    errors.masked_fill_((got == expected) | (got.isnan() & expected.isnan()), 0)
    peak, at = errors.nan_to_num_(math.inf).reshape(-1).max(0)
    return torch.stack([peak, at.double()])
