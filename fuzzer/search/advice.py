"""What the author of a kernel could declare so that a failure is none."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from fuzzer.generate.values import Draft
from fuzzer.model.failure import Cause
from fuzzer.refs.formats import FORMATS
from fuzzer.search.bench import Bench
from fuzzer.shrink.covering import layout_limit, rejection_limit
from fuzzer.shrink.shrinker import OutOfBudget, Shrinker
from fuzzer.shrink.structure import LARGE

_LEEWAYS: dict[str, dict[str, Any]] = {
    "flush_to_zero=True": {"flush_to_zero": True},
    'precision="tf32"': {"precision": "tf32"},
}


def with_limit(bench: Bench, shrinker: Shrinker, cause: Cause, first_seen: Draft) -> Cause:
    verdict = shrinker.verdict
    with suppress(OutOfBudget):
        if verdict.kind == "exception":
            limit = rejection_limit(shrinker)
            # Each thing that a kernel rejects is a finding of its own.
            return replace(cause, limit=limit, trigger=limit.partition("=")[0] or cause.trigger)
        if cause.trigger == "layout":
            limit = layout_limit(shrinker.draft, lambda draft: not shrinker.fails(draft))
            return replace(cause, limit=limit)
    if verdict.mismatch and not bench.is_fragile and cause.trigger not in ("stateful", "flaky"):
        # A shrunk case fails narrowly, so any leeway might excuse it.
        drafts = [d for d in (shrinker.draft, first_seen) if d.structure.elements <= LARGE]
        return replace(cause, limit=_leeway(bench, drafts))
    return cause


def _leeway(bench: Bench, drafts: Sequence[Draft]) -> str:
    for text, change in _LEEWAYS.items():
        if "precision" in change and any(FORMATS[d.structure.dtype].bits != 32 for d in drafts):
            continue
        kernel = replace(bench.kernel, leeway=replace(bench.kernel.leeway, **change))
        lenient = replace(bench, kernel=kernel)
        if drafts and not any(lenient.run(draft.case, thorough=False).failed for draft in drafts):
            return text
    return ""
