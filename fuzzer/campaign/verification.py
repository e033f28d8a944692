"""The campaign of `verify`: each pair is one job, and one row of the `solutions` table."""

import hashlib
import socket
import time
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

from fuzzer.campaign.pool import Returned, WorkerPool
from fuzzer.model.pairs import Judgement, Pair, untested
from fuzzer.model.report import Report
from fuzzer.model.sources import sources_of
from fuzzer.model.version import VERSION
from fuzzer.model.work import Device, Settings
from fuzzer.store.folder import Folder, new_id
from fuzzer.store.rows import Row, as_text, coverage_row, failure_row
from fuzzer.store.writer import Writer

_TICK_S = 0.2
_TRIES = 3  # workers that may be lost over one pair
_FLUSH_SHARE = 0.02  # of the time, at most
_ROWS_PER_FILE = 256  # of solutions: each flush writes the last file anew
_DESERTED_S = 600  # how long it waits for a node to join


def digest_of(pair: Pair, settings: Settings, devices: Sequence[str], seed: int | None) -> str:
    """The same for as long as a verdict holds. `seed` is None unless the user has chosen one."""
    files = [sorted(sources_of(Path(path)).items()) for path in (pair.problem, pair.solution)]
    kinds = sorted({device.partition(":")[0] for device in devices})
    ways = settings.dtypes, settings.timeout_s, settings.shown_from, settings.imports
    asked = replace(pair, problem=Path(pair.problem).name, solution="", seed=0)
    return hashlib.sha256(ascii((files, kinds, ways, asked, seed, VERSION)).encode()).hexdigest()[
        :16
    ]


def stored_verdicts(folder: Folder) -> dict[str, Row]:
    """The latest for each digest. Where the machine may have been to blame, there is none."""
    rows = folder.read("solutions").sort_by("time").to_pylist()
    return {row["digest"]: row for row in rows if row["cause"] not in ("worker", "device")}


def solution_row(pair: Pair, judgement: Judgement) -> Row:
    return {
        "problem": as_text(pair.problem),
        "solution": as_text(pair.name),
        **{name: getattr(judgement, name) for name in ("verdict", "cause", "reason")},
        **{name: list(getattr(judgement, name)) for name in ("failing", "sizes", "notes")},
        "findings": [],
        "custom_kernels": judgement.custom_kernels,
        "sandboxed": judgement.is_sandboxed,
        "judged": 0,
        "seed": pair.seed,
        "seconds": 0.0,
    }


class Verification:
    def __init__(
        self, folder: Folder, seed: int, versions: dict[str, str], on_error: Callable[[str], None]
    ) -> None:
        runs = folder.read("runs").sort_by("started").to_pylist()
        earlier = [run["campaign"] for run in runs if run["plan"] == "verify"]
        self._campaign, self._seed = earlier[-1] if earlier else new_id(), seed
        self._versions = versions
        self.writer = Writer(folder, self._campaign, on_error)
        self._began, self._started, self._flush_at = time.monotonic(), datetime.now(UTC), 0.0
        self._failures: list[Row] = []  # not yet stored
        self._tables: dict[str, list[Row]] = {"coverage": [], "targets": [], "solutions": []}
        self._part, self._is_saved = 0, False
        self.rows: dict[str, Row] = {}  # by digest

    def run(
        self,
        pool: WorkerPool,
        pairs: dict[str, Pair],
        should_stop: Callable[[], bool],
        tell: Callable[[Row], None],
    ) -> str:
        """Says how it ended, as a driver does. `pairs` are by digest."""
        state = "interrupted"
        try:
            state = self._judge(pool, pairs, should_stop, tell)
        finally:
            self._save(state)
            self.writer.compact(set(), now=state == "finished")
            self.writer.close()
        return state if self._is_saved else "stranded"

    def _judge(
        self,
        pool: WorkerPool,
        pairs: dict[str, Pair],
        should_stop: Callable[[], bool],
        tell: Callable[[Row], None],
    ) -> str:
        digests = {pair: digest for digest, pair in pairs.items()}
        waiting, tries, had_workers = deque(digests), Counter[Pair](), time.monotonic()
        while waiting or pool.busy:
            if should_stop():
                return "interrupted"
            pool.refill()
            if pool.devices or pool.expects_workers():
                had_workers = time.monotonic()
            if (
                self.writer.fatal
                or pool.fatal
                or time.monotonic() - had_workers > _DESERTED_S * pool.may_grow + 1
            ):
                return "stranded"
            for member in list(pool.idle)[: len(waiting)]:
                pool.give(member, waiting.popleft())
            for back in pool.collect(_TICK_S):
                pair = back.job
                assert isinstance(pair, Pair)
                tries[pair] += 1
                if not (report := _trusted(back, pool)) and tries[pair] < _TRIES:
                    waiting.append(pair)
                    continue
                lost = Report(judgement=untested("worker", f"{_TRIES} workers were lost over it"))
                tell(self._record(digests[pair], pair, back.device, report or lost))
            if not self._is_saved and self.writer.is_ready and time.monotonic() >= self._flush_at:
                self._save("running")
        return "finished"

    def _record(self, digest: str, pair: Pair, device: Device, report: Report) -> Row:
        assert report.judgement
        common = {"campaign": self._campaign, "time": datetime.now(UTC)}
        place = {"accelerator": device.accelerator, "unit": device.unit}
        self._failures += [failure_row(failure) | common | place for failure in report.failures]
        total, judgement = report.total, report.judgement
        row = self.rows[digest] = (
            solution_row(pair, judgement)
            | common
            | {
                "digest": digest,
                "accelerator": device.accelerator,
                "findings": list(
                    dict.fromkeys([*judgement.failing, *(f.finding for f in report.failures)])
                ),
                "judged": total.verdicts["passed"] + total.verdicts["failed"],
                "seconds": report.times.total_s,
            }
        )
        names: Row = {
            "kernel": as_text(pair.name),
            "backend": "user",
            "op": as_text(Path(pair.problem).stem),
        }
        names |= {"direction": "forward", "device": device.name} | common
        self._tables["solutions"].append(row)
        self._tables["coverage"] += [
            names
            | coverage_row(cell, tally)
            | {"accelerator": device.accelerator, "seed": pair.seed}
            for cell, tally in report.coverage.items()
        ]
        dtypes = sorted({cell.dtype for cell in report.coverage})
        self._tables["targets"].append(
            names
            | {"dtypes": dtypes, "narrowings": row["notes"], "unjudged": dict(report.unjudged)}
        )
        self._is_saved = False
        return row

    def _save(self, state: str) -> None:
        """A solution's row comes last, so that no verdict is stored without its findings."""
        began, writer = time.monotonic(), self.writer
        if self._failures and not writer.add_failures(self._failures):
            return
        self._failures = []
        run: Row = {"id": writer.run, "campaign": self._campaign, "plan": "verify", "state": state}
        run |= {"node": socket.gethostname(), "version": VERSION, "libraries": self._versions}
        times = {
            "started": self._started,
            "time": datetime.now(UTC),
            "seconds": began - self._began,
        }
        self._is_saved = writer.replace(self._tables, f"-{self._part}") and writer.replace(
            {"runs": [{**run, **times, "seed": self._seed}]}
        )
        if self._is_saved and len(self._tables["solutions"]) >= _ROWS_PER_FILE:
            self._tables, self._part = {name: [] for name in self._tables}, self._part + 1
        writer.compact(set())
        self._flush_at = began + (time.monotonic() - began) / _FLUSH_SHARE


def _trusted(back: Returned, pool: WorkerPool) -> Report | None:
    if back.report and back.report.health.diagnosis:
        pool.quarantine(back.device, back.report.health.diagnosis)
    elif back.report and back.report.judgement:
        return back.report
    return None
