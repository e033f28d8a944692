"""Keeps a campaign's totals, and turns them into the rows of its folder."""

import socket
import time
from collections import Counter, defaultdict
from copy import deepcopy
from datetime import UTC, datetime

from fuzzer.campaign.events import Incident, Stored
from fuzzer.campaign.resume import Checkpoint
from fuzzer.campaign.schedule import key_of
from fuzzer.model.failure import Failure, Target
from fuzzer.model.report import Cell, Report, Sighting, Tally
from fuzzer.model.selection import Survey
from fuzzer.model.sweep import Swept
from fuzzer.model.verdict import Verdict
from fuzzer.model.version import VERSION
from fuzzer.model.work import Device
from fuzzer.refs.dtypes import is_float
from fuzzer.store.folder import Folder
from fuzzer.store.rows import Row, as_text, coverage_row, failure_row, retrial_row
from fuzzer.store.sweeps import Subject, sweep_row
from fuzzer.store.writer import Writer
from fuzzer.sweep.queue import subject_of
from fuzzer.triage.known import Known
from fuzzer.triage.out_of_memory import is_out_of_memory

_FLUSH_EVERY_S = 10  # counts only: a failure is written at once
_FLUSH_SHARE = 0.02  # of the time, at most
_MOST_REASONS = 32
_MOST_INCIDENTS = 1000  # distinct ones of each kind
_MOST_SET_ASIDE = 64


class Recorder:
    def __init__(
        self, folder: Folder, survey: Survey, checkpoint: Checkpoint, known: Known
    ) -> None:
        self._survey, self._checkpoint, self.known = survey, checkpoint, known
        self.writer = Writer(folder, checkpoint.campaign, self._failed_write)
        self.ledger = checkpoint.ledger
        self._began, self._started = time.monotonic(), datetime.now(UTC)
        self._flush_at = 0.0
        self._unsaved: list[tuple[Row, Stored]] = []
        self._coverage: defaultdict[tuple[Target, str, str], defaultdict[Cell, Tally]]
        self._coverage = defaultdict(lambda: defaultdict(Tally))
        self._sightings: Counter[tuple[Sighting, str]] = Counter()
        self._retrials: list[Row] = []
        self._set_aside: list[Row] = []
        self._swept: dict[Subject, Swept] = {}
        self._has_swept = False  # since the last flush
        self.by_target = checkpoint.totals  # these three include the campaign's earlier runs
        self.total = Tally()
        self.retried = checkpoint.retried
        self.unjudged: defaultdict[Target, Counter[str]] = defaultdict(Counter)
        self.incidents: defaultdict[str, Counter[Incident]] = defaultdict(Counter)  # by kind
        self.progress = {place: past.progress for place, past in checkpoint.experience.items()}
        self._untold: list[Incident] = []
        self.rescued = ""
        for tally in self.by_target.values():
            self.total.add(tally)
        if checkpoint.runs:  # a kill may have come in the middle of a compaction
            self.writer.compact(self.ledger.dropped, now=True)

    @property
    def seconds(self) -> float:
        return self._checkpoint.spent_s + time.monotonic() - self._began

    @property
    def unsaved(self) -> int:
        return len(self._unsaved)

    @property
    def swept(self) -> dict[Subject, Swept]:
        """With the campaign's earlier runs."""
        every = deepcopy(self._checkpoint.swept)
        for subject, swept in self._swept.items():
            every.setdefault(subject, Swept.empty(swept.domain)).add(swept)
        return every

    def count(self, target: Target, device: Device, report: Report) -> None:
        cells = self._coverage[target, device.name, device.accelerator]
        for cell, tally in report.coverage.items():
            cells[cell].add(tally)
        self.total.add(total := report.total)
        self.by_target[key_of(target)].add(total)
        for sighting, count in report.sightings.items():
            self._sightings[sighting, device.accelerator] += count
            self.ledger.seen[sighting.finding] += count
        for (domain, output), swept in report.swept.items():
            subject = subject_of(target, domain, output, device.accelerator)
            own, past = self._swept.get(subject), self._checkpoint.swept.get(subject)
            # Workers of several types may each sweep a target that runs on their hosts.
            if all(swept.shards.isdisjoint(each.shards) for each in (own, past) if each):
                self._swept.setdefault(subject, own or Swept.empty(domain)).add(swept)
                self._has_swept = True
        if report.progress:
            self.progress[device.accelerator, key_of(target)] = report.progress
        if report.unjudged:
            reasons = self.unjudged[target] + report.unjudged
            # A lack of memory decides the exit status, so commoner reasons must not displace it.
            ranked = sorted(reasons.most_common(), key=lambda each: not is_out_of_memory(each[0]))
            self.unjudged[target] = Counter(dict(ranked[:_MOST_REASONS]))

    def accept(self, failure: Failure) -> None:
        is_news = not self.ledger.has(failure.finding, failure.verdict.severity)
        is_news &= not self.known.covering(failure)
        if row := self.ledger.admit(failure):
            self._unsaved.append((row, Stored(failure, is_news)))

    def set_aside(self, failure: Failure) -> None:
        """A bad device's doing: kept as evidence, but no finding."""
        if len(self._set_aside) < _MOST_SET_ASIDE and failure.case.numel <= 2**16:
            self._set_aside.append(failure_row(failure))

    def note_retrial(self, finding: str, accelerator: str, verdict: Verdict) -> None:
        self.retried.add((finding, accelerator))
        self._retrials.append(retrial_row(finding, accelerator, verdict))

    def note(self, incident: Incident) -> None:
        alike = self.incidents[incident.kind]
        if incident.kind == "process_state" and incident in alike:
            return
        self._untold.append(incident)
        if incident in alike or len(alike) < _MOST_INCIDENTS:
            alike[incident] += 1
        if incident.kind == "quarantine":
            self._flush_at = 0

    def _failed_write(self, problem: str) -> None:
        self.note(Incident("storage", "", problem))

    def take_incidents(self) -> list[Incident]:
        """Those that were noted since the last take."""
        untold, self._untold = self._untold, []
        return untold

    def save(self, now: bool = False) -> list[Stored]:
        """Writes what is due. Gives the failures that have reached the folder."""
        if not (now or self.writer.is_ready):
            return []
        stored = self._save_failures()
        if not self._unsaved and (now or time.monotonic() >= self._flush_at):
            self._flush("running")
        self.writer.compact(self.ledger.dropped)
        return stored

    def close(self, state: str) -> list[Stored]:
        stored = self._save_failures()
        if self._unsaved:
            self.rescued = self.writer.rescue([row for row, _ in self._unsaved])
        elif self._flush(state) and state == "finished":
            self.writer.compact(self.ledger.dropped, now=True)
        self.writer.close()
        return stored

    def _save_failures(self) -> list[Stored]:
        if not self._unsaved or not self.writer.add_failures([row for row, _ in self._unsaved]):
            return []
        saved, self._unsaved = self._unsaved, []
        return [stored for _, stored in saved]

    def _flush(self, state: str) -> bool:
        began = time.monotonic()
        run = {
            "id": self.writer.run,
            "plan": self._checkpoint.plan,
            "state": state,
            "node": socket.gethostname(),
            "version": VERSION,
            "libraries": self._survey.versions,
            "seed": self._checkpoint.seed,
            "started": self._started,
            "seconds": began - self._began,
        }
        tables = {
            # First, or a kill could leave cases that no run owns up to, and they would come again.
            "runs": [run] if state == "running" else [],
            "coverage": self._coverage_rows(),
            "sightings": [
                {**sighting._asdict(), "accelerator": accelerator, "count": count}
                for (sighting, accelerator), count in self._sightings.items()
            ],
            "sweeps": [sweep_row(*each) for each in self._swept.items() if self._has_swept],
            "targets": list(map(self._target_row, self._survey.targets)),
            "progress": self._progress_rows(),
            "retrials": self._retrials,
            "quarantined": self._set_aside,
            "incidents": [
                {"kind": i.kind, "place": i.place, "message": as_text(i.message), "count": count}
                for alike in self.incidents.values()
                for i, count in alike.items()
            ],
        }
        if state != "running":  # and last, so that a finished run has all its counts
            tables["runs"] = tables.pop("runs") or [run]
        common = {"campaign": self._checkpoint.campaign, "time": datetime.now(UTC)}
        saved = self.writer.replace({t: [common | r for r in rows] for t, rows in tables.items()})
        self._has_swept &= not saved
        took_s = time.monotonic() - began
        self._flush_at = began + max(_FLUSH_EVERY_S, min(took_s / _FLUSH_SHARE, 60))
        return saved

    def _coverage_rows(self) -> list[Row]:
        return [
            {
                **_names(target),
                "device": device,
                "accelerator": accelerator,
                **coverage_row(cell, tally),
                "seed": self._checkpoint.seed,
            }
            for (target, device, accelerator), cells in self._coverage.items()
            for cell, tally in cells.items()
        ]

    def _progress_rows(self) -> list[Row]:
        targets = {key_of(target): target for target in self._survey.targets}
        return [
            {
                **_names(targets[key]),
                "accelerator": accelerator,
                "steps": progress.steps,
                "next": progress.next,
                "deferred": progress.deferred,
                "skipped": {as_text(words): count for words, count in progress.skipped.items()},
                "ahead": list(map(as_text, progress.ahead)),
            }
            for (accelerator, key), progress in self.progress.items()
            if progress.steps is not None
        ]

    def _target_row(self, target: Target) -> Row:
        reasons, dtypes = self.unjudged.get(target, Counter()), self._survey.dtypes[target.kernel]
        return {
            **_names(target),
            "device": target.device,
            "dtypes": [t for t in dtypes if is_float(t) or target.direction == "forward"],
            "narrowings": self._survey.narrowings.get(target.kernel.name, ()),
            "unjudged": {as_text(reason): count for reason, count in reasons.items()},
        }


def _names(target: Target) -> Row:
    kernel = target.kernel
    names = {"kernel": kernel.name, "backend": kernel.backend, "op": kernel.op}
    return names | {"direction": target.direction}
