"""One batch of a sweep: every input of some shards. A failing input becomes an ordinary case."""

import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from fuzzer.execute.buffers import read_bits
from fuzzer.execute.run import run_case
from fuzzer.generate.structure import Space
from fuzzer.generate.values import Draft
from fuzzer.model.report import Cell
from fuzzer.model.sweep import SWEEP, UNSUPPORTED, Domain, Swept
from fuzzer.model.verdict import KINDS, SEVERITIES, Verdict, gist
from fuzzer.model.work import NO_CHOICES, Batch, Recipe, Settings
from fuzzer.oracle.misbehaviour import misbehaviour
from fuzzer.oracle.sample_budget import QUICK, SEARCHING
from fuzzer.refs.formats import CASE_DTYPES
from fuzzer.refs.rounding import Array, shortest
from fuzzer.search.deduplicator import Deduplicator
from fuzzer.search.host import Host
from fuzzer.sweep.chunk_runner import ChunkRunner, FailedCall, flat_draft
from fuzzer.sweep.grading import Grader, Screened
from fuzzer.sweep.measures import Measures, Witness
from fuzzer.sweep.patterns import Chunk, Patterns, flat_structure, operand_names

HOST_CHUNK = 2**20
DEVICE_CHUNK = 2**23  # one binade of float32
_LADDER = (2**6, 2**9, 2**12, 2**15, 2**18, 2**21, 2**23)  # the sizes of a call
_CALL_SHARE = 0.05  # of the timeout: what one call may be expected to take
_FEW = 64  # elements, which reach both a vector loop and its tail
_MOST_IN_CASE = 2**18  # elements
_PROBE = 2**63  # as the place of a call


@dataclass
class _Stuck(Exception):
    """The shard cannot be finished."""

    problem: str
    patterns: range | None = None  # the first operand's that are to blame


@dataclass
class _Prepared:
    chunk_runner: ChunkRunner
    pursued: set[tuple[str, str, int]] = field(default_factory=set)  # result, severity and kind


_PREPARED: dict[tuple[Space, Domain], _Prepared] = {}  # a batch is short
_MOST_PREPARED = 8


class Sweep:
    def __init__(self, batch: Batch, settings: Settings, host: Host) -> None:
        assert batch.span
        self._batch, self._host = batch, host
        self._domain, self._shards = batch.span.domain, batch.span.shards
        self._dedup = Deduplicator(batch, settings, host)
        self._space, self._runner = self._dedup.space, self._dedup.runner
        kernel, device = self._space.kernel, self._runner.device
        self._smallest = self._draft(1)
        self._grader = Grader(kernel.op, self._smallest.case, kernel.contract, device)
        chunk = HOST_CHUNK if device.type == "cpu" else DEVICE_CHUNK
        self._patterns = Patterns(
            self._domain, self._smallest.structure, device, chunk, batch.span.left_out
        )
        self._records = dict.fromkeys(self._grader.results, -1.0)  # ULPs
        self._arguments = ", ".join(f"{k}={v!r}" for k, v in self._smallest.case.arguments.items())

    def run(self) -> None:
        try:
            for shard in self._shards:
                if not self._sweep(shard):
                    break
        except _Stuck as stuck:
            self._complain(stuck.problem, stuck.patterns)
        self._dedup.flush()

    def follow_up(self, recipe: Recipe, kind: str, detail: str, doubtful: bool) -> None:
        """Takes up the call on which another process ended. `fill` is its size."""
        if recipe.fill_seed == _PROBE:
            draft, patterns = self._draft(recipe.fill), None
        else:
            start, offset = divmod(recipe.fill_seed, 2**24)
            draft, patterns = self._window(
                start,
                offset,
                recipe.fill,
                lambda d: self._runner.isolated(d, brief=True).kind == kind,
            )
        if self._dedup.died(draft, None, kind, detail, doubtful):
            self._complain(f"it {KINDS[kind]} ({detail})", patterns)
            self._dedup.flush()

    def _complain(self, problem: str, patterns: range | None) -> None:
        self._dedup.report.stuck_on = patterns
        for name in self._grader.results:
            swept = self._dedup.report.swept.setdefault((self._domain, name), self._empty())
            swept.problem = swept.problem or problem

    def _empty(self) -> Swept:
        return Swept.empty(self._domain, self._arguments)

    def _sweep(self, shard: int) -> bool:
        """Whether there was time. A shard counts whole, or not at all."""
        measures = {name: Measures(self._empty()) for name in self._grader.results}
        elements, prepared, starts = 0, self._prepared, self._patterns.starts(shard)
        began = time.monotonic()
        try:
            for done, chunk in enumerate(self._patterns.chunks(shard)):
                now = time.monotonic()
                began = now if done <= 1 else began  # the first chunk may have loaded code
                rest_s = (now - began) / max(done - 1, 1) * (len(starts) - done)
                is_late = done > 2 and now + rest_s - self._dedup.started > self._batch.max_s
                if self._host.stopping or is_late:
                    return False
                self._measure(prepared.chunk_runner, chunk, measures)
                elements += chunk.operands[0].shape[0]
        finally:
            self._dedup.charge()
        for name, own in measures.items():
            self._pursue_all(name, own)
        if self._host.stopping:  # its failures may not have become findings
            return False
        self._dedup.report.swept = {(self._domain, n): m.close(shard) for n, m in measures.items()}
        self._dedup.report.coverage[Cell(self._domain.dtype, SWEEP)].elements += elements
        self._dedup.flush()
        return True

    def _measure(
        self, chunk_runner: ChunkRunner, chunk: Chunk, measures: dict[str, Measures]
    ) -> None:
        runner, grader, started = self._runner, self._grader, time.perf_counter()
        try:
            results = chunk_runner.call(
                chunk.operands, self._calling(chunk.start * 2**24, chunk_runner.elements)
            )
        except FailedCall as failed:
            if failed.cause:
                runner.survive(failed.cause)
            draft, patterns = self._window(
                chunk.start,
                failed.offset,
                chunk_runner.elements,
                lambda d: runner.trial(d, QUICK).failed,
            )
            verdict = runner.trial(draft, QUICK)
            raise _Stuck(
                self._trouble(draft, verdict), patterns if verdict.failed else None
            ) from None
        ran = time.perf_counter()
        if chunk.binade is None:
            graded = {
                name: grader.grade(name, chunk.operands, got) for name, got in results.items()
            }
            screened = {name: Screened(None, [], own) for name, own in graded.items()}
        else:
            screened = grader.screen(chunk.operands, results, self._records)
        for name, own in measures.items():
            own.add(screened[name], chunk.binade, chunk.start)
            self._records[name] = max(self._records[name], own.swept.worst.ulps)
        runner.spend("kernel", ran - started)
        runner.spend("reference", time.perf_counter() - ran)

    def _calling(self, place: int, size: int) -> Callable[[int], AbstractContextManager[None]]:
        def calling(offset: int) -> AbstractContextManager[None]:
            self._host.note(Recipe(NO_CHOICES, place + offset, size))
            return self._host.in_kernel(self._space.kernel.extra_s)

        return calling

    @cached_property
    def _prepared(self) -> _Prepared:
        key = self._space, self._domain
        if key not in _PREPARED:
            if len(_PREPARED) >= _MOST_PREPARED:
                del _PREPARED[next(iter(_PREPARED))]
            _PREPARED[key] = _Prepared(
                ChunkRunner(self._probe(), self._grader.results, self._runner.device)
            )
        return _PREPARED[key]

    def _probe(self) -> Draft:
        """The largest call that is quick, and that behaves on guarded memory."""
        kernel, device, most = self._space.kernel, self._runner.device, self._patterns.size
        sizes = [most] if kernel.compile_s else [n for n in _LADDER if n < most] + [most]
        patience_s, chosen = self._space.settings.timeout_s * _CALL_SHARE, None
        for size in sizes:
            draft, took_s = self._draft(size), np.inf
            for _ in range(2):  # the first call may have compiled
                started = time.monotonic()
                with self._calling(_PROBE, size)(0):
                    outcome = run_case(kernel, draft.case, device)
                if (took_s := time.monotonic() - started) * 16 < patience_s:
                    break
            if outcome.exception:
                self._runner.survive(outcome.exception)
            if verdict := misbehaviour(draft.case, outcome):
                if verdict.status == "unsupported" and chosen:
                    break
                raise _Stuck(self._trouble(draft, self._runner.trial(draft, QUICK)))
            chosen = draft
            if took_s * 16 > patience_s:
                break
        assert chosen
        return chosen

    def _trouble(self, draft: Draft, verdict: Verdict) -> str:
        """In words. A failure is also recorded, unless it is to refuse a dtype that few take."""
        is_rare = self._domain.dtype not in (*CASE_DTYPES, *self._space.kernel.limits.dtypes)
        if verdict.status == "unsupported" or (
            is_rare and verdict.kind in ("exception", "wrong_dtype")
        ):
            return f"{UNSUPPORTED}: {gist(verdict.message)}"
        if not verdict.failed:
            return "a call went wrong once, and not on a rerun"
        self._dedup.failed(draft, verdict)
        return f"{KINDS[verdict.kind]}: {gist(verdict.message)}"

    def _pursue_all(self, name: str, measures: Measures) -> None:
        ranked = sorted(measures.witnesses.items(), key=lambda w: SEVERITIES.index(w[0][0]))
        for (severity, kind), witness in ranked:
            if (name, severity, kind) not in self._prepared.pursued and not self._host.stopping:
                self._prepared.pursued.add((name, severity, kind))
                if not self._pursue(witness):
                    at = ", ".join(shortest(x, self._domain.dtype) for x in witness.worst.inputs)
                    measures.swept.problem = (
                        f"it failed at {at}, but not when that was run as a case"
                    )

    def _pursue(self, witness: Witness) -> bool:
        """Whether a case fails too: first with the value alone, and last among its neighbours."""
        size = self._prepared.chunk_runner.elements
        values = [np.array([x]) for x in witness.worst.inputs]
        size = min(size, _MOST_IN_CASE)

        def among_neighbours() -> Draft:
            inputs = self._inputs(witness.chunk)
            same = [(own == x) | np.isnan(own + x) for own, x in zip(inputs, values, strict=True)]
            offset = int(np.logical_and.reduce(same).argmax()) // size * size
            return self._draft(size, [own[offset : offset + size] for own in inputs])

        makers: tuple[Callable[[], Draft], ...] = (
            lambda: self._draft(_FEW, values),
            lambda: self._draft(size, values),
            among_neighbours,
        )
        for make in makers:
            self._runner.forget_runs()
            verdict = self._runner.trial(draft := make(), SEARCHING)
            if verdict.failed and self._dedup.failed(draft, verdict).failed:
                return True
        return False

    def _window(
        self, start: int, offset: int, size: int, fails: Callable[[Draft], bool]
    ) -> tuple[Draft, range]:
        """The least part of a call's piece that `fails`, by bisection, and its first operands."""
        bits = [read_bits(x)[offset : offset + size] for x in self._patterns.chunk(start).operands]

        def draft(size: int, bits: list[Array]) -> Draft:
            return self._draft(size, list(map(self._domain.values, bits)))

        while size > 1 and not self._host.stopping:
            half = size // 2
            parts = ([b[:half] for b in bits], [b[half:] for b in bits])
            if not (part := next((p for p in parts if p[0].size and fails(draft(half, p))), None)):
                break
            bits, size = part, half
        return draft(size, bits), range(int(bits[0][0]), int(bits[0][-1]) + 1)

    def _inputs(self, start: int) -> list[Array]:
        return [self._domain.values(read_bits(x)) for x in self._patterns.chunk(start).operands]

    def _draft(self, size: int, inputs: Sequence[Array] = ()) -> Draft:
        structure = flat_structure(self._space, self._domain.dtype, size)
        return flat_draft(structure, inputs or [np.array([0.5])] * len(operand_names(structure)))
