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
from fuzzer.refs.choices import MAX_RANK, MAX_SIZE, Choice, Choices, Source
from fuzzer.refs.errors import Undefined
from fuzzer.refs.formats import FORMATS
from fuzzer.refs.plan import Plan, lack_of_room
from fuzzer.refs.signature import Slot

Planned = tuple[Choices, Plan]

_NEAREST = 8  # allowed lengths to try: an axis that is twice a choice can take only even ones


@dataclass(frozen=True)
class _Misfit:
    """A rank, or the length of an axis, that is not allowed."""

    subject: str
    axis: int | None  # None for a rank, and for a dimension's name
    allowed: Sequence[int]
    is_rank: bool = False
    is_binding: bool = True  # if not, a fixed argument overrules what was drawn

    def measure(self, planned: Planned) -> int | None:
        extent = _extent(planned[1], self.subject)
        if extent is None:
            return (
                None if self.is_rank or self.axis is not None else planned[0].made.get(self.subject)
            )
        if self.axis is None:
            return len(extent)
        return extent[self.axis] if -len(extent) <= self.axis < len(extent) else None

    def distance(self, planned: Planned) -> int:
        if (value := self.measure(planned)) is None or value in self.allowed:
            return 0
        return min(abs(value - rank) for rank in self.allowed) if self.is_rank else 1


@dataclass(frozen=True)
class _NoRoom:
    """A fixed argument, such as an axis or a count, that these tensors are too small for."""

    subject: str
    value: Any
    is_binding: bool = True

    def distance(self, planned: Planned) -> int:
        return lack_of_room(planned[0], self.subject, self.value)

    def remedies(self, planned: Planned) -> Iterator[dict[str, int]]:
        d, lack = planned[0], self.distance(planned)
        for name, choice in reversed(d.asked.items()):
            if choice.kind == "size" and lack <= MAX_SIZE:
                yield from ({name: d.made[name] + way * lack} for way in (1, -1))
        yield from ({name: d.made[name] + 1} for name, c in d.asked.items() if c.kind == "rank")


def conform(plan_from: Callable[[Source], Planned], source: Source, limits: Limits) -> Planned:
    """The nearest plan that keeps the limits, or one for `require_limits` to refuse."""
    if not limits.bind_shapes:
        return plan_from(source)
    pins: dict[str, int] = {}

    def replan(changes: dict[str, int]) -> Planned:
        def pinned(name: str, choice: Choice) -> int:
            if not limits.broadcast and name.endswith(".broadcast"):
                return 0
            value = changes.get(name, pins.get(name))
            value = source(name, choice) if value is None else choice.clamp(value)
            return choice.clamp(value or 1) if choice.kind == "size" and not limits.empty else value

        return plan_from(pinned)

    planned, hopeless = replan({}), set()
    for _ in range(8 * MAX_RANK):
        misfit = next((m for m in _misfits(planned, limits) if m not in hopeless), None)
        if misfit is None:
            break
        remedies = (
            misfit.remedies(planned)
            if isinstance(misfit, _NoRoom)
            else _remedies(misfit, planned, replan, pins)
        )
        for changes in remedies:
            if misfit.distance(trial := replan(changes)) < misfit.distance(planned):
                planned = trial
                pins |= changes
                break
        else:
            hopeless.add(misfit)
    return planned


def require_limits(d: Choices, plan: Plan, limits: Limits) -> None:
    if not limits.bind_shapes:
        return
    empty = not limits.empty and any(0 in slot.shape for slot in plan.slots.values())
    if empty or any(misfit.is_binding for misfit in _misfits((d, plan), limits)):
        raise Undefined("the call is outside the kernel's limits")


def _extent(plan: Plan, name: str) -> tuple[int, ...] | None:
    """A tensor's shape. An argument of whole numbers counts as one too: many are."""
    if name in plan.slots:
        return plan.slots[name].shape
    return _as_shape(plan.overruled.get(name, plan.arguments.get(name)))


def _as_shape(value: Any) -> tuple[int, ...] | None:
    items = value if isinstance(value, tuple) else (value,)
    return items if all(type(item) is int and item > 0 for item in items) else None


def _misfits(planned: Planned, limits: Limits) -> Iterator[_Misfit | _NoRoom]:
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
        elif name not in planned[0].asked or planned[0].asked[name].kind != "axis":
            shape = _as_shape(value) or ()
            rules += [_Misfit(name, None, (len(shape),), True, False)] if shape else []
            rules += [_Misfit(name, i, (n,), False, False) for i, n in enumerate(shape)]
    rules += [rule for size in limits.sizes for rule in _size_rules(size, planned[1])]
    return (rule for rule in rules if rule.distance(planned))


def _size_rules(size: SizeLimit, plan: Plan) -> list[_Misfit]:
    if size.subject != EVERY:
        return [_Misfit(size.subject, size.axis, size.allowed)]
    axes = ((name, i) for name, slot in plan.slots.items() for i in range(slot.ndim))
    return [_Misfit(name, axis, size.allowed) for name, axis in axes]


def _remedies(
    misfit: _Misfit,
    planned: Planned,
    replan: Callable[[dict[str, int]], Planned],
    pins: dict[str, int],
) -> Iterator[dict[str, int]]:
    """Changes of one choice that may help, the likeliest first."""
    d, length = planned[0], misfit.measure(planned) or 0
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
        elif slope := (misfit.measure(replan({name: min(value + 1, MAX_SIZE)})) or 0) - length:
            steps = ((n - length) // slope for n in wanted if (n - length) % slope == 0)
            yield from ({name: value + step} for step in steps)


def limit_slot(name: str, slot: Slot, limits: Limits, backward: bool) -> Slot:
    judged = backward and (limits.gradients is None or name in limits.gradients)
    slot = replace(slot, grad=judged and slot.grad and slot.dtype in FORMATS)
    every = limits.values.get(EVERY) if slot.dtype in FORMATS else None
    if (bounds := limits.values.get(name, every)) is None:
        return slot
    own = slot.within or (-math.inf, math.inf)
    low, high = max(bounds[0], own[0]), min(bounds[1], own[1])
    if slot.dtype not in FORMATS:
        low, high = math.ceil(max(low, -(2**30))), math.floor(min(high, 2**30))
    if low > high:
        raise Undefined(f"{name} can hold no value from {bounds[0]:g} to {bounds[1]:g}")
    return replace(slot, within=(low, high), masks=False)


def limit_layout(layout: Layout, twist: int, shape: tuple[int, ...], limit: str) -> Layout:
    """The layout itself if the limit admits it, or else a near one."""
    if layout_is(limit, layout, shape):
        return layout
    return make_layout("padded" if limit == "unit_last_stride" else "contiguous", twist, shape)
