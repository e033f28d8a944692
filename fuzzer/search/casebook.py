"""What comes of a batch: counts its cases, tells new failures from known ones, and reports."""

import math
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from fuzzer.execute.kernel import Kernel
from fuzzer.execute.loading import load_kernel
from fuzzer.generate.structure import Space, Structure
from fuzzer.generate.values import Draft
from fuzzer.judge.rigor import HASTY_ERRORS_ONLY
from fuzzer.model.verdict import DEATHS, NO_GRADIENT, UNFINISHED, Verdict, fault, gist
from fuzzer.model.work import GRADIENT_TRIES, Batch, Cell, Report, Settings, Sighting
from fuzzer.search.bench import Bench
from fuzzer.search.fingerprint import Probed, coarse_fingerprint, cut, kindred, probe
from fuzzer.search.host import Host
from fuzzer.search.investigate import dies_again, investigate, timer
from fuzzer.search.peers import with_peers
from fuzzer.search.shares import shares_of
from fuzzer.shrink.amplify import amplify
from fuzzer.shrink.shrinker import Shrinker
from fuzzer.shrink.structure import LARGE

_REPORT_EVERY_S = 0.05  # a crash takes with it the counts since the last report
_KINDRED_SHARE = 0.04
_SLOW_JUDGING_S = 0.3  # confirming takes ten times as long
_UNSETTLED = "no error, but perhaps a lesser failure that there was no time to settle"
_AMPLIFYING_SHARE = (0.1, 0.4)  # of the time for shrinking: within the lenient allowance, and past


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
        # On a budget of cases no clock is read, so that a seed repeats a run.
        self.is_timed, self._is_planned = math.isinf(batch.max_cases), bool(batch.progress)
        self.has_deadline = math.isfinite(batch.max_s)
        self.shares = shares_of(kernel, batch.target.direction, settings.device)
        self.report, self.cases, self.failed_cases = Report(), 0, 0
        self._supported = self._without_gradient = 0  # cases
        self.one_off_s = 0.0
        self._has_erred = False  # the last failure was an error, as drawn or as amplified
        self.started = self._reported = time.monotonic()
        self.report.one_off_seconds = self.started - loading

    @property
    def is_forward_only(self) -> bool:
        return self._without_gradient >= GRADIENT_TRIES and not self._supported

    def failed(self, draft: Draft, verdict: Verdict, genome: bytes | None = None) -> Verdict:
        """Counts and records the bench's last case. A closer look may give another verdict."""
        self.charge()
        if self._is_familiar(draft, verdict) and not self.shares.allows("known"):
            self.count(draft.structure, verdict)
            return verdict
        started, known = time.monotonic(), len(self.known)
        self._has_erred = False
        verdict = self._failed(draft, verdict, genome)
        self.bench.kernel_s = self.bench.reference_s = 0
        self.report.stages["shrinking"] += (took_s := time.monotonic() - started)
        if len(self.known) > known or not verdict.failed:  # more than a known one again
            self.report.one_off_seconds += took_s
            self.one_off_s += took_s
            self.shares.charge("lesser", took_s * (not self._has_erred))
        else:
            self.shares.charge("known", took_s)
        return verdict

    def _is_familiar(self, draft: Draft, verdict: Verdict) -> bool:
        """Whether it looks like a known failure, and so may be only counted.

        A wrong value that needs something else comes round again. An error in the plan may not.
        """
        if not self.is_timed or self._is_sweep or (verdict.is_error and self._is_planned):
            return False
        stem, _, dtype = coarse_fingerprint(draft, verdict).rpartition(" ")
        alike = (key for key in self.known if key.startswith(stem) and key.endswith(f" {dtype}"))
        return verdict.symptom == "values" and any(alike)

    def died(
        self, draft: Draft, genome: bytes | None, kind: str, detail: str, doubtful: bool
    ) -> bool:
        """Takes up the case on which another process ended. Says whether it counts as failed.

        If that is `doubtful`, the machine may be to blame, and the case counts only if it does
        the same again.
        """
        if kind == UNFINISHED:
            self.count(draft.structure, fault(draft.case, kind, detail))
            self.flush()
            return False
        # It may have been a smaller variant, tried because this case failed in a quieter way.
        self.bench.is_fragile = True
        alone = self.bench.isolated(draft, thorough=True, brief=kind == "hang")
        verdict = fault(draft.case, kind, detail)
        if alone.failed and (alone.kind not in DEATHS or (doubtful and alone.kind != "hang")):
            verdict = alone
        elif doubtful and alone.kind != kind and not dies_again(self.bench, draft, kind):
            rerun = Verdict("inconclusive", message=f"{detail}, but not on a rerun")
            self.count(draft.structure, rerun)
            if self._is_sweep:  # which counts no cases, and would leave no trace of this
                self.report.unjudged[gist(rerun.message)] += 1
            self.flush()
            return False
        self.count(draft.structure, verdict)
        probed = Probed(coarse_fingerprint(draft, verdict), draft, verdict)
        if verdict.kind == alone.kind == "crash":
            probed = probe(draft, verdict, self.bench.isolated)
        probed = self._as_known_death(probed)
        is_new = probed.fingerprint not in self.known
        self._record(probed, genome)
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
        is_slow = self.has_deadline and self.bench.judging_s > _SLOW_JUDGING_S
        probed = probe(draft, verdict, self.bench.trial_for(verdict))
        probed = self._as_known_death(probed) if verdict.kind in DEATHS else probed
        lesser = "" if probed.verdict.is_error else probed.fingerprint
        if lesser and lesser not in self.known:
            # The same in another dtype is no news. In another size it may yet become decisive.
            has_time = self._is_sweep or not self.has_deadline or self.shares.allows("lesser")
            known = kindred(lesser, self.known, of_any_size=True)
            is_tried = kindred(lesser, self.known)
            amplified = self._amplified(probed) if has_time and not is_tried else None
            if not (amplified or is_tried) and (not has_time or (is_slow and not known)):
                unsettled = Verdict("inconclusive", message=_UNSETTLED, max_ulp=verdict.max_ulp)
                self.count(draft.structure, unsettled)
                return unsettled
            probed = amplified or replace(probed, fingerprint=known or lesser)
        if probed.fingerprint not in self.known and probed.verdict.mismatch:
            probed = cut(probed, self.bench.trial_for(probed.verdict))
            careful = self.bench.rejudge(probed.draft, probed.verdict)
            if not careful.failed or careful.severity != probed.verdict.severity:
                # The quick judgement gave up too early. A lesser failure will come round again.
                unsure = replace(careful, status="inconclusive") if careful.failed else careful
                self.count(draft.structure, unsure)
                return careful
        self.count(draft.structure, verdict)
        self._has_erred = probed.verdict.is_error
        self._record(probed, genome, history, lesser)
        return verdict

    def _as_known_death(self, probed: Probed) -> Probed:
        """The same in another dtype is seldom news, so it is seldom shrunk."""
        key = probed.fingerprint
        if key in self.known or self._whim.random() < _KINDRED_SHARE:
            return probed
        return replace(probed, fingerprint=kindred(key, self.known) or key)

    def _amplified(self, probed: Probed) -> Probed | None:
        bench, verdict = self.bench, probed.verdict
        budget_s = bench.settings.shrink_s * _AMPLIFYING_SHARE[bool(verdict.reason)]
        trial = partial(bench.trial, rigor=HASTY_ERRORS_ONLY)
        found = amplify(Shrinker(probed.draft, verdict, trial, timer(bench, budget_s)))
        if not (found and bench.rejudge(*found).is_error):
            return None
        return probe(*found, bench.trial_for(found[1]))

    def _record(
        self, probed: Probed, genome: bytes | None, history: Sequence[Draft] = (), first: str = ""
    ) -> None:
        """`first` is the fingerprint that the case had as it was drawn, if that was another."""
        key = probed.fingerprint
        if key not in self.known:
            self._send()
            failure = investigate(self.bench, probed, genome, history)
            failure = with_peers(self.bench, failure, self._peers)
            self.known[key] = failure.finding
            self.report.failures.append(failure)
        finding = self.known.setdefault(first or key, self.known[key])
        if first not in ("", key) and self.report.failures:  # so that the driver learns both
            self.report.sightings[Sighting(key, self.known[key])] += 1
        self.report.sightings[Sighting(first or key, finding)] += 1
        if self.report.failures:
            self._send()

    def count(self, structure: Structure, verdict: Verdict) -> None:
        if self._is_sweep:  # that counts its inputs, of which a case repeats one
            return
        cell = Cell(structure.dtype, structure.layout_kind)
        self.report.coverage[cell].count(verdict, structure.elements)
        self.cases += 1
        self.failed_cases += verdict.failed
        self._supported += verdict.status != "unsupported"
        if verdict.kind == NO_GRADIENT and self.bench.kernel.is_users:
            self._without_gradient += 1
            self.report.without_gradient += 1
        if verdict.message and verdict.status in ("unsupported", "inconclusive"):
            self.report.unjudged[gist(verdict.message)] += 1

    def flush(self) -> None:
        self.charge()
        self._send()

    def _send(self) -> None:
        self.report.changed_state |= self.bench.kernel.changes.keys()
        self.bench.host.report(self.report)
        self.shares.searched_s += time.monotonic() - self._reported
        self.report, self._reported = Report(), time.monotonic()

    def flush_if_due(self) -> None:
        if time.monotonic() - self._reported > _REPORT_EVERY_S:
            self.flush()

    def charge(self) -> None:
        self.report.stages["kernel"] += self.bench.kernel_s
        self.report.stages["reference"] += self.bench.reference_s
        self.report.compiling_s += self.bench.compiling_s
        self.bench.kernel_s = self.bench.reference_s = self.bench.compiling_s = 0
