"""Works up to a case that seems too slow.

A forecast from small calls is mostly their overhead. Left at that, a quick kernel would miss its
largest cases, and which ones would depend on the clock and not on the seed.
"""

from collections.abc import Iterator

from fuzzer.generate.values import Draft
from fuzzer.search.runner import Runner
from fuzzer.shrink.edits import revise, sizes_of


def steps_towards(runner: Runner, draft: Draft) -> Iterator[Draft]:
    """Ever larger parts of the draft that are safe to run. The caller times each in turn."""
    if runner.kernel.compile_s:  # each would be a new shape, and its time the compiler's
        return
    reached = 0
    while runner.is_too_slow(draft):
        step = _safe_part(runner, draft)
        if (
            not step
            or step.structure.elements <= reached
            or not runner.pace(step.case).is_new(step.case)
        ):
            return
        reached = step.structure.elements
        yield step


def _safe_part(runner: Runner, draft: Draft) -> Draft | None:
    while runner.is_too_slow(draft):
        sizes = sizes_of(draft)
        longest_first = sorted(sizes, key=sizes.__getitem__, reverse=True)
        halves = (revise(draft, {name: (sizes[name] + 1) // 2}) for name in longest_first)
        smaller = next((h for h in halves if h.structure.elements < draft.structure.elements), None)
        if smaller is None:
            return None
        draft = smaller
    return draft
