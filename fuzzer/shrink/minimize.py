"""The order of the shrinking passes."""

from contextlib import suppress
from dataclasses import replace

from fuzzer.shrink.amplify import sharpen
from fuzzer.shrink.edits import contiguous, forward_only, small, without_unread_nan
from fuzzer.shrink.shrinker import OutOfBudget, Shrinker
from fuzzer.shrink.structure import (
    shrink_sizes,
    shrink_strategies,
    shrink_with_hypothesis,
    simplify_options,
)
from fuzzer.shrink.values import plant, simplify_values

_FEW = 8  # elements


def minimize(shrinker: Shrinker, choice_bytes: bytes | None) -> bool:
    """Returns whether the structure was fully shrunk before the budget ran out."""
    shrunk = False
    with suppress(OutOfBudget):
        _drop_earlier_calls(shrinker)
        for name in list(shrinker.draft.unread_masks):
            shrinker.attempt(without_unread_nan(shrinker.draft, [name]))
        # A crash or an overrun in a backward case may well be the forward kernel's.
        if shrinker.verdict.symptom != "values" and shrinker.draft.case.direction == "backward":
            shrinker.attempt(forward_only(shrinker.draft))
        plant(shrinker)
        shrinker.attempt(small(shrinker.draft))
        if choice_bytes and shrinker.draft.structure.elements > _FEW and not shrinker.draft.earlier:
            shrink_with_hypothesis(shrinker, choice_bytes)
        shrinker.attempt(contiguous(shrinker.draft))
        for _ in range(2):  # what a smaller case can do without, a larger one could not
            shrink_sizes(shrinker)
            simplify_options(shrinker)
            plant(shrinker)
        shrink_sizes(shrinker)
        while shrinker.draft.structure.elements > _FEW and sharpen(shrinker):
            shrinker.values_matter = True
            shrink_sizes(shrinker)
        shrunk = True
        shrink_strategies(shrinker)
        simplify_values(shrinker)
        shrink_sizes(shrinker)
    return shrunk


def _drop_earlier_calls(shrinker: Shrinker) -> None:
    step = len(shrinker.draft.earlier) // 2
    while step:
        start = 0
        while start < len(calls := shrinker.draft.earlier):
            rest = calls[:start] + calls[start + step :]
            if not (rest and shrinker.attempt(replace(shrinker.draft, earlier=rest))):
                start += step
        step //= 2
