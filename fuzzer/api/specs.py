"""How the author of an op says what each parameter may be."""

import math
import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from fuzzer.refs import signature
from fuzzer.refs.choices import MAX_RANK, Choices
from fuzzer.refs.constrained import holding, in_buffer
from fuzzer.refs.dtypes import COMPLEX_DTYPES, DTYPES, INTEGER_DTYPES, is_float, parse_dtype
from fuzzer.refs.errors import InputError, known_word
from fuzzer.refs.formats import FORMATS
from fuzzer.refs.rounding import round_to
from fuzzer.refs.signature import TensorMeta

_NAME = re.compile(r"[^\W\d]\w*")
_FACTOR = rf"(?:[1-9][0-9]*|{_NAME.pattern})"
_LENGTH = re.compile(rf"{_FACTOR}(?:\*{_FACTOR})*(?:\+[0-9]+)?")
_BOUND = re.compile(rf"{_FACTOR}(?:\*{_FACTOR})*(?:[+-][0-9]+)?")
_HOLDS = ("offsets", "distinct", "probabilities")
_PLAIN = (type(None), bool, int, float, str)  # what JSON gives back unchanged
_MOST_INTEGER = 2**53  # values pass through float64


@dataclass(frozen=True)
class TensorSpec:
    shape: str
    dtype: str | None = None
    below: int | str | None = None
    values: tuple[Any, Any] | None = None  # an integer's ends may be lengths
    grad: bool = True
    masks: bool = False
    holds: str | None = None
    buffer: str | None = None

    @property
    def dimensions(self) -> set[str]:
        """The names in its shape."""
        return set(_NAME.findall(self.shape))

    @property
    def bounds(self) -> set[str]:
        """The dimensions that its values depend on."""
        ends = (end for end in (self.below, *(self.values or ())) if isinstance(end, str))
        return {name for end in ends for name in _NAME.findall(end)}

    def __call__(self, d: Choices, name: str) -> TensorMeta:
        within = self.values
        if self.dtype in INTEGER_DTYPES:
            held = np.iinfo(self.dtype)
            if within:
                low, high = (min(_length(end, d), held.max) for end in within)
                within = min(low, high), high
            if self.below is not None:
                within = (0, min(_length(self.below, d) - 1, held.max))
            elif held.bits == 8:
                within = within or (held.min, held.max)
        spec = signature.tensor(
            self.shape, dtypes=(self.dtype,), grad=self.grad, within=within, masks=self.masks
        )
        if self.holds == "distinct" and within and _NAME.fullmatch(last := self.shape.split()[-1]):
            d.size(last, most=max(int(within[1] - max(within[0], 0)) + 1, 1))
        spec = holding(self.holds, spec) if self.holds else spec
        meta: TensorMeta = (in_buffer(self.buffer, spec) if self.buffer else spec)(d, name)
        return meta

    def __repr__(self) -> str:
        usual = vars(TensorSpec(self.shape))
        stated = "".join(f", {k}={v!r}" for k, v in vars(self).items() if v != usual[k])
        return f"tensor({self.shape!r}{stated})"


@dataclass(frozen=True)
class FloatSpec:
    low: float
    high: float

    def __call__(self, d: Choices, name: str) -> Any:
        return signature.floats(self.low, self.high)(d, name)

    def __repr__(self) -> str:
        return f"floats({self.low!r}, {self.high!r})"


@dataclass(frozen=True)
class IntegerSpec:
    low: int | str
    high: int | str

    @property
    def bounds(self) -> set[str]:
        return {bound for bound in (self.low, self.high) if isinstance(bound, str)}

    def __call__(self, d: Choices, name: str) -> int:
        # A dimension that is first drawn here is drawn so that the range is not empty.
        if isinstance(self.low, str) and isinstance(self.high, int):
            d.size(self.low, most=self.high)
        low = _length(self.low, d)
        high = d.size(self.high, least=max(low, 1)) if isinstance(self.high, str) else self.high
        return d.integer(name, min(low, high), high)

    def __repr__(self) -> str:
        return f"integers({self.low!r}, {self.high!r})"


@dataclass(frozen=True)
class OptionSpec:
    values: tuple[Any, ...]

    def __call__(self, d: Choices, name: str) -> Any:
        return d.pick(name, self.values)

    def __repr__(self) -> str:
        return f"one_of({', '.join(map(repr, self.values))})"


PublicSpec = TensorSpec | FloatSpec | IntegerSpec | OptionSpec


def tensor(
    shape: str = "...",
    *,
    dtype: object = None,
    below: int | str | None = None,
    values: tuple[float | str, float | str] | None = None,
    grad: bool = True,
    masks: bool = False,
    holds: str | None = None,
    buffer: str | None = None,
) -> TensorSpec:
    """A tensor whose shape is a pattern such as `"... n 2*d"`.

    A name is one dimension, equal wherever it appears, and `...` is any number of them. The tensor
    has the case's float dtype unless `dtype` fixes one. `below`, a number or a dimension, makes it
    indices from 0. `values` is a range with both ends. `grad=False` leaves its gradient unchecked,
    and `masks=True` makes -inf an ordinary value in it. `holds` is "offsets", "distinct" or
    "probabilities", along the last axis. The tensors of one `buffer` are slices of its rows.
    """
    _check_pattern(shape)
    name = _dtype_name(dtype) if dtype is not None else None if below is None else "int64"
    holds = holds and known_word("value of holds", holds, _HOLDS)
    if dtype is None and holds in ("offsets", "distinct"):
        name = "int32" if holds == "offsets" else "int64"
    has_floats = name is None or is_float(name)
    this = f"tensor({shape!r})"
    if below is not None:
        if name not in INTEGER_DTYPES:
            raise InputError(f"{this} has below= but dtype {name}; use values=, or an integer type")
        if values is not None:
            raise InputError(f"{this} has both below= and values=; keep one")
        if not _is_length(below) or (isinstance(below, int) and below < 1):
            raise InputError(f"{this} has below={below!r}; give a positive int or a dimension")
    if masks and (not has_floats or values is not None):
        raise InputError(
            f"{this} has masks=True but cannot hold -inf; drop masks=, or else "
            + ("values=" if has_floats else "dtype=")
        )
    within = None if values is None else _value_range(this, values, name)
    if holds and not shape.replace("...", "").strip():
        raise InputError(f"{this} has holds= but may have no axis; name its last one")
    if holds == "probabilities" and (not has_floats or values or masks):
        raise InputError(f"{this} holds probabilities; give it a float dtype, and no values=")
    if holds in ("offsets", "distinct") and (name not in INTEGER_DTYPES or not (within or below)):
        raise InputError(f"{this} holds {holds}; give it an integer dtype and values=(0, 'total')")
    flags = bool(grad), bool(masks)
    return TensorSpec(" ".join(shape.split()), name, below, within, *flags, holds, buffer)


def floats(low: float, high: float) -> FloatSpec:
    """A Python float from `low` to `high`."""
    if not (_is_number(low) and _is_number(high) and -math.inf < low <= high < math.inf):
        raise InputError(f"floats({low!r}, {high!r}) is no range; give finite numbers, low first")
    return FloatSpec(float(low), float(high))


def integers(low: int | str, high: int | str) -> IntegerSpec:
    """A Python int from `low` to `high`, both included. A bound may be a dimension's name."""
    this = f"integers({low!r}, {high!r})"
    if not (_is_bound(low) and _is_bound(high)):
        raise InputError(f"{this} has a bad bound; give an int or the name of a dimension")
    if isinstance(high, int) and high < (low if isinstance(low, int) else 1):
        raise InputError(f"{this} is empty; give the lower bound first")
    return IntegerSpec(low, high)


def one_of(*values: object) -> OptionSpec:
    """One of the values, the simplest first: None, bools, numbers, strings, or tuples of those."""
    if not values:
        raise InputError("one_of() has nothing to choose from; give it at least one value")
    for value in values:
        if any(type(v) not in _PLAIN for v in (value if type(value) is tuple else (value,))):
            raise InputError(
                f"one_of cannot store {' '.join(repr(value).split())} with a case; pass None, "
                "bools, numbers, strings or flat tuples of those, each as its own argument"
            )
    return OptionSpec(values)


def _length(bound: int | str, d: Choices) -> int:
    return signature.length_of(bound, d) if isinstance(bound, str) else bound


def _is_number(value: object) -> bool:
    return isinstance(value, int | float | np.number) and not isinstance(value, bool)


def _is_bound(value: object) -> bool:
    return type(value) is int or (isinstance(value, str) and value.isidentifier())


def _is_length(value: object) -> bool:
    return type(value) is int or (isinstance(value, str) and bool(_BOUND.fullmatch(value)))


def _check_pattern(shape: object) -> None:
    way_out = 'write names, lengths and products between spaces, as in "... n 3 2*d"'
    if not isinstance(shape, str):
        raise InputError(f"shape {shape!r} is not a pattern; {way_out}")
    words = shape.split()
    for word in words:
        if word != "..." and not _LENGTH.fullmatch(word):
            raise InputError(f"shape {shape!r} has {word!r}, which is no dimension; {way_out}")
    if words.count("...") > 1:
        raise InputError(f"shape {shape!r} has '...' twice; name the dimensions of one of them")
    if len(words) - words.count("...") > MAX_RANK:
        raise InputError(f"shape {shape!r} has over {MAX_RANK} dimensions; merge some, as in 'a*b'")


def _dtype_name(dtype: object) -> str:
    text = str(getattr(dtype, "__name__", dtype))  # a class, such as bool or np.int32
    return (
        "int64"
        if dtype is int
        else parse_dtype(text, [t for t in DTYPES if t not in COMPLEX_DTYPES])
    )


def _value_range(this: str, values: Any, dtype: str | None) -> tuple[Any, Any]:
    problem = f"{this} has values={values!r}"
    if isinstance(values, tuple | list) and len(values) == 2 and str in map(type, values):
        if dtype not in INTEGER_DTYPES or not all(map(_is_length, values)):
            raise InputError(f"{problem}; only an integer's ends may be lengths, as in (1, 'n')")
        return values[0], values[1]
    pair = isinstance(values, tuple | list) and len(values) == 2 and all(map(_is_number, values))
    if not pair or not values[0] <= values[1] or math.inf in (values[0], -values[1]):
        raise InputError(f"{problem}, which is no range; write (low, high)")
    if dtype and DTYPES[dtype].kind in ("bool", "packed"):
        raise InputError(
            f"{problem} but is {'a mask' if dtype == 'bool' else 'packed'}; drop values="
        )
    low, high = map(float, values)
    if dtype not in INTEGER_DTYPES:
        if dtype and not np.isfinite(round_to(np.clip(0.0, low, high), FORMATS[dtype])):
            raise InputError(f"{problem}, none of which {dtype} holds; use a wider dtype")
        return low, high
    held = np.iinfo(dtype)
    least, most = max(held.min, -_MOST_INTEGER), min(held.max, _MOST_INTEGER)
    if not (least <= low and high <= most and low.is_integer() and high.is_integer()):
        raise InputError(f"{problem}; for {dtype} give whole numbers from {least} to {most}")
    return int(low), int(high)
