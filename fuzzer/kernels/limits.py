"""Reads the limits that a kernel's author states. docs/python.md describes each."""

import json
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Integral, Real
from typing import Any, TypedDict

from fuzzer.model.case import GRAD_OUTPUT, OUT
from fuzzer.model.contract import PRECISIONS, PrecisionContract
from fuzzer.model.limits import EVERY, LAYOUTS, Limits, SizeLimit
from fuzzer.refs.calls import make_call, tensor_parameters
from fuzzer.refs.choices import MAX_RANK, MAX_SIZE, Choices, replaying
from fuzzer.refs.dtypes import ANY_CASE_DTYPE, parse_dtype
from fuzzer.refs.errors import InputError, unknown
from fuzzer.refs.ops import Op

Counts = int | tuple[int, int] | Iterable[int]
Bounds = tuple[float, float]

AXIS = re.compile(r"([\w.]+?)(?:\.shape)?\[\s*(-?\d+)\s*\]")


class Stated(TypedDict, total=False):
    dtypes: Any
    rank: Counts | Mapping[str, Counts]
    fixed: Mapping[str, Any]
    sizes: Counts | Mapping[Any, Counts | str]
    multiple_of: int | Mapping[Any, int]
    empty: bool
    broadcast: bool
    layout: str | Mapping[str, str]
    values: Bounds | Mapping[str, Bounds]
    gradients: str | Sequence[str]
    mutates: str | Sequence[str]
    fills: str | Sequence[str]
    backward: Callable[..., Any]
    arrays: Any
    configs: Mapping[str, Sequence[Any]] | Sequence[Any]
    forms: str | Sequence[str]
    precision: str
    flush_to_zero: bool
    ulps: float
    accumulator_bits: int
    default_stream: bool


def refuse_strangers(stated: Mapping[str, Any], others: Iterable[str] = ()) -> None:
    for name in stated:
        if name not in Stated.__annotations__:
            guess = ['layout="contiguous"'] if name.startswith("contig") else []
            known = [*guess, *Stated.__annotations__, *others]
            raise unknown("option", name, known, f"use {guess[0]}" if guess else "")


def words(value: Any) -> tuple[str, ...]:
    """From one name, several in a string, or a list."""
    items = value if isinstance(value, list | tuple | set | frozenset) else [value]
    return tuple(word for item in items for word in re.split(r"[,\s]+", str(item)) if word)


def read_dtypes(value: Any) -> tuple[str, ...]:
    items = value if isinstance(value, list | tuple | set | frozenset) else [value]
    chosen = {
        parse_dtype(word, ANY_CASE_DTYPE)
        for word in words([getattr(i, "__name__", i) for i in items])
    }
    if not chosen:
        raise InputError("dtypes names nothing; leave it out to test the usual ones")
    return tuple(dtype for dtype in ANY_CASE_DTYPE if dtype in chosen)


def read_contract(stated: Stated) -> PrecisionContract:
    precision, ulps = stated.get("precision"), stated.get("ulps")
    if precision is not None:
        typed = str(precision).strip().lower()
        try:
            precision = typed if typed in PRECISIONS else parse_dtype(typed)
        except InputError:
            raise unknown("precision", typed, PRECISIONS) from None
        if precision not in PRECISIONS:
            raise unknown("precision", typed, PRECISIONS)
    if ulps is not None and not (isinstance(ulps, Real) and 0.5 <= ulps < math.inf):
        raise InputError(f"ulps={ulps!r} cannot be met; correct rounding is ulps=0.5")
    if (bits := stated.get("accumulator_bits", 24)) not in range(8, 25):
        raise InputError(
            f"accumulator_bits={bits!r} is no significand; give 8 to 24, as 14 for fp8"
        )
    return PrecisionContract(precision, bool(stated.get("flush_to_zero")), ulps, int(bits) % 24)


class Reader:
    """Knows a tensor by the op's name for it, and by the kernel's."""

    def __init__(self, op: Op, own_names: Mapping[str, str]) -> None:
        self._op, self._tensors = op, list(tensor_parameters(op))
        self._meant = {own: name for name, own in own_names.items() if own not in op.parameters}

    def limits(self, stated: Stated) -> Limits:
        first, gradients = self._tensors[0], stated.get("gradients")
        ranks = self._by_tensor(stated.get("rank"), first, *self._op.parameters)
        layouts = self._by_tensor(stated.get("layout"), EVERY, GRAD_OUTPUT, OUT)
        values = self._by_tensor(stated.get("values"), EVERY, GRAD_OUTPUT)
        return Limits(
            dtypes=() if stated.get("dtypes") is None else read_dtypes(stated["dtypes"]),
            ranks={name: _counts("rank", value, MAX_RANK) for name, value in ranks.items()},
            fixed=dict(self._fixed(*item) for item in _mapping("fixed", stated.get("fixed"))),
            sizes=tuple(self._sizes(stated)),
            empty=bool(stated.get("empty", True)),
            broadcast=bool(stated.get("broadcast", True)),
            layouts={name: _layout(value) for name, value in layouts.items()},
            values={name: _bounds(value) for name, value in values.items()},
            gradients=None if gradients is None else self.tensors(gradients),
        )

    def tensors(self, names: Any, *others: str) -> tuple[str, ...]:
        return tuple(self._tensor(name, *others) for name in words(names))

    def _tensor(self, name: str, *others: str) -> str:
        known = list(dict.fromkeys((*self._tensors, *others)))
        if (meant := self._meant.get(name, name)) not in known:
            raise unknown(f"tensor of {self._op.name}:", str(name), known)
        return meant

    def _by_tensor(self, value: Any, default: str, *others: str) -> dict[str, Any]:
        if not isinstance(value, Mapping):
            return {} if value is None else {default: value}
        return {self._tensor(name, default, *others): v for name, v in value.items()}

    def _fixed(self, name: str, value: Any) -> tuple[str, Any]:
        if (meant := self._meant.get(name, name)) not in self._op.parameters:
            raise unknown(f"argument of {self._op.name}:", str(name), self._op.parameters)
        if meant in self._tensors and (value is not None or meant not in self._op.defaults):
            raise InputError(f"{name} is a tensor, and cannot be fixed; limit its values= instead")
        try:
            json.dumps(value)
        except TypeError:
            raise InputError(f"fixed {name}={value!r} is no plain number, text or tuple") from None
        return meant, tuple(value) if isinstance(value, list) else value

    def _sizes(self, stated: Stated) -> Iterable[SizeLimit]:
        allowed: dict[tuple[str, int | None], Sequence[int]] = {}
        for key, value in self._by_axis(stated.get("sizes")):
            allowed[key] = _counts("sizes", value, MAX_SIZE)
        for key, step in self._by_axis(stated.get("multiple_of")):
            if not isinstance(step, Integral) or not 0 < int(step) <= MAX_SIZE:
                raise InputError(f"multiple_of has {step!r} where a whole number above 0 belongs")
            allowed[key] = _multiples(allowed.get(key, range(1, MAX_SIZE + 1)), int(step))
        return (SizeLimit(*key, values) for key, values in allowed.items())

    def _by_axis(self, value: Any) -> Iterable[tuple[tuple[str, int | None], Any]]:
        if not isinstance(value, Mapping):
            return [] if value is None else [((EVERY, None), value)]
        return ((self._axis(key), allowed) for key, allowed in value.items())

    def _axis(self, key: Any) -> tuple[str, int | None]:
        if isinstance(key, int):
            return self._tensors[0], key
        if match := AXIS.fullmatch(str(key).strip()):
            return self._tensor(match[1]), int(match[2])
        d = Choices(replaying({}))
        make_call(self._op, d, "float32", always=self._op.parameters)
        named = [n for n, choice in d.asked.items() if choice.kind == "size" and n.isidentifier()]
        if key not in (*named, EVERY):
            raise unknown("dimension", str(key), [*named, f"{self._tensors[0]}[-1]"])
        return key, None


def _mapping(option: str, value: Any) -> Iterable[tuple[str, Any]]:
    if not isinstance(value, Mapping | None):
        raise InputError(f'{option}={value!r} is no dict; write it like {option}={{"dim": -1}}')
    return (value or {}).items()


def _counts(option: str, value: Any, most: int) -> Sequence[int]:
    """A pair is both ends of a range; a list is the numbers in it."""
    numbers = [value] if isinstance(value, Integral) else value
    if isinstance(numbers, range) and numbers.step > 0:
        allowed: Sequence[int] = range(numbers.start, min(numbers.stop, most + 1), numbers.step)
    elif not isinstance(numbers, list | tuple | set) or not all(
        isinstance(n, Integral) for n in numbers
    ):
        allowed = ()
    elif isinstance(numbers, tuple) and len(numbers) == 2:
        allowed = range(numbers[0], min(numbers[1], most) + 1)
    else:
        allowed = tuple(sorted(int(n) for n in set(numbers) if n <= most))
    if not allowed or allowed[0] < 0:
        raise InputError(
            f"{option} has {value!r}, which allows nothing from 0 to {most}; "
            "give a whole number, (least, most), a list or a range"
        )
    return allowed


def _multiples(allowed: Sequence[int], step: int) -> Sequence[int]:
    if isinstance(allowed, range):
        first = next((n for n in allowed[:step] if n % step == 0), allowed.stop)
        kept: Sequence[int] = range(first, allowed.stop, math.lcm(allowed.step, step))
    else:
        kept = tuple(n for n in allowed if n % step == 0)
    if not kept:
        raise InputError(f"none of the stated sizes is a multiple of {step}; widen one of the two")
    return kept


def _layout(value: Any) -> str:
    if (word := re.sub(r"[\s-]+", "_", str(value).strip().lower())) not in LAYOUTS:
        raise unknown("layout", str(value), LAYOUTS)
    return word


def _bounds(value: Any) -> Bounds:
    is_pair = isinstance(value, tuple | list) and len(value) == 2
    if not (is_pair and all(isinstance(v, Real) for v in value) and value[0] <= value[1]):
        raise InputError(f"values has {value!r}; write (least, most), as in values=(-10, 10)")
    return float(value[0]), float(value[1])
