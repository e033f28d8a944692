"""Which shards of which sweeps are still to be done, on each accelerator type."""

import math
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

from fuzzer.model.failure import Target
from fuzzer.model.report import FAULTS, Report
from fuzzer.model.selection import Survey
from fuzzer.model.sweep import SAMPLE_BITS, Domain, Span, Swept
from fuzzer.refs.formats import CASE_DTYPES, Format
from fuzzer.store.sweeps import Subject

_SETBACKS = 3  # shards that could not be finished, after which a sweep is given up
_SLOW_SETBACK = 1 / 32  # a shard in which millions of inputs fail is left out beside a search
_MOST_GAPS = 24  # runs of inputs that are left out, so that the rest of their shards can be swept
_MOST_SHARDS = 64  # in one batch


def subject_of(target: Target, domain: Domain, output: str, accelerator: str) -> Subject:
    kernel = target.kernel
    names = kernel.name, kernel.backend, kernel.op, target.direction
    return Subject(*names, domain.dtype, output, accelerator, not domain.is_sample)


@dataclass
class _Entry:
    domain: Domain
    waiting: deque[int]
    running: int = 0
    setbacks: float = 0
    shard_s: float = 3600  # lately
    left_out: tuple[range, ...] = ()

    @property
    def is_small(self) -> bool:
        return self.domain.shards == 1


def next_gap(fmt: Format, gaps: Iterable[range], stuck_on: range) -> range:
    """Beside an earlier gap, a whole range may be at fault: this one is then twice as long."""
    binade, half = 2 ** (fmt.precision - 1), 2 ** (fmt.bits - 1)
    at = stuck_on.start
    of_sign = range(at // half * half, (at // half + 1) * half)
    near = [
        g for g in gaps if g.start in of_sign and g.start - 2 * binade <= at < g.stop + 2 * binade
    ]
    if not near:
        return stuck_on
    longest = max(near, key=len)
    length = max(2 * len(longest) // binade, 1) * binade
    start = at // binade * binade
    if at < longest.start:  # it grows away from that one
        start -= length - binade
    return range(max(start, of_sign.start), min(start + length, of_sign.stop))


class SweepQueue:
    def __init__(self, survey: Survey, past: Mapping[Subject, Swept], is_whole_job: bool) -> None:
        """Beside a search it has only the unary sweeps, and gives one up at the first setback."""
        self.is_whole_job, self._survey = is_whole_job, survey
        self._done = {subject._replace(output=""): swept.shards for subject, swept in past.items()}
        self._entries: dict[tuple[str, Target], list[_Entry]] = {}
        self._inputs_done, self._inputs_timed, self._seconds = 0, 0, 0.0

    def compiles(self, target: Target) -> bool:
        return target.kernel in self._survey.compiling

    def has(self, target: Target, accelerator: str, small: bool | None = None) -> bool:
        return next(self._open(target, accelerator, small), None) is not None

    def take(
        self, target: Target, accelerator: str, slice_s: float, small: bool | None = None
    ) -> Span | None:
        if not (entry := next(self._open(target, accelerator, small), None)):
            return None
        count = int(min(max(slice_s / entry.shard_s, 1), len(entry.waiting), _MOST_SHARDS))
        entry.running += count
        shards = tuple(entry.waiting.popleft() for _ in range(count))
        return Span(entry.domain, shards, entry.left_out)

    def complete(self, target: Target, accelerator: str, span: Span, report: Report | None) -> None:
        entry = next(e for e in self._of(target, accelerator) if e.domain == span.domain)
        entry.running -= len(span.shards)
        swept = list(report.swept.values()) if report else []
        done = swept[0].shards if swept else set()
        left = [shard for shard in span.shards if shard not in done]
        if report and done:
            spent_s = max(report.times.total_s - report.times.one_off_s, 1e-6)
            entry.shard_s = spent_s / len(done)
            self._inputs_done += (inputs := len(done) * _shard_size(entry.domain))
            if not entry.is_small:
                self._inputs_timed = self._inputs_timed + inputs
                self._seconds = self._seconds + spent_s
        if report and report.stuck_on and self.is_whole_job and len(entry.left_out) < _MOST_GAPS:
            entry.left_out += (next_gap(entry.domain.fmt, entry.left_out, report.stuck_on),)
        elif report and left:
            is_stuck = any(s.problem for s in swept) or report.health.own_faults
            is_faulty = any(report.health.restarts[cause] for cause in FAULTS)
            is_slow = not (self.is_whole_job or done or report.health.restarts)
            entry.setbacks += 1 if is_stuck or is_faulty else _SLOW_SETBACK * is_slow
            left = left[bool(is_stuck or is_slow) :]
        entry.waiting.extendleft(reversed(left))
        if entry.setbacks >= (_SETBACKS if self.is_whole_job else 1):
            entry.waiting.clear()

    def progress(self, workers: int) -> tuple[float, float]:
        """The share of the inputs that is done, and the seconds that the rest may take."""
        left = 0
        left_s = 0.0
        usual_s = self._seconds / self._inputs_timed if self._inputs_timed else math.inf
        for entries in self._entries.values():
            for entry in entries:
                if inputs := (len(entry.waiting) + entry.running) * _shard_size(entry.domain):
                    left += inputs
                    left_s += inputs * usual_s
        return self._inputs_done / max(self._inputs_done + left, 1), left_s / max(workers, 1)

    def enrol(self, accelerator: str) -> None:
        for target in self._survey.targets:
            self._of(target, accelerator)

    def _open(self, target: Target, accelerator: str, small: bool | None) -> Iterator[_Entry]:
        return (
            e for e in self._of(target, accelerator) if e.waiting and small in (None, e.is_small)
        )

    def _of(self, target: Target, accelerator: str) -> list[_Entry]:
        if (accelerator, target) not in self._entries:
            self._entries[accelerator, target] = entries = []
            # A target that names the host is stored under that name.
            place = target.device if target.device == "cpu" else accelerator
            for domain in self._domains(target):
                done = self._done.get(subject_of(target, domain, "", accelerator))
                done = done or self._done.get(subject_of(target, domain, "", place), set())
                self._inputs_done += len(done) * _shard_size(domain)
                entries.append(
                    _Entry(domain, deque(s for s in domain.shards_by_interest() if s not in done))
                )
        return self._entries[accelerator, target]

    def _domains(self, target: Target) -> list[Domain]:
        domains = self._survey.domains.get(target, ())
        if self.is_whole_job:
            return list(domains)
        unary = [d for d in domains if d.operands == 1 and d.dtype in CASE_DTYPES]
        return [replace(d, is_sample=True) for d in unary if d.fmt.bits > SAMPLE_BITS] + unary


def _shard_size(domain: Domain) -> int:
    return domain.size // domain.shards
