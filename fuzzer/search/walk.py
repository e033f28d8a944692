"""One batch of the plan: takes its steps in turn, from where the last batch stopped."""

import math
import zlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from fuzzer.execute.kernel import Kernel
from fuzzer.generate.plan import Step, steps_of, structure_of
from fuzzer.generate.structure import Structure
from fuzzer.generate.values import blank
from fuzzer.model.work import NO_CHOICES, Batch, Progress, Recipe, Settings
from fuzzer.search.deduplicator import Deduplicator
from fuzzer.search.host import Host
from fuzzer.search.runner import PACE_SHARE
from fuzzer.search.trials import FILLS_IF_COMPILED, Trials

_SLOW_S = 0.025  # for one case
_DECLARED_SHARE = 0.5  # of the timeout: what a case of a size that the user named may take
_COMPILED_ELEMENTS = 2**19  # in all the fills of one structure


class Walk:
    def __init__(
        self, batch: Batch, settings: Settings, host: Host, kernel: Kernel | None = None
    ) -> None:
        self._batch = batch
        self._dedup = Deduplicator(batch, settings, host, kernel)
        self._space, self._trials = self._dedup.space, Trials(self._dedup, batch)
        self._steps = steps_of(self._space)
        self._progress = replace(batch.progress or Progress(), steps=len(self._steps))

    def run(self) -> None:
        dedup = self._dedup
        self._tell()
        while not (self._progress.is_over or self._trials.is_over()):
            step = self._steps[index := self._progress.order[self._progress.next]]
            if dedup.cases and dedup.cases + self._count_fills(step) > self._batch.max_cases:
                break
            before = self._progress
            if reason := self._take(step, index):
                self._skip(step, reason)
            is_regular, self._progress = self._progress is before, self._advanced()
            dedup.report.progress = self._progress
            (dedup.flush_if_due if is_regular else dedup.flush)()
        self._tell()

    def _advanced(self) -> Progress:
        progress = replace(self._progress, next=self._progress.next + 1)
        if progress.next != len(self._steps):
            return progress
        return replace(progress, deferred=tuple(sorted(progress.deferred, key=self._price)))

    def _price(self, index: int) -> float:
        """A size with plain options comes before the same size with others."""
        structure = structure_of(self._space, step := self._steps[index], self._seed_of(index))
        return self._forecast_s(structure) * (1 + 3 * step.is_random) if structure else 0

    def _tell(self) -> None:
        rest = [self._steps[i] for i in self._progress.order[self._progress.next :]]
        self._dedup.report.progress = self._progress = replace(
            self._progress, ahead=_in_words(rest)
        )
        self._dedup.flush()

    def _seed_of(self, index: int) -> int:
        run, _, *target = self._batch.seed
        return zlib.crc32(repr((run, index, target)).encode())

    def _forecast_s(self, structure: Structure) -> float:
        case = blank(structure).case
        return self._dedup.runner.pace(case).forecast_s(case)

    def _is_deferred(self, structure: Structure) -> bool:
        """Or one dimension that the kernel loops over would take the time of all the others."""
        is_first_turn = self._progress.next < len(self._steps)
        if not is_first_turn or math.isinf(self._batch.max_s) or self._space.kernel.compile_s:
            return False
        least_s = self._dedup.runner.pace(blank(structure).case).least_s
        return self._forecast_s(structure) > max(_SLOW_S, 4 * least_s)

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
        dedup, recipe = self._dedup, Recipe(NO_CHOICES, self._seed_of(index), 0, index)
        if not (structure := structure_of(self._space, step, recipe.fill_seed)):
            return ""  # the reference refuses these sizes
        if self._is_deferred(structure):
            self._progress = replace(self._progress, deferred=(*self._progress.deferred, index))
            return ""
        if step.unread:
            self._trials.run_unread(structure, recipe)
            return ""
        failed = dedup.failed_cases
        dedup.runner.patience = _DECLARED_SHARE if step.is_declared else PACE_SHARE
        is_clean = self._trials.run(structure, recipe, self._count_fills(step), step.fills)
        return "too slow" if is_clean is None and dedup.failed_cases == failed else ""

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
