"""Shrinks a failing draft's structure: first with Hypothesis, then choice by choice."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial

from hypothesis.database import InMemoryExampleDatabase
from hypothesis.errors import Flaky

from fuzzer.generate.draw import structure_test
from fuzzer.generate.strategies import StrategySpec
from fuzzer.generate.structure import Structure
from fuzzer.generate.values import Draft
from fuzzer.refs.choices import replaying
from fuzzer.shrink.edits import revise, sizes_of
from fuzzer.shrink.shrinker import Shrinker

LARGE = 4096  # elements
_HYPOTHESIS_CALLS = 40  # it makes its long strides early; the passes below do the rest faster
_RUNGS = sorted(
    {
        *range(1, 10),
        *(2**k - less for k in range(4, 13) for less in (0, 1)),
        *(2**k + 1 for k in range(25)),
    }
)


class _StillFails(Exception):
    pass


class _Enough(BaseException):
    pass


def shrink_with_hypothesis(shrinker: Shrinker, choice_bytes: bytes) -> None:
    """The values are planted in each smaller structure: fresh ones might not fail."""
    planted, calls = shrinker.draft, 0

    def body(structure: Structure) -> None:
        nonlocal calls
        calls += 1
        if calls > _HYPOTHESIS_CALLS:
            raise _Enough
        # Hypothesis also tries sideways moves, and those could wander to another bug.
        changes = {
            name: value
            for name, value in structure.made.items()
            if structure.asked[name].kind in ("size", "rank", "axis") or value == 0
        }
        candidate = revise(planted, changes)
        elements = candidate.structure.elements
        if elements <= planted.structure.elements and shrinker.fails(candidate):
            if elements <= shrinker.draft.structure.elements:
                shrinker.attempt(candidate)
            raise _StillFails

    test = structure_test(planted.structure.space, body, InMemoryExampleDatabase())
    try:
        test.hypothesis.fuzz_one_input(choice_bytes)
    except _StillFails:  # Hypothesis has saved the bytes, and will shrink from them
        # The bar rises when a graver failure turns up, which Hypothesis sees as flakiness.
        with suppress(_StillFails, _Enough, Flaky):
            test()


def shrink_strategies(shrinker: Shrinker) -> None:
    """The arguments that a user's strategy has drawn. Other sizes would draw them anew."""

    def fails(name: str, choice: int) -> bool:
        return shrinker.attempt(revise(shrinker.draft, {name: choice}))

    for name, spec in shrinker.draft.structure.space.op.specs.items():
        if isinstance(spec, StrategySpec) and name in shrinker.draft.structure.made:
            structure = shrinker.draft.structure
            d, _ = structure.space.draw_call(replaying(structure.made))
            spec.shrink(d, name, partial(fails, name))


def cut_down(shrinker: Shrinker) -> None:
    """A rough first cut of a large draft, since every trial at its full size is slow."""
    while shrinker.draft.structure.elements > LARGE and (sizes := sizes_of(shrinker.draft)):
        draft, name = shrinker.draft, max(sizes, key=sizes.__getitem__)
        lengths = [n for n in (3, 65, 1025) if n < sizes[name] // 2] + [sizes[name] // 2]
        cuts = (revise(draft, {name: n}, end) for n in lengths for end in (False, True))
        if not shrinker.first(c for c in cuts if c.structure.elements < draft.structure.elements):
            return


def simplify_options(shrinker: Shrinker) -> None:
    """The dtype, the way of calling, layouts and arguments."""
    for name in list(shrinker.draft.structure.asked):
        structure = shrinker.draft.structure
        choice = structure.asked.get(name)
        if choice and choice.kind not in ("size", "rank"):
            lower = range(choice.low, structure.made[name])[: 6 if choice.kind == "layout" else 3]
            shrinker.first(revise(shrinker.draft, {name: value}) for value in lower)
    shrinker.attempt(replace(shrinker.draft, poison=0))


def shrink_sizes(shrinker: Shrinker) -> None:
    while True:
        before = shrinker.draft.structure.made
        if 0 in (sizes := sizes_of(shrinker.draft)).values():
            shrinker.attempt(revise(shrinker.draft, {n: max(v, 1) for n, v in sizes.items()}))
        for name in sorted(sizes, key=sizes.__getitem__, reverse=True):
            _lower(shrinker, name)
        _merge(shrinker)
        while shrinker.first(_with_one_axis_fewer(shrinker.draft)):
            pass
        if shrinker.draft.structure.made == before:
            return


def _lower(shrinker: Shrinker, name: str) -> None:
    """Climbs from 1 through the block sizes, since a longer axis need not fail as well."""

    def size() -> int:
        return shrinker.draft.structure.made.get(name, 0)

    def cut_to(length: int) -> bool:
        ends = (False, True) if shrinker.values_matter else (False,)
        before = size()  # the kernel's limits may put the length back
        cuts = (revise(shrinker.draft, {name: length}, end) for end in ends)
        return shrinker.first(cut for cut in cuts if cut.structure.made.get(name, 0) < before)

    if not size():
        return
    passing = shrinker.draft.structure.asked[name].simplest - 1
    for rung in _RUNGS:
        if passing < rung < size() and not cut_to(rung):
            passing = rung
    for _ in range(3):  # a limit is seldom far from a rung
        if size() - passing > 1 and not cut_to(size() - 1):
            # Where the values matter, a shorter cut may yet keep the right ones.
            passing = max(passing, size() * 3 // 4) if shrinker.values_matter else size()
    while size() - passing > 1:
        middle = (size() + passing) // 2
        if not cut_to(middle):
            passing = middle


def _merge(shrinker: Shrinker) -> None:
    """One long axis for several, so that a bug that needs many elements can reach its limit."""
    long = {name: size for name, size in sizes_of(shrinker.draft).items() if size > 1}
    draft, names = shrinker.draft, list(long)[::-1]
    pairs = ({a: long[a] * long[b], b: 1} for i, a in enumerate(names) for b in names[i + 1 :])
    candidates = ((revise(draft, pair), pair) for pair in pairs)
    shrinker.first(
        c
        for c, pair in candidates
        if c.structure.elements <= draft.structure.elements
        and all(c.structure.made.get(name, size) == size for name, size in pair.items())
    )


def _with_one_axis_fewer(draft: Draft) -> Iterator[Draft]:
    made, asked = draft.structure.made, draft.structure.asked
    axes = [name for name, choice in asked.items() if choice.kind == "axis" and made[name]]
    for name, choice in asked.items():
        if choice.kind != "rank" or made[name] == choice.low:
            continue
        group, rank = name.removesuffix(".rank"), made[name]
        sizes = [made.get(f"{group}[{i}]", 1) for i in range(-rank, 0)]
        for dropped in (i for i in range(rank) if sizes[i] == 1 or (i == 0 and 0 in sizes)):
            kept = sizes[:dropped] + sizes[dropped + 1 :]
            changes = {name: rank - 1} | {f"{group}[{i}]": kept[i] for i in range(1 - rank, 0)}
            # An axis counted from the end may have moved.
            for moved in ({}, {axis: made[axis] - 1 for axis in axes})[: 1 + bool(axes)]:
                if _rank(fewer := revise(draft, changes | moved)) < _rank(draft):
                    yield fewer


def _rank(draft: Draft) -> int:
    made, asked = draft.structure.made, draft.structure.asked
    return sum(made[name] for name, choice in asked.items() if choice.kind == "rank")
