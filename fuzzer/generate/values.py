"""Fills a structure with values that are valid for its op, its dtypes and its layouts."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import count

import numpy as np

from fuzzer.generate.fills import ORDINARY_FILLS, WILD_FILLS, Request, gaussian, large_mean, masked
from fuzzer.generate.layouts import ALIASING
from fuzzer.generate.structure import LONG_AXIS, Structure
from fuzzer.model.case import ORDINARY, Case, Layout, Operand, is_buffer
from fuzzer.refs.formats import FORMATS
from fuzzer.refs.rounding import Array, round_to, spacing
from fuzzer.refs.signature import Range, Slot

_WILD_SHARE = 0.15  # any more, and edge findings would stand in front of errors
_LARGE_MEAN_SHARE = 0.2


@dataclass(frozen=True)
class Draft:
    """A case that still knows the choices it came from, so that it can be varied."""

    structure: Structure
    values: dict[str, Array]
    poison: int = 0
    earlier: tuple["Draft", ...] = ()

    @cached_property
    def case(self) -> Case:
        s = self.structure
        tensors = {
            name: Operand(
                str(slot.dtype),
                self.values[name],
                s.layouts[name],
                slot.grad,
                slot.masks,
                slot.as_scalar,
            )
            for name, slot in s.slots.items()
        }
        return Case(
            op=s.space.op.name,
            direction=s.space.direction,
            dtype=s.dtype,
            result_dtype=s.result_dtype,
            tensors=tensors,
            arguments=s.arguments,
            inplace=s.inplace,
            poison=self.poison,
            earlier=tuple(draft.case for draft in self.earlier),
            config=s.config,
        )


def filled(structure: Structure, seed: int) -> Iterator[Draft]:
    """Endless fills of one structure."""
    rng = np.random.default_rng(seed)
    arguments = structure.space.op.defaults | structure.arguments
    thresholds = tuple(v for v in arguments.values() if isinstance(v, float) and math.isfinite(v))
    for fill in count():
        # A long axis is too costly to leave this to chance: ones make every sum grow the fastest.
        ones = fill == 1 and any(
            max(s.shape, default=0) > LONG_AXIS for s in structure.slots.values()
        )
        wild = rng.random() < _WILD_SHARE
        # With many tensors, all harsh at once, every result is noise and proves nothing.
        calm = 0.4 if len(structure.slots) > 1 else 0
        values = {}
        with np.errstate(all="ignore"):
            for name, slot in structure.slots.items():
                if is_buffer(name) or 0 in slot.shape:
                    raw = np.zeros(slot.shape)
                elif slot.dtype in FORMATS and ones:
                    raw = np.ones(slot.shape)
                elif slot.dtype in FORMATS:
                    raw = _floats(structure, slot, rng, wild, calm, thresholds)
                else:
                    raw = _integers(slot, rng)
                values[name] = legal(raw, slot, structure.layouts[name])
        yield Draft(structure, values, int(rng.random() < 0.3))


def _floats(
    structure: Structure,
    slot: Slot,
    rng: np.random.Generator,
    wild: bool,
    calm: float,
    thresholds: tuple[float, ...],
) -> Array:
    fmt = FORMATS[structure.result_dtype if slot.as_scalar else str(slot.dtype)]
    fills = WILD_FILLS if wild else ORDINARY_FILLS
    fill = gaussian if rng.random() < calm else fills[int(rng.random() * len(fills))]
    if slot.centred and not wild and rng.random() < _LARGE_MEAN_SHARE:
        fill = large_mean
    values = fill(Request(rng, math.prod(slot.shape), fmt, slot.marks + thresholds))
    if slot.domain and rng.random() < 0.9:
        values = fold(values, slot.domain)
    if not wild:
        values = ordinary(values, fmt.largest)
    elif structure.space.direction == "backward" or slot.as_scalar:
        # There is no derivative at NaN or infinity, and torch refuses a scalar that overflows.
        values = np.nan_to_num(values).clip(-fmt.largest, fmt.largest)
    values = values.reshape(slot.shape)
    return masked(values, rng) if slot.masks and rng.random() < 0.2 else values


def _integers(slot: Slot, rng: np.random.Generator) -> Array:
    if slot.dtype == "bool":
        density = (0.5, 0.5, 0.1, 0.9, 0, 1)[rng.integers(6)]
        kept = masked(np.ones(slot.shape), rng) > 0
        return kept if rng.random() < 0.3 else np.asarray(rng.random(slot.shape) < density)
    reach = int(2 ** rng.uniform(1, 10))
    low, high = map(int, slot.within or (-reach, reach))
    values = rng.integers(low, high + 1, slot.shape)
    # Collisions and the ends of the range are where indexing goes wrong.
    return np.where(values % 2, high, low) if rng.random() < 0.2 else np.asarray(values)


def ordinary(values: Array, largest: float) -> Array:
    top = min(ORDINARY[1], largest)
    return np.asarray(np.minimum(np.maximum(values, -top), top) * (np.abs(values) >= ORDINARY[0]))


def fold(values: Array, bounds: Range) -> Array:
    """Maps the values that are outside the range into it, keeping their variety."""
    low, high = bounds
    if math.isfinite(high - low):
        inside = low + np.abs(values) % (high - low or 1)
    else:
        inside = low + np.abs(values) if math.isfinite(low) else high - np.abs(values)
    return np.where((values < low) | (values > high), inside, values)


@np.errstate(all="ignore")
def legal(values: Array, slot: Slot, layout: Layout) -> Array:
    """The nearest values that the slot can hold. Legal values stay as they are."""
    if slot.within:
        values = np.clip(fold(np.nan_to_num(values), slot.within), *slot.within)
    if slot.repair:
        values = slot.repair(values)
    if slot.dtype in FORMATS:
        fmt = FORMATS[slot.dtype]
        values = round_to(values, fmt)
        if slot.within:  # rounding may have stepped over a bound
            low, high = slot.within
            step = spacing(values, fmt) * ((values < low).astype(int) - (values > high))
            values = np.clip(values + step, -fmt.largest, fmt.largest)
        # One NaN only: widening and narrowing would change the payload of any other.
        values = np.where(np.isnan(values), np.nan, values)
    else:
        values = np.asarray(values).astype(bool if slot.dtype == "bool" else np.int64)
    if layout.kind in ALIASING and values.size:
        storage = np.empty(layout.span(slot.shape), values.dtype)
        strides = [stride * values.itemsize for stride in layout.strides]
        view: Array = np.ndarray(slot.shape, values.dtype, storage, 0, strides)
        view[...] = values
        values = view.copy()
    return values
