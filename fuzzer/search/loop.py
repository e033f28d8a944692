"""One batch of the random search: draws structures, and fills each several times."""

import time
from collections import deque
from statistics import median

from fuzzer.execute.kernel import Kernel
from fuzzer.generate.draw import express, express_alike, least_elements
from fuzzer.generate.structure import Structure
from fuzzer.model.verdict import Verdict
from fuzzer.model.work import GENOME_BYTES, NO_GENOME, Batch, Recipe, Settings
from fuzzer.refs.ops import Composite, Pointwise
from fuzzer.search.casebook import Casebook
from fuzzer.search.host import Host
from fuzzer.search.model_sizes import ModelCase
from fuzzer.search.trials import FILLS_IF_COMPILED, Trials

_CLIMB_SHARE = 0.2
_MOST_BARREN = 200
_VOLLEY_ELEMENTS = 65536  # in all its cases together, so that their references fit a core's cache
_FILLING_PER_DRAW = 12  # the time for a structure's cases, over that for drawing it
_MOST_FILLS = 128
_MODEL_EVERY = 8  # batches
_UNREAD_EVERY = 4  # structures
_COSTLY = 8192  # elements


class Search:
    def __init__(
        self, batch: Batch, settings: Settings, host: Host, kernel: Kernel | None = None
    ) -> None:
        self._batch = batch
        self._book = Casebook(batch, settings, host, kernel)
        self._space, self._trials = self._book.space, Trials(self._book, batch, self._steer)
        self._draw_s: deque[float] = deque(maxlen=16)
        self._closest: tuple[float, Recipe, int] | None = None  # with its genome's used length
        self._recipe, self._used = Recipe(b"", 0, 0), 0  # of the structure at hand

    def run(self) -> None:
        book, facts, seed = self._book, self._space.op.facts, self._batch.seed
        is_due = self._space.settings.model_sizes and len(seed) > 1 and seed[1] % _MODEL_EVERY == 2
        if is_due and isinstance(facts, Composite) and facts.tiling:
            ModelCase(book, int(book.rng.integers(2**63))).run()
        barren = 0  # draws in a row that gave no case to run
        while barren <= _MOST_BARREN and not self._trials.is_over():
            genome, fill_seed = self._next_genome()
            cases, started, one_off_s = book.cases, time.monotonic(), book.one_off_s
            is_large = False
            if expressed := self._express(genome):
                self._draw_s.append(time.monotonic() - started)
                self._recipe, self._used = Recipe(genome, fill_seed, 0), expressed[1]
                is_large = expressed[0].elements > max(_COSTLY, 8 * least_elements(self._space))
                if not (is_large and book.is_timed) or book.shares.allows("large"):
                    self._try(expressed[0], is_large)
            took_s = time.monotonic() - started - (book.one_off_s - one_off_s)
            book.shares.charge("large", took_s * is_large)
            barren = (barren + 1) * (book.cases == cases)
            book.flush_if_due()
        book.flush()

    def follow_up(self, recipe: Recipe, kind: str, detail: str, doubtful: bool) -> None:
        """Takes up the case on which another process ended."""
        if recipe.genome == NO_GENOME:
            draft = ModelCase(self._book, recipe.fill_seed).draft(recipe.fill)
            self._book.died(draft, None, kind, detail, doubtful)
            return
        expressed = self._express(recipe.genome)
        assert expressed, "a genome that ran must give its structure again"
        self._trials.follow_up(expressed[0], recipe, (), (kind, detail, doubtful))

    def _express(self, genome: bytes) -> tuple[Structure, int] | None:
        return (express_alike if self._batch.target.peers else express)(self._space, genome)

    def _next_genome(self) -> tuple[bytes, int]:
        """Mostly a new one; at times the one that came closest to failing, slightly changed."""
        rng = self._book.rng
        if self._closest is None or self._batch.target.peers or rng.random() > _CLIMB_SHARE:
            return rng.bytes(GENOME_BYTES), int(rng.integers(2**63))
        closeness, recipe, used = self._closest
        self._closest = closeness * 0.8, recipe, used  # so that one case cannot hold the lead
        genome = bytearray(recipe.genome)
        for position in rng.integers(used, size=2):
            genome[position] = int(rng.integers(256))
        return bytes(genome), recipe.fill_seed

    def _try(self, structure: Structure, is_large: bool) -> None:
        book, started, count = self._book, time.monotonic(), self._count_fills(structure)
        one_off_s, is_clean = book.one_off_s, self._trials.run(structure, self._recipe, count)
        if book.is_timed and is_clean and not self._space.kernel.compile_s:
            took_s = time.monotonic() - started - (book.one_off_s - one_off_s)
            room = min(max(_FILLING_PER_DRAW * median(self._draw_s) / took_s, 0.7), 4)
            book.shares.fills[_size_class(structure)] = min(round(count * room), _MOST_FILLS)
        is_due = is_clean and not is_large and self._recipe.fill_seed % _UNREAD_EVERY == 0
        is_due = is_due and (not book.is_timed or book.shares.allows("unread"))
        if is_due and not self._trials.is_over(patient=True):
            with book.shares.spending("unread"):
                self._trials.run_unread(structure, self._recipe)

    def _count_fills(self, structure: Structure) -> int:
        """Drawing costs as much as many small cases; a large case is worth a new structure."""
        if not structure.elements:
            return 1
        most = 8 if isinstance(self._space.op.facts, Pointwise) else 4
        if self._book.is_timed and not self._space.kernel.compile_s:
            most = max(most, self._book.shares.fills.get(_size_class(structure), 4 * most))
        count = max(2, min(most, _VOLLEY_ELEMENTS // structure.elements))
        return count * (FILLS_IF_COMPILED if self._space.kernel.compile_s else 1)

    def _steer(self, verdict: Verdict) -> None:
        if verdict.closeness > (self._closest[0] if self._closest else 0.3):
            self._closest = verdict.closeness, self._recipe, self._used


def _size_class(structure: Structure) -> int:
    return structure.elements.bit_length() // 3
