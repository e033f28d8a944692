"""Which limit a kernel's author could declare to leave out an input that the kernel rejects.

Each answer is tried: under the limit, the case must get past the line that raised.
"""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from fuzzer.generate.values import Draft
from fuzzer.kernels.limits import Reader, Stated
from fuzzer.refs.choices import MAX_RANK, MAX_SIZE
from fuzzer.shrink import edits
from fuzzer.shrink.shrinker import Shrinker

Takes = Callable[[Draft], bool]

_LENGTHS = sorted({*range(1, 9), *(m * 2**k for k in range(2, 9) for m in (2, 3, 4))})
_FEW_LENGTHS = (1, 2, 64, 256)  # of which a kernel takes one, if the size is what it objects to
_DELIBERATE = re.compile(r"\b(assert|raise)\b")


@dataclass(frozen=True)
class Limit:
    option: str
    value: Any
    typed: str = ""  # the value as it is written, if not by its repr

    @property
    def text(self) -> str:
        """As it is typed in `check`."""
        return f"{self.option}={self.typed or repr(self.value).replace(chr(39), chr(34))}"

    def on(self, draft: Draft) -> Draft:
        """The nearest draft under this limit, and those that the draft has."""
        old = draft.structure.space.kernel.limits
        new = Reader(draft.structure.space.op, {}).limits(cast(Stated, {self.option: self.value}))
        if new.dtypes:
            draft = edits.in_dtype(draft, new.dtypes[0])
        return edits.under_limits(draft, old.narrowed(new))


def rejection_limits(shrinker: Shrinker, draft: Draft) -> list[Limit]:
    """For a draft that is rejected where the shrinker's is."""
    verdict = shrinker.verdict
    is_meant = bool(_DELIBERATE.search(verdict.source))

    def takes(candidate: Draft) -> bool:
        site = shrinker.verdict_of(candidate).site
        return not site or site > verdict.site

    def cover(draft: Draft) -> Limit | None:
        families = (_plain, _layouts, _dtypes, _lengths, _arguments, _ranks, _sizes, _values)
        limits = (limit for family in families for limit in family(draft, takes))
        # Leaving a tensor out skips its code. Only a kernel that says so is meant to lack that.
        return next((each for each in limits if is_meant or not _drops_tensor(each, draft)), None)

    if limit := cover(draft):
        return [limit]
    # One statement may test two things.
    for start in (*(Limit("rank", r).on(draft) for r in (2, 3, 4)), *edits.in_other_dtypes(draft)):
        if (second := cover(start)) and (first := cover(second.on(draft))):
            return [first, second]
    return []


def layout_limit(draft: Draft, takes: Takes) -> Limit | None:
    return next(_layouts(draft, takes), None)


def _drops_tensor(limit: Limit, draft: Draft) -> bool:
    return limit.option == "fixed" and not draft.values.keys().isdisjoint(limit.value)


def _plain(draft: Draft, takes: Takes) -> Iterator[Limit]:
    limits = (Limit(name, False) for name in ("empty", "broadcast"))
    return (limit for limit in limits if takes(limit.on(draft)))


def _layouts(draft: Draft, takes: Takes) -> Iterator[Limit]:
    """The widest that will do. A padded row differs from a contiguous one only beside another."""
    if not edits.strided_names(draft):
        return
    sizes = edits.sizes_of(draft)
    taller = edits.revise(Limit("rank", 2).on(draft), {n: 2 for n in sizes if sizes[n] < 2})
    taller = edits.revise(taller, {n: 2 for n, v in edits.sizes_of(taller).items() if v < 2})
    for layout in ("unit_last_stride", "contiguous", "aligned"):
        limit = Limit("layout", layout)
        also = edits.padded(taller) if layout == "unit_last_stride" else None
        if takes(limit.on(draft)) and (also is None or takes(also)):
            yield limit


def _dtypes(draft: Draft, takes: Takes) -> Iterator[Limit]:
    if taken := [other.structure.dtype for other in edits.in_other_dtypes(draft) if takes(other)]:
        yield Limit("dtypes", taken)


def _lengths(draft: Draft, takes: Takes) -> Iterator[Limit]:
    """Of an argument such as `normalized_shape`. A lower rank would cure it too, and test less."""
    for name, value in draft.structure.arguments.items():
        is_shape = isinstance(value, tuple) and len(value) > 1 and min(value) > 0
        if is_shape and takes((limit := Limit("rank", {name: 1})).on(draft)):
            yield limit


def _arguments(draft: Draft, takes: Takes) -> Iterator[Limit]:
    structure = draft.structure
    given = {*structure.arguments, *structure.metas}
    usual = {n: -1 for n, choice in structure.asked.items() if choice.kind == "axis"}
    for name, value in (*usual.items(), *structure.space.op.defaults.items()):
        if name in given and takes((limit := Limit("fixed", {name: value})).on(draft)):
            yield limit


def _ranks(draft: Draft, takes: Takes) -> Iterator[Limit]:
    ranks = [rank for rank in range(MAX_RANK + 1) if takes(Limit("rank", rank).on(draft))]
    if any(ranks):  # a 0-dim tensor alone merely has no size to object to
        is_run = ranks == list(range(ranks[0], ranks[-1] + 1))
        yield Limit(
            "rank", ranks[0] if len(ranks) == 1 else (ranks[0], ranks[-1]) if is_run else ranks
        )


def _sizes(draft: Draft, takes: Takes) -> Iterator[Limit]:
    sizes = edits.sizes_of(draft)

    def at(names: list[str], length: int) -> Draft:
        return edits.revise(draft, dict.fromkeys(names, length))

    for names in (*([name] for name in reversed(sizes)), list(sizes)):
        size = max((sizes[name] for name in names), default=0)
        lengths = [n for n in _LENGTHS if len(names) == 1 or n ** len(names) <= 2**18]
        first = [n for n in (*_FEW_LENGTHS, 16, 32) if n in lengths]
        if not any(takes(at(names, n)) for n in first):
            continue
        lengths = sorted({*lengths, size, max(size - 1, 1), 2 * size or 1} - {0})
        taken = [n for n in lengths if takes(at(names, n))]
        limit = _pattern(taken, lengths)
        if len(names) > 1:
            yield limit
            continue
        for tensor, axis in list(edits.changed_axes(draft, at(names, taken[0])).items())[:1]:
            key = f"{tensor}[{axis}]"
            typed = limit.typed and f'{{"{key}": {limit.typed}}}'
            yield Limit(limit.option, {key: limit.value}, typed)


def _pattern(taken: list[int], tried: list[int]) -> Limit:
    step = math.gcd(*taken)
    if step > 1 and taken == [n for n in tried if n % step == 0]:
        return Limit("multiple_of", step)
    if len(taken) > 2 and taken == [n for n in tried if n.bit_count() == 1 and n >= taken[0]]:
        least = taken[0].bit_length() - 1
        powers = [2**k for k in range(least, 17)]
        return Limit("sizes", powers, f"[2**k for k in range({least}, 17)]")
    if len(taken) > 1 and taken == [n for n in tried if taken[0] <= n <= taken[-1]]:
        return Limit("sizes", (taken[0], MAX_SIZE if taken[-1] == tried[-1] else taken[-1]))
    return Limit("sizes", taken)


def _values(draft: Draft, takes: Takes) -> Iterator[Limit]:
    """The widest range of round numbers whose ends the kernel takes."""

    def all_at(value: float) -> Draft:
        return edits.map_values(draft, lambda _, values: np.full_like(values, value))

    ends = (1e30, 1e9, 1e4, 1e3, 100.0, 10.0, 1.0)
    high = next((v for v in ends if takes(all_at(v))), None)
    low = next((v for v in (*(-v for v in ends), 0.0, 1e-4, 1.0) if takes(all_at(v))), None)
    if high is not None and low is not None:
        yield Limit("values", (low, high), f"({low:g}, {high:g})")
