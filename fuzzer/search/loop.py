"""One batch: draws structures, fills each several times, and follows up what fails."""

import math
import time
from dataclasses import replace
from itertools import islice

import numpy as np

from fuzzer.execute.kernel import Kernel
from fuzzer.execute.loading import load_kernel
from fuzzer.generate.draw import express, express_alike
from fuzzer.generate.structure import Space, Structure
from fuzzer.generate.values import Draft, filled
from fuzzer.judge.rigor import HASTY, SEARCHING
from fuzzer.model.verdict import DEATHS, Verdict, fault, gist
from fuzzer.model.work import (
    GENOME_BYTES,
    TOO_SLOW,
    Batch,
    Cell,
    Recipe,
    Report,
    Settings,
    Sighting,
)
from fuzzer.refs.ops import Pointwise
from fuzzer.search.bench import Bench
from fuzzer.search.fingerprint import coarse_fingerprint, cut, fingerprint, in_other_dtype
from fuzzer.search.gauge import least_caught
from fuzzer.search.host import Host
from fuzzer.search.investigate import dies_again, investigate
from fuzzer.search.peers import with_peers
from fuzzer.shrink.structure import LARGE

_REPORT_EVERY_S = 0.05  # a crash takes with it the counts since the last report
_CLIMB_SHARE = 0.2
_MOST_BARREN = 200
_FILLS_IF_COMPILED = 8  # times as many
_OTHER_DTYPE_SHARE = {"error": 0.04, "edge": 0.01, "accuracy": 0.002}


class Search:
    def __init__(
        self, batch: Batch, settings: Settings, host: Host, kernel: Kernel | None = None
    ) -> None:
        loading = time.monotonic()
        kernel = kernel or load_kernel(batch.target.kernel, settings.forms)
        settings = settings.on(batch.target.device)
        self._batch, self._host = batch, host
        self._space = Space(kernel, batch.target.direction, settings)
        self._bench = Bench(batch.target.kernel, kernel, settings, host)
        self._known = dict(batch.known)
        # Peers must draw alike, whatever each of them finds.
        self._rng, self._whim = np.random.default_rng(batch.seed).spawn(2)
        self._gauged: set[str] = set()  # dtypes
        self._barren = 0  # draws in a row that gave no case to run
        self._report, self._cases = Report(), 0
        self._closest: tuple[float, Recipe, int] | None = None  # with its genome's used length
        self._started = self._reported = time.monotonic()
        self._report.one_off_seconds = self._started - loading

    def run(self) -> None:
        while not self._done():
            genome, fill_seed = self._next_genome()
            self._barren += 1
            if expressed := self._express(genome):
                self._try_fills(*expressed, genome, fill_seed)
            if time.monotonic() - self._reported > _REPORT_EVERY_S:
                self._flush()
        self._flush()

    def follow_up(self, recipe: Recipe, kind: str, detail: str, doubtful: bool) -> None:
        """Takes up the case on which another process ended.

        If that is `doubtful`, the machine may be to blame, and the case counts only if it does
        the same again.
        """
        expressed = self._express(recipe.genome)
        assert expressed, "a genome that ran must give its structure again"
        draft = next(islice(filled(expressed[0], recipe.fill_seed), recipe.fill, None))
        # It may have been a smaller variant, tried because this case failed in a quieter way.
        self._bench.is_fragile = True
        alone = self._bench.isolated(draft, thorough=True, brief=kind == "hang")
        verdict = fault(draft.case, kind, detail)
        if alone.failed and (alone.kind not in DEATHS or (doubtful and alone.kind != "hang")):
            verdict = alone
        elif doubtful and alone.kind != kind and not dies_again(self._bench, draft, kind):
            self._count(draft, Verdict("inconclusive", message=f"{detail}, but not on a rerun"))
            self._flush()
            return
        self._count(draft, verdict)
        key = self._recognized(coarse_fingerprint(draft, verdict), verdict)
        is_new = key not in self._known
        self._record(key, draft, verdict, recipe.genome)
        self._report.one_off_seconds += is_new * (time.monotonic() - self._started)
        self._report.stages["shrinking"] += time.monotonic() - self._started
        self._flush()

    def _express(self, genome: bytes) -> tuple[Structure, int] | None:
        return (express_alike if self._batch.target.peers else express)(self._space, genome)

    def _done(self, patient: bool = False) -> bool:
        if self._barren > _MOST_BARREN:
            return True
        late = self._cases > 0 and time.monotonic() - self._started > self._batch.max_s
        full = self._cases >= self._batch.max_cases
        return (late and not patient) or full or self._host.stopping

    def _next_genome(self) -> tuple[bytes, int]:
        """Mostly a new one; at times the one that came closest to failing, slightly changed."""
        rng = self._rng
        if self._closest is None or self._batch.target.peers or rng.random() > _CLIMB_SHARE:
            return rng.bytes(GENOME_BYTES), int(rng.integers(2**63))
        closeness, recipe, used = self._closest
        self._closest = closeness * 0.8, recipe, used  # so that one case cannot hold the lead
        genome = bytearray(recipe.genome)
        for position in rng.integers(used, size=2):
            genome[position] = int(rng.integers(256))
        return bytes(genome), recipe.fill_seed

    def _try_fills(self, structure: Structure, used: int, genome: bytes, fill_seed: int) -> None:
        # Drawing costs as much as a few small cases; a large case is worth a new structure.
        most = 8 if isinstance(self._space.op.facts, Pointwise) else 4
        fills = max(2, min(most, 24576 // max(structure.elements, 1))) if structure.elements else 1
        # A new structure is compiled anew, which takes as long as a thousand cases.
        compiles = self._space.kernel.compile_s > 0
        fills *= _FILLS_IF_COMPILED if compiles else 1
        rigor = HASTY if structure.elements > LARGE else SEARCHING
        for fill, draft in enumerate(islice(filled(structure, fill_seed), fills)):
            if self._bench.is_too_slow(draft):
                if self._bench.pace.is_settled:
                    self._report.unjudged[TOO_SLOW] += 1
                return
            recipe = Recipe(genome, fill_seed, fill)
            self._host.note(recipe)
            self._bench.forget_runs()
            self._bench.kernel_s = self._bench.reference_s = 0
            verdict = self._bench.trial(draft, rigor)
            self._report.stages["kernel"] += self._bench.kernel_s
            self._report.stages["reference"] += self._bench.reference_s
            if verdict.failed:
                started, known = time.monotonic(), len(self._known)
                verdict = self._failed(draft, verdict, genome)
                self._report.stages["shrinking"] += time.monotonic() - started
                if len(self._known) > known or not verdict.failed:  # more than a known one again
                    self._report.one_off_seconds += time.monotonic() - started
            else:
                self._count(draft, verdict)
                self._gauge(draft, verdict)
                if verdict.closeness > (self._closest[0] if self._closest else 0.3):
                    self._closest = verdict.closeness, recipe, used
            grave = verdict.failed and verdict.severity == "error"
            if grave or verdict.status == "unsupported" or self._done(patient=compiles):
                return

    def _gauge(self, draft: Draft, verdict: Verdict) -> None:
        """One small passing case of each dtype in a batch, while the kernel has no finding."""
        structure, outcome = draft.structure, self._bench.last_outcome
        if self._batch.to_gauge is None or self._known or structure.dtype in self._gauged:
            return
        is_plain = structure.result_dtype == structure.dtype and verdict.status == "passed"
        if outcome and is_plain and 4 <= structure.elements <= 256:
            self._gauged.add(structure.dtype)
            below = self._batch.to_gauge.get(structure.dtype, math.inf)
            tally = self._report.coverage[Cell(structure.dtype, structure.layout_kind)]
            tally.caught = least_caught(self._bench.kernel, draft.case, outcome, below)

    def _failed(self, draft: Draft, verdict: Verdict, genome: bytes) -> Verdict:
        history = list(self._bench.history)[:-1]
        marginal = verdict.mismatch and verdict.mismatch.excess < 2 and verdict.kind != "bias"
        if marginal and verdict.severity == "accuracy" and draft.structure.elements > LARGE:
            # Settling this would take seconds. If it is real, smaller cases will show it.
            verdict = Verdict("inconclusive", max_ulp=verdict.max_ulp)
            self._count(draft, verdict)
            return verdict
        key, simpler, simpler_verdict = fingerprint(draft, verdict, self._bench.trial_for(verdict))
        key = self._recognized(key, simpler_verdict)
        if key not in self._known and simpler_verdict.mismatch:
            trial = self._bench.trial_for(simpler_verdict)
            simpler, simpler_verdict = cut(simpler, simpler_verdict, trial)
            careful = self._bench.rejudge(simpler, simpler_verdict)
            if not careful.failed or careful.severity != simpler_verdict.severity:
                # The quick judgement gave up too early. A lesser failure will come round again.
                self._count(
                    draft, replace(careful, status="inconclusive") if careful.failed else careful
                )
                return careful
        self._count(draft, verdict)
        self._record(key, simpler, simpler_verdict, genome, history)
        return verdict

    def _recognized(self, key: str, verdict: Verdict) -> str:
        """The same failure in another dtype is seldom news, so it is seldom shrunk."""
        if key in self._known or self._whim.random() < _OTHER_DTYPE_SHARE[verdict.severity]:
            return key
        return in_other_dtype(key, self._known) or key

    def _record(
        self,
        key: str,
        draft: Draft,
        verdict: Verdict,
        genome: bytes,
        history: list[Draft] | None = None,
    ) -> None:
        if key not in self._known:
            self._flush()
            failure = investigate(self._bench, draft, verdict, key, genome, history or ())
            failure = with_peers(self._bench, failure, self._batch.target.peers)
            self._known[key] = failure.finding
            self._report.failures.append(failure)
        self._report.sightings[Sighting(key, self._known[key])] += 1
        if self._report.failures:
            self._flush()

    def _count(self, draft: Draft, verdict: Verdict) -> None:
        structure = draft.structure
        cell = Cell(structure.dtype, structure.layout_kind)
        self._report.coverage[cell].count(verdict, structure.elements)
        self._cases, self._barren = self._cases + 1, 0
        if verdict.message and verdict.status in ("unsupported", "inconclusive"):
            self._report.unjudged[gist(verdict.message)] += 1

    def _flush(self) -> None:
        self._host.report(self._report)
        self._report, self._reported = Report(), time.monotonic()
