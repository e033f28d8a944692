"""Which limit a kernel's author could declare to leave out an input that the kernel rejects.

Each answer is tried: under the limit, the case must get past the line that raised.
"""

import json
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from fuzzer.generate.values import Draft
from fuzzer.model.limits import EVERY
from fuzzer.refs.choices import MAX_RANK, MAX_SIZE
from fuzzer.shrink import edits
from fuzzer.shrink.shrinker import Shrinker

Edit = Callable[[Draft], Draft]
Takes = Callable[[Draft], bool]

_LENGTHS = sorted({*range(1, 9), *(m * 2**k for k in range(2, 9) for m in (2, 3, 4))})
_FEW_LENGTHS = (1, 2, 64, 256)  # of which a kernel takes one, if the size is what it objects to


@dataclass(frozen=True)
class _Cover:
    text: str  # as it is typed in `check`
    edit: Edit


def rejection_limit(shrinker: Shrinker) -> str:
    draft, site = shrinker.draft, shrinker.verdict.site

    def takes(candidate: Draft) -> bool:
        verdict = shrinker.verdict_of(candidate)
        return not verdict.site or verdict.site > site

    if cover := _cover(draft, takes):
        return cover.text
    # One statement may test two things.
    for start in (*(_in_rank(draft, r) for r in (2, 3, 4)), *_in_other_dtypes(draft)):
        if (second := _cover(start, takes)) and (first := _cover(second.edit(draft), takes)):
            return f"{first.text}, {second.text}"
    return ""


def layout_limit(draft: Draft, takes: Takes) -> str:
    return next((cover.text for cover in _layouts(draft, takes)), "")


def _cover(draft: Draft, takes: Takes) -> _Cover | None:
    families = (_plain, _layouts, _dtypes, _arguments, _ranks, _sizes, _values)
    return next((cover for family in families for cover in family(draft, takes)), None)


def _limited(**changes: Any) -> Edit:
    def edit(draft: Draft) -> Draft:
        limits = draft.structure.space.kernel.limits
        merged = {
            name: getattr(limits, name) | value if isinstance(value, dict) else value
            for name, value in changes.items()
        }
        return edits.under_limits(draft, replace(limits, **merged))

    return edit


def _plain(draft: Draft, takes: Takes) -> Iterator[_Cover]:
    for name in ("empty", "broadcast"):
        if takes((edit := _limited(**{name: False}))(draft)):
            yield _Cover(f"{name}=False", edit)


def _layouts(draft: Draft, takes: Takes) -> Iterator[_Cover]:
    """The widest that will do. A padded row differs from a contiguous one only beside another."""
    if not edits.strided_names(draft):
        return
    sizes = edits.sizes_of(draft)
    taller = edits.revise(_in_rank(draft, 2), {name: 2 for name in sizes if sizes[name] < 2})
    taller = edits.revise(taller, {n: 2 for n, v in edits.sizes_of(taller).items() if v < 2})
    for layout in ("unit_last_stride", "contiguous", "aligned"):
        edit = _limited(layouts={EVERY: layout})
        also = edits.padded(taller) if layout == "unit_last_stride" else None
        if takes(edit(draft)) and (also is None or takes(also)):
            yield _Cover(f'layout="{layout}"', edit)


def _in_other_dtypes(draft: Draft) -> list[Draft]:
    structure = draft.structure
    return [edits.in_dtype(draft, t) for t in structure.space.dtypes if t != structure.dtype]


def _dtypes(draft: Draft, takes: Takes) -> Iterator[_Cover]:
    if taken := [other.structure.dtype for other in _in_other_dtypes(draft) if takes(other)]:
        yield _Cover(f"dtypes={json.dumps(taken)}", partial(edits.in_dtype, dtype=taken[0]))


def _arguments(draft: Draft, takes: Takes) -> Iterator[_Cover]:
    structure = draft.structure
    usual = {n: -1 for n, choice in structure.asked.items() if choice.kind == "axis"}
    given = {*structure.arguments, *structure.slots}
    options = [*usual.items(), *((n, v) for n, v in structure.space.op.defaults.items())]
    for name, value in options:
        if name in given and takes((edit := _limited(fixed={name: value}))(draft)):
            yield _Cover(f'fixed={{"{name}": {value!r}}}', edit)


def _first(draft: Draft) -> str:
    return next(name for name in draft.structure.space.op.parameters if name in draft.values)


def _in_rank(draft: Draft, rank: int) -> Draft:
    return _limited(ranks={_first(draft): (rank,)})(draft)


def _ranks(draft: Draft, takes: Takes) -> Iterator[_Cover]:
    ranks = [rank for rank in range(MAX_RANK + 1) if takes(_in_rank(draft, rank))]
    if any(ranks):  # a 0-dim tensor alone merely has no size to object to
        is_run = ranks == list(range(ranks[0], ranks[-1] + 1))
        text = ranks[0] if len(ranks) == 1 else (ranks[0], ranks[-1]) if is_run else ranks
        yield _Cover(f"rank={text}", partial(_in_rank, rank=ranks[0]))


def _sizes(draft: Draft, takes: Takes) -> Iterator[_Cover]:
    sizes = edits.sizes_of(draft)

    def at(names: list[str], length: int) -> Edit:
        return partial(edits.revise, changes=dict.fromkeys(names, length))

    for names in (*([name] for name in reversed(sizes)), list(sizes)):
        size = max((sizes[name] for name in names), default=0)
        lengths = [n for n in _LENGTHS if len(names) == 1 or n ** len(names) <= 2**18]
        first = [n for n in (*_FEW_LENGTHS, 16, 32) if n in lengths]
        if not any(takes(at(names, n)(draft)) for n in first):
            continue
        lengths = sorted({*lengths, size, max(size - 1, 1), 2 * size or 1} - {0})
        taken = [n for n in lengths if takes(at(names, n)(draft))]
        edit = at(names, taken[0])
        option, value = _pattern(taken, lengths)
        if len(names) > 1:
            yield _Cover(f"{option}={value}", edit)
        elif axis := edits.changed_axis(draft, edit(draft)):
            yield _Cover(f'{option}={{"{axis[0]}[{axis[1]}]": {value}}}', edit)


def _pattern(taken: list[int], tried: list[int]) -> tuple[str, object]:
    step = math.gcd(*taken)
    if step > 1 and taken == [n for n in tried if n % step == 0]:
        return "multiple_of", step
    if taken == [n for n in tried if n.bit_count() == 1 and n >= taken[0]]:
        return "sizes", f"[2**k for k in range({taken[0].bit_length() - 1}, 17)]"
    if len(taken) > 1 and taken == [n for n in tried if taken[0] <= n <= taken[-1]]:
        return "sizes", (taken[0], MAX_SIZE if taken[-1] == tried[-1] else taken[-1])
    return "sizes", taken


def _values(draft: Draft, takes: Takes) -> Iterator[_Cover]:
    """The widest range of round numbers whose ends the kernel takes."""

    def all_at(value: float) -> Draft:
        return edits.map_values(draft, lambda _, values: np.full_like(values, value))

    ends = (1e30, 1e9, 1e4, 1e3, 100.0, 10.0, 1.0)
    high = next((v for v in ends if takes(all_at(v))), None)
    low = next((v for v in (*(-v for v in ends), 0.0, 1e-4, 1.0) if takes(all_at(v))), None)
    if high is not None and low is not None:
        yield _Cover(f"values=({low:g}, {high:g})", _limited(values={EVERY: (low, high)}))
