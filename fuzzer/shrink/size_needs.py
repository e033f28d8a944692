"""What a failure needs of its sizes. Every statement is about lengths that were run."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from fuzzer.generate.values import Draft
from fuzzer.model.causes import Need, size_key
from fuzzer.refs.dtypes import is_half
from fuzzer.refs.ops import Pointwise
from fuzzer.shrink import edits
from fuzzer.shrink.shrinker import MARGINAL, Shrinker

GLARING = 16  # times the allowance
_FEW = 8  # elements: any case needs some, so this many is no size condition
_MOST_THRESHOLDS = 2


def size_needs(shrinker: Shrinker, shrunk: bool) -> Iterator[Need]:
    """Only a shrunk case has a threshold to tell."""
    sizes = edits.sizes_of(shrinker.draft)
    if 0 in sizes.values():
        yield from [Need("a dimension is 0", "no dimension is 0", "empty", "empty")] * shrunk
        return
    found = 0
    for name in sorted(sizes, key=sizes.__getitem__, reverse=True):
        axis = _Axis(shrinker, name, sizes[name])
        if axis.place and (need := axis.need(shrunk and found < _MOST_THRESHOLDS, not found)):
            found += 1
            yield need


@dataclass
class _Axis:
    shrinker: Shrinker
    name: str  # of the choice that sets it
    size: int  # that choice, of which the length may be a multiple

    @cached_property
    def place(self) -> tuple[str, int] | None:
        """The first tensor that has it, and where."""
        others = (
            self._at(size) for size in (self.size - 1, 2 * self.size, edits.BLOCKS[-1]) if size
        )
        places = (edits.changed_axes(self.shrinker.draft, other).items() for other in others)
        return next((place for each in places for place in each), None)

    def need(self, may_have_threshold: bool, is_first: bool) -> Need | None:
        shrinker, length, what = self.shrinker, self._length(self.shrinker.draft), self._words()
        shorter = self._at(self.size - 1) if self.size > 1 else shrinker.draft
        before = self._length(shorter)  # under a kernel's limits it may be further off
        is_long = self.size > (2 if _is_pointwise(shrinker.draft) else _FEW)
        is_long &= before < length
        if is_long and is_first and (enough := self._gradual_cure(shorter)):
            return Need(f"{what} is about {length} or more", f"{what} is {enough}", kind="gradual")
        has_threshold = may_have_threshold and is_long and self._is_limit(shorter)
        pattern, passing = self._pattern()
        group = self.name.partition("[")[0].strip(".")
        if not has_threshold:
            key = " ".join(filter(None, ("ragged", group)))
            return (
                Need(f"{what} is {pattern}", f"{what} is {passing}", "", key, "pattern")
                if pattern
                else None
            )
        condition = f"{what} > {before}" + (f" and {pattern}" if pattern else "")
        if pattern == "not a power of two" and length == 3:
            condition = f"{what} is {pattern}"
        elif not pattern and self._fails_alone(length - before):
            condition = f"{what} is {length}"
        # Format 1 took every size in a half-only failure for one that an error creeps up to.
        trigger = "size" if is_first and not _seems_gradual_in_half(shrinker) else ""
        key = size_key(shrinker.draft.case.numel if is_first else length, group)
        return Need(condition, f"{what} is {before}", trigger, key, "threshold")

    def _is_limit(self, shorter: Draft) -> bool:
        """The shorter one must pass for its length, and not for the value that it has lost."""
        other_end = edits.revise(self.shrinker.draft, {self.name: self.size - 1}, keep_end=True)
        return all(map(self.shrinker.clears, (shorter, other_end, edits.benign(shorter))))

    def _gradual_cure(self, shorter: Draft) -> int:
        """A length that passes, if the error has crept up to this one."""
        shrinker, verdict = self.shrinker, self.shrinker.verdict
        if verdict.kind != "bias" and (not verdict.mismatch or _is_pointwise(shorter)):
            return 0
        if verdict.is_error and verdict.kind != "bias":
            if shrinker.clears(shorter) or verdict.grossness > MARGINAL:
                return 0
        elif verdict.mismatch and verdict.mismatch.excess >= GLARING and verdict.kind != "bias":
            return 0
        cuts = (shorter, *(self._at(max(self.size // n, 1)) for n in (2, 4, 16, 64)))
        return next((self._length(cut) for cut in cuts if shrinker.clears(cut)), 0)

    def _fails_alone(self, step: int) -> bool:
        step = self.size - edits.sizes_of(self._at(self.size - 1)).get(self.name, self.size - step)
        longer = [self._at(self.size + times * step) for times in (1, 2)]
        return all(self._passes(draft) for draft in longer)

    def _pattern(self) -> tuple[str, int]:
        """Words for the lengths that fail, if round ones pass between them; and one of those."""
        if not self.shrinker.verdict.is_error or self.shrinker.verdict.kind == "hang":
            return "", 0
        tried = {self._length(self.shrinker.draft): False}

        def passes(size: int) -> bool:
            draft = self._at(size)
            return tried.setdefault(self._length(draft), self._passes(draft))

        power = 1 << self.size.bit_length()
        if not any(passes(max(power, block)) for block in (1, *edits.BLOCKS)):
            return "", 0
        while not passes(power):
            power *= 2
        passes(3 * power)
        for k in range(power.bit_length() - 1):
            passes(power + 2**k)
        good, bad = ([n for n, ok in tried.items() if ok == wanted] for wanted in (True, False))
        if max(bad) < min(good):  # only short ones fail
            return ("1", 2) if bad == [1] and passes(3) else ("", 0)
        block = min(n & -n for n in good)
        if all(n % block for n in bad):
            return f"not a multiple of {block}", min(good)
        if all((n.bit_count() == 1) == ok for n, ok in tried.items()):
            return "not a power of two", min(good)
        return "", 0

    def _passes(self, draft: Draft) -> bool:
        """On plain values too: repeating the case's own may hide the bug."""

        def passes(each: Draft) -> bool:
            verdict = self.shrinker.verdict_of(each)
            is_like = verdict.is_unexplained and verdict.symptom == self.shrinker.verdict.symptom
            return self.shrinker.clears(each) and not (is_like and not verdict.site)

        return passes(draft) and passes(edits.benign(draft))

    def _at(self, size: int) -> Draft:
        return edits.revise(self.shrinker.draft, {self.name: size})

    def _length(self, draft: Draft) -> int:
        assert self.place
        meta = draft.structure.metas.get(self.place[0])
        return meta.shape[self.place[1]] if meta and meta.ndim >= -self.place[1] else 0

    def _words(self) -> str:
        assert self.place
        draft, (tensor, axis) = self.shrinker.draft, self.place
        is_flat = _is_pointwise(draft) and draft.structure.metas[tensor].ndim == 1
        return f"{tensor}.numel()" if is_flat else f"{tensor}.shape[{axis}]"


def _seems_gradual_in_half(shrinker: Shrinker) -> bool:
    structure, mismatch = shrinker.draft.structure, shrinker.verdict.mismatch
    if not mismatch or _is_pointwise(shrinker.draft) or not is_half(structure.dtype):
        return False
    is_slight = mismatch.excess < GLARING or mismatch.rel_linf < 0.05
    return is_slight or "float32" in structure.space.dtypes


def _is_pointwise(draft: Draft) -> bool:
    return isinstance(draft.structure.space.op.facts, Pointwise)
