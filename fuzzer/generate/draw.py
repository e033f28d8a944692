"""Hypothesis draws a structure: dtype, sizes, arguments and layouts.

It is driven through `fuzz_one_input`, so a structure is a pure function of its choice bytes.
They are what a crash leaves behind, what the search mutates, and where shrinking starts.
In every table a lower index is simpler, because that is the way Hypothesis shrinks.
"""

import os
import random
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeVar

from hypothesis import HealthCheck, Phase, Verbosity, given, reject, settings
from hypothesis import strategies as st
from hypothesis.configuration import set_hypothesis_home_dir, storage_directory
from hypothesis.database import ExampleDatabase

from fuzzer.execute.kernel import Kernel
from fuzzer.generate.structure import (
    DTYPE,
    LONG_AXIS,
    Space,
    Structure,
    build,
    call_cost,
    knob_choice,
)
from fuzzer.model.case import Direction
from fuzzer.model.work import FORMS, Settings
from fuzzer.refs.calls import Call
from fuzzer.refs.choices import Choice, Choices, replaying
from fuzzer.refs.dtypes import is_half
from fuzzer.refs.errors import Undefined
from fuzzer.refs.ops import Op

T = TypeVar("T")

_TINY = (1, 2, 3, 4, 5, 2, 3, 1)
_SMALL = (*_TINY, 6, 7, 8, 9, 12, 13, 15, 16, 17, 23, 31, 32, 33, 2, 4, 8)
_BLOCKS = (*_TINY[:4], 16, 17, 32, 33, 48, 63, 64, 65, 96, 127, 128, 129)
_AROUND = {k: (2**k - 1, 2**k, 2**k + 1) for k in range(6, 17)}
_LONG = (
    *(n for k in range(6, 13) for n in _AROUND[k]),
    *(97, 100, 200, 384, 521, 768, 1000, 1536, 2053, 3000, 5000),
)
_VERY_LONG = (*_AROUND[13], 10007, 16385, 32769, 50257, *_AROUND[16], *(65537, 70000) * 4, 131073)

# The sizes to draw from, those of one stretched dimension, and the most elements in a tensor.
_TIERS: tuple[tuple[Sequence[int], Sequence[int], int], ...] = (
    *[(_TINY, (), 512)] * 5,
    *[(_SMALL, (), 2048)] * 4,
    *[(_TINY, _LONG, 4096)] * 7,
    *[(_BLOCKS, (), 16384)] * 2,
    *[(_TINY, _VERY_LONG, 0)] * 2,
)
_RANKS = (0, 1, 1, 1, 2, 2, 2, 2, 3, 3, 3, 4, 4, 4, 5, 6)
_FLOATS_PER_OTHER = 5  # structures
_MOST_EVEN = 64  # values of a choice: among more, the small ones must be helped


class _Drawing:
    """The source of one structure's choices."""

    def __init__(self, source: random.Random, usual_dtypes: int) -> None:
        self._source, self._usual_dtypes = source, usual_dtypes
        self._drawn: dict[str, tuple[Choice, int]] = {}
        self.pinned: dict[str, int] = {}
        self.sizes, self.long_sizes, self.most_elements = self.pick(_TIERS)

    def pick(self, options: Sequence[T]) -> T:
        return options[self._source.randint(0, len(options) - 1)]

    def __call__(self, name: str, choice: Choice) -> int:
        if name in self.pinned:
            return choice.clamp(self.pinned[name])
        if name == DTYPE and choice.high >= self._usual_dtypes:
            usual = Choice(choice.kind, 0, self._usual_dtypes - 1)
            others = Choice(choice.kind, self._usual_dtypes, choice.high)
            self.pinned[name] = self._draw(self.pick((*[usual] * _FLOATS_PER_OTHER, others)))
            return self.pinned[name]
        # A choice whose range follows a size that has changed is drawn again.
        if name not in self._drawn or self._drawn[name][0] != choice:
            self._drawn[name] = choice, self._draw(choice)
        return self._drawn[name][1]

    def _draw(self, choice: Choice) -> int:
        if choice.favourite is not None and self.pick(range(5)) == 4:
            return choice.favourite
        if choice.kind == "size":
            return choice.clamp(self.pick(self.sizes))
        if choice.kind == "rank":
            return self.pick([r for r in _RANKS if choice.low <= r <= choice.high] or [choice.low])
        if choice.kind == "layout":  # contiguous about half of the time
            return max(self.pick(range(-choice.high + 2, choice.high + 1)), 0)
        return draw_option(self._source, choice)


def draw_option(source: random.Random, choice: Choice) -> int:
    span = choice.high - choice.low
    if span > _MOST_EVEN and source.randint(0, 1):  # a first step, or a window of 2
        span = min(2 ** source.randint(0, span.bit_length()), span)
    return choice.low + source.randint(0, span)


def _draw_structure(space: Space, source: random.Random) -> Structure:
    drawing = _Drawing(source, len(space.usual_dtypes))
    d, call = space.draw_call(drawing)
    sizes = [name for name, choice in d.asked.items() if choice.kind == "size"]
    most, stretched = drawing.most_elements, ""
    if space.kernel.limits.sizes or space.kernel.limits.fixed or space.op.examples:
        # The least case may be large.
        most = max(most, 8 * least_elements(space))
    if sizes and drawing.long_sizes:
        stretched = drawing.pick(sizes[::-1])
        drawing.pinned[stretched] = length = drawing.pick(drawing.long_sizes)
        most = max(most, 2 * length)
        halves = [i for i, dtype in enumerate(space.dtypes) if is_half(dtype)]
        if length > LONG_AXIS and halves and drawing.pick(range(3)):  # they have the most to lose
            drawing.pinned[DTYPE] = drawing.pick(halves)
        if stretched.endswith("]") and drawing.pick(range(3)):  # mostly, reduce along that axis
            position = -1 - int(stretched[:-1].rpartition("[")[2])
            drawing.pinned |= {n: position for n, c in d.asked.items() if c.kind == "axis"}
    elif (emptied := [n for n in sizes if d.asked[n].low == 0]) and drawing.pick(range(16)) == 15:
        drawing.pinned[drawing.pick(emptied)] = 0
    if drawing.pinned:
        d, call = space.draw_call(drawing)
    while True:
        lengths = {n: d.made[n] for n, c in d.asked.items() if c.kind == "size"}
        cost = call_cost(d, call)
        # One that is longer than it was told to be is held there by the kernel's limits.
        room = {
            n: v for n, v in lengths.items() if d.asked[n].simplest < v <= drawing.pinned.get(n, v)
        }
        others = {n: v for n, v in room.items() if n != stretched}
        limit = min(most, space.max_elements) if others else space.max_elements
        if cost <= limit or not room:
            return build(space, d, call)
        drawing.pinned |= halved(others or room, cost / limit)
        d, call = space.draw_call(drawing)


@lru_cache(maxsize=1024)
def least_elements(space: Space) -> int:
    return int(call_cost(*space.draw_call(replaying({}))))


def fits(space: Space, d: Choices, call: Call) -> bool:
    return call_cost(d, call) <= space.max_elements


def halved(sizes: dict[str, int], excess: float) -> dict[str, int]:
    """Halves the sizes from the first on, so that the last axes keep their awkward lengths."""
    lowered = {}
    for name, size in sizes.items():
        while excess > 1 and size > 1:
            excess, size = excess * ((size + 1) // 2) / size, (size + 1) // 2
            lowered[name] = size
    return lowered


@contextmanager
def hypothesis_files_elsewhere() -> Iterator[None]:
    """By default it would litter the user's working folder."""
    before: Any = storage_directory(intent_to_write=False)
    set_hypothesis_home_dir(Path(tempfile.gettempdir(), f"ulpfuzz-hypothesis-{os.getuid()}"))
    try:
        yield
    finally:
        set_hypothesis_home_dir(getattr(before, "path", before))  # older releases give the path


def structure_test(
    space: Space, body: Callable[[Structure], None], database: ExampleDatabase | None = None
) -> Any:
    """A Hypothesis test that gives `body` a structure. Called, it shrinks what `database` has."""

    @settings(
        database=database,
        phases=[Phase.reuse, Phase.shrink],
        deadline=None,
        derandomize=False,  # Hypothesis sets this under CI, and it would switch the database off
        report_multiple_bugs=False,
        print_blob=False,
        suppress_health_check=list(HealthCheck),
        verbosity=Verbosity.quiet,
    )
    @given(st.randoms(use_true_random=False))  # its choices shrink as `st.data`'s do, and cost less
    def test(source: random.Random) -> None:
        try:
            structure = _draw_structure(space, source)
        except Undefined:
            reject()
        body(structure)

    return test


@lru_cache(maxsize=1024)
def _decoder(space: Space) -> tuple[Callable[[bytes], bytes | None], list[Structure]]:
    drawn: list[Structure] = []
    return structure_test(space, drawn.append).hypothesis.fuzz_one_input, drawn


def decode_structure(space: Space, choice_bytes: bytes) -> tuple[Structure, int] | None:
    """Also how many of the bytes were used. None if they give no structure."""
    run, drawn = _decoder(space)
    used = run(choice_bytes)
    return (drawn.pop(), len(used)) if drawn and used is not None else None


def decode_for_peers(space: Space, choice_bytes: bytes) -> tuple[Structure, int] | None:
    """Every kernel of an op gets one structure, or the nearest that it takes."""
    decoded = decode_structure(_unlimited(space.op, space.direction, space.settings), choice_bytes)
    if decoded is None:
        return None
    common, used = decoded
    others = random.Random(choice_bytes)
    made = common.made | {
        DTYPE: space.dtypes.index(common.dtype)
        if common.dtype in space.dtypes
        else others.randrange(len(space.dtypes))
    }
    made |= {knob_choice(k.name): others.randrange(len(k.settings)) for k in space.knobs}
    d, call = space.draw_call(replaying(made))
    try:
        return (build(space, d, call), used) if fits(space, d, call) else None
    except Undefined:
        return None


@lru_cache(maxsize=1024)
def _unlimited(op: Op, direction: Direction, settings: Settings) -> Space:
    return Space(Kernel(op, op.reference, forms=frozenset(FORMS)), direction, settings)
