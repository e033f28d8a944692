"""How an op declares its parameters. Valid inputs are built, never filtered.

A spec takes the choices and the parameter's name. It gives a `TensorMeta` for a tensor, a
plain value for any other argument, or `OMIT` to leave an optional argument out.
"""

import math
import random
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias, TypeVar

from fuzzer.refs.choices import MAX_RANK, Choices
from fuzzer.refs.formats import CASE_DTYPES
from fuzzer.refs.rounding import Array

T = TypeVar("T")

Spec = Callable[[Choices, str], Any]
Shape = str | Callable[[Choices], Sequence[int]]
Range = tuple[float, float]
Drawn: TypeAlias = T | Callable[[Choices], T]

OMIT = object()


@dataclass(frozen=True)
class TensorMeta:
    """A tensor argument before it has a layout or values."""

    shape: tuple[int, ...]
    dtype: str | None = None  # None: the case's
    grad: bool = True  # whether its gradient is checked, if it is a float tensor
    within: Range | None = None  # values never leave this range, and are never NaN
    domain: Range | None = None  # most values stay in this range
    marks: tuple[float, ...] = ()  # where the op changes behaviour: tried with their neighbours
    masks: bool = False  # -inf is an ordinary value here
    repair: Callable[[Array], Array] | None = None  # makes any values valid; keeps valid ones
    as_scalar: bool = False  # passed as a Python number
    centred: bool = False  # the op subtracts its mean, so a large one is tried often
    buffer: str = ""  # its rows lie side by side with those of the others of this buffer
    # A module's parameter or buffer: its values from Gaussian ones, and a size that few exceed.
    around: Callable[[Array], Array] | None = None
    typical: float = 0
    example: Array | None = field(default=None, compare=False, repr=False)  # the user's values

    @property
    def ndim(self) -> int:
        return len(self.shape)


def tensor(
    shape: Shape = "...",
    *,
    rank: tuple[int, int] | None = None,
    empty: bool = True,
    dtypes: Sequence[str | None] = (None,),
    grad: bool = True,
    within: Drawn[Range] | None = None,
    domain: Range | None = None,
    marks: Sequence[float] = (),
    masks: bool = False,
    repair: Callable[[Array], Array] | None = None,
) -> Spec:
    """A tensor whose shape is a pattern such as `"... n 2*d"`, or a function of the choices.

    A name is one dimension, at least 1 long, and equal wherever it appears. `...` is any number of
    dimensions (`rank` bounds the count), which may have length 0 unless `empty` is false.
    """

    def spec(d: Choices, name: str) -> TensorMeta:
        sizes = _expand(shape, d, rank, empty) if isinstance(shape, str) else tuple(shape(d))
        dtype = d.pick(f"{name}.dtype", dtypes)
        return TensorMeta(
            sizes, dtype, grad, _drawn(within, d), domain, tuple(marks), masks, repair
        )

    return spec


def centred(spec: Spec) -> Spec:
    """`spec`, for an op that subtracts this tensor's mean."""
    return lambda d, name: replace(spec(d, name), centred=True)


def indices(shape: Shape, below: Drawn[int]) -> Spec:
    """An int64 tensor of values from 0 to `below - 1`."""
    return tensor(shape, dtypes=("int64",), within=lambda d: (0, _drawn(below, d) - 1))


def mask(shape: Shape = "...") -> Spec:
    """A boolean tensor."""
    return tensor(shape, dtypes=("bool",))


def broadcast(spec: Spec, *, scalar: bool = False, promotes: bool = False) -> Spec:
    """`spec`, at times with leading dimensions dropped and others cut to 1.

    For kernels that take them, it may also be a Python number (`scalar`) or have a float dtype
    of its own (`promotes`).
    """

    def varied(d: Choices, name: str) -> TensorMeta:
        meta: TensorMeta = spec(d, name)
        if scalar and "scalar" in d.extras and _rarely(d, f"{name}.scalar"):
            return replace(meta, shape=(), dtype="float64", grad=False, as_scalar=True)
        if promotes and "mixed" in d.extras and _rarely(d, f"{name}.mixed"):
            meta = replace(meta, dtype=d.pick(f"{name}.mixed.dtype", CASE_DTYPES))
        if not meta.shape or not _rarely(d, f"{name}.broadcast"):
            return meta
        kept = range(d.integer(f"{name}.dropped", 0, meta.ndim) - meta.ndim, 0)
        return replace(
            meta, shape=tuple(1 if d.flag(f"{name}.one[{i}]") else meta.shape[i] for i in kept)
        )

    return varied


def floats(low: float, high: float) -> Spec:
    """A Python float from `low` to `high`: round numbers, the ends, and awkward ones between."""
    if not -math.inf < low <= high < math.inf:
        raise ValueError(f"floats({low}, {high}) needs finite bounds, the lower one first")
    round_numbers = (1, 2, 0.5, 0, -1, 0.25, 3, -2, -0.5, 0.1, 10, 0.01, 1e-3, 1e-5, 1e-6)
    values = [float(v) for v in (*round_numbers, low, high) if low <= v <= high]
    rng = random.Random(0)
    for _ in values[:]:
        t = rng.random()
        between = low * (high / low) ** t if low > 0 else low + (high - low) * t
        values.append(min(max(float(f"{between:.3g}"), low), high))
    return one_of(*dict.fromkeys(values))


def integers(low: Drawn[int], high: Drawn[int]) -> Spec:
    """A Python int from `low` to `high`."""
    return lambda d, name: d.integer(name, _drawn(low, d), _drawn(high, d))


def one_of(*options: Any) -> Spec:
    """One of the values, the simplest first. `OMIT` may be among them."""
    return lambda d, name: d.pick(name, options)


def axis(of: str) -> Spec:
    """An axis of the tensor parameter `of`."""
    return lambda d, name: d.axis(name, d[of].ndim)


def axes(of: str) -> Spec:
    """An axis of the tensor parameter `of`, or a tuple of distinct ones."""

    def spec(d: Choices, name: str) -> int | tuple[int, ...]:
        rank = d[of].ndim
        first = d.axis(name, rank)
        if rank < 2 or not _rarely(d, f"{name}.several"):
            return first
        others = (i for i in range(-rank, 0) if i % rank != first % rank)
        return (first, *(i for i in others if d.flag(f"{name}.also[{i}]")))

    return spec


def derived(value: Callable[[Choices], Any]) -> Spec:
    """An argument computed from the choices."""
    return lambda d, name: value(d)


def when(condition: Callable[[Choices], Any], spec: Spec, otherwise: Any = OMIT) -> Spec:
    """`spec` where the condition holds."""
    return lambda d, name: spec(d, name) if condition(d) else otherwise


def result_dtype() -> Spec:
    """torch's `dtype=`, for kernels that take it. It only widens, so no input is rounded again."""

    def spec(d: Choices, name: str) -> Any:
        if "dtype" not in d.extras or not _rarely(d, f"{name}.widens"):
            return OMIT
        return "float64" if d["case.dtype"] == "float64" else d.pick(name, ("float32", "float64"))

    return spec


def _rarely(d: Choices, name: str) -> bool:
    return d.integer(name, 0, 3) == 3


def _drawn(value: Any, d: Choices) -> Any:
    return value(d) if callable(value) else value


def length_of(word: str, d: Choices) -> int:
    """Of a dimension, a number, or an expression such as `2*d` or `batch+1`."""
    product, *offset = re.split(r"(?=[+-])", word)
    factors = (int(f) if f.isdigit() else d.size(f) for f in product.split("*"))
    return math.prod(factors) + sum(map(int, offset))


def _expand(pattern: str, d: Choices, rank: tuple[int, int] | None, empty: bool) -> tuple[int, ...]:
    words = pattern.split()
    sizes: list[int] = []
    for word in words:
        if word == "...":
            sizes += d.shape("...", rank or (0, MAX_RANK + 1 - len(words)), 0 if empty else 1)
        else:
            sizes.append(length_of(word, d))
    return tuple(sizes)


FLAG = one_of(False, True)
