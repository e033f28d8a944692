"""From one example and the reference, a spec for each of the example's tensors."""

import math
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

from fuzzer.api.dimensions import (
    Axis,
    Dimension,
    Growth,
    Sizes,
    cost_at,
    infer_dimensions,
    infer_growth,
)
from fuzzer.api.patterns import pattern_of
from fuzzer.api.terms import Terms
from fuzzer.execute.buffers import DTYPE_NAMES
from fuzzer.refs.choices import MAX_SIZE, Choices
from fuzzer.refs.dtypes import is_code
from fuzzer.refs.rounding import Array
from fuzzer.refs.signature import TensorMeta

Run = Callable[[Mapping[str, Tensor]], tuple[Tensor, ...]]
"""The reference, on the example's tensors or others in their place."""

Ties = Mapping[Axis, Axis]
"""Axes that the user says are as long as another, though the reference would take any length."""

_ON_META_FROM = 2**18  # elements: the first call there takes a second
_MOST_INDEX = 2**22


@dataclass(frozen=True)
class Values:
    """What one tensor may hold."""

    meta: TensorMeta  # of the example
    below: Axis | None = None  # it indexes this axis
    words: str = ""
    is_unbounded: bool = False  # integers of which the reference takes any


@dataclass(frozen=True)
class Inferred:
    shapes: Mapping[str, tuple[int, ...]]
    dimensions: list[Dimension]
    growths: list[Growth]
    values: Mapping[str, Values]
    small: dict[str, Tensor]  # the example, cut down for further trials

    @property
    def pins(self) -> dict[str, int]:
        return {f"n{i}": each.example for i, each in enumerate(self.dimensions)}

    def meta(self, d: Choices, name: str) -> TensorMeta:
        sizes = {(n, i): size for n, shape in self.shapes.items() for i, size in enumerate(shape)}
        ratios = []
        for i, each in enumerate(self.dimensions):
            sizes |= each.at(length := d.size(f"n{i}", each.least, each.most))
            ratios.append(length / each.example)
        d.result_elements = cost_at(ratios, self.growths)
        meta, below = self.values[name].meta, self.values[name].below
        meta = replace(meta, shape=tuple(sizes[name, i] for i in range(meta.ndim)))
        if below and meta.within:
            low = max(meta.within[0], -sizes[below]) if not meta.repair else meta.within[0]
            meta = replace(meta, within=(low, sizes[below] - 1))
        if isinstance(meta.repair, _Ignoring) and meta.within:
            meta = replace(meta, repair=replace(meta.repair, below=int(meta.within[1]) + 1))
        return meta

    def describe(self) -> list[str]:
        words = {
            axis: f"n{i}" if factor == 1 else f"{factor}*n{i}"
            for i, each in enumerate(self.dimensions)
            for axis, factor in each.factors.items()
        }
        lines = [
            f"{name} [{', '.join(words.get((name, i), str(n)) for i, n in enumerate(shape))}]"
            + self.values[name].words
            for name, shape in self.shapes.items()
        ]
        for i, each in enumerate(self.dimensions):
            is_open = each.most * max(each.factors.values()) > MAX_SIZE // 2
            if each.least > 1 or not is_open:
                lines.append(f"n{i} from {each.least}" + f" to {each.most}" * (not is_open))
        return lines


@dataclass(frozen=True)
class _Ignoring:
    """Among negative indices only one is valid, as the -100 of a loss."""

    ignored: int
    below: int

    def __call__(self, values: Array) -> Array:
        return np.where((values < 0) & (values != self.ignored), values % self.below, values)


def _as_given(given: Array, values: Array) -> Array:
    return given.astype(values.dtype)


def _counting(values: Array) -> Array:
    return np.broadcast_to(np.arange(values.shape[-1]), values.shape).copy()


class Steps(TorchDispatchMode):
    """Notes the size of each result on the way."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.elements: list[int] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # importing it takes a second

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        first = result[0] if isinstance(result, tuple | list) and result else result
        if isinstance(first, Tensor) and not func.is_view:
            self.note(first)
        return result

    def note(self, result: Tensor) -> None:
        self.elements.append(result.numel())


class Inference:
    def __init__(
        self,
        tensors: Mapping[str, Tensor],
        run: Run,
        main: torch.dtype,
        ties: Ties,
        terms: Terms | None,
    ) -> None:
        self._ties, self._terms = ties, terms
        self._tensors, self._run, self._main = tensors, run, main
        self._example = {(n, i): s for n, t in tensors.items() for i, s in enumerate(t.shape)}
        self._offsets = {name for name, tensor in tensors.items() if _are_offsets(tensor)}
        if terms and terms.keeps_integers:
            self._offsets = {name for name, t in tensors.items() if not t.is_floating_point()}

    def inferred(self) -> Inferred:
        # Offsets are tied to a length in a way that no trial shows.
        held = {int(self._tensors[name].max()) for name in self._offsets}
        free = {
            a: n for a, n in self._example.items() if a[0] not in self._offsets and n not in held
        }
        free = {axis: n for axis, n in free.items() if axis not in self._ties}
        terms = self._terms
        is_fixed = terms and (not terms.is_general or (terms.keeps_integers and self._offsets))
        dimensions = [] if is_fixed else infer_dimensions(free, self._trial)
        growths = [] if is_fixed else infer_growth(free, dimensions, self._trial)
        dimensions = [replace(each, factors=self._tied(each.factors)) for each in dimensions]
        small = self._example | {
            axis: n
            for each in dimensions
            for axis, n in each.at(min(max(each.least, 3), each.example)).items()
        }
        sizes = small if self._results(self._resized(small)) is not None else self._example
        values = {name: self._values(name, sizes, dimensions) for name in self._tensors}
        for name, own in values.items():
            if own.is_unbounded:
                dimensions = [_reaching(each, self._tensors[name]) for each in dimensions]
        shapes = {name: tuple(tensor.shape) for name, tensor in self._tensors.items()}
        return Inferred(shapes, dimensions, growths, values, self._resized(sizes))

    @cached_property
    def _device(self) -> str:
        is_large = sum(t.numel() for t in self._tensors.values()) > _ON_META_FROM
        return "meta" if is_large and self._results(self._resized({}, "meta")) else "cpu"

    def _tied(self, sizes: Sizes) -> Sizes:
        return {**sizes, **{own: sizes[to] for own, to in self._ties.items() if to in sizes}}

    def _trial(self, sizes: Sizes) -> list[int] | None:
        tensors = self._resized(self._tied(sizes), self._device)
        with sdpa_kernel(SDPBackend.MATH), Steps() as steps:  # which shows its square
            return None if self._results(tensors) is None else steps.elements

    def _resized(self, sizes: Sizes, device: str = "cpu") -> dict[str, Tensor]:
        resized = {}
        for name, tensor in self._tensors.items():
            shape = [sizes.get((name, i), n) for i, n in enumerate(tensor.shape)]
            if device == "meta":
                resized[name] = tensor.new_empty(shape, device=device)
            elif tensor.is_floating_point() or name in self._offsets:
                count = math.prod(shape)
                flat = tensor.reshape(-1)[:count]
                resized[name] = flat.repeat(-(-count // len(flat)))[:count].view(shape)
            else:  # the least index is valid at any size
                resized[name] = tensor.new_full(shape, tensor.dtype == torch.bool)
        return resized

    def _results(self, tensors: Mapping[str, Tensor]) -> tuple[Tensor, ...] | None:
        try:
            with torch.no_grad(), warnings.catch_warnings(action="ignore"):
                warnings.filterwarnings("error", "Using a target size")  # a loss that broadcasts
                results = self._run(tensors)
        except Exception:
            return None
        return results if all(t is not None and t.numel() for t in results) else None

    def _values(self, name: str, sizes: Sizes, dimensions: list[Dimension]) -> Values:
        tensor = self._tensors[name]
        given = (tensor.double() if tensor.is_floating_point() else tensor).numpy()
        dtype = None if tensor.dtype == self._main else DTYPE_NAMES[tensor.dtype]
        meta = TensorMeta(given.shape, dtype, example=given)
        if tensor.dtype == torch.bool or is_code(dtype):
            return Values(meta)
        if tensor.is_floating_point():
            if self._terms and (pattern := pattern_of(given)):
                return Values(replace(meta, repair=pattern.repair), words=f", {pattern.words}")
            return self._floats(name, meta, sizes)
        if name in self._offsets:
            return Values(replace(meta, repair=partial(_as_given, given)), words=", as given")
        if tensor.ndim and tensor.shape[-1] > 2 and np.array_equal(given, _counting(given)):
            return Values(replace(meta, repair=_counting), words=", counting from 0")
        return self._integers(name, meta, sizes, dimensions)

    def _floats(self, name: str, meta: TensorMeta, sizes: Sizes) -> Values:
        tensor, others = self._tensors[name], self._resized(sizes)
        if tensor.isneginf().any():
            return Values(replace(meta, masks=True, grad=False), words=", a mask")

        def takes(low: float, high: float) -> bool:
            own = others[name]
            ramp = torch.linspace(low, high, max(own.numel(), 2))[: own.numel()].view(own.shape)
            results = self._results(others | {name: ramp.to(own.dtype)})
            return results is not None and all(bool(t.double().isfinite().all()) for t in results)

        for low, high, probed in (
            (-math.inf, math.inf, (-2, 2)),
            (0, math.inf, (0.01, 2)),
            (-1, 1, (-0.9, 0.9)),
            (0, 1, (0.01, 0.99)),
        ):
            if low <= tensor.min() and tensor.max() <= high and takes(*probed):
                if math.isinf(low):
                    break
                words = f", from {low}" + f" to {high}" * math.isfinite(high)
                return Values(replace(meta, within=(low, high)), words=words)
        return Values(meta)

    def _integers(
        self, name: str, meta: TensorMeta, sizes: Sizes, dimensions: list[Dimension]
    ) -> Values:
        tensor = self._tensors[name]
        low, high = int(tensor.min()), int(tensor.max())

        def takes(value: int, sizes: Sizes = sizes) -> bool:
            others = self._resized(sizes)
            return self._results(others | {name: others[name].fill_(value)}) is not None

        def bound(sizes: Sizes) -> int:
            good, bad = 0, min(torch.iinfo(tensor.dtype).max, _MOST_INDEX)
            if takes(bad, sizes) or not takes(good, sizes):
                return 0
            while bad - good > 1:
                middle = (good + bad) // 2
                good, bad = (middle, bad) if takes(middle, sizes) else (good, middle)
            return bad

        if not (below := bound(sizes)):
            words = f", from {low} to {high} as in the example"
            return Values(replace(meta, within=(low, high)), words=words, is_unbounded=True)
        repair = _Ignoring(low, below) if low < 0 and (low == -1 or not takes(-1)) else None
        meta = replace(meta, within=(min(low, 0), below - 1), repair=repair)
        ignored = f", or {low}" * bool(repair)
        for each in dimensions:
            other = each.example + 1 if each.example < each.most else each.least
            for axis in (axis for axis in each.factors if sizes[axis] == below):
                if bound(moved := dict(sizes) | each.at(other)) == moved[axis] != below:
                    return Values(meta, axis, f", below {axis[0]}.shape[{axis[1]}]{ignored}")
        return Values(meta, words=f", below {below:,}{ignored}")


def _are_offsets(tensor: Tensor) -> bool:
    """Such as those of packed sequences. Chance seldom sorts so many."""
    if tensor.is_floating_point() or tensor.dtype == torch.bool or tensor.ndim != 1:
        return False
    rises = tensor.diff()
    return bool(len(tensor) > 2 and tensor[0] == 0 and (rises >= 0).all() and (rises > 1).any())


def _reaching(dimension: Dimension, integers: Tensor) -> Dimension:
    """They may be lengths, which the reference only compares and a kernel reads up to."""
    longest, top = min(dimension.factors.values()), int(integers.max())
    if longest * dimension.example < top:
        return dimension
    return replace(dimension, least=max(dimension.least, -(-top // longest)))
