"""One batch: draws structures, fills each several times, and follows up what fails."""

import math
import time
from collections import deque
from itertools import islice
from statistics import median

from fuzzer.execute.kernel import Kernel
from fuzzer.execute.run import Outcome
from fuzzer.execute.volley import suits_volley
from fuzzer.generate.draw import express, express_alike
from fuzzer.generate.structure import Structure
from fuzzer.generate.values import Draft, Filler, Fills, filled
from fuzzer.judge.rigor import HASTY, SEARCHING, Rigor
from fuzzer.model.verdict import Verdict
from fuzzer.model.work import GENOME_BYTES, NO_GENOME, TOO_SLOW, Batch, Cell, Recipe, Settings
from fuzzer.refs.ops import Composite, Pointwise
from fuzzer.search.approach import steps_towards
from fuzzer.search.casebook import Casebook
from fuzzer.search.gauge import least_caught
from fuzzer.search.host import Host
from fuzzer.search.model_sizes import ModelCase
from fuzzer.shrink.structure import LARGE

_CLIMB_SHARE = 0.2
_MOST_BARREN = 200
_FILLS_IF_COMPILED = 8  # times as many
_VOLLEY_ELEMENTS = 24576  # in all its cases together, so that their references fit a core's cache
_FILLING_PER_DRAW = 6  # the time for a structure's cases, over that for drawing it
_MOST_ZEAL = 16
_MODEL_EVERY = 8  # batches
_QUICK_S = 0.005  # for one call


class Search:
    def __init__(
        self, batch: Batch, settings: Settings, host: Host, kernel: Kernel | None = None
    ) -> None:
        self._batch, self._host = batch, host
        self._book = Casebook(batch, settings, host, kernel)
        self._space, self._bench = self._book.space, self._book.bench
        self._gauged: set[str] = set()  # dtypes
        self._barren = 0  # draws in a row that gave no case to run
        self._draw_s: deque[float] = deque(maxlen=16)
        self._zeal = 1.0  # times as many fills, for as long as they are cheap
        self._closest: tuple[float, Recipe, int] | None = None  # with its genome's used length
        self._recipe, self._used = Recipe(b"", 0, 0), 0  # of the structure at hand

    def run(self) -> None:
        facts, seed = self._space.op.facts, self._batch.seed
        is_due = self._space.settings.model_sizes and len(seed) > 1 and seed[1] % _MODEL_EVERY == 2
        if is_due and isinstance(facts, Composite) and facts.tiling:
            ModelCase(self._book, int(self._book.rng.integers(2**63))).run()
        while not self._done():
            genome, fill_seed = self._next_genome()
            cases, started = self._book.cases, time.monotonic()
            if expressed := self._express(genome):
                self._draw_s.append(time.monotonic() - started)
                self._recipe, self._used = Recipe(genome, fill_seed, 0), expressed[1]
                self._try_fills(expressed[0])
            self._barren = (self._barren + 1) * (self._book.cases == cases)
            self._book.flush_if_due()
        self._book.flush()

    def follow_up(self, recipe: Recipe, kind: str, detail: str, doubtful: bool) -> None:
        """Takes up the case on which another process ended."""
        if recipe.genome == NO_GENOME:
            draft = ModelCase(self._book, recipe.fill_seed).draft(recipe.fill)
            self._book.died(draft, None, kind, detail, doubtful)
            return
        expressed = self._express(recipe.genome)
        assert expressed, "a genome that ran must give its structure again"
        *earlier, draft = islice(filled(expressed[0], recipe.fill_seed), recipe.fill + 1)
        if self._bench.device.type != "cpu":  # a fault shows only when the host waits for it
            again = (d for d in earlier if self._bench.isolated(d, brief=True).kind == kind)
            draft = next(again, draft)
        self._book.died(draft, recipe.genome, kind, detail, doubtful)

    def _express(self, genome: bytes) -> tuple[Structure, int] | None:
        return (express_alike if self._batch.target.peers else express)(self._space, genome)

    def _done(self, patient: bool = False) -> bool:
        if self._barren > _MOST_BARREN:
            return True
        cases = self._book.cases
        late = cases > 0 and time.monotonic() - self._book.started > self._batch.max_s
        return (late and not patient) or cases >= self._batch.max_cases or self._host.stopping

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

    def _try_fills(self, structure: Structure) -> None:
        count, started = self._count_fills(structure), time.monotonic()
        fills = Filler(structure, self._recipe.fill_seed).take(count)
        self._host.note(self._recipe)
        if not self._work_up_to(fills[0]):
            return
        self._bench.forget_runs()
        rigor = HASTY if structure.elements > LARGE else SEARCHING
        is_clean = (self._fire if self._is_for_volley(fills) else self._one_by_one)(fills, rigor)
        # On a budget of cases no clock is read, so that a seed repeats a run.
        if math.isinf(self._batch.max_cases):
            is_cheap = time.monotonic() - started < _FILLING_PER_DRAW * median(self._draw_s)
            self._zeal = min(max(self._zeal * (1.5 if is_cheap else 0.7), 1), _MOST_ZEAL)
            self._zeal = self._zeal if is_clean else 1

    def _work_up_to(self, draft: Draft) -> bool:
        """Whether it can be run."""
        for step in steps_towards(self._bench, draft):
            self._bench.forget_runs()
            if (verdict := self._bench.clock(step)).failed and verdict.severity == "error":
                self._book.failed(step, verdict)
                return False
        is_slow = self._bench.is_too_slow(draft)
        if is_slow and self._bench.pace.is_settled:
            self._book.report.unjudged[TOO_SLOW] += 1
        return not is_slow

    def _count_fills(self, structure: Structure) -> int:
        """Drawing costs as much as many small cases; a large case is worth a new structure."""
        if not structure.elements:
            return 1
        most = self._zeal * (8 if isinstance(self._space.op.facts, Pointwise) else 4)
        count = max(2, min(int(most), _VOLLEY_ELEMENTS // structure.elements))
        # A new structure is compiled anew, which takes as long as a thousand cases.
        count *= _FILLS_IF_COMPILED if self._space.kernel.compile_s else 1
        return int(min(count, self._batch.max_cases - self._book.cases))

    def _is_for_volley(self, fills: Fills) -> bool:
        """A volley cannot be cut short, so its cases must be known to be quick."""
        bench, case = self._bench, fills[0].case
        return (
            self._host.is_expendable
            and len(fills) > 1
            and bench.pace.is_settled
            and (math.isinf(self._batch.max_s) or bench.pace.forecast_s(case) < _QUICK_S)
            and suits_volley(bench.kernel, case, bench.device)
        )

    def _one_by_one(self, fills: Fills, rigor: Rigor) -> bool:
        """Whether none failed."""
        is_clean = True
        for fill in range(len(fills)):
            if self._bench.is_too_slow(draft := fills[fill]):
                break
            self._host.note_fill(fill)
            verdict = self._settle(draft, self._bench.trial(draft, rigor))
            is_clean &= not verdict.failed
            if self._is_enough(verdict):
                break
        return is_clean

    def _fire(self, fills: Fills, rigor: Rigor) -> bool:
        """The same, with one wait for the device and one look at all the results."""
        volley, cleared = self._bench.fire(fills, self._host.note_fill)
        # A stray write may have landed in another case's place, so each is first asked alone.
        is_harmed = volley.odd and (volley.odd.overrun or volley.odd.modified)
        if is_harmed and not self._one_by_one(fills, rigor):
            return False
        is_clean = True
        for fill, verdict in enumerate(cleared + [None] * bool(volley.odd)):
            self._bench.history.append(draft := fills[fill])
            if verdict:
                self._book.count(fills.structure, verdict)
                self._steer(verdict)
                if fill == 0:
                    self._gauge(draft, verdict, volley.outcome(fill))
                continue
            self._host.note_fill(fill)
            verdict = self._bench.judged(draft.case, volley.outcome(fill), rigor)
            verdict = self._settle(draft, verdict)
            is_clean &= not verdict.failed
            if self._is_enough(verdict):
                break
        return is_clean

    def _settle(self, draft: Draft, verdict: Verdict) -> Verdict:
        if verdict.failed:
            verdict = self._book.failed(draft, verdict, self._recipe.genome)
            self._bench.forget_runs()
            return verdict
        self._book.count(draft.structure, verdict)
        self._gauge(draft, verdict, self._bench.last_outcome)
        self._steer(verdict)
        return verdict

    def _steer(self, verdict: Verdict) -> None:
        if verdict.closeness > (self._closest[0] if self._closest else 0.3):
            self._closest = verdict.closeness, self._recipe, self._used

    def _is_enough(self, verdict: Verdict) -> bool:
        """Whether the structure's other fills can be left."""
        grave = verdict.failed and verdict.severity == "error"
        compiles = self._space.kernel.compile_s > 0
        return grave or verdict.status == "unsupported" or self._done(patient=compiles)

    def _gauge(self, draft: Draft, verdict: Verdict, outcome: Outcome | None) -> None:
        """One small passing case of each dtype in a batch, while the kernel has no finding."""
        structure = draft.structure
        if self._batch.to_gauge is None or self._book.known or structure.dtype in self._gauged:
            return
        is_plain = structure.result_dtype == structure.dtype and verdict.status == "passed"
        if outcome and is_plain and 4 <= structure.elements <= 256:
            self._gauged.add(structure.dtype)
            below = self._batch.to_gauge.get(structure.dtype, math.inf)
            tally = self._book.report.coverage[Cell(structure.dtype, structure.layout_kind)]
            tally.caught = least_caught(self._bench.kernel, draft.case, outcome, below)
