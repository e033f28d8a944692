"""What comes of a batch: counts its cases, tells new failures from known ones, and reports."""

import time
from dataclasses import replace

import numpy as np

from fuzzer.execute.kernel import Kernel
from fuzzer.execute.loading import load_kernel
from fuzzer.generate.structure import Space, Structure
from fuzzer.generate.values import Draft
from fuzzer.model.verdict import DEATHS, Verdict, fault, gist
from fuzzer.model.work import Batch, Cell, Report, Settings, Sighting
from fuzzer.search.bench import Bench
from fuzzer.search.fingerprint import coarse_fingerprint, cut, fingerprint, in_other_dtype
from fuzzer.search.host import Host
from fuzzer.search.investigate import dies_again, investigate
from fuzzer.search.peers import with_peers
from fuzzer.shrink.structure import LARGE

_REPORT_EVERY_S = 0.05  # a crash takes with it the counts since the last report
_OTHER_DTYPE_SHARE = {"error": 0.04, "edge": 0.01, "accuracy": 0.002}


class Casebook:
    def __init__(
        self, batch: Batch, settings: Settings, host: Host, kernel: Kernel | None = None
    ) -> None:
        loading = time.monotonic()
        kernel = kernel or load_kernel(batch.target.kernel, settings.forms)
        settings = settings.on(batch.target.device)
        self.space = Space(kernel, batch.target.direction, settings)
        self.bench = Bench(batch.target.kernel, kernel, settings, host)
        self.known, self._peers = dict(batch.known), batch.target.peers
        # Peers must draw alike, whatever each of them finds.
        self.rng, self._whim = np.random.default_rng(batch.seed).spawn(2)
        self._is_sweep = batch.span is not None
        self.report, self.cases = Report(), 0
        self.started = self._reported = time.monotonic()
        self.report.one_off_seconds = self.started - loading

    def failed(self, draft: Draft, verdict: Verdict, genome: bytes | None = None) -> Verdict:
        """Counts and records the bench's last case. A closer look may give another verdict."""
        self.charge()
        started, known = time.monotonic(), len(self.known)
        verdict = self._failed(draft, verdict, genome)
        self.bench.kernel_s = self.bench.reference_s = 0
        self.report.stages["shrinking"] += time.monotonic() - started
        if len(self.known) > known or not verdict.failed:  # more than a known one again
            self.report.one_off_seconds += time.monotonic() - started
        return verdict

    def died(
        self, draft: Draft, genome: bytes | None, kind: str, detail: str, doubtful: bool
    ) -> bool:
        """Takes up the case on which another process ended. Says whether it counts as failed.

        If that is `doubtful`, the machine may be to blame, and the case counts only if it does
        the same again.
        """
        # It may have been a smaller variant, tried because this case failed in a quieter way.
        self.bench.is_fragile = True
        alone = self.bench.isolated(draft, thorough=True, brief=kind == "hang")
        verdict = fault(draft.case, kind, detail)
        if alone.failed and (alone.kind not in DEATHS or (doubtful and alone.kind != "hang")):
            verdict = alone
        elif doubtful and alone.kind != kind and not dies_again(self.bench, draft, kind):
            rerun = Verdict("inconclusive", message=f"{detail}, but not on a rerun")
            self.count(draft.structure, rerun)
            self.flush()
            return False
        self.count(draft.structure, verdict)
        key = self.recognized(coarse_fingerprint(draft, verdict), verdict)
        is_new = key not in self.known
        self.record(key, draft, verdict, genome)
        self.bench.kernel_s = self.bench.reference_s = 0
        self.report.one_off_seconds += is_new * (time.monotonic() - self.started)
        self.report.stages["shrinking"] += time.monotonic() - self.started
        self.flush()
        return True

    def _failed(self, draft: Draft, verdict: Verdict, genome: bytes | None) -> Verdict:
        history = list(self.bench.history)[:-1]
        marginal = verdict.mismatch and verdict.mismatch.excess < 2 and verdict.kind != "bias"
        if marginal and verdict.severity == "accuracy" and draft.structure.elements > LARGE:
            # Settling this would take seconds. If it is real, smaller cases will show it.
            verdict = Verdict("inconclusive", max_ulp=verdict.max_ulp)
            self.count(draft.structure, verdict)
            return verdict
        key, simpler, simpler_verdict = fingerprint(draft, verdict, self.bench.trial_for(verdict))
        key = self.recognized(key, simpler_verdict)
        if key not in self.known and simpler_verdict.mismatch:
            trial = self.bench.trial_for(simpler_verdict)
            simpler, simpler_verdict = cut(simpler, simpler_verdict, trial)
            careful = self.bench.rejudge(simpler, simpler_verdict)
            if not careful.failed or careful.severity != simpler_verdict.severity:
                # The quick judgement gave up too early. A lesser failure will come round again.
                self.count(
                    draft.structure,
                    replace(careful, status="inconclusive") if careful.failed else careful,
                )
                return careful
        self.count(draft.structure, verdict)
        self.record(key, simpler, simpler_verdict, genome, history)
        return verdict

    def recognized(self, key: str, verdict: Verdict) -> str:
        """The same failure in another dtype is seldom news, so it is seldom shrunk."""
        if key in self.known or self._whim.random() < _OTHER_DTYPE_SHARE[verdict.severity]:
            return key
        return in_other_dtype(key, self.known) or key

    def record(
        self,
        key: str,
        draft: Draft,
        verdict: Verdict,
        genome: bytes | None,
        history: list[Draft] | None = None,
    ) -> None:
        if key not in self.known:
            self._send()
            failure = investigate(self.bench, draft, verdict, key, genome, history or ())
            failure = with_peers(self.bench, failure, self._peers)
            self.known[key] = failure.finding
            self.report.failures.append(failure)
        self.report.sightings[Sighting(key, self.known[key])] += 1
        if self.report.failures:
            self._send()

    def count(self, structure: Structure, verdict: Verdict) -> None:
        if self._is_sweep:  # that counts its inputs, of which a case repeats one
            return
        cell = Cell(structure.dtype, structure.layout_kind)
        self.report.coverage[cell].count(verdict, structure.elements)
        self.cases += 1
        if verdict.message and verdict.status in ("unsupported", "inconclusive"):
            self.report.unjudged[gist(verdict.message)] += 1

    def flush(self) -> None:
        self.charge()
        self._send()

    def _send(self) -> None:
        self.bench.host.report(self.report)
        self.report, self._reported = Report(), time.monotonic()

    def flush_if_due(self) -> None:
        if time.monotonic() - self._reported > _REPORT_EVERY_S:
            self.flush()

    def charge(self) -> None:
        self.report.stages["kernel"] += self.bench.kernel_s
        self.report.stages["reference"] += self.bench.reference_s
        self.bench.kernel_s = self.bench.reference_s = 0
