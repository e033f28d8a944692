"""Fills a structure with values that are valid for its op, its dtypes and its layouts."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from fuzzer.generate.fills import ORDINARY_FILLS, WILD_FILLS, Request, gaussian, large_mean, masked
from fuzzer.generate.layouts import ALIASING
from fuzzer.generate.planned_fills import PLAIN, Patterns, as_given
from fuzzer.generate.structure import LONG_AXIS, Structure
from fuzzer.generate.variant_values import variant_values
from fuzzer.model.case import ORDINARY, Case, Layout, Operand, is_buffer
from fuzzer.oracle.unread import unread, with_values
from fuzzer.refs.dtypes import DTYPES, is_code, is_float
from fuzzer.refs.formats import FORMATS, Format
from fuzzer.refs.ops import Composite
from fuzzer.refs.rounding import Array, held_by, round_to, spacing
from fuzzer.refs.signature import Range, TensorMeta

_WILD_SHARE = 0.15  # any more, and edge findings would stand in front of errors
_LATE_FROM = 8  # fills: the later ones of a composite op are seldom wild, which is slow to judge
_LARGE_MEAN_SHARE = 0.2
_PERIOD = 8191  # a prime, so that it lines up with no row and no block


@dataclass(frozen=True)
class Draft:
    """A case that still knows the choices it came from, so that it can be varied."""

    structure: Structure
    values: dict[str, Array]
    poison: int = 0
    earlier: tuple["Draft", ...] = ()
    unread: frozenset[str] = frozenset()  # tensors with NaN wherever the reference does not read

    @cached_property
    def case(self) -> Case:
        nans = {n: np.where(mask, np.nan, self.values[n]) for n, mask in self.unread_masks.items()}
        return with_values(self._plain_case, nans) if nans else self._plain_case

    @cached_property
    def unread_masks(self) -> dict[str, Array]:
        """Not where the values have a declared range, nor where elements share their memory."""
        if not (self.unread and self._plain_case.is_ordinary):
            return {}
        s = self.structure
        return {
            name: mask
            for name, mask in unread(s.space.op, self._plain_case).items()
            if name in self.unread
            and not (s.metas[name].within or s.layouts[name].kind in ALIASING)
        }

    @cached_property
    def _plain_case(self) -> Case:
        s = self.structure
        tensors = {
            name: Operand(
                str(meta.dtype),
                self.values[name],
                s.layouts[name],
                meta.grad,
                meta.masks,
                meta.as_scalar,
            )
            for name, meta in s.metas.items()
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


@dataclass(frozen=True)
class Fills:
    """Several cases of one structure. Each array has a leading axis that counts them."""

    structure: Structure
    values: dict[str, Array]
    poisons: list[int]

    def __len__(self) -> int:
        return len(self.poisons)

    def __getitem__(self, index: int) -> Draft:
        values = {name: stack[index, ...] for name, stack in self.values.items()}
        return Draft(self.structure, values, self.poisons[index])


class Filler:
    """The fills of one structure and seed. They are the same however many are taken at a time."""

    def __init__(self, structure: Structure, seed: int, patterns: Patterns = ()) -> None:
        """The first fills follow `patterns`, and the others are random."""
        self._patterns = iter(patterns)
        self._is_composite = isinstance(structure.space.op.facts, Composite)
        self._structure, self._rng, self._taken = structure, np.random.default_rng(seed), 0
        arguments = (structure.space.op.defaults | structure.arguments).values()
        self._thresholds = tuple(v for v in arguments if isinstance(v, float) and math.isfinite(v))
        self._is_long = any(max(s.shape, default=0) > LONG_AXIS for s in structure.metas.values())
        # With many tensors, all harsh at once, every result is noise and proves nothing.
        self._calm = 0.4 if len(structure.metas) > 1 else 0

    @np.errstate(all="ignore")
    def take(self, count: int) -> Fills:
        structure, rng = self._structure, self._rng
        if not is_float(structure.dtype):
            return self._take_variant(count)
        raw = {name: np.zeros((count, *meta.shape)) for name, meta in structure.metas.items()}
        drawn = [
            (name, meta, raw[name].reshape(count, -1), self._format(meta))
            for name, meta in structure.metas.items()
            if not is_buffer(name) and 0 not in meta.shape
        ]
        wild, poisons, masks = np.zeros((count, 1), bool), [], []
        for i in range(count):
            pattern = next(self._patterns, None)
            is_late = self._is_composite and self._taken + i >= _LATE_FROM
            wild[i] = is_wild = not pattern and rng.random() < _WILD_SHARE / (1 + 2 * is_late)
            for name, meta, rows, fmt in drawn:
                if pattern is as_given and meta.example is not None:
                    rows[i], wild[i] = np.resize(meta.example, rows.shape[1]), True
                elif meta.around:
                    rows[i] = meta.around(np.asarray(rng.standard_normal(meta.shape))).ravel()
                elif not fmt:
                    rows[i] = _integers(meta, rng).ravel()
                elif pattern:
                    normal = np.asarray(rng.standard_normal(meta.shape))
                    rows[i] = _inside(pattern(name, normal), meta).ravel()
                    wild[i] |= not np.isfinite(rows[i]).all()
                # Too costly on a long axis to leave to chance: ones make a sum grow the fastest.
                elif self._is_long and self._taken + i == 1:
                    rows[i] = 1
                else:
                    rows[i] = self._floats(meta, rows.shape[1], fmt, is_wild)
                    if meta.masks and rng.random() < 0.2:
                        masks.append((rows[i], masked(np.zeros(meta.shape), rng).ravel() < 0))
            poisons.append(int(rng.random() < 0.3))
        self._taken += count
        for _, meta, rows, fmt in drawn:
            if fmt:
                self._tame(rows, wild[:, 0], meta, fmt)
        for row, mask in masks:
            row[mask] = -np.inf
        values = {
            name: all_legal(raw[name], meta, structure.layouts[name])
            for name, meta in structure.metas.items()
        }
        return Fills(structure, values, poisons)

    def _take_variant(self, count: int) -> Fills:
        structure, rng, every = self._structure, self._rng, []
        for _ in range(count):
            turn = self._taken if next(self._patterns, None) else 2
            every.append(
                {
                    name: variant_values(meta, rng, turn)
                    if meta.dtype == structure.dtype and not meta.within
                    else _integers(meta, rng)
                    for name, meta in structure.metas.items()
                }
            )
            self._taken += 1
        values = {
            name: all_legal(np.stack([own[name] for own in every]), meta, structure.layouts[name])
            for name, meta in structure.metas.items()
        }
        return Fills(
            structure, values, [i % 3 // 2 for i in range(self._taken - count, self._taken)]
        )

    def _format(self, meta: TensorMeta) -> Format | None:
        return FORMATS.get(self._structure.result_dtype if meta.as_scalar else str(meta.dtype))

    def _floats(self, meta: TensorMeta, size: int, fmt: Format, wild: bool) -> Array:
        rng, fills = self._rng, WILD_FILLS if wild else ORDINARY_FILLS
        fill = gaussian if rng.random() < self._calm else fills[int(rng.random() * len(fills))]
        if meta.centred and not wild and rng.random() < _LARGE_MEAN_SHARE:
            fill = large_mean
        values = fill(Request(rng, size, fmt, meta.marks + self._thresholds))
        return fold(values, meta.domain) if meta.domain and rng.random() < 0.9 else values

    def _tame(self, rows: Array, wild: Array, meta: TensorMeta, fmt: Format) -> None:
        kept = rows[wild]
        # There is no derivative at NaN or infinity, and torch refuses a scalar that overflows.
        if kept.size and (self._structure.space.direction == "backward" or meta.as_scalar):
            kept = np.nan_to_num(kept).clip(-fmt.largest, fmt.largest)
        rows[...] = ordinary(rows, fmt.largest)
        rows[wild] = kept


def _inside(values: Array, meta: TensorMeta) -> Array:
    """A value that is out of range by its sign alone keeps its size."""
    low, high = meta.domain or meta.within or (-math.inf, math.inf)
    is_mirrored = ((values < low) | (values > high)) & (-values >= low) & (-values <= high)
    mirrored = np.where(is_mirrored, -values, values)
    return fold(mirrored, meta.domain) if meta.domain else mirrored


def blank(structure: Structure) -> Draft:
    """For its shapes alone. It takes no memory."""
    return Draft(structure, {n: np.broadcast_to(0.0, s.shape) for n, s in structure.metas.items()})


def period_of(structure: Structure, name: str, seed: tuple[int, ...]) -> Array:
    """Plain values that a large tensor repeats, so that a device can fill it by itself.

    One whose values depend on each other gets all its own.
    """
    meta, facts = structure.metas[name], structure.space.op.facts
    is_exact = isinstance(facts, Composite) and facts.exact_on_integers
    pattern = np.random.default_rng(seed).integers(4 if is_exact else 3)
    rng, flat = np.random.default_rng([*seed, *name.encode()]), replace(meta, shape=(_PERIOD,))
    if meta.around:
        return legal(
            meta.around(rng.standard_normal(meta.shape)), meta, structure.layouts[name]
        ).ravel()
    if is_float(meta.dtype):
        normal = rng.standard_normal(_PERIOD)
        values = _inside((normal, normal, normal / 4, np.rint(normal).clip(-1, 1))[pattern], meta)
    else:
        values = _integers(flat, rng)
    if meta.repair or meta.as_scalar:
        return legal(np.resize(values, meta.shape), meta, structure.layouts[name]).reshape(-1)
    return legal(values, flat, Layout("contiguous", (1,)))


def with_unread_nan(structure: Structure, seed: int) -> Draft:
    return replace(Filler(structure, seed, PLAIN).take(1)[0], unread=frozenset(structure.metas))


def filled(structure: Structure, seed: int, patterns: Patterns = ()) -> Iterator[Draft]:
    """Endless fills of one structure."""
    filler = Filler(structure, seed, patterns)
    while True:
        yield filler.take(1)[0]


def _integers(meta: TensorMeta, rng: np.random.Generator) -> Array:
    if meta.dtype == "bool":
        density = (0.5, 0.5, 0.1, 0.9, 0, 1)[rng.integers(6)]
        kept = masked(np.ones(meta.shape), rng) > 0
        return kept if rng.random() < 0.3 else np.asarray(rng.random(meta.shape) < density)
    reach = int(2 ** rng.uniform(1, 10))
    is_byte = DTYPES[str(meta.dtype)].bits == 8
    low, high = map(
        int, meta.within or (DTYPES[str(meta.dtype)].bounds if is_byte else (-reach, reach))
    )
    values = rng.integers(low, high + 1, meta.shape)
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


def legal(values: Array, meta: TensorMeta, layout: Layout) -> Array:
    """The nearest values that the tensor can hold. Legal values stay as they are."""
    return all_legal(np.asarray(values)[None], meta, layout)[0, ...]


@np.errstate(all="ignore")
def all_legal(values: Array, meta: TensorMeta, layout: Layout) -> Array:
    """The same for each case along the leading axis."""
    if meta.within:
        values = np.clip(fold(np.nan_to_num(values), meta.within), *meta.within)
    if not is_float(meta.dtype):
        values = held_by(values, str(meta.dtype))
    if meta.repair:
        values = np.stack([meta.repair(values[i, ...]) for i in range(len(values))])
    if is_float(meta.dtype):
        fmt = FORMATS[str(meta.dtype)]
        if is_code(meta.dtype):  # a quantizer saturates
            values = np.clip(values, -fmt.largest, fmt.largest)
        values = round_to(values, fmt)
        if meta.within:  # rounding may have stepped over a bound
            low, high = meta.within
            step = spacing(values, fmt) * ((values < low).astype(int) - (values > high))
            values = np.clip(values + step, -fmt.largest, fmt.largest)
        # One NaN only: widening and narrowing would change the payload of any other.
        values = np.where(np.isnan(values), np.nan, values)
    else:
        values = held_by(values, str(meta.dtype))
    if layout.kind in ALIASING and values.size:
        storage = np.empty((len(values), layout.span(meta.shape)), values.dtype)
        strides = [stride * values.itemsize for stride in (storage.shape[1], *layout.strides)]
        view: Array = np.ndarray(values.shape, values.dtype, storage, 0, strides)
        view[...] = values
        values = view.copy()
    return values
