"""Which failures a campaign keeps: a few of the clearest for each finding, however long it runs."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterable

from fuzzer.model.failure import Failure
from fuzzer.model.verdict import SEVERITIES, at_least
from fuzzer.store.rows import Row, failure_row
from fuzzer.triage.findings import LIGHT_COLUMNS, Finding, clarity, group

MOST_ROWS = 8
"""For one finding on one accelerator type."""

_IDENTITY = ("finding", "accelerator", "minimized", "inputs", "arguments", "earlier_calls")


def _kin(row: Row) -> tuple[str, ...]:
    return row["kernel"], row["op"], row["direction"], row["fingerprint"]


class Ledger:
    def __init__(self, campaign: str, rows: Iterable[Row] = ()) -> None:
        """`rows` are those that the campaign has stored already."""
        self._campaign = campaign
        self._kept: defaultdict[str, dict[str, Row]] = defaultdict(dict)  # by finding, then by id
        self._shrunk: set[tuple[str, ...]] = set()
        self._rough: defaultdict[tuple[str, ...], list[Row]] = defaultdict(list)
        self.dropped: set[str] = set()  # ids that are stored, and no longer kept
        self.seen: Counter[str] = Counter()  # by finding
        self.clearest: dict[str, Failure] = {}  # by finding
        for row in rows:
            if row["id"] not in self._kept[row["finding"]] and not self._enter(row):
                self.dropped.add(row["id"])

    @property
    def findings(self) -> list[Finding]:
        return group(self.rows(), self.seen)

    def counts(self) -> dict[str, int]:
        """Of the findings, by severity."""
        worst = Counter(failure.verdict.severity for failure in self.clearest.values())
        return {severity: worst[severity] for severity in SEVERITIES}

    def rows(self) -> list[Row]:
        return [row for rows in self._kept.values() for row in rows.values()]

    def has(self, finding: str, severity: str, accelerator: str | None = None) -> bool:
        """Whether it is on record as at least so grave."""
        return any(
            at_least(row["severity"], severity) and accelerator in (None, row["accelerator"])
            for row in self._kept.get(finding, {}).values()
        )

    def admit(self, failure: Failure) -> Row | None:
        """The row to store, unless the same case or enough clearer ones are kept."""
        row = {"campaign": self._campaign, **failure_row(failure)}
        identity = repr([self._campaign, *(row[name] for name in _IDENTITY)])
        row["id"] = hashlib.sha256(identity.encode(errors="replace")).hexdigest()[:16]
        kept = self._kept[row["finding"]]
        if row["id"] in kept or not self._enter({name: row[name] for name in LIGHT_COLUMNS}):
            return None
        self.dropped.discard(row["id"])
        if min(kept.values(), key=clarity)["id"] == row["id"]:
            self.clearest[row["finding"]] = failure
        return row

    def _enter(self, row: Row) -> bool:
        # A failure whose shrinking was cut short has no cause yet, and so perhaps another id.
        # It stands in only until one with its fingerprint has been minimized.
        if row["fingerprint"] and not row["minimized"] and _kin(row) in self._shrunk:
            return False
        if row["fingerprint"] and row["minimized"]:
            self._shrunk.add(_kin(row))
            for rough in self._rough.pop(_kin(row), ()):
                self._drop(rough)
        kept = self._kept[row["finding"]]
        rivals = [other for other in kept.values() if other["accelerator"] == row["accelerator"]]
        if len(rivals) >= MOST_ROWS:
            ranked = sorted([*rivals, row], key=clarity)
            best_of_dtype = {each["dtype"]: each["id"] for each in reversed(ranked)}.values()
            last = next(each for each in reversed(ranked) if each["id"] not in best_of_dtype)
            if last is row:
                return False
            self._drop(last)
        kept[row["id"]] = row
        if not row["minimized"]:
            self._rough[_kin(row)].append(row)
        return True

    def _drop(self, row: Row) -> None:
        if self._kept[row["finding"]].pop(row["id"], None):
            self.dropped.add(row["id"])
        if not self._kept[row["finding"]]:
            self.clearest.pop(row["finding"], None)
        if row in self._rough.get(_kin(row), ()):
            self._rough[_kin(row)].remove(row)
