"""Ways of changing one thing about a draft. Each gives a valid draft."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import lru_cache

import numpy as np

from fuzzer.generate.draw import fits
from fuzzer.generate.layouts import WRITABLE
from fuzzer.generate.structure import DTYPE, FORM, THREAD_CHOICE, Space, Structure, build
from fuzzer.generate.values import Draft, legal
from fuzzer.model.case import is_buffer
from fuzzer.model.limits import Limits
from fuzzer.refs.choices import replaying
from fuzzer.refs.dtypes import DTYPES, is_float
from fuzzer.refs.errors import Undefined
from fuzzer.refs.formats import FORMATS
from fuzzer.refs.rounding import Array

LARGE_VALUE = 32
BLOCKS = (16, 64, 1024)  # a kernel with a bug in its tail is right on one of these lengths


def revise(draft: Draft, changes: Mapping[str, int], keep_end: bool = False) -> Draft:
    """Makes other choices, and carries the values over. Past a limit, nothing changes."""
    old = draft.structure
    try:
        d, call = old.space.draw_call(replaying(old.made | dict(changes)))
        if not fits(old.space, d, call):
            return draft
        structure = build(old.space, d, call)
    except Undefined:
        return draft
    # An earlier call follows wherever it agreed with this one: that may be why it matters.
    earlier = tuple(
        revise(e, {n: v for n, v in changes.items() if e.structure.made.get(n) == old.made.get(n)})
        for e in draft.earlier
    )
    return replace(replant(draft, structure, keep_end), earlier=earlier)


def replant(draft: Draft, structure: Structure, keep_end: bool = False) -> Draft:
    """The draft's values in another structure: cut or repeated to fit."""
    if DTYPES[structure.dtype].kind != DTYPES[draft.structure.dtype].kind:
        return draft  # that would be another op's code
    defaults = structure.space.op.defaults
    before, after = defaults | draft.structure.arguments, defaults | structure.arguments
    values = {}
    for name, meta in structure.metas.items():
        old = draft.values.get(name)
        new = (
            _benign(name, meta.shape)
            if old is None or not old.size
            else _resize(old, meta.shape, keep_end)
        )
        if is_float(meta.dtype):
            for argument, was in before.items():
                # A value that sat on a threshold moves with it.
                now = after.get(argument)
                if isinstance(was, float) and isinstance(now, float) and was != now:
                    new = np.where(np.abs(new) == abs(was), np.sign(new) * np.sign(was) * now, new)
        values[name] = _held(new, structure, name)
    return replace(draft, structure=structure, values=values)


def _held(values: Array, structure: Structure, name: str) -> Array:
    """Legal for the tensor, without turning a number into an infinity."""
    meta = structure.metas[name]
    if is_float(meta.dtype):
        top = FORMATS[str(meta.dtype)].largest
        values = np.where(np.isfinite(values), np.clip(values, -top, top), values)
    return legal(values, meta, structure.layouts[name])


def _resize(values: Array, shape: tuple[int, ...], keep_end: bool) -> Array:
    if values.size == math.prod(shape):
        return values.reshape(shape)
    end = -1 if keep_end else 0
    values = values[(end,) * max(values.ndim - len(shape), 0) + (...,)]
    values = values.reshape((1,) * (len(shape) - values.ndim) + values.shape)
    ranges = (np.arange(-n, 0) if keep_end else np.arange(n) for n in shape)
    return np.asarray(values[np.ix_(*(r % n for r, n in zip(ranges, values.shape, strict=True)))])


def with_values(draft: Draft, changed: Mapping[str, Array]) -> Draft:
    s = draft.structure
    new = {
        name: _held(np.broadcast_to(v, s.metas[name].shape), s, name) for name, v in changed.items()
    }
    return replace(draft, values=draft.values | new)


def float_names(draft: Draft) -> list[str]:
    return [
        n for n, meta in draft.structure.metas.items() if is_float(meta.dtype) and not is_buffer(n)
    ]


def exact_names(draft: Draft) -> list[str]:
    """The inputs that hold no real floats."""
    floats = float_names(draft)
    return [name for name in draft.structure.metas if name not in floats and not is_buffer(name)]


def map_values(
    draft: Draft, change: Callable[[str, Array], Array], names: Iterable[str] | None = None
) -> Draft:
    chosen = float_names(draft) if names is None else names
    with np.errstate(all="ignore"):
        return with_values(draft, {name: change(name, draft.values[name]) for name in chosen})


def scaled(draft: Draft, factor: float, names: Iterable[str] | None = None) -> Draft:
    return map_values(draft, lambda _, values: values * factor, names)


def peak_of(draft: Draft, name: str) -> float:
    values = draft.values[name]
    return float(np.abs(values).max(initial=0, where=np.isfinite(values)))


def near_one(draft: Draft, names: Iterable[str]) -> Draft:
    """Those tensors, each scaled so that its largest magnitude is 1."""
    return map_values(draft, lambda name, values: values / (peak_of(draft, name) or 1), names)


@lru_cache(maxsize=64)
def _benign_pattern(name: str) -> Array:
    rng = np.random.default_rng(list(name.encode()))
    # A prime length, so that the pattern lines up with no block and no row.
    return np.asarray(rng.uniform(0.3, 1.9, 1009) * rng.choice([-1, 1], 1009))


def _benign(name: str, shape: tuple[int, ...]) -> Array:
    return np.resize(_benign_pattern(name), shape)


def benign(draft: Draft, names: Iterable[str] | None = None) -> Draft:
    """Unremarkable values near 1, of both signs and with full significands."""

    def change(name: str, values: Array) -> Array:
        new, domain = _benign(name, values.shape), draft.structure.metas[name].domain
        if domain and math.isfinite(domain[1] - domain[0]):
            return np.asarray(domain[0] + (domain[1] - domain[0]) * (new + 2) / 4)
        if domain:
            return domain[0] + np.abs(new) if math.isfinite(domain[0]) else domain[1] - np.abs(new)
        return new

    return map_values(draft, change, names)


def without(draft: Draft, unwanted: Callable[[str, Array], Array]) -> Draft:
    """Benign values wherever `unwanted` is true."""
    mild = benign(draft).values
    return map_values(draft, lambda name, v: np.where(unwanted(name, v), mild[name], v))


def made_ordinary(draft: Draft) -> Draft:
    return without(draft, lambda name, _: draft.case.tensors[name].unusual())


def strided_names(draft: Draft) -> list[str]:
    return [n for n, layout in draft.structure.layouts.items() if layout.kind != "contiguous"]


def contiguous(draft: Draft, names: Iterable[str] | None = None) -> Draft:
    chosen = draft.structure.metas if names is None else names
    return revise(draft, {f"{name}.layout": 0 for name in chosen})


def on_one_thread(draft: Draft) -> Draft:
    return revise(draft, {THREAD_CHOICE: 0})


def without_unread_nan(draft: Draft, names: Iterable[str] | None = None) -> Draft:
    return replace(draft, unread=frozenset() if names is None else draft.unread.difference(names))


def plain_call(draft: Draft) -> Draft:
    return revise(draft, {FORM: 0})


def in_dtype(draft: Draft, dtype: str) -> Draft:
    return revise(draft, {DTYPE: draft.structure.space.dtypes.index(dtype)})


def in_other_dtypes(draft: Draft) -> list[Draft]:
    structure = draft.structure
    others = (
        in_dtype(draft, dtype) for dtype in structure.space.dtypes if dtype != structure.dtype
    )
    return [other for other in others if other.structure.dtype != structure.dtype]


def forward_only(draft: Draft) -> Draft:
    return _moved(draft, replace(draft.structure.space, direction="forward"))


def under_limits(draft: Draft, limits: Limits) -> Draft:
    space = draft.structure.space
    return _moved(draft, replace(space, kernel=replace(space.kernel, limits=limits)))


def _moved(draft: Draft, space: Space) -> Draft:
    try:
        return replant(draft, build(space, *space.draw_call(replaying(draft.structure.made))))
    except Undefined:
        return draft


def padded(draft: Draft) -> Draft:
    names = draft.structure.metas
    kind = WRITABLE.index("padded")
    return revise(
        draft, {f"{n}.{k}": v for n in names for k, v in (("layout", kind), ("twist", 0))}
    )


def changed_axes(draft: Draft, other: Draft) -> dict[str, int]:
    """For each tensor whose shape differs, the first axis that does, counted from the end."""
    axes: dict[str, int] = {}
    for name, meta in draft.structure.metas.items():
        pairs = zip(meta.shape, other.structure.metas.get(name, meta).shape, strict=False)
        for axis, (before, after) in enumerate(pairs):
            if before != after:
                axes.setdefault(name, axis - meta.ndim)
    return axes


def in_powers_of_two(draft: Draft, rounding: Callable[[float], int]) -> Draft:
    return revise(draft, {n: v and 2 ** rounding(math.log2(v)) for n, v in sizes_of(draft).items()})


def small(draft: Draft) -> Draft:
    return revise(draft, {name: min(size, 3) for name, size in sizes_of(draft).items()})


def sizes_of(draft: Draft) -> dict[str, int]:
    s = draft.structure
    return {name: s.made[name] for name, choice in s.asked.items() if choice.kind == "size"}
