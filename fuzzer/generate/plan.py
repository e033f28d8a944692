"""The plan: the cases that every kernel gets before the random search has the rest.

A random draw passes a size threshold by luck. A step of the plan pins a few choices, and takes
plain or random ones for the others. The steps follow from the op and the kernel's limits alone.
"""

import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import combinations

from fuzzer.generate.conform import require_limits
from fuzzer.generate.draw import draw_option, halved, least_elements
from fuzzer.generate.planned_fills import LONG, PLAIN, UNORDERED, Pattern, as_given, close, slight
from fuzzer.generate.structure import (
    DTYPE,
    THREAD_CHOICE,
    Space,
    Structure,
    build,
    call_cost,
    declared_lengths,
    has_integer_output,
)
from fuzzer.model.limits import SizeLimit
from fuzzer.refs.calls import Call
from fuzzer.refs.choices import Choice, Choices
from fuzzer.refs.dtypes import DTYPES
from fuzzer.refs.errors import Undefined
from fuzzer.refs.ops import Composite

Pins = Mapping[str, int]

_BLOCKS = [2**k for k in range(4, 17)]
_EVERY_DTYPE_TO = 4096  # a kernel may pick its code by dtype and length; longer ones take turns
_PAIRS = ((129, 257), (257, 129), (513, 513))
_ON_THREADS = (17, 4097, 65537)  # torch splits a tensor from 32,768 elements on
_OF_VARIANTS = (17, 3, 257)
_LONGEST_SUM = 2**18 + 1
_SMALL = (3, 2, 5, 2, 3, 2)  # unequal, or swapped axes would pass
_MOST_OPTIONS = 16  # a choice among more is a number, of which a few are tried
_LEAST_ROOM = 4096  # elements
_LEAST_ROOMS = 32  # times its least case, for an op with axes that are fixed and long
_RANDOM_TRIES = 8


@dataclass(frozen=True)
class Step:
    topic: str  # what it covers, in words
    pins: Pins
    fills: tuple[Pattern, ...] = PLAIN
    is_random: bool = False  # in the options that are not pinned
    length: int = 0  # if the topic is one that grows
    cost: float = 0  # in elements; infinite if the case memory does not hold it
    unread: bool = False  # what the reference does not read holds NaN
    narrowed: tuple[SizeLimit, ...] = field(default=(), repr=False)
    is_declared: bool = False  # the user named its length


class _Source:
    """The choices of one step."""

    def __init__(self, space: Space, pins: Pins, rng: random.Random | None = None) -> None:
        self._space, self.pins, self._rng = space, dict(pins), rng
        self._drawn: dict[tuple[str, Choice], int] = {}
        self._sizes: dict[str, int] = {}

    def __call__(self, name: str, choice: Choice) -> int:
        if name in self.pins:
            return choice.clamp(self.pins[name])
        if choice.kind == "size":
            return choice.clamp(self._sizes.setdefault(name, _SMALL[len(self._sizes) % 6]))
        if choice.kind == "rank":
            return choice.clamp(_plain_rank(self._space))
        if self._rng and choice.kind != "layout":
            if (name, choice) not in self._drawn:
                self._drawn[name, choice] = draw_option(self._rng, choice)
            return self._drawn[name, choice]
        if name.endswith(".given"):  # an optional tensor has code, and a gradient, of its own
            return int(name.removesuffix(".given") in self._space.tensors)
        is_number = choice.high - choice.low >= 4 * _MOST_OPTIONS and not name.endswith(".twist")
        return choice.low + (choice.high - choice.low) // 4 * is_number


@lru_cache(maxsize=1024)
def _plain_rank(space: Space) -> int:
    """So that there are rows as well as a length."""
    d, _ = space.draw_call(
        lambda _, choice: choice.clamp(1) if choice.kind == "rank" else choice.low
    )
    return 1 if len(_sizes(d)) > 1 else 2


def _sizes(d: Choices) -> dict[str, int]:
    return {name: d.made[name] for name, choice in d.asked.items() if choice.kind == "size"}


def _drawn(space: Space, step: Step, rng: random.Random | None = None) -> tuple[Choices, Call]:
    """The sizes that are not pinned give way to those that are."""
    if step.narrowed:
        limits = replace(space.kernel.limits, sizes=step.narrowed + space.kernel.limits.sizes)
        d, _ = replace(space, kernel=replace(space.kernel, limits=limits)).draw_call(
            _Source(space, step.pins)
        )
        plain = _sizes(space.draw_call(_Source(space, step.pins))[0])
        moved = {name: n for name, n in d.made.items() if name in plain and n != plain[name]}
        step = replace(step, pins={**step.pins, **moved})
    source = _Source(space, step.pins, rng)
    d, call = space.draw_call(source)
    least = _LEAST_ROOMS * least_elements(space) if space.op.examples else 0
    room = min(max(_LEAST_ROOM, 2 * step.length, least), space.max_elements)
    while (cost := call_cost(d, call)) > room:
        free = {
            name: size
            for name, size in _sizes(d).items()
            if name not in step.pins
            and d.asked[name].simplest < size <= source.pins.get(name, size)
        }
        if not free:
            break
        source.pins |= halved(free, cost / room)
        d, call = space.draw_call(source)
    require_limits(d, call, space.kernel.limits)
    return d, call


def structure_of(space: Space, step: Step, seed: int) -> Structure | None:
    """None if the op has no such call, or the case memory does not hold it."""
    rng = random.Random(seed)
    for own in (*[rng] * _RANDOM_TRIES * step.is_random, None):
        try:
            d, call = _drawn(space, step, own)
            if call_cost(d, call) <= space.max_elements:
                return build(space, d, call)
        except Undefined:
            continue
    return None


@lru_cache(maxsize=1024)
def steps_of(space: Space) -> tuple[Step, ...]:
    """Cheapest first."""
    if not (base := _base(space)):
        return ()
    pins, structure = base
    options, dimensions = _explore(space, pins, structure)
    groups = [
        [*_example_steps(space)],
        [Step("dtypes", pins | {DTYPE: i}) for i in range(len(space.usual_dtypes))],
        [*_variant_steps(space, pins, dimensions)],
        [*_thread_steps(space, pins, {})],
        [step for step in options if step.topic != "layouts"],
        [step for step in options if step.topic == "layouts"],
        [*_value_steps(space, pins, structure)],
    ]
    sized = [
        *(s for name, own in dimensions.items() for s in _size_steps(space, name, own)),
        *_declared_steps(space, pins, dimensions),
        *_pair_steps(space, dimensions),
        *_thread_steps(space, pins, dimensions),
    ]
    sized.sort(key=lambda step: step.cost)
    if space.kernel.compile_s:
        return tuple(_for_compiled(groups, sized))
    return (*(step for group in groups for step in group), *sized)


def _variant_steps(space: Space, pins: Pins, dimensions: Mapping[str, Pins]) -> Iterator[Step]:
    """Integers and complex numbers beside floats: past one vector of bytes, and past several."""
    for length in _OF_VARIANTS:
        for i in range(len(space.usual_dtypes), len(space.dtypes)):
            last = dict.fromkeys([*dimensions][-1:], length)
            topic = f"{DTYPES[space.dtypes[i]].kind} dtypes"
            step = Step(
                topic, {**pins, **last, DTYPE: i}, LONG, is_random=length != _OF_VARIANTS[0]
            )
            yield from (priced[0] for priced in [_priced(space, step)] if priced)


def _example_steps(space: Space) -> Iterator[Step]:
    """In each dtype, and first with the user's own values."""
    for pins in space.op.examples:
        for i in range(len(space.usual_dtypes)):
            step = Step("examples", {**pins, DTYPE: i}, (as_given, *PLAIN), is_declared=True)
            yield from (priced[0] for priced in [_priced(space, step)] if priced)


def _for_compiled(groups: list[list[Step]], sized: list[Step]) -> Iterator[Step]:
    """Every structure costs a compilation, whatever its size, so each topic gets its turn."""
    by_topic: dict[str, list[Step]] = {}
    for step in (*(step for group in groups for step in group), *sized):
        by_topic.setdefault(step.topic, []).append(step)
    ranked: list[tuple[int, Step]] = []
    for steps in by_topic.values():
        lengths = sorted({step.length for step in steps})
        strides = [*lengths[2::5], *lengths[-1:]] if lengths[-1] else []
        firsts = [next(s for s in steps if s.length == n) for n in dict.fromkeys(strides)]
        ranked += enumerate([*firsts, *(s for s in steps if not any(s is f for f in firsts))])
    return (step for _, step in sorted(ranked, key=lambda each: each[0]))


def _base(space: Space) -> tuple[dict[str, int], Structure] | None:
    """The plain call, or under unusual limits the first random one that keeps them."""
    if structure := structure_of(space, Step("", {}), 0):
        return {}, structure
    if structure := structure_of(space, Step("", {}, is_random=True), 0):
        return {n: v for n, v in structure.made.items() if n not in _sizes_in(structure)}, structure
    return None


def _sizes_in(structure: Structure) -> list[str]:
    return [name for name, choice in structure.asked.items() if choice.kind == "size"]


def _explore(space: Space, pins: Pins, base: Structure) -> tuple[list[Step], dict[str, Pins]]:
    """A step for each value of each option, and for each dimension the pins under which it exists.

    An option may bring others with it, as a mask has a dtype and a layout.
    """
    steps: list[Step] = []
    dimensions = dict.fromkeys(_sizes_in(base), pins)
    queue = [(name, choice, pins, base) for name, choice in base.asked.items()]
    met, calls = {*base.asked, DTYPE, THREAD_CHOICE}, {_call_of(base)}
    for name, choice, above, parent in queue:
        if name in (DTYPE, THREAD_CHOICE) or name.endswith(".twist"):
            continue
        for value in _values(choice):
            if value == parent.made[name]:
                continue
            topic = "layouts" if choice.kind == "layout" else "arguments"
            step = Step(topic, {**above, name: value} | _room_for(choice, parent))
            if not (structure := structure_of(space, step, 0)) or _call_of(structure) in calls:
                continue
            calls.add(_call_of(structure))
            steps.append(step)
            for new in (n for n in structure.asked if n not in met and choice.kind == "option"):
                met.add(new)
                queue.append((new, structure.asked[new], step.pins, structure))
                if structure.asked[new].kind == "size":
                    dimensions[new] = step.pins
    count = len(space.usual_dtypes)
    return [replace(s, pins={DTYPE: i % count, **s.pins}) for i, s in enumerate(steps)], dimensions


def _values(choice: Choice) -> Sequence[int]:
    if choice.kind == "size":  # the lengths at which a loop does not run, or runs once
        return [n for n in (0, 1) if n >= choice.low]
    every = range(choice.low, choice.high + 1)
    return every if len(every) <= _MOST_OPTIONS else (*every[:2], every[len(every) // 2], every[-1])


def _room_for(choice: Choice, parent: Structure) -> dict[str, int]:
    """Some layouts take three axes, and the dimensions that those add are small."""
    ranks = (name for name, other in parent.asked.items() if other.kind == "rank")
    return {name: parent.made[name] + 1 for name in ranks} if choice.kind == "layout" else {}


def _call_of(structure: Structure) -> str:
    tensors = [(n, s.shape, s.dtype, structure.layouts[n]) for n, s in structure.metas.items()]
    return repr((tensors, structure.arguments, structure.inplace, structure.config))


def _value_steps(space: Space, pins: Pins, base: Structure) -> Iterator[Step]:
    for i, dtype in enumerate(space.usual_dtypes):
        own = {**pins, DTYPE: i}
        patterns = slight(base) if dtype != "float16" else ()  # it has no such numbers
        lowest = {n: c.low for n, c in base.asked.items() if c.high - c.low > _MOST_OPTIONS}
        lowest = {name: v for name, v in lowest.items() if base.asked[name].kind == "option"}
        if patterns:
            yield Step("values", lowest | own, patterns)
            yield Step("values", own, patterns, is_random=True)
        for size in (0, 9, 33) if isinstance(space.op.facts, Composite) else ():
            wider = own | dict.fromkeys(_sizes_in(base)[-1:] if size else (), size)
            yield Step("unread elements", wider, is_random=bool(size or i), unread=True)
            if space.direction == "forward" and has_integer_output(base):
                yield Step("values", wider, UNORDERED, is_random=True)


def _priced(space: Space, step: Step) -> tuple[Step, dict[str, int]] | None:
    """With its cost, and the sizes that it comes to."""
    try:
        d, call = _drawn(space, step)
    except Undefined:
        return None
    cost = call_cost(d, call)
    return replace(step, cost=cost if cost <= space.max_elements else float("inf")), _sizes(d)


def _in_turn(space: Space, step: Step, turn: int, every_dtype: bool) -> Iterator[Step]:
    """Once with plain options, and at least once with random ones."""
    count = len(space.usual_dtypes)
    for i in range(max(count * every_dtype, 2)):
        pins = {**step.pins, DTYPE: (turn + i) % count}
        own = step.fills[1:3] if i and step.length > _EVERY_DTYPE_TO else step.fills
        yield replace(step, pins=pins, fills=own, is_random=i > 0)


def _size_steps(space: Space, name: str, pins: Pins) -> Iterator[Step]:
    reached, topic = 0, _topic(space, name, pins)
    for turn, block in enumerate(_BLOCKS):
        for length in (block + 1, block * 3 // 2):  # a limit may round the first down
            step = Step(topic, {**pins, name: length}, LONG, length=length)
            if (priced := _priced(space, step)) and priced[1].get(name, 0) > max(block, reached):
                if priced[0].cost > space.max_elements:
                    return
                reached = priced[1][name]
                every_dtype = block <= _EVERY_DTYPE_TO or block == _BLOCKS[-1]
                yield from _in_turn(space, replace(priced[0], length=reached), turn, every_dtype)
                break

    # Only here has a total in bfloat16 lost half of its value, though it adds 256 terms at a time.
    halves = [space.dtypes.index(t) for t in ("bfloat16", "float16") if t in space.dtypes]
    if halves and isinstance(space.op.facts, Composite) and not space.op.facts.selects:
        own = {**pins, name: _LONGEST_SUM, DTYPE: halves[0]}
        priced = _priced(space, Step(topic, own, (close,), length=_LONGEST_SUM))
        if priced and priced[1].get(name, 0) > reached and priced[0].cost <= space.max_elements:
            yield priced[0]


def _topic(space: Space, name: str, pins: Pins) -> str:
    """The op's name for the dimension, or else the axis of a tensor that has it."""
    if not name.isidentifier():
        short, long = (
            space.draw_call(_Source(space, {**pins, name: n}))[1].metas for n in (64, 128)
        )
        for tensor, meta in short.items():
            pairs = zip(meta.shape[::-1], long.get(tensor, meta).shape[::-1], strict=False)
            if axes := [-1 - i for i, (a, b) in enumerate(pairs) if a != b]:
                return f"{tensor}.shape[{axes[0]}]"
    return name


def _declared_steps(space: Space, pins: Pins, dimensions: Mapping[str, Pins]) -> Iterator[Step]:
    met: list[dict[str, int]] = []
    for limit in space.kernel.limits.sizes:
        for length in declared_lengths(limit):
            if limit.is_for_every_axis:
                steps = [
                    Step(_topic(space, name, own), {**own, name: length}, LONG, length=length)
                    for name, own in dimensions.items()
                ]
            else:
                exact = (replace(limit, allowed=(length,)),)
                steps = [Step(limit.label, pins, LONG, length=length, narrowed=exact)]
            for step, sizes in filter(None, (_priced(space, step) for step in steps)):
                if sizes not in met:
                    met.append(sizes)
                    yield from _in_turn(space, replace(step, is_declared=True), 0, every_dtype=True)


def _pair_steps(space: Space, dimensions: Mapping[str, Pins]) -> Iterator[Step]:
    for turn, (a, b) in enumerate(combinations(dimensions, 2)):
        topic = " with ".join(_topic(space, name, dimensions[name]) for name in (a, b))
        met = []
        for m, n in _PAIRS:
            pins = {**dimensions[a], **dimensions[b], a: m, b: n}
            priced = _priced(space, Step(topic, pins, LONG[:2], length=max(m, n)))
            if not priced or priced[0].cost > space.max_elements or priced[1] in met:
                continue
            met.append(priced[1])
            if min(priced[1].get(a, 0), priced[1].get(b, 0)) > _BLOCKS[0]:
                yield from _in_turn(space, priced[0], turn, every_dtype=False)


def _thread_steps(space: Space, pins: Pins, dimensions: Mapping[str, Pins]) -> Iterator[Step]:
    """Of the plain call, or with each of these dimensions long."""
    choices = [space.thread_draws.index(n) for n in dict.fromkeys(space.thread_draws) if n > 1]
    if not dimensions:
        yield from (Step("thread counts", {**pins, THREAD_CHOICE: choice}) for choice in choices)
    for name, own in dimensions.items() if choices else ():
        met = []
        for turn, length in enumerate(_ON_THREADS):
            extra = {name: length, THREAD_CHOICE: choices[turn % 2 % len(choices)]}
            topic = f"{_topic(space, name, own)} on several threads"
            priced = _priced(space, Step(topic, {**own, **extra}, LONG[:2], length=length))
            if priced and priced[0].cost <= space.max_elements and priced[1] not in met:
                met.append(priced[1])
                yield priced[0]
