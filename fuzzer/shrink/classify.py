"""Finds the class of a wrong value's cause by experiment."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from fuzzer.generate.values import Draft
from fuzzer.model.causes import Need
from fuzzer.model.verdict import Verdict
from fuzzer.refs.dtypes import is_float, is_half
from fuzzer.shrink import edits
from fuzzer.shrink.shrinker import Shrinker, same_error

# A whole tensor times one of these is as well conditioned as before, and rounds differently.
_JITTERS = (1.011, 0.993, 1.023, 0.981)
_FLOAT32_DIGITS = 1e-5


@dataclass(frozen=True)
class Evidence:
    shrinker: Shrinker  # its trials see failures of every severity
    needs: Sequence[Need]
    values: str  # the class of the values that it needs, if they have one
    tensors: Sequence[str]  # those whose values it needs
    declaring: Callable[[str, Draft], Verdict]  # a trial with this `precision` declared

    def cause(self) -> str:
        draft, verdict = self.shrinker.draft, self.shrinker.verdict
        mismatch, dtype = verdict.mismatch, draft.structure.dtype
        assert mismatch
        if self.values == "non-finite":
            return "special-values"
        if not is_float(dtype):
            return "logic" if verdict.is_error else "precision"
        if not is_float(mismatch.dtype) or verdict.output in draft.structure.space.op.codes:
            return "logic"
        is_lost = not np.isfinite(mismatch.actual[mismatch.worst])
        is_harsh = self.values in ("large", "small")
        if is_half(dtype) and not self.is_in("float32"):
            if dtype == "float16" and self._leaves_float16(is_lost):
                return "half-overflow"
            if any(need.kind == "gradual" for need in self.needs):
                return "half-accumulator"
            # Without float32 to pass in, a slight slip in the logic would be explained as well.
            is_rounding = "float32" in draft.structure.space.dtypes or self._is_erratic(draft)
            if verdict.is_error and is_rounding and not self.declaring("half", draft).is_error:
                return "precision"
        if not verdict.is_error:
            return "unstable-formula" if verdict.severity == "edge" else "precision"
        if dtype == "float32" and self._is_erratic(draft) and self._is_tf32():
            return "tf32"
        if dtype == "float64" and mismatch.rel_linf < _FLOAT32_DIGITS:
            return "precision"
        if (is_harsh and is_lost) or self._cancels():
            return "unstable-formula"
        if any(map(self._is_erratic, (draft, self._mildest()))):
            return "unstable-formula" if self.tensors else "precision"
        return "logic"

    def is_in(self, dtype: str) -> bool:
        """Whether the same case shows the same error in that dtype."""
        draft = self.shrinker.draft
        if dtype not in draft.structure.space.dtypes:
            return False
        other = self.shrinker.verdict_of(edits.in_dtype(draft, dtype))
        return same_error(other, self.shrinker.verdict)

    def _cancels(self) -> bool:
        """Whether it needs a large mean and no size. Then rounding may take all, and smoothly."""
        kinds = {need.kind for need in self.needs}
        return "mean" in kinds and "threshold" not in kinds

    def _is_tf32(self) -> bool:
        """It needs no special values, and a declaration explains it on any."""
        drafts = self.shrinker.draft, edits.benign(self.shrinker.draft)
        return all(not self.declaring("tf32", draft).is_unexplained for draft in drafts)

    def _leaves_float16(self, is_lost: bool) -> bool:
        """bfloat16 has fewer digits and more range, so only a matter of range passes there."""
        shrinker, far = self.shrinker, edits.LARGE_VALUE
        draft = shrinker.draft
        if "bfloat16" in draft.structure.space.dtypes:
            if self.is_in("bfloat16") or shrinker.fails(edits.in_dtype(draft, "bfloat16")):
                return False
            if self.tensors and self.declaring("float16", draft).severity == "edge":
                return True
        harsh = [name for name in self.tensors if not 1 / far < edits.peak_of(draft, name) < far]
        is_scale = bool(harsh) and shrinker.clears(edits.near_one(draft, harsh))
        return is_scale or (is_lost and bool(self.tensors))

    def _is_erratic(self, draft: Draft) -> bool:
        """A wrong formula's error follows its inputs smoothly. One made of roundings does not."""
        if not (mismatch := self.shrinker.verdict_of(draft).mismatch):
            return False
        at, output = mismatch.worst, self.shrinker.verdict_of(draft).output
        error = mismatch.actual[at] - mismatch.expected[at]
        for factor in _JITTERS:
            other = self.shrinker.verdict_of(_jittered(draft, factor))
            if (near := other.mismatch) and other.output == output:
                change = near.actual[at] - near.expected[at] - error
                if abs(change) > abs(error) / 3:
                    return True
        return False

    def _mildest(self) -> Draft:
        """The values as near to 1 as still fails. Further out, rounding may take all of a term."""
        draft = self.shrinker.draft
        factor = {"large": 1 / 4, "small": 4}.get(self.values, 1)
        for _ in range(12 * (factor != 1)):
            milder = edits.scaled(draft, factor, self.tensors)
            if not self.shrinker.verdict_of(milder).is_unexplained:
                break
            draft = milder
        return draft


def _jittered(draft: Draft, factor: float) -> Draft:
    """A tensor that would leave its range stays as it is: the way back in is no small step."""
    scaled = edits.scaled(draft, factor).values
    free = [
        n
        for n in edits.float_names(draft)
        if np.allclose(scaled[n], draft.values[n], 0.25, 0, True)
    ]
    return edits.scaled(draft, factor, free) if free else draft
