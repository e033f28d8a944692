"""Structures of the sizes at which models call an op, and the steps that lead up to each."""

import random
from collections.abc import Mapping
from dataclasses import replace

from fuzzer.generate.draw import draw_option
from fuzzer.generate.layouts import WRITABLE
from fuzzer.generate.structure import DTYPE, THREAD_CHOICE, Space, Structure, build, call_cost
from fuzzer.refs.choices import Choice, replaying
from fuzzer.refs.errors import Undefined
from fuzzer.refs.ops import Composite

STEPS = 7
"""Each has about four times the elements of the one before."""

# Heads, widths and vocabularies, and lengths that end a block or a grid's axis.
_SIZES = (
    *(1, 2, 3, 8, 17, 32, 64, 80, 128, 129, 257, 512, 768, 1000, 1024, 2049, 4096, 4097, 11008),
    *(32000, 50257, 65537, 262147, 1048577, 4194305),
)
_USUAL = _SIZES[3:17]
_DIVISORS = (64, 32, 16, 8, 4, 2, 1)  # of the sizes that an op names
_MOST_MOVES = 80


class Ladder:
    """One call at ever larger sizes. It follows from the seed, in any process."""

    def __init__(self, space: Space, seed: int, most: int, is_named: bool) -> None:
        """The last step has sizes that the op names, or else costs at most `most` elements."""
        unlimited = replace(space.settings, case_memory_bytes=2**60)
        self._space, self._most = replace(space, settings=unlimited), most
        self._rng, self._seed, self._is_named = random.Random(seed), seed, is_named
        narrow = [i for i, dtype in enumerate(space.usual_dtypes) if dtype != "float64" or is_named]
        self._options = {DTYPE: self._rng.choice(narrow or [0]), THREAD_CHOICE: 0}
        self._sizes: dict[str, int] = {}
        if is_named:
            assert isinstance(space.op.facts, Composite) and space.op.facts.tiling
            tiling = space.op.facts.tiling
            self._sizes = dict(self._rng.choice(tiling.sizes))
            self._options |= {name: self._rng.randrange(4) for name in tiling.varied}
            for name in tiling.axes:
                is_turned = self._rng.random() < 0.25
                self._options[f"{name}.layout"] = WRITABLE.index("transposed") * is_turned
        else:
            self._space.draw_call(self._draw)
            self._sizes = self._fitted(self._sizes, most, grows=True)

    def step(self, step: int) -> Structure | None:
        if not self._is_named:
            return self.sized(self._fitted(self._sizes, self._most >> 2 * (STEPS - 1 - step)))
        sizes = self._sizes.items()
        return self.sized({name: n // _DIVISORS[step] if n > 128 else n for name, n in sizes})

    def sizes_of(self, structure: Structure) -> dict[str, int]:
        return {name: structure.made[name] for name in self._sizes if name in structure.made}

    def sized(self, sizes: Mapping[str, int]) -> Structure | None:
        chosen = replaying(self._options | dict(sizes))

        def source(name: str, choice: Choice) -> int:
            if self._is_named or name in self._options or choice.kind == "size":
                return chosen(name, choice)
            own = random.Random(f"{self._seed} {name}")  # asked only once the call is drawn
            if choice.kind == "layout":  # none in which elements share their memory
                return choice.clamp(own.randrange(len(WRITABLE)) * (own.random() < 0.4))
            return draw_option(own, choice)

        try:
            return build(self._space, *self._space.draw_call(source))
        except Undefined:
            return None

    def _draw(self, name: str, choice: Choice) -> int:
        rng = self._rng
        if choice.kind == "size":
            drawn = rng.choice(_SIZES if rng.random() < 0.3 else _USUAL)
            return choice.clamp(self._sizes.setdefault(name, drawn))
        drawn = rng.choice((1, 2, 2, 3, 4)) if choice.kind == "rank" else draw_option(rng, choice)
        return choice.clamp(self._options.setdefault(name, drawn))

    def _fitted(self, sizes: dict[str, int], most: int, grows: bool = False) -> dict[str, int]:
        """Moves one size at a time along the table, until the cost is not far below `most`."""
        rng, sizes = random.Random(self._seed), dict(sizes)
        for _ in range(_MOST_MOVES):
            cost = call_cost(*self._space.draw_call(replaying(self._options | sizes)))
            if cost > most and (names := [name for name, n in sizes.items() if n > 1]):
                name, grows = rng.choice(names), False
                least = sizes[name] / min(max(cost / most, 1.01), 16)
                sizes[name] = max(n for n in _SIZES if n <= max(least, 1))
            elif grows and cost < most / 4 and sizes:
                name = rng.choice(list(sizes))
                sizes[name] = max(n for n in _SIZES if n <= sizes[name] * min(most / cost, 16))
            else:
                return sizes
        return dict.fromkeys(sizes, 1) if cost > most else sizes
