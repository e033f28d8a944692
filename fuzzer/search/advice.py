"""What the author of a kernel could declare so that a failure is none.

No advice is given untried: under it the case must pass, new cases must not fail alike, and there
must be something left to test.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np

from fuzzer.generate.draw import decode_structure, least_elements
from fuzzer.generate.structure import Space
from fuzzer.generate.values import Draft, filled
from fuzzer.model.failure import Cause
from fuzzer.model.verdict import Verdict, at_least
from fuzzer.model.work import CHOICE_BYTES
from fuzzer.search.runner import Runner
from fuzzer.shrink.covering import Limit, layout_limit, rejection_limits
from fuzzer.shrink.shrinker import OutOfBudget, Shrinker

_FRESH = 24  # cases
_MOST_ELEMENTS = 2048  # in one of those
_MOST_LIMITS = 4


def with_limit(runner: Runner, shrinker: Shrinker, cause: Cause) -> Cause:
    verdict = shrinker.verdict
    if code := verdict.source.partition(": ")[2]:  # each line that raises is a finding of its own
        cause = replace(cause, needs=(code,))
    with suppress(OutOfBudget):
        if verdict.kind == "exception":
            limits = rejection_limits(shrinker, shrinker.draft)
            cause = replace(cause, trigger=limits[0].option if limits else cause.trigger)
            return replace(cause, limit=_completed(shrinker, limits))
        if cause.trigger == "layout":
            limit = layout_limit(shrinker.draft, lambda draft: not shrinker.fails(draft))
            if limit and _is_tested(_verdicts(shrinker, [limit])):
                return replace(cause, limit=limit.text)
        elif verdict.mismatch and not runner.is_fragile and cause.category not in ("state", "race"):
            return replace(cause, limit=_contract(runner, shrinker, cause))
    return cause


def _completed(shrinker: Shrinker, limits: list[Limit]) -> str:
    """With more of them, while the same line goes on rejecting cases."""
    while 0 < len(limits) <= _MOST_LIMITS:
        tried = _verdicts(shrinker, limits)
        again = next((draft for draft, v in tried if v.site == shrinker.verdict.site), None)
        if again is None:
            return ", ".join(limit.text for limit in limits) if _is_tested(tried) else ""
        more = rejection_limits(shrinker, again)
        if not more or any(new.option == old.option for new in more for old in limits):
            break
        limits = limits + more
    return ""


def _contract(runner: Runner, shrinker: Shrinker, cause: Cause) -> str:
    text = "flush_to_zero=True"
    change: dict[str, Any] = {"flush_to_zero": True}
    if cause.category == "tf32":
        text, change = 'precision="tf32"', {"precision": "tf32"}
    draft, verdict = shrinker.draft, shrinker.verdict
    with_contract = runner.with_contract(**change).trial_for(verdict)
    declared = Shrinker(draft, with_contract(draft), with_contract, shrinker.exhausted)
    if declared.verdict.failed:
        return ""
    tried = [(other, declared.verdict_of(other)) for other in _fresh(draft.structure.space)]
    again = any(v.failed and at_least(v.severity, verdict.severity) for _, v in tried)
    return text if _is_tested(tried) and not again else ""


def _verdicts(shrinker: Shrinker, limits: Sequence[Limit]) -> list[tuple[Draft, Verdict]]:
    draft = shrinker.draft
    for limit in limits:
        draft = limit.on(draft)
    return [(other, shrinker.verdict_of(other)) for other in _fresh(draft.structure.space)]


def _is_tested(tried: Sequence[tuple[Draft, Verdict]]) -> bool:
    """Another line may still reject a case: that is another finding, with advice of its own."""
    return any(d.structure.elements > 1 and v.status != "unsupported" for d, v in tried)


def _fresh(space: Space) -> list[Draft]:
    def drafts() -> Iterator[Draft]:
        rng, most = np.random.default_rng(0), max(_MOST_ELEMENTS, 8 * least_elements(space))
        for seed in range(4 * _FRESH):
            decoded = decode_structure(space, rng.bytes(CHOICE_BYTES))
            if decoded and decoded[0].elements <= most:
                yield next(filled(decoded[0], seed))

    return list(islice(drafts(), _FRESH))
