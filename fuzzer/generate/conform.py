"""Moves a drawn call inside a kernel's limits, without the op's declaration knowing of them.

An op builds its shapes from named choices in any way it likes. So which choice sets an axis, and
by how much, is found by trying: plans are cheap.
"""

import math
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from fuzzer.generate.layouts import make_layout
from fuzzer.model.case import Layout
from fuzzer.model.limits import EVERY, Limits, SizeLimit, layout_is
from fuzzer.refs.calls import Call, lack_of_room
from fuzzer.refs.choices import MAX_RANK, MAX_SIZE, Choice, Choices, Source
from fuzzer.refs.dtypes import is_code, is_float
from fuzzer.refs.errors import Undefined
from fuzzer.refs.signature import TensorMeta

Drawn = tuple[Choices, Call]

_NEAREST = 8  # allowed lengths to try: an axis that is twice a choice can take only even ones


@dataclass(frozen=True)
class _Misfit:
    """A rank, or the length of an axis, that is not allowed."""

    subject: str
    axis: int | None  # None for a rank, and for a dimension's name
    allowed: Sequence[int]
    is_rank: bool = False
    is_binding: bool = True  # if not, a fixed argument overrules what was drawn

    def measure(self, drawn: Drawn) -> int | None:
        extent = _extent(drawn[1], self.subject)
        if extent is None:
            return (
                None if self.is_rank or self.axis is not None else drawn[0].made.get(self.subject)
            )
        if self.axis is None:
            return len(extent)
        return extent[self.axis] if -len(extent) <= self.axis < len(extent) else None

    def distance(self, drawn: Drawn) -> int:
        if (value := self.measure(drawn)) is None or value in self.allowed:
            return 0
        return min(abs(value - rank) for rank in self.allowed) if self.is_rank else 1


@dataclass(frozen=True)
class _NoRoom:
    """A fixed argument, such as an axis or a count, that these tensors are too small for."""

    subject: str
    value: Any
    is_binding: bool = True

    def distance(self, drawn: Drawn) -> int:
        return lack_of_room(drawn[0], self.subject, self.value)

    def remedies(self, drawn: Drawn) -> Iterator[dict[str, int]]:
        d, lack = drawn[0], self.distance(drawn)
        for name, choice in reversed(d.asked.items()):
            if choice.kind == "size" and lack <= MAX_SIZE:
                yield from ({name: d.made[name] + way * lack} for way in (1, -1))
        yield from ({name: d.made[name] + 1} for name, c in d.asked.items() if c.kind == "rank")


def conform(call_from: Callable[[Source], Drawn], source: Source, limits: Limits) -> Drawn:
    """The nearest plan that keeps the limits, or one for `require_limits` to refuse."""
    if not limits.bind_shapes:
        return call_from(source)
    pins: dict[str, int] = {}

    def redraw(changes: dict[str, int]) -> Drawn:
        def pinned(name: str, choice: Choice) -> int:
            if not limits.broadcast and name.endswith(".broadcast"):
                return 0
            value = changes.get(name, pins.get(name))
            value = source(name, choice) if value is None else choice.clamp(value)
            return choice.clamp(value or 1) if choice.kind == "size" and not limits.empty else value

        return call_from(pinned)

    drawn, hopeless = redraw({}), set()
    for _ in range(8 * MAX_RANK):
        misfit = next((m for m in _misfits(drawn, limits) if m not in hopeless), None)
        if misfit is None:
            break
        remedies = (
            misfit.remedies(drawn)
            if isinstance(misfit, _NoRoom)
            else _remedies(misfit, drawn, redraw, pins)
        )
        for changes in remedies:
            if misfit.distance(trial := redraw(changes)) < misfit.distance(drawn):
                drawn = trial
                pins |= changes
                break
        else:
            hopeless.add(misfit)
    return drawn


def require_limits(d: Choices, call: Call, limits: Limits) -> None:
    if not limits.bind_shapes:
        return
    empty = not limits.empty and any(0 in meta.shape for meta in call.metas.values())
    if empty or any(misfit.is_binding for misfit in _misfits((d, call), limits)):
        raise Undefined("the call is outside the kernel's limits")


def _extent(call: Call, name: str) -> tuple[int, ...] | None:
    """A tensor's shape. An argument of whole numbers counts as one too: many are."""
    if name in call.metas:
        return call.metas[name].shape
    return _as_shape(call.overruled.get(name, call.arguments.get(name)))


def _as_shape(value: Any) -> tuple[int, ...] | None:
    items = value if isinstance(value, tuple) else (value,)
    return items if all(type(item) is int and item > 0 for item in items) else None


def _misfits(drawn: Drawn, limits: Limits) -> Iterator[_Misfit | _NoRoom]:
    """Ranks first, since they decide which axis is which."""
    rules: list[_Misfit | _NoRoom] = []
    rules += [_Misfit(name, None, ranks, True) for name, ranks in limits.ranks.items()]
    for size in limits.sizes:
        if size.axis is not None:
            least = size.axis + 1 if size.axis >= 0 else -size.axis
            rules.append(_Misfit(size.subject, None, range(least, MAX_RANK + 2), True))
    for name, value in limits.fixed.items():
        if name in limits.bounded:
            rules.append(_NoRoom(name, value))
        elif name not in drawn[0].asked or drawn[0].asked[name].kind != "axis":
            shape = _as_shape(value) or ()
            rules += [_Misfit(name, None, (len(shape),), True, False)] if shape else []
            rules += [_Misfit(name, i, (n,), False, False) for i, n in enumerate(shape)]
    rules += [rule for size in limits.sizes for rule in _size_rules(size, drawn[1])]
    return (rule for rule in rules if rule.distance(drawn))


def _size_rules(size: SizeLimit, call: Call) -> list[_Misfit]:
    if size.subject != EVERY:
        return [_Misfit(size.subject, size.axis, size.allowed)]
    axes = ((name, i) for name, meta in call.metas.items() for i in range(meta.ndim))
    return [_Misfit(name, axis, size.allowed) for name, axis in axes]


def _remedies(
    misfit: _Misfit, drawn: Drawn, redraw: Callable[[dict[str, int]], Drawn], pins: dict[str, int]
) -> Iterator[dict[str, int]]:
    """Changes of one choice that may help, the likeliest first."""
    d, length = drawn[0], misfit.measure(drawn) or 0
    own = [name for name in d.asked if name.partition(".")[0] == misfit.subject]
    # A tensor's own options can only make it depart from the shape that the others share.
    yield from ({n: 0} for n in own if d.made[n] and n.endswith((".broadcast", ".vector")))
    if misfit.is_rank:
        kinds = ("rank", "option") if misfit.is_binding else ("rank",)
        names = [n for kind in kinds for n, choice in d.asked.items() if choice.kind == kind]
        for name in sorted(names, key=lambda n: (n in pins, n.endswith(".given"))):
            values = range(d.asked[name].low, d.asked[name].high + 1)[: MAX_RANK + 2]
            yield from ({name: v} for v in sorted(values, key=lambda v: abs(v - d.made[name]))[1:])
        return
    position = bisect_right(misfit.allowed, length)
    below = misfit.allowed[max(position - _NEAREST, 0) : position][::-1]
    wanted = [n for n in (*below, *misfit.allowed[position : position + _NEAREST]) if n]
    names = [n for n, choice in d.asked.items() if choice.kind == "size" or not misfit.is_binding]
    for name in sorted(names, key=lambda n: (d.made[n] != length, n in pins)):
        value = d.made[name]
        if not misfit.is_binding:
            yield from ({name: n} for n in wanted if value == length)
        elif slope := (misfit.measure(redraw({name: min(value + 1, MAX_SIZE)})) or 0) - length:
            steps = ((n - length) // slope for n in wanted if (n - length) % slope == 0)
            yield from ({name: value + step} for step in steps)


def limit_meta(name: str, meta: TensorMeta, limits: Limits, backward: bool) -> TensorMeta:
    judged = backward and (limits.gradients is None or name in limits.gradients)
    meta = replace(
        meta, grad=judged and meta.grad and is_float(meta.dtype) and not is_code(meta.dtype)
    )
    every = limits.values.get(EVERY) if is_float(meta.dtype) else None
    if (bounds := limits.values.get(name, every)) is None:
        return meta
    own = meta.within or (-math.inf, math.inf)
    low, high = max(bounds[0], own[0]), min(bounds[1], own[1])
    if not is_float(meta.dtype):
        low, high = math.ceil(max(low, -(2**30))), math.floor(min(high, 2**30))
    if low > high:
        raise Undefined(f"{name} can hold no value from {bounds[0]:g} to {bounds[1]:g}")
    return replace(meta, within=(low, high), masks=False)


def limit_layout(layout: Layout, twist: int, shape: tuple[int, ...], limit: str) -> Layout:
    """The layout itself if the limit admits it, or else a near one."""
    if layout_is(limit, layout, shape):
        return layout
    return make_layout("padded" if limit == "unit_last_stride" else "contiguous", twist, shape)
