"""Writes a campaign's reports to its folder, and keeps the totals."""

import time
import uuid
from collections import Counter, defaultdict
from datetime import UTC, datetime

from fuzzer.model.failure import Failure, Target
from fuzzer.model.verdict import STATUSES
from fuzzer.model.work import Cell, Report, Sighting, Tally
from fuzzer.store.folder import Folder
from fuzzer.store.rows import Row, failure_row
from fuzzer.triage.findings import LIGHT_COLUMNS, Finding, group

_FLUSH_EVERY_S = 10  # counts only: a failure is written at once
_MOST_REASONS = 32


class Recorder:
    def __init__(self, folder: Folder, seed: int) -> None:
        self._folder, self._seed = folder, seed
        self._coverage: defaultdict[tuple[Target, str, Cell], Tally] = defaultdict(Tally)
        self._sightings: Counter[Sighting] = Counter()
        self._flushed = time.monotonic()
        self._rows: list[Row] = []
        self._seen: Counter[str] = Counter()
        self.failures: dict[str, Failure] = {}  # the one that stands for each finding, by its id
        self.total = Tally()
        self.by_target: defaultdict[Target, Tally] = defaultdict(Tally)
        self.unjudged: defaultdict[str, Counter[str]] = defaultdict(Counter)  # by kernel
        self.troubles: dict[Target, str] = {}

    @property
    def findings(self) -> list[Finding]:
        return group(self._rows, self._seen)

    def record(self, target: Target, device: str, report: Report) -> None:
        if report.failures:
            new = {uuid.uuid4().hex[:16]: failure for failure in report.failures}
            rows = [{"id": id_, **failure_row(failure)} for id_, failure in new.items()]
            self._folder.append("failures", rows)
            self._rows += [{k: v for k, v in row.items() if k in LIGHT_COLUMNS} for row in rows]
            held = self.failures | new
            self.failures = {f.failure: held[f.failure] for f in self.findings}
        for cell, tally in report.coverage.items():
            for total in (self._coverage[target, device, cell], self.total, self.by_target[target]):
                total.add(tally)
        self._sightings += report.sightings
        for sighting, count in report.sightings.items():
            self._seen[sighting.finding] += count
        reasons = self.unjudged[target.kernel.name]
        reasons += report.unjudged
        for reason, _ in reasons.most_common()[_MOST_REASONS:]:
            del reasons[reason]
        if report.troubles:
            self.troubles[target] = report.troubles[0]
        if time.monotonic() - self._flushed > _FLUSH_EVERY_S:
            self.flush()

    def flush(self) -> None:
        now = datetime.now(UTC)
        coverage = [
            {
                "kernel": target.kernel.name,
                "backend": target.kernel.backend,
                "op": target.kernel.op,
                "direction": target.direction,
                "device": device,
                **cell._asdict(),
                "cases": tally.cases,
                "elements": tally.elements,
                **{status: tally.verdicts[status] for status in STATUSES},
                "ulp_histogram": tally.ulp_histogram,
                "seed": self._seed,
                "time": now,
            }
            for (target, device, cell), tally in self._coverage.items()
        ]
        sightings = [{**s._asdict(), "count": n, "time": now} for s, n in self._sightings.items()]
        for table, rows in (("coverage", coverage), ("sightings", sightings)):
            if rows:
                self._folder.append(table, rows)
        self._coverage.clear()
        self._sightings.clear()
        self._flushed = time.monotonic()
