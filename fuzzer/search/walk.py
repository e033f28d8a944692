"""One batch of the plan: takes its steps in turn, from where the last batch stopped."""

import math
import zlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from fuzzer.execute.kernel import Kernel
from fuzzer.generate.plan import Step, steps_of, structure_of
from fuzzer.model.work import NO_GENOME, Batch, Progress, Recipe, Settings
from fuzzer.search.bench import PACE_SHARE
from fuzzer.search.casebook import Casebook
from fuzzer.search.host import Host
from fuzzer.search.trials import FILLS_IF_COMPILED, Trials

_DECLARED_SHARE = 0.5  # of the timeout: what a case of a size that the user named may take
_COMPILED_ELEMENTS = 2**19  # in all the fills of one structure


class Walk:
    def __init__(
        self, batch: Batch, settings: Settings, host: Host, kernel: Kernel | None = None
    ) -> None:
        self._batch = batch
        self._book = Casebook(batch, settings, host, kernel)
        self._space, self._trials = self._book.space, Trials(self._book, batch)
        self._steps = steps_of(self._space)
        self._progress = replace(batch.progress or Progress(), steps=len(self._steps))

    def run(self) -> None:
        book = self._book
        book.report.progress = self._progress
        while not (self._progress.is_over or self._trials.is_over()):
            step = self._steps[index := self._progress.next]
            if book.cases and book.cases + self._count_fills(step) > self._batch.max_cases:
                break
            if reason := self._take(step, index):
                self._skip(step, reason)
            book.report.progress = self._progress = replace(self._progress, next=index + 1)
            book.flush_if_due()
        ahead = _in_words(self._steps[self._progress.next :])
        book.report.progress = replace(self._progress, ahead=ahead)
        book.flush()

    def follow_up(self, recipe: Recipe, kind: str, detail: str, doubtful: bool) -> None:
        """Takes up the case on which another process ended."""
        step = self._steps[recipe.step]
        structure = structure_of(self._space, step, recipe.fill_seed)
        assert structure, "a step that ran must give its structure again"
        self._trials.follow_up(structure, recipe, step.fills, (kind, detail, doubtful))

    def _take(self, step: Step, index: int) -> str:
        """Says why not, if it is left out."""
        if math.isinf(step.cost):
            return "past the case memory"
        book, (run, _, *target) = self._book, self._batch.seed
        recipe = Recipe(NO_GENOME, zlib.crc32(repr((run, index, target)).encode()), 0, index)
        if not (structure := structure_of(self._space, step, recipe.fill_seed)):
            return ""  # the reference refuses these sizes
        if step.unread:
            self._trials.run_unread(structure, recipe)
            return ""
        failed = book.failed_cases
        book.bench.patience = _DECLARED_SHARE if step.is_declared else PACE_SHARE
        is_clean = self._trials.run(structure, recipe, self._count_fills(step), step.fills)
        return "too slow" if is_clean is None and book.failed_cases == failed else ""

    def _count_fills(self, step: Step) -> int:
        if not self._space.kernel.compile_s:
            return len(step.fills)
        most = int(_COMPILED_ELEMENTS / max(step.cost, 1))
        return max(len(step.fills), min(4 * FILLS_IF_COMPILED, most))

    def _skip(self, step: Step, reason: str) -> None:
        skipped = Counter(self._progress.skipped)
        head, tail = f"{step.topic} from ", f" ({reason})"
        shorter = (words for words in skipped if words.startswith(head) and words.endswith(tail))
        skipped[next(shorter, _in_words([step])[0] + tail)] += 1
        self._progress = replace(self._progress, skipped=dict(skipped))


def _in_words(steps: Sequence[Step]) -> tuple[str, ...]:
    least: dict[str, int] = {}
    for step in steps:
        least[step.topic] = min(least.get(step.topic, step.length), step.length)
    return tuple(f"{topic} from {n:,}" if n else f"some {topic}" for topic, n in least.items())
